"""What the benchmark needs of a contender."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from perf.prompts import TokenIds
from perf.workloads import Workload

Generate = Callable[[Workload, Sequence[TokenIds]], None]
"""Returns once every prompt is answered, and raises if any count of tokens is not the workload's."""


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[Path], AbstractContextManager[Generate]]
    """Takes a model's folder."""
