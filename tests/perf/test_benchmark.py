import random
import re

import pytest
from click.testing import CliRunner

from perf import benchmark, report
from perf.contenders import served
from perf.stream import RequestFailed
from perf.workloads import WORKLOADS, Workload

TOY = Workload("W2", requests=5, concurrency=2, prompt_tokens=24, output_tokens=6)


def test_the_benchmark_reports_both_contenders_and_the_memory(tiny_model, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "W2", TOY)
    arguments = ["--model", str(tiny_model), "--workload", "W2", "--runs", "1"]
    output = CliRunner().invoke(benchmark.main, arguments, catch_exceptions=False).stdout
    assert "| steadylm | transformers.generate | Ratio to transformers.generate |" in output
    assert re.search(r"\| W2 \| 5 requests, 2 at a time \| 24 / 6 \| output tokens/s( \| [\d,.]+){3} \|", output)
    assert re.search(r"hold [1-9][\d,]* MB", output)


def test_a_prefix_hit_fails_the_run(tiny_server):
    prompts = TOY.prompts(random.Random(), vocab_size=256)
    served.generate(tiny_server.grpc, TOY, prompts)
    with pytest.raises(RequestFailed, match="none cached"):
        served.generate(tiny_server.grpc, TOY, prompts)


def test_a_short_answer_fails_the_run(tiny_server):
    overflowing = Workload("W0", requests=1, concurrency=1, prompt_tokens=1020, output_tokens=16)
    with pytest.raises(RequestFailed, match="asked for 16 tokens and got 4"):
        served.generate(tiny_server.grpc, overflowing, overflowing.prompts(random.Random(), vocab_size=256))


def test_ratios_pair_neighbouring_runs():
    table = report.speed_table({TOY: {"ours": [30, 10, 80], "theirs": [10, 5, 20]}})
    assert table.endswith("| 30.0 (10.0 to 80.0) | 10.0 (5.0 to 20.0) | 3.00 (2.00 to 4.00) |")


def test_only_the_prefill_workload_counts_its_prompts():
    assert [WORKLOADS[name].counted_tokens for name in ("W1", "W2", "W3")] == [4 * 128, 32 * 128, 8 * 1040]
