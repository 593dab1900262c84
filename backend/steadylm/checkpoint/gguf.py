"""Recognizes a model in llama.cpp's GGUF format, in order to refuse it by name."""

import re
from collections.abc import Collection

from steadylm.system.errors import SetupError, short_repr

_GGUF_NAME = re.compile(r".*(\.gguf|:(UD-)?([IT]?Q\d|B?F16|F32|MXFP4)\w*)", re.IGNORECASE)
"""A file, or a hub name with a quantization type, such as `unsloth/Qwen3-8B-GGUF:Q4_K_M`."""


def refuse_gguf_name(model: str) -> None:
    if _GGUF_NAME.fullmatch(model):
        raise _gguf_error(model)


def refuse_gguf_files(model: str, file_names: Collection[str]) -> None:
    """Refuses a folder or a hub repository whose only weights are GGUF files."""
    suffixes = {name.rpartition(".")[2].lower() for name in file_names}
    if "gguf" in suffixes and "safetensors" not in suffixes:
        raise _gguf_error(model)


def _gguf_error(model: str) -> SetupError:
    return SetupError(
        f"The model {short_repr(model, 200)} is in the GGUF format, which steadylm does not read; serve its original"
        " safetensors checkpoint with --quantization int4, or an AWQ, GPTQ or W4A16 checkpoint of it."
    )
