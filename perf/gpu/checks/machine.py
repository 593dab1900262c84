"""Measures what the card can do at best. All inputs are random, since a card runs faster on zeros."""

import statistics
import time
from collections.abc import Callable
from importlib import metadata

import torch

from perf.gpu.job import Job
from steadylm.system.host import allowed_cores

_ROUNDS = 5


def describe_machine(job: Job) -> None:
    if job.toy or job.dry_run:
        job.say("**There is no GPU in this run, so its figures mean nothing.**\n")
    name = "The CPU" if job.toy else torch.cuda.get_device_name()
    versions = ", ".join(f"{each} {metadata.version(each)}" for each in ("torch", "triton", "transformers", "numpy"))
    job.say(f"- {name}, with {allowed_cores()} cores; {versions}")
    job.say(f"- A copy moves {bandwidth(job) / 1e9:,.0f} GB/s, counting reads and writes")

    side = job.size(8192, 16)
    a, b = torch.randn(2, side, side, device=job.device).bfloat16()
    job.say(f"- A bfloat16 matmul runs at {2 * side**3 / _seconds(job, lambda: a @ b.T) / 1e12:,.0f} TFLOP/s")
    if not job.toy and torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device=job.device)
        took_s = _seconds(job, lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16))
        job.say(f"- An FP8 matmul runs at {2 * side**3 / took_s / 1e12:,.0f} TFLOP/s")


def bandwidth(job: Job) -> float:
    """Returns the bytes a second that a large copy reads and writes."""
    source = torch.randn(job.size(2**28, 2**10), device=job.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(job, lambda: target.copy_(source))


def _seconds(job: Job, launch: Callable[[], object]) -> float:
    """Returns the median time of one launch, over a few rounds of many."""
    repeats, times_s = job.steps(20, 1), []
    for _ in range(1 + _ROUNDS):
        began_at_s = time.perf_counter()
        for _ in range(repeats):
            launch()
        if not job.toy:
            torch.cuda.synchronize()
        times_s.append((time.perf_counter() - began_at_s) / repeats)
    return statistics.median(times_s[1:])  # the first round is a warm-up
