"""Parses a checkpoint's quantization config, and refuses the schemes that steadylm cannot serve.

The config's lists of targets and exclusions are not used. Each matrix's own tensors show whether and how it is
quantized, and the loader refuses any tensor that is left unread.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steadylm.system.errors import SetupError, short_repr

BlockSize = tuple[int, int]
"""How many outputs and inputs share one FP8 scale."""

_MODELOPT_FILE, _GPTQ_FILE, _AWQ_FILE = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
QWEIGHT_CONFIG_FILES = (_GPTQ_FILE, _AWQ_FILE)
QUANT_CONFIG_FILES = (_MODELOPT_FILE, *QWEIGHT_CONFIG_FILES)
"""Older exports of ModelOpt, AutoGPTQ and AutoAWQ have one of these instead of a section in config.json."""

NVFP4_GROUP_SIZE = 16
_INT4_GROUP_UNIT = 32
_WHOLE_ROW = -1
_MODELOPT_BLOCK_SIZES: dict[str, BlockSize | None] = {
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": None,
    "FP8_PB_WO": (128, 128),
    "FP8_BLOCK_SCALES": (128, 128),
    "NVFP4": None,
    "W4A16_NVFP4": None,
}
_FLOAT_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")
_COMPRESSED_TENSORS_FORMATS = {
    "float8": _FLOAT_FORMATS,
    "float4": _FLOAT_FORMATS,
    "int8": ("int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    "int4": ("pack-quantized", "mixed-precision"),
}
"""For each type of weight, the values of compressed-tensors' `format` that are read."""


@dataclass(frozen=True)
class IntegerScheme:
    layout: str
    """One of "awq", "gptq", "gptq_v2" and "compressed-tensors"."""
    bits: int
    group_size: int | None = None
    """None if a whole row is one group."""
    needs_zero_points: bool = False
    """Whether compressed-tensors' optional zero points must be there. AWQ and GPTQ always store theirs."""
    needs_group_indices: bool = False
    """Whether the config declares activation order. Group indices that are stored are used either way."""


_Scheme = BlockSize | IntegerScheme | None
"""What a reader must know of one scheme. It is None for NVFP4, MXFP4, and for FP8 without blocks."""


@dataclass(frozen=True)
class QuantConfig:
    fp8_block_sizes: tuple[BlockSize, ...] = ()
    """An FP8 matrix may have scales for blocks of these sizes. Per-tensor and per-channel scales are always allowed."""
    integer_schemes: tuple[IntegerScheme, ...] = ()
    """An integer matrix has one of these."""
    weights_file: str | None = None
    """The name that AutoGPTQ gives the weights, in place of model.safetensors."""

    def schemes_of(self, *layouts: str) -> list[IntegerScheme]:
        return [scheme for scheme in self.integer_schemes if scheme.layout in layouts]


def parse_quant_config(config: dict[str, Any], files: Mapping[str, dict[str, Any]] | None) -> QuantConfig | None:
    """`files` has the contents of those of `QUANT_CONFIG_FILES` that exist."""
    files = files or {}
    modelopt = files.get(_MODELOPT_FILE)
    try:
        section = _merge_files(config.get("quantization_config") or config.get("compression_config") or {}, files)
        if not section and not modelopt:
            return None
        schemes = _parse_modelopt(modelopt) if modelopt else []
        schemes += _parse_section(section, has_modelopt_file=bool(modelopt)) if section else []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise SetupError(f"The model's quantization config is malformed: {cause}.") from None
    return QuantConfig(
        tuple(scheme for scheme in dict.fromkeys(schemes) if isinstance(scheme, tuple)),
        tuple(scheme for scheme in dict.fromkeys(schemes) if isinstance(scheme, IntegerScheme)),
        _autogptq_weights_file(section) if section.get("quant_method") == "gptq" else None,
    )


def _merge_files(section: dict[str, Any], files: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Adds what AutoGPTQ's or AutoAWQ's own file says to the section of config.json, which may be empty.

    Other tools use these file names too. So a file counts only if it has the key for the number of bits.
    """
    for name, method, bits_key in ((_GPTQ_FILE, "gptq", "bits"), (_AWQ_FILE, "awq", "w_bit")):
        stored = {"quant_method": method} | files.get(name, {})
        if bits_key in stored and (not section or section.get("quant_method") == stored["quant_method"]):
            merged = stored | section
            if stored.get("checkpoint_format") not in (None, merged.get("checkpoint_format")):
                raise ValueError(f"config.json and {name} differ in checkpoint_format")
            return merged
    return section


def _parse_section(section: dict[str, Any], has_modelopt_file: bool) -> list[_Scheme]:
    match section.get("quant_method"):
        case "fp8":
            if (format_name := section.get("fmt", "e4m3")) != "e4m3":
                raise _unsupported(f"FP8 in the format {short_repr(format_name)}")
            return [_block_size(*size) if (size := section.get("weight_block_size")) else None]
        case "mxfp4":
            return [None]
        case "modelopt":
            return [] if has_modelopt_file else _parse_modelopt(section)
        case "compressed-tensors":
            return _parse_compressed_tensors(section)
        case "awq":
            return _parse_awq(section)
        case "gptq":
            return _parse_gptq(section)
        case None if "quant_algo" in section:
            return _parse_modelopt(section)
        case None if section.get("load_in_4bit") or section.get("load_in_8bit"):
            raise _unsupported("'bitsandbytes'")
        case None:
            raise _unsupported(f"a method that its config does not name, {short_repr(section, 100)}")
        case method:
            raise _unsupported(short_repr(method))


def _parse_modelopt(config: dict[str, Any]) -> list[_Scheme]:
    section = config.get("quantization", config)
    layers = section["quantized_layers"].values() if section["quant_algo"] == "MIXED_PRECISION" else [section]
    blocks: list[_Scheme] = []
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


def _parse_awq(section: dict[str, Any]) -> list[_Scheme]:
    for key in ("version", "format", "checkpoint_format"):  # AutoAWQ's name for the layout, and GPTQModel's two
        if (version := str(section.get(key) or "gemm").lower()) != "gemm":
            raise _unsupported(f"AWQ in the {key} {short_repr(version)} rather than 'gemm'")
    if section.get("backend") == "llm-awq":
        raise _unsupported("AWQ for the backend 'llm-awq'")
    older_keys = {"bits": section.get("w_bit", 4), "group_size": section.get("q_group_size", 128)}
    return _int4_schemes("AWQ", "awq", older_keys | section)


def _parse_gptq(section: dict[str, Any]) -> list[_Scheme]:
    layout = section.get("checkpoint_format") or section.get("format") or "gptq"
    layout = "marlin" if section.get("is_marlin_format") else str(layout).lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported(f"GPTQ in the checkpoint format {short_repr(layout)} rather than 'gptq' or 'gptq_v2'")
    return _int4_schemes("GPTQ", layout, {"group_size": _WHOLE_ROW} | section)


def _int4_schemes(method: str, layout: str, section: dict[str, Any]) -> list[_Scheme]:
    """Returns the section's scheme, and those that GPTQModel's `dynamic` gives to some modules."""
    schemes: list[_Scheme] = []
    overrides: dict[str, Any] = section.get("dynamic") or {}
    for override in (None, *overrides.values()):
        options = section | (override or {})
        if options["bits"] != 4:
            raise _unsupported(f"{method} of {short_repr(options['bits'])} bits rather than 4")
        if (pack_dtype := options.get("pack_dtype") or "int32") != "int32":
            raise _unsupported(f"{method} packed into {short_repr(pack_dtype)} rather than 'int32'")
        for key in ("rotation", "adapter"):
            if options.get(key):
                raise _unsupported(f"{method} with the {key} {short_repr(options[key])}")
        group_size = _int4_group_size(method, options["group_size"])
        schemes.append(IntegerScheme(layout, 4, group_size, needs_group_indices=bool(options.get("desc_act"))))
    return schemes


def _int4_group_size(method: str, size: Any) -> int | None:
    if size == _WHOLE_ROW:
        return None
    if not isinstance(size, int) or size < 1 or size % _INT4_GROUP_UNIT:
        raise _unsupported(f"{method} in groups of {short_repr(size)} rather than a multiple of {_INT4_GROUP_UNIT}")
    return size


def _autogptq_weights_file(section: dict[str, Any]) -> str | None:
    name = str(section.get("model_file_base_name") or f"gptq_model-4bit-{section.get('group_size', _WHOLE_ROW)}g")
    return f"{name}.safetensors" if re.fullmatch(r"[\w.-]{1,200}", name, re.ASCII) else None


def _parse_compressed_tensors(section: dict[str, Any]) -> list[_Scheme]:
    if (sparsity := (section.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors' sparsity {short_repr(sparsity)}")
    if section.get("transform_config"):
        raise _unsupported("compressed-tensors' transforms (transform_config)")
    groups = (group for group in (section.get("config_groups") or {}).values() if group.get("weights"))
    return [_parse_config_group(group["weights"], group.get("format") or section["format"]) for group in groups]


def _parse_config_group(weights: dict[str, Any], format_name: str) -> _Scheme:
    dtype, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
    symmetric = bool(weights.get("symmetric", True))
    is_reordered = weights.get("actorder") in ("group", "dynamic", True)  # `weight` leaves the groups in place
    if format_name in _COMPRESSED_TENSORS_FORMATS.get(dtype, ()) and (symmetric or dtype == "int4"):
        match dtype, strategy:
            case "float8", "tensor" | "channel":
                return None
            case "float8", "block":
                return _block_size(*weights["block_structure"])
            case "float8", "group" if not is_reordered:
                return _block_size(1, weights["group_size"])
            case "float4", "tensor_group" if weights["group_size"] == NVFP4_GROUP_SIZE:
                return None
            case "int8", "tensor" | "channel":
                return IntegerScheme("compressed-tensors", 8)
            case "int4", "group" | "channel":
                size = _int4_group_size("compressed-tensors", weights["group_size"]) if strategy == "group" else None
                return IntegerScheme("compressed-tensors", 4, size, not symmetric, is_reordered)
    scheme = f"{'' if symmetric else 'asymmetric '}{short_repr(dtype)} by {short_repr(strategy)}"
    raise _unsupported(f"compressed-tensors' {short_repr(format_name)}, of {scheme}")


def _block_size(*sizes: Any) -> BlockSize:
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"a block must be two positive numbers, not {short_repr(list(sizes))}")
    return sizes[0], sizes[1]


def _unsupported(scheme: str) -> SetupError:
    return SetupError(
        f"The model is quantized with {scheme}; use a 4-bit AWQ or GPTQ checkpoint, or a W4A16, W8A8, FP8, NVFP4 or"
        " unquantized one. MXFP4 is read only in gpt-oss's own layout."
    )
