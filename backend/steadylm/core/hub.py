"""From a model's name to its files."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError, quoted

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHTS = ["model*.safetensors"]
_QUIET_S = 1


def open_checkpoint(model: str, *, weights: bool) -> Checkpoint:
    """Open a folder, or download a hub model. One that we cannot serve is refused before its weights are fetched."""
    checkpoint = Checkpoint.open(find_folder(model))
    return Checkpoint.open(find_folder(model, _WEIGHTS)) if weights else checkpoint


def find_folder(model: str, large_files: Sequence[str] = ()) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if model.startswith(("/", ".", "~")) or folder.is_file():
        raise SetupError(f"The model {model} is not a folder; give the folder that holds config.json, or a hub name.")
    return _download(model, [*_SMALL_FILES, *large_files])


def short_name(model: str) -> str:
    """A hub name whole, or a folder's name without the path to it."""
    folder = Path(model).expanduser()
    return Path(os.path.abspath(folder)).name if folder.is_dir() else model


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # only hub names need it

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_late_bar()))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise SetupError(
            f"The model {quoted(model, 120)} is not a folder and could not be fetched from the Hugging Face hub;"
            f" check the name, the connection and, for a gated model, HF_TOKEN ({cause})."
        ) from None


def _late_bar() -> Any:
    """A progress bar that shows only on a terminal, and only once there has been a wait."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class LateBar(tqdm):
        def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
            self._shown_from_s = time.monotonic() + _QUIET_S
            kwargs |= {"disable": disable or None, "delay": _QUIET_S}
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **kwargs: Any) -> Any:
            return time.monotonic() >= self._shown_from_s and super().display(*args, **kwargs)

    return LateBar


def absolute_if_there(name: str) -> str:
    """For a setting that may be a path, so that it means the same from any directory."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name
