"""A model's folder: its config, and the headers of its safetensors files.

A safetensors file holds the header's length in 8 bytes, the header as JSON, and then the tensors' bytes. We parse the
header ourselves to learn each tensor's offset, so that the loader can map one tensor at a time. The safetensors
library maps the whole file, and every page that it has read stays resident until the file is closed.
"""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from steadylm.checkpoint.model_types import check_fallback_config, is_native, normalize_config
from steadylm.checkpoint.quantization import QUANT_CONFIG_FILES, QWEIGHT_CONFIG_FILES, QuantConfig, parse_quant_config
from steadylm.system.errors import SetupError, short_repr

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
FLOAT_DTYPES = ("BF16", "F16", "F32")
HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1, "I8": 1, "I32": 4, "I64": 8}
_LFS_POINTER = b"version "


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    """The model's config.json, after `normalize_config`."""
    quant_config: QuantConfig | None = None

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Refuses a model that its config files rule out. The weights need not be there."""
        if (folder / "params.json").exists() and not (folder / "config.json").exists():
            raise SetupError(f"{folder} has params.json and no config.json; use the model in transformers' layout.")
        config = normalize_config(read_json(folder / "config.json"))
        quant_files = cls(folder, config)._read_quant_files()
        if not is_native(config):
            check_fallback_config(config, has_quant_file=parse_quant_config({}, quant_files) is not None)
        return cls(folder, config, parse_quant_config(config, quant_files))

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer from the config, such as `vocab_size`."""
        value = self.config.get(key) or default
        if not isinstance(value, int) or value < 1:
            path = self.folder / "config.json"
            raise SetupError(f"{key} in {path} must be a positive number, not {short_repr(value)}.")
        return value

    def eos_token_ids(self) -> set[int]:
        """Merges all configs, because chat models often list their end-of-turn token in only one."""
        generation, text_config = self.folder / "generation_config.json", self.config.get("text_config")
        token_ids: set[int] = set()
        for config in (self.config, text_config or {}, read_json(generation) if generation.exists() else {}):
            if (listed := config.get("eos_token_id")) is not None:
                try:
                    token_ids.update(listed if isinstance(listed, list) else [listed])
                except TypeError:
                    problem = f"must be a token id or a list of them, not {short_repr(listed)}"
                    raise SetupError(f"eos_token_id in {self.folder} {problem}.") from None
        return token_ids

    def weight_map(self) -> dict[str, str]:
        """Returns the file name of each tensor's shard, or nothing if the model has no index."""
        if not (path := self.folder / INDEX_FILE).exists():
            return {}
        weight_map: dict[str, str] = read_json(path).get("weight_map", {})
        names = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
        if not names or any("/" in name or not name.endswith(".safetensors") for name in names):
            raise SetupError(f"The weight_map in {path} must name a safetensors file beside it for each tensor.")
        return weight_map

    def weight_file_names(self) -> list[str]:
        """Returns the name of every file that may hold weights. They need not exist."""
        return [*self._unsharded_names(), *sorted(set(self.weight_map().values()))]

    def weight_files(self) -> list[Path]:
        """Never includes Mistral's consolidated.safetensors, which repeats the weights under other names."""
        for name in self._unsharded_names():
            if (self.folder / name).exists():
                return [self.folder / name]
        shards = [self.folder / name for name in sorted(set(self.weight_map().values()))]
        if not shards:
            raise SetupError(
                f"{self.folder} has no {SINGLE_FILE} or {INDEX_FILE}. Pickles (.bin, .pt, .pth) can run code and are"
                " never loaded; open the model in transformers and write it with save_pretrained."
            )
        if missing := [shard for shard in shards if not shard.exists()]:
            others = f", with {len(missing) - 1} more of the {len(shards)}" if len(missing) > 1 else ""
            raise SetupError(f"The shard {missing[0]} is missing{others}; download the model again.")
        return shards

    def _read_quant_files(self) -> dict[str, dict[str, Any]]:
        """Leaves out AutoGPTQ's and AutoAWQ's files if the weights are there, and are not in those tools' layout."""
        names = {name for name in QUANT_CONFIG_FILES if (self.folder / name).exists()}
        if not names.isdisjoint(QWEIGHT_CONFIG_FILES):
            single = self.folder / SINGLE_FILE
            tensors = read_headers([single]) if single.exists() else self.weight_map()
            if tensors and not any(name.endswith(".qweight") for name in tensors):
                names.difference_update(QWEIGHT_CONFIG_FILES)
        return {name: read_json(self.folder / name) for name in names}

    def _unsharded_names(self) -> list[str]:
        exporters_name = self.quant_config and self.quant_config.weights_file
        return [SINGLE_FILE, exporters_name] if exporters_name else [SINGLE_FILE]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json accepts a BOM and UTF-16
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


class TensorInfo(NamedTuple):
    path: Path
    dtype: str
    """As safetensors names it, such as "BF16"."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""
    size_bytes: int


def read_headers(files: Iterable[Path]) -> dict[str, TensorInfo]:
    """Describes every tensor in these safetensors files. Refuses a damaged file, or a name that is in two files."""
    tensors: dict[str, TensorInfo] = {}
    for path in files:
        for name, info in _read_tensor_infos(path).items():
            if name in tensors:
                raise SetupError(f"The tensor {short_repr(name, 200)} is in both {tensors[name].path} and {path}.")
            tensors[name] = info
    return tensors


def read_raw_header(file: BinaryIO) -> Any:
    """Returns the JSON header of a newly opened safetensors file, and leaves the file at its first tensor."""
    first_bytes = file.read(HEADER_LENGTH_BYTES)
    if first_bytes == _LFS_POINTER:
        raise SetupError(f"{file.name} is a Git LFS pointer, and not the weights; run `git lfs pull` there.")
    length = int.from_bytes(first_bytes, "little")
    if length > min(os.fstat(file.fileno()).st_size - HEADER_LENGTH_BYTES, _MAX_HEADER_BYTES):
        raise damaged_file_error(file.name, "it has no whole header")
    return json.loads(file.read(length))


def damaged_file_error(path: Path | str, symptom: str) -> SetupError:
    return SetupError(f"{path} is damaged or cut short: {symptom}; fetch it again.")


def _read_tensor_infos(path: Path) -> dict[str, TensorInfo]:
    try:
        with path.open("rb") as file:
            entries, data_start, file_size = read_raw_header(file).items(), file.tell(), path.stat().st_size
        tensors = {name: _parse_entry(path, data_start, entry) for name, entry in entries if name != "__metadata__"}
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise damaged_file_error(path, "its header is not that of a safetensors file") from None
    end = max((info.offset + info.size_bytes for info in tensors.values()), default=data_start)
    if file_size != end:
        raise damaged_file_error(path, f"it has {file_size:,} bytes, and its header describes {end:,}")
    return tensors


def _parse_entry(path: Path, data_start: int, entry: dict[str, Any]) -> TensorInfo:
    dtype, shape, (start, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end - start)):
        raise ValueError(entry)
    if dtype in _ITEM_BYTES and math.prod(shape) * _ITEM_BYTES[dtype] != end - start:  # other types are never read
        raise ValueError(entry)
    return TensorInfo(path, dtype, shape, data_start + start, end - start)
