"""The table's rows, which are models by precisions, and the digests that are stored for them."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from steadylm.checkpoint.model_types import is_encoder
from steadylm.checkpoint.pooling import is_bare_model
from steadylm.config.arithmetic import ARITHMETIC_VERSION

REPOSITORY = Path(__file__).parents[2]
MODELS_FOLDER = Path(__file__).parent / "models"
STORED_DIGESTS = REPOSITORY / "tests/perf/same_bits_digests.json"

PRECISIONS: dict[str, dict[str, str]] = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
}
"""The settings of each."""


@cache
def read_description(model: str) -> dict[str, Any]:
    """`checkpoints.py` explains the format."""
    description: dict[str, Any] = json.loads((MODELS_FOLDER / f"{model}.json").read_text())
    return description


@dataclass(frozen=True)
class Row:
    model: str
    precision: str

    def __str__(self) -> str:
        return f"{self.model}/{self.precision}"

    @classmethod
    def parse(cls, name: str) -> "Row":
        return cls(*name.split("/"))

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = read_description(self.model)["files"]["config.json"]
        return config

    @property
    def is_long(self) -> bool:
        """Whether the prompt is long enough to cross the kernels' KV tiles and row blocks. qemu is slow at that."""
        return self.model.endswith("-long")

    @property
    def is_pooling(self) -> bool:
        """Whether the model embeds or scores texts. Such a model runs on one rank only."""
        return is_encoder(self.config) or is_bare_model(self.config)

    @property
    def has_experts(self) -> bool:
        return any("expert" in name or "block_sparse_moe" in name for name in read_description(self.model)["tensors"])

    @property
    def reads_images(self) -> bool:
        return "vision_config" in self.config


def all_rows() -> list[Row]:
    """An encoder has no KV cache, and so no FP8 row."""
    models = sorted(path.stem for path in MODELS_FOLDER.glob("*.json"))
    rows = (Row(model, precision) for model in models for precision in PRECISIONS)
    return [row for row in rows if row.precision != "fp8-kv" or not is_encoder(row.config)]


def stored_digests() -> dict[str, str]:
    """Returns the digests by the names of their rows. None is stored for a new version of the arithmetic."""
    stored = json.loads(STORED_DIGESTS.read_text())
    digests: dict[str, str] = stored["digests"]
    return digests if stored["arithmetic_version"] == ARITHMETIC_VERSION else {}


def store_digests(digests: dict[str, str]) -> None:
    stored = {"arithmetic_version": ARITHMETIC_VERSION, "digests": dict(sorted((stored_digests() | digests).items()))}
    STORED_DIGESTS.write_text(json.dumps(stored, indent=1) + "\n")
