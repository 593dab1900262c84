"""Seconds from `steadylm serve` to ready, once the kernels and the model's files are cached."""

import time
from collections.abc import Sequence

from perf.benchmark.report import spread
from steadylm.checkpoint.checkpoint import Checkpoint
from tests.support.server import running_server


def describe_start_up(checkpoint: Checkpoint, flags: Sequence[str], runs: int) -> str:
    _, *times_s = (_ready_s(checkpoint, flags) for _ in range(1 + runs))
    return f"A second start is ready in {spread(times_s, digits=1)} s."


def _ready_s(checkpoint: Checkpoint, flags: Sequence[str]) -> float:
    began_at_s = time.monotonic()
    with running_server(checkpoint.folder, *flags):
        return time.monotonic() - began_at_s
