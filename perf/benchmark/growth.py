"""Time and memory at ten times the prompt length and at ten times the requests, beside what the arithmetic predicts."""

import random
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from perf.benchmark.report import spread, table
from perf.benchmark.results import Run
from perf.load.completions_client import run_load
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint
from tests.support.server import Server, running_server

_SAMPLE_EVERY_S = 0.1
CASES = (
    (Workload("A prompt of 512 tokens", 1, 1, 512, 16), Workload("A prompt of 5,120", 1, 1, 5120, 16)),
    (Workload("8 requests at once", 8, 8, 128, 32), Workload("80 at once", 80, 80, 128, 32)),
)


class Growth(NamedTuple):
    small_s: float
    large_s: float
    added_bytes: int
    """From the small load's peak to the large one's."""
    kv_bytes: float
    """What the large load's keys and values need. The small one's stay too, in the prefix cache."""


def describe_growth(checkpoint: Checkpoint, flags: Sequence[str], runs: int) -> str:
    rows = []
    for small, large in CASES:
        growths = [_measure(checkpoint, flags, small, large, seed) for seed in range(runs)]
        rows.append(
            [
                f"{small.name}, then {large.name.lower()}",
                spread([growth.small_s for growth in growths], digits=2),
                spread([growth.large_s for growth in growths], digits=2),
                spread([growth.large_s / growth.small_s for growth in growths], digits=1),
                f"{multiplications(checkpoint, large) / multiplications(checkpoint, small):.1f}",
                spread([growth.added_bytes / 1e6 for growth in growths], digits=0),
                f"{growths[0].kv_bytes / 1e6:,.0f}",
            ]
        )
    return table(["", "Small, s", "Large, s", "Time grows by", "Arithmetic grows by", "MB added", "MB of KV"], rows)


def multiplications(checkpoint: Checkpoint, workload: Workload) -> int:
    """In the matmuls and in causal attention. Only the output's tokens need the vocabulary projection."""
    size = checkpoint.size
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_size, kv_heads = size("head_dim", hidden // heads), size("num_key_value_heads", heads)
    tokens = workload.prompt_tokens + workload.output_tokens - 1  # the last is never fed back
    matmuls = tokens * hidden * (2 * (heads + kv_heads) * head_size + 3 * size("intermediate_size"))
    attention = tokens * (tokens + 1) * heads * head_size  # for keys and for values, each over half of the square
    logits = workload.output_tokens * hidden * size("vocab_size")
    return workload.requests * (size("num_hidden_layers") * (matmuls + attention) + logits)


def _measure(checkpoint: Checkpoint, flags: Sequence[str], small: Workload, large: Workload, seed: int) -> Growth:
    """On a new server, since a pool's pages stay resident once they have been touched."""
    rng, vocab_size = random.Random(seed), checkpoint.size("vocab_size")
    with running_server(checkpoint.folder, *flags) as server:
        _, (small_s, small_bytes), (large_s, large_bytes) = (
            _time_and_peak(server, workload, rng, vocab_size) for workload in (small.warm_up(), small, large)
        )
        kv_bytes = large.requests * (large.prompt_tokens + large.output_tokens) * _kv_bytes_a_token(server)
    return Growth(small_s, large_s, large_bytes - small_bytes, kv_bytes)


def _time_and_peak(server: Server, workload: Workload, rng: random.Random, vocab_size: int) -> tuple[float, int]:
    processes, peak_bytes, done = server.processes(), 0, False
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_load, server.gateway, workload.load(rng, vocab_size))
        while not done:
            done = bool(wait([running], _SAMPLE_EVERY_S).done)
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
    return Run(0, "", workload, running.result()).took_s, peak_bytes


def _kv_bytes_a_token(server: Server) -> float:
    ((tokens, megabytes),) = re.findall(r"KV cache holds ([\d,]+) tokens in up to ([\d,]+) MB", server.log())
    return 1e6 * int(megabytes.replace(",", "")) / int(tokens.replace(",", ""))
