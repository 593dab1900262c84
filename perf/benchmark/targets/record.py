"""The runs of one measurement, kept in a file so that several measurements can be merged into one table."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perf.benchmark.results import Run
from steadylm.system.errors import SetupError


@dataclass
class Record:
    machine: str
    has_bfloat16: bool
    """Whether OpenVINO multiplies in something narrower than float32 by default there."""
    runs: dict[str, list[Run]] = field(default_factory=dict)
    """By model."""
    descriptions: dict[str, str] = field(default_factory=dict)

    def add(self, model: str, runs: Sequence[Run]) -> None:
        self.runs.setdefault(model, []).extend(runs)

    def write(self, path: Path) -> None:
        runs = {model: [run.to_json() for run in runs] for model, runs in self.runs.items()}
        path.write_text(json.dumps(vars(self) | {"runs": runs}))

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            fields = json.loads(path.read_text())
            runs = {model: [Run.from_json(run) for run in runs] for model, runs in fields["runs"].items()}
            return cls(**fields | {"runs": runs})
        except (AttributeError, KeyError, TypeError, ValueError):
            raise SetupError(f"{path} cannot be merged; give a file that `python -m perf targets` wrote.") from None


def merge(records: Sequence[Record]) -> Record:
    """Numbers the rounds through, so that a ratio is only ever taken within one round of one record."""
    merged, earlier_rounds = Record(records[0].machine, records[0].has_bfloat16), 0
    for record in records:
        if record.machine != merged.machine:
            raise SetupError(
                f"One table is of one machine, and these runs are of {merged.machine} and {record.machine}."
            )
        for model, runs in record.runs.items():
            merged.add(model, [dataclasses.replace(run, round=earlier_rounds + run.round) for run in runs])
        merged.descriptions |= record.descriptions
        earlier_rounds += max((run.round for runs in record.runs.values() for run in runs), default=0)
    return merged
