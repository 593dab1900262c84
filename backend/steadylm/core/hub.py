"""From a model's name to its files."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadylm.core.checkpoint import SINGLE_FILE, Checkpoint
from steadylm.core.errors import SetupError, quoted
from steadylm.core.headers import Stored, read_headers

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_QUIET_S = 1


def open_checkpoint(model: str, *, weights: bool) -> Checkpoint:
    """Open a folder, or download a hub model. One that we cannot serve is refused before its weights are fetched."""
    checkpoint = Checkpoint.open(find_folder(model))
    if not weights:
        return checkpoint
    checkpoint = Checkpoint.open(find_folder(model, [SINGLE_FILE, *set(checkpoint.index().values())]))
    read_headers(checkpoint.weight_files())  # so that damage is told before any process is started
    return checkpoint


def is_yet_to_fetch(model: str) -> bool:
    """Whether it is a hub model whose weights are not all in the cache."""
    if Path(model).expanduser().is_dir():
        return False
    checkpoint = open_checkpoint(model, weights=False)
    try:
        checkpoint.weight_files()
    except SetupError:
        return True
    return False


def remote_headers(model: str) -> dict[str, Stored]:
    """What a hub model's files hold, from their first bytes. Empty if the hub does not tell."""
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model).files_metadata
    except Exception:  # of the client, its transport or its parser; fetching will name the cause
        return {}
    return {
        name: Stored(Path(file), tensor.dtype, tuple(tensor.shape), 0, tensor.data_offsets[1] - tensor.data_offsets[0])
        for file, header in files.items()
        for name, tensor in header.tensors.items()
    }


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
        commit = _served_commit(model)
        folder = snapshot_download(
            model, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_late_bar()
        )
        return Path(folder)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise SetupError(
            f"The model {quoted(model, 120)} is not a folder and could not be fetched from the Hugging Face hub;"
            f" check the name, the connection and, for a gated model, HF_TOKEN ({cause})."
        ) from None


def _served_commit(model: str) -> str | None:
    """The commit that `config.json` is served from. None when offline, or without that file, as for a LoRA adapter.

    `snapshot_download` would ask the hub's API for the commit. A mirror's API can name one whose files it lacks.
    """
    from huggingface_hub import file_exists, hf_hub_download

    try:
        if file_exists(model, "config.json"):  # fails at once without a connection, where a download would retry
            return Path(hf_hub_download(model, "config.json", tqdm_class=_late_bar())).parent.name
    except Exception:  # `snapshot_download` then uses the cache, or names the cause
        pass
    return None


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
