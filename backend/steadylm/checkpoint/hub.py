"""Opens the served model and its draft model, from a local folder or from the Hugging Face hub."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadylm.checkpoint.checkpoint import SINGLE_FILE, Checkpoint, TensorInfo, read_headers, read_json
from steadylm.config.settings import DEFAULT_REVISION, SETTINGS, Settings
from steadylm.system.errors import SetupError, short_repr

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_COMMIT = re.compile("[0-9a-f]{40}")
_PROGRESS_DELAY_S = 1


def open_checkpoint(model: str, *, weights: bool, revision: str = DEFAULT_REVISION) -> Checkpoint:
    """Opens a folder, or downloads a hub model. An unsupported model is refused before its weights are fetched."""
    checkpoint = Checkpoint.open(find_folder(model, revision=revision))
    if not weights:
        return checkpoint
    if not is_folder(model):  # the cache names a snapshot after its commit, and the branch may have moved on already
        find_folder(model, [SINGLE_FILE, *set(checkpoint.weight_map().values())], checkpoint.folder.name)
    read_headers(checkpoint.weight_files())  # reports a damaged file before any process is started
    return checkpoint


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def needs_download(model: str, revision: str = DEFAULT_REVISION) -> bool:
    """Whether `model` is a hub model whose weights are not all in the cache."""
    if is_folder(model):
        return False
    checkpoint = open_checkpoint(model, weights=False, revision=revision)
    try:
        checkpoint.weight_files()
    except SetupError:
        return True
    return False


def fetch_remote_headers(model: str, revision: str = DEFAULT_REVISION) -> dict[str, TensorInfo]:
    """Describes a hub model's tensors without downloading them. Returns nothing if the hub does not answer."""
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model, revision=revision).files_metadata
    except Exception:  # the client raises many types, and a later download will report the cause
        return {}
    return {
        name: TensorInfo(Path(file), info.dtype, tuple(info.shape), 0, info.data_offsets[1] - info.data_offsets[0])
        for file, header in files.items()
        for name, info in header.tensors.items()
    }


def find_folder(model: str, large_files: Sequence[str] = (), revision: str = DEFAULT_REVISION) -> Path:
    """Returns a model's local folder. For a hub name, this downloads the configs, the tokenizer and `large_files`."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision != DEFAULT_REVISION:
            raise SetupError(
                f"revision {short_repr(revision)} is for a hub name, and {model} is a folder; leave revision out."
            )
        return folder.absolute()
    if model.startswith(("/", ".", "~")) or folder.is_file():
        raise SetupError(f"The model {model} is not a folder; give the folder that holds config.json, or a hub name.")
    return _download(model, [*_SMALL_FILES, *large_files], revision)


def short_name(model: str) -> str:
    """Returns a hub name unchanged, or the last component of a folder's path."""
    folder = Path(model).expanduser()
    return Path(os.path.abspath(folder)).name if folder.is_dir() else model


def _download(model: str, patterns: list[str], revision: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a local folder does not need it

    try:
        commit = revision if _COMMIT.fullmatch(revision) else _served_commit(model, revision) or revision
        folder = snapshot_download(
            model, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_delayed_tqdm()
        )
        return Path(folder)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        also = "" if revision == DEFAULT_REVISION else f" the revision {short_repr(revision)},"
        raise SetupError(
            f"The model {short_repr(model, 120)} is not a folder and could not be fetched from the Hugging Face hub;"
            f" check the name,{also} the connection and, for a gated model, HF_TOKEN ({cause})."
        ) from None


def _served_commit(model: str, revision: str) -> str | None:
    """Returns the commit that `config.json` is served from, or None if offline or the file is absent, as for LoRA.

    `snapshot_download` would ask the hub's API for the commit. A mirror's API can name one whose files it lacks.
    """
    from huggingface_hub import file_exists, hf_hub_download

    try:
        if file_exists(model, "config.json", revision=revision):  # offline, it fails at once, and a download retries
            config = hf_hub_download(model, "config.json", revision=revision, tqdm_class=_delayed_tqdm())
            return Path(config).parent.name
    except Exception:  # `snapshot_download` then uses the cache, or names the cause
        pass
    return None


def _delayed_tqdm() -> Any:
    """Returns a progress bar class that draws only on a terminal, and only after a delay. A cache hit shows nothing."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class DelayedTqdm(tqdm):
        def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
            self._shown_from_s = time.monotonic() + _PROGRESS_DELAY_S
            kwargs |= {"disable": disable or None, "delay": _PROGRESS_DELAY_S}
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **kwargs: Any) -> Any:
            return time.monotonic() >= self._shown_from_s and super().display(*args, **kwargs)

    return DelayedTqdm


def absolute_if_exists(name: str) -> str:
    """Makes a local path absolute, and leaves a hub name as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def open_draft(target: Checkpoint, settings: Settings, *, weights: bool = True) -> Checkpoint | None:
    """Opens the draft model, if there is one. Its vocabulary is checked before its weights are fetched."""
    if settings.speculative_decoding_type != "DraftTarget":
        return None
    assert settings.speculative_model
    try:
        draft = open_checkpoint(settings.speculative_model, weights=False)
        _check_vocabulary(draft, target)
        if weights:
            draft = open_checkpoint(settings.speculative_model, weights=True)
    except SetupError as error:
        raise draft_error(error) from None
    return draft


def draft_error(error: SetupError) -> SetupError:
    return SetupError(f"{SETTINGS['speculative_model'].key} cannot be used. {error}")


def _check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Compares sizes only if a tokenizer is missing, as Gemma 3's and Qwen's models pad one vocabulary differently."""
    advice = "choose a draft model with the same tokenizer, or decoding_type NGram."
    size, target_size = draft.size("vocab_size"), target.size("vocab_size")
    vocab, target_vocab = _base_vocab(draft), _base_vocab(target)
    if vocab and target_vocab:
        if vocab != target_vocab:
            raise SetupError(f"Its vocabulary in tokenizer.json is not the served model's; {advice}")
    elif size != target_size:
        raise SetupError(f"Its vocabulary has {size:,} tokens, and the served model's has {target_size:,}; {advice}")


def _base_vocab(checkpoint: Checkpoint) -> Any:
    """Returns the vocabulary without its added tokens, which the models of one family often name differently."""
    path = checkpoint.folder / "tokenizer.json"
    model = read_json(path).get("model") if path.exists() else None
    return model.get("vocab") if isinstance(model, dict) else None
