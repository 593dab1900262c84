"""Parses a checkpoint's quantization config, and refuses the schemes that steadylm cannot serve.

The config's lists of targets and exclusions are not used. Each matrix's own tensors show whether and how it is
quantized, and the loader refuses any tensor that is left unread.
"""

from dataclasses import dataclass
from typing import Any

from steadylm.system.errors import SetupError, short_repr

BlockSize = tuple[int, int]
"""How many outputs and inputs share one FP8 scale. The parsers return None for a scheme that has no such blocks."""

NVFP4_GROUP_SIZE = 16
_MODELOPT_BLOCK_SIZES: dict[str, BlockSize | None] = {
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "FP8_PB_WO": (128, 128),
    "FP8_BLOCK_SCALES": (128, 128),
    "NVFP4": None,
    "W4A16_NVFP4": None,
}
_COMPRESSED_TENSORS_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")


@dataclass(frozen=True)
class QuantConfig:
    fp8_block_sizes: tuple[BlockSize, ...] = ()
    """An FP8 matrix may have scales for blocks of these sizes. Per-tensor and per-channel scales are always allowed."""


def parse_quant_config(config: dict[str, Any], modelopt: dict[str, Any] | None) -> QuantConfig | None:
    """`modelopt` is hf_quant_config.json, which older ModelOpt exports have instead of a section in config.json."""
    section = config.get("quantization_config") or config.get("compression_config")
    if not section and not modelopt:
        return None
    try:
        blocks = _parse_modelopt(modelopt) if modelopt else []
        blocks += _parse_section(section, has_modelopt_file=bool(modelopt)) if section else []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise SetupError(f"The model's quantization config is malformed: {cause}.") from None
    return QuantConfig(tuple(dict.fromkeys(block for block in blocks if block)))


def _parse_section(section: dict[str, Any], has_modelopt_file: bool) -> list[BlockSize | None]:
    match section.get("quant_method"):
        case "fp8":
            if (format_name := section.get("fmt", "e4m3")) != "e4m3":
                raise _unsupported(f"FP8 in the format {short_repr(format_name)}")
            return [_block_size(*size) if (size := section.get("weight_block_size")) else None]
        case "modelopt":
            return [] if has_modelopt_file else _parse_modelopt(section)
        case "compressed-tensors":
            return _parse_compressed_tensors(section)
        case None if "quant_algo" in section:
            return _parse_modelopt(section)
        case None if section.get("load_in_4bit") or section.get("load_in_8bit"):
            raise _unsupported("'bitsandbytes'")
        case None:
            raise _unsupported(f"a method that its config does not name, {short_repr(section, 100)}")
        case method:
            raise _unsupported(short_repr(method))


def _parse_modelopt(config: dict[str, Any]) -> list[BlockSize | None]:
    section = config.get("quantization", config)
    layers = section["quantized_layers"].values() if section["quant_algo"] == "MIXED_PRECISION" else [section]
    blocks = []
    for layer in layers:
        if layer["quant_algo"] is None:  # only the KV cache is quantized
            continue
        algorithm, group_size = str(layer["quant_algo"]).upper(), layer.get("group_size") or NVFP4_GROUP_SIZE
        if algorithm not in _MODELOPT_BLOCK_SIZES:
            raise _unsupported(f"ModelOpt's {short_repr(algorithm)}")
        if algorithm.endswith("NVFP4") and group_size != NVFP4_GROUP_SIZE:
            raise _unsupported(f"NVFP4 in groups of {short_repr(group_size)}")
        blocks.append(_MODELOPT_BLOCK_SIZES[algorithm])
    return blocks


def _parse_compressed_tensors(section: dict[str, Any]) -> list[BlockSize | None]:
    if (sparsity := (section.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors' sparsity {short_repr(sparsity)}")
    if section.get("transform_config"):
        raise _unsupported("compressed-tensors' transforms (transform_config)")
    groups = (group for group in (section.get("config_groups") or {}).values() if group.get("weights"))
    return [_parse_config_group(group["weights"], group.get("format") or section["format"]) for group in groups]


def _parse_config_group(weights: dict[str, Any], format_name: str) -> BlockSize | None:
    dtype, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
    symmetric = weights.get("symmetric", True)
    if format_name in _COMPRESSED_TENSORS_FORMATS and symmetric:
        match dtype, strategy:
            case "float8", "tensor" | "channel":
                return None
            case "float8", "block":
                return _block_size(*weights["block_structure"])
            case "float8", "group" if weights.get("actorder") not in ("group", "dynamic", True):
                return _block_size(1, weights["group_size"])
            case "float4", "tensor_group" if weights["group_size"] == NVFP4_GROUP_SIZE:
                return None
    scheme = f"{'' if symmetric else 'asymmetric '}{short_repr(dtype)} by {short_repr(strategy)}"
    raise _unsupported(f"compressed-tensors' {short_repr(format_name)}, of {scheme}")


def _block_size(*sizes: Any) -> BlockSize:
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"a block must be two positive numbers, not {short_repr(list(sizes))}")
    return sizes[0], sizes[1]


def _unsupported(scheme: str) -> SetupError:
    return SetupError(f"The model is quantized with {scheme}; use an FP8, NVFP4 or unquantized checkpoint.")
