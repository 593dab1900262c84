import json
import re
import subprocess
import sys

import pytest

from perf.gpu.shapes import real_config, toy_config


@pytest.mark.long
def test_the_benchmark_reports_every_figure_and_memory_that_grows_only_in_the_kv_blocks(tmp_path):
    real = real_config("qwen3.5-0.8b")
    recurrent_sizes = {key: size for key, size in real.items() if key.startswith("linear_")}
    config = toy_config(real) | recurrent_sizes | {"num_hidden_layers": 4, "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 256}))
    arguments = ["--config", tmp_path / "config.json", "--context", "64", "--steps", "4", "--rounds", "1"]
    output = subprocess.check_output([sys.executable, "-m", "perf", "hybrid", *arguments], text=True)
    assert len(re.findall(r"^\| (Decode|Prefill), .* (met|missed) \|$", output, re.MULTILINE)) == 3
    assert re.findall(r"^\| (\d+) \| ([\d.]+) \| ([\d.]+) \|", output, re.MULTILINE) == [
        ("64", "0.1", "3.4"),
        ("640", "1.3", "3.4"),
    ]
