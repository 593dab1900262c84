"""AIPerf's streamed chats and completions. `perf/clients/aiperf` runs this."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, running_server

_REQUESTS, _CONCURRENCY, _INPUT_TOKENS, _OUTPUT_TOKENS = 16, 4, 64, 32
_TIMEOUT_S = 600
_NO_SCRAPING = ["--no-gpu-telemetry", "--no-server-metrics"]  # by default it polls ports 9400 and 9401, and /metrics
_COMPLETED = "steadylm_requests_ended_total{length}"


def _profile(aiperf: str, server: Server, model: str, endpoint: str) -> bool:
    with tempfile.TemporaryDirectory(prefix="steadylm-") as folder:
        command = [aiperf, "profile", f"--model={model}", f"--tokenizer={open_checkpoint(model, weights=True).folder}"]
        command += [f"--url=http://{server.gateway}", f"--endpoint-type={endpoint}", "--streaming", *_NO_SCRAPING]
        command += [f"--request-count={_REQUESTS}", f"--concurrency={_CONCURRENCY}", "--workers-max=1"]
        command += [f"--isl={_INPUT_TOKENS}", f"--osl={_OUTPUT_TOKENS}", "--use-server-token-count", "--random-seed=0"]
        command += ["--extra-inputs", "ignore_eos:true", "--extra-inputs", f"min_tokens:{_OUTPUT_TOKENS}"]
        command += ["--ui=none", f"--artifact-dir={folder}"]
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "AIPERF_DATASET_MMAP_CACHE_ENABLED": "false"}
        before = server.metrics()[_COMPLETED]
        subprocess.run(command, cwd=folder, env=environment, timeout=_TIMEOUT_S, check=True)
        records = list(map(json.loads, (Path(folder) / "profile_export.jsonl").read_bytes().splitlines()))
    errors = [record["error"] for record in records if record.get("error")]
    metrics = [record["metrics"] for record in records if not record.get("error")]
    lengths = [each["output_sequence_length"]["value"] for each in metrics if "time_to_first_token" in each]
    completed = server.metrics()[_COMPLETED] - before
    right = not errors and lengths == [_OUTPUT_TOKENS] * _REQUESTS and completed == _REQUESTS
    print(
        f"{'ok' if right else 'WRONG':5} {endpoint}: {len(lengths)} of {_REQUESTS} streamed, with output lengths"
        f" {sorted(set(lengths))}; the server completed {completed:.0f}; errors: {errors or 'none'}",
        flush=True,
    )
    return right


def main(aiperf: str, model: str = DEFAULT_MODEL) -> int:
    with running_server(model, "--kv_cache_max_tokens=4096") as server:
        verdicts = [_profile(aiperf, server, model, endpoint) for endpoint in ("chat", "completions")]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
