"""What every task is told: the model's shape, how much work to do, and where to report. This needs no torch."""

import contextlib
import fcntl
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from perf.gpu.shapes import Config, real_config, toy_config

Value = TypeVar("Value")


class Skipped(Exception):
    """The machine lacks what the task needs. That is reported, and is neither a pass nor a failure."""


@dataclass(frozen=True)
class Job:
    config: Config
    toy: bool
    """Whether a tiny model runs in Triton's interpreter, with real values."""
    report: Path
    limit_s: float = math.inf
    """The time after which the task is stopped."""
    dry_run: bool = False
    """Whether the real sizes run against the stub launcher, without values."""
    scratch: Path = field(default_factory=lambda: Path(tempfile.gettempdir()))
    """A folder that all tasks share, and that is removed afterwards."""
    section: Path | None = None
    """The file that takes this task's lines, from which the report is put together."""
    table_file: Path | None = None
    """The tile table that the user has named, if any."""
    failures: list[str] = field(default_factory=list)
    _locks: list[IO[bytes]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        """A task's child process runs under its parent's locks, and open files cannot be pickled."""
        return vars(self) | {"_locks": []}

    @classmethod
    def of(cls, config_file: Path | None, toy: bool, report: Path) -> "Job":
        if config_file:
            return cls(json.loads(config_file.read_bytes()), toy, report)
        llama = real_config("llama-3.1-8b")
        return cls(toy_config(llama) if toy else llama, toy, report)

    @property
    def device(self) -> str:
        return "cpu" if self.toy else "cuda"

    @property
    def tile_table(self) -> Path:
        """The sweep writes this, and stage 4 reads it. One from a run without a card must not pass for a tuned one."""
        table = self.table_file or self.report.with_name("tile-table.json")
        return table.with_suffix(".mock.json") if self.toy or self.dry_run else table

    def size(self, real: Value, toy: Value) -> Value:
        """Chooses a size. A dry run keeps the real one."""
        return toy if self.toy else real

    def steps(self, real: int, short: int) -> int:
        """Chooses a number of steps, layers or other repetitions. Only a run on a card takes them all."""
        return short if self.toy or self.dry_run else real

    def say(self, text: str) -> None:
        """Writes at once, so that a task that is stopped leaves what it had found."""
        if self.section is None:
            print(text, flush=True)
        with (self.section or self.report).open("a") as file:
            print(text, file=file)

    def expect(self, holds: bool, finding: str, needs_values: bool = True) -> None:
        """Reports a finding. If it does not hold, the task goes on and fails at its end.

        A dry run has no values, so it enforces only what follows from shapes and from the schedule.
        """
        if holds or (needs_values and self.dry_run):
            self.say(f"- {finding}")
        else:
            self.say(f"- **WRONG:** {finding}")
            self.failures.append(finding)

    @contextlib.contextmanager
    def sharing_the_gpu(self) -> Iterator[None]:
        """Every task runs within this. It lets the tasks that are in `wait_until_alone` go first."""
        with (self.scratch / "queue.lock").open("ab") as queue, (self.scratch / "gpu.lock").open("ab") as gpu:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(gpu, fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
            self._locks[:] = queue, gpu
            yield

    def wait_until_alone(self) -> None:
        """Waits until no other task uses the GPU, and keeps it so until this one ends. Call it before timing.

        Tasks can thus compile side by side, and still measure one at a time.
        """
        queue, gpu = self._locks
        fcntl.flock(gpu, fcntl.LOCK_UN)
        fcntl.flock(queue, fcntl.LOCK_SH)
        fcntl.flock(gpu, fcntl.LOCK_EX)
