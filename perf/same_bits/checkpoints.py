"""Tiny checkpoints that have the same bytes on every machine, whichever torch and transformers it has.

A file in `models/` describes one checkpoint. It holds the JSON files, and each tensor's dtype, shape and range. The
values are spread evenly over that range by a hash of the tensor's name.

To add a model, write a tiny checkpoint of it with random weights, and describe that:

    python -m perf.same_bits.checkpoints NAME FOLDER
"""

import hashlib
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from perf.same_bits.rows import MODELS_FOLDER, read_description
from steadylm.checkpoint.checkpoint import SINGLE_FILE

_JSON_FILES = ("config.json", "preprocessor_config.json", "hf_quant_config.json")


def write_checkpoint(model: str, folder: Path) -> Path:
    description = read_description(model)
    folder.mkdir(parents=True)
    for name, content in description["files"].items():
        (folder / name).write_text(json.dumps(content))
    tensors = {name: _hashed_tensor(name, *fields) for name, fields in description["tensors"].items()}
    save_file(tensors, folder / SINGLE_FILE)
    return folder


def _hashed_tensor(name: str, dtype_name: str, shape: list[int], low: float, high: float) -> Tensor:
    dtype = getattr(torch, dtype_name)
    words = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * math.prod(shape)), "<u4")
    if dtype.is_floating_point:
        values = (words / 2**32 * (high - low) + low).astype(np.float32)
        return torch.from_numpy(values).to(dtype).view(shape)
    return torch.from_numpy(words.astype(np.int64) % int(high - low + 1) + int(low)).to(dtype).view(shape)


def describe_checkpoint(model: str, folder: Path) -> None:
    files = {name: json.loads((folder / name).read_text()) for name in _JSON_FILES if (folder / name).exists()}
    tensors = {
        name: [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), *_range_of(tensor)]
        for name, tensor in sorted(load_file(folder / SINGLE_FILE).items())
    }

    def lines(entries: dict[str, object]) -> str:
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    text = f'{{"files": {{\n{lines(files)}\n}}, "tensors": {{\n{lines({**tensors})}\n}}}}\n'
    (MODELS_FOLDER / f"{model}.json").write_text(text)


def _range_of(tensor: Tensor) -> tuple[float, float]:
    """A range of floats keeps their mean and variance, as far as their extremes allow."""
    if not tensor.is_floating_point():
        return int(tensor.min()), int(tensor.max())
    values = tensor.float().numpy()
    mean, reach = values.mean(), math.sqrt(3) * values.std()
    return float(f"{max(mean - reach, values.min()):.2g}"), float(f"{min(mean + reach, values.max()):.2g}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    describe_checkpoint(sys.argv[1], Path(sys.argv[2]))
