"""What the benchmark needs of a contender."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from perf.load.closed_loop import Load, Trace
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint


@dataclass(frozen=True)
class Running:
    description: str
    """Its version, and whatever it has chosen that bears on the comparison."""
    run: Callable[[Load], list[Trace]]
    """Raises RunFailed if any count of tokens is wrong."""
    fit: Callable[[Workload], None] = lambda workload: None
    """Adapts it to a workload, before that workload's warm-up."""


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[Checkpoint], AbstractContextManager[Running]]
    prepare: Callable[[Checkpoint], object] = lambda checkpoint: None
    """Installs and converts whatever is missing, so that none of it falls between the runs."""
    streams: bool = True
    """If not, it has no gaps or first tokens to measure."""
