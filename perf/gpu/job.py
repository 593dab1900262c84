"""What every part is told: the model's shape, how much work to do, and where to report."""

import gc
import json
import math
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perf.gpu.shapes import real_config
from perf.workloads import Workload

_TOY_SHAPE = {"vocab_size": 70, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
_TOY_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    toy: bool
    report: Path
    limit_s: float = math.inf
    """After which the part is stopped."""

    @classmethod
    def of(cls, config_file: Path | None, toy: bool, report: Path) -> "Job":
        config = json.loads(config_file.read_bytes()) if config_file else real_config("llama-3.1-8b")
        return cls(config | _TOY_SHAPE if toy and not config_file else config, toy, report)

    @property
    def tile_table(self) -> Path:
        """Where the sweep writes the table that it tunes."""
        return self.report.with_name("tile-table.json")

    @property
    def workloads(self) -> tuple[Workload, Workload]:
        if self.toy:
            return Workload("G1", 1, 1, 3, 2), Workload("G2", 3, 2, 3, 2)
        return Workload("G1", 1, 1, 128, 512), Workload("G2", 1024, 256, 128, 512)

    def say(self, text: str) -> None:
        """At once, so that a part that is stopped leaves what it had found."""
        print(text, flush=True)
        with self.report.open("a") as report:
            print(text, file=report)


def finds_gpu() -> bool:
    import torch  # in the worker alone

    return torch.cuda.is_available()


def run_part(function: str, job: Job) -> None:
    import torch  # in the worker alone

    torch.set_grad_enabled(False)
    pkgutil.resolve_name(f"perf.gpu.{function}")(job)
    gc.collect()
    torch.cuda.empty_cache()
