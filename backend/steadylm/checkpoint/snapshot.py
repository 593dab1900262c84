"""Private copies of checkpoints, for a server whose weights can be replaced.

A trainer overwrites and deletes its checkpoints. An engine that restarts must still find the weights that its requests
began with, so it loads them from a copy.
"""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from steadylm.checkpoint.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint, read_headers
from steadylm.checkpoint.quantization import QUANT_CONFIG_FILES
from steadylm.system.errors import SetupError, short_repr

IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
CONFIG_FILES = ("config.json", "generation_config.json", *QUANT_CONFIG_FILES, *IMAGE_PROCESSOR_FILES)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)

_FICLONE = 0x40049409
_CHUNK_BYTES = 2**22
_EXPONENT_MASKS: dict[str, np.unsignedinteger[Any]] = {
    "BF16": np.uint16(0x7F80),
    "F16": np.uint16(0x7C00),
    "F32": np.uint32(0x7F800000),
}
"""A float is NaN or infinite if all of these bits are set."""

OpenFile = Callable[[Path], BinaryIO]


def copy_checkpoint(source: Path, copy: Path, open_file: OpenFile = lambda path: path.open("rb")) -> None:
    """Copies the configs, the tokenizer and the weights into the empty folder `copy`. Raises SetupError."""
    stamps: dict[Path, tuple[int, int, int]] = {}

    def copy_files(*paths: Path) -> None:
        for path in paths:
            target = copy / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            with open_file(path) as original, target.open("wb") as file:
                stamps[path] = _stamp(os.fstat(original.fileno()))
                _copy_contents(original, file)

    try:
        for pattern in (*CONFIG_FILES, *TOKENIZER_FILES, INDEX_FILE, SINGLE_FILE):
            copy_files(*source.glob(pattern))
        if not (copy / SINGLE_FILE).exists():
            copy_files(*filter(Path.exists, (source / name for name in Checkpoint.open(copy).weight_file_names())))
        for path, stamp in stamps.items():
            if _stamp(path.stat()) != stamp:
                raise SetupError(f"{path} was written to while it was being copied; try again once it is complete.")
        read_headers(Checkpoint.open(copy).weight_files())
    except OSError as error:
        raise copy_error(source, error) from None
    except SetupError as error:
        raise SetupError(str(error).replace(str(copy), str(source))) from None


def copy_error(source: Path, error: OSError) -> SetupError:
    return SetupError(f"{source} cannot be copied ({error}); check that it can be read, and that TMPDIR has room.")


def check_finite(checkpoint: Checkpoint) -> None:
    for name, info in read_headers(checkpoint.weight_files()).items():
        if (mask := _EXPONENT_MASKS.get(info.dtype)) is None:
            continue
        with info.path.open("rb") as file:
            file.seek(info.offset)
            for start in range(0, info.size_bytes, _CHUNK_BYTES):
                bits = np.frombuffer(file.read(min(_CHUNK_BYTES, info.size_bytes - start)), mask.dtype)
                if (bits & mask).max() == mask:
                    shown = short_repr(name, 160)
                    raise SetupError(f"The tensor {shown} holds NaN or infinity, as when training diverges.")


def _copy_contents(original: BinaryIO, copy: BinaryIO) -> None:
    """A file system such as XFS or Btrfs can share the blocks, which takes no time and no room."""
    try:
        fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfileobj(original, copy, _CHUNK_BYTES)


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
