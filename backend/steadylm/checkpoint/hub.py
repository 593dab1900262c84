"""Opens the served model and its draft model, from a local folder or from the Hugging Face hub."""

import os
import re
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from steadylm.checkpoint.checkpoint import Checkpoint, TensorInfo, read_headers, read_json
from steadylm.checkpoint.gguf import refuse_gguf_files, refuse_gguf_name
from steadylm.checkpoint.module_list import MODULES_FILE, module_configs, module_weights
from steadylm.checkpoint.quantization import QUANT_CONFIG_FILES
from steadylm.config.settings import DEFAULT_REVISION, SETTINGS, Settings
from steadylm.system.errors import SetupError, short_repr

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHT_PATTERNS = ("*.safetensors", "*.gguf", "*/*.gguf")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_NEEDED_WITH_WEIGHTS = ("generation_config.json", *QUANT_CONFIG_FILES)
_NEEDED_FOR_POOLING = (MODULES_FILE, "sentence_*_config.json", "config_sentence_transformers.json")
_NEEDED_WITH_TOKENIZER = ("tokenizer_config.json", "chat_template.jinja")
_PATIENCE = 3
"""How many times `HF_HUB_ETAG_TIMEOUT` the hub gets to answer when the cache cannot stand in for it."""
_COMMIT = re.compile("[0-9a-f]{40}")
_PROGRESS_DELAY_S = 1


def open_checkpoint(model: str, *, weights: bool, revision: str = DEFAULT_REVISION) -> Checkpoint:
    """Opens a folder, or downloads a hub model. An unsupported model is refused before its weights are fetched."""
    folder = find_folder(model, revision=revision)
    refuse_gguf_files(model, _weight_like_files(model, folder))
    checkpoint = Checkpoint.open(folder)
    if not weights:
        return checkpoint
    if not is_folder(model):  # the cache names a snapshot after its commit, and the branch may have moved on already
        find_folder(model, checkpoint.weight_file_names(), folder.name)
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
        _limit_waiting()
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
    refuse_gguf_name(model)
    if model.startswith(("/", ".", "~")) or folder.is_file():
        raise SetupError(f"The model {model} is not a folder; give the folder that holds config.json, or a hub name.")
    return _hub_snapshot(model, large_files, revision)


def short_name(model: str) -> str:
    """Returns a hub name unchanged, or the last component of a folder's path."""
    folder = Path(model).expanduser()
    return Path(os.path.abspath(folder)).name if folder.is_dir() else model


def _weight_like_files(model: str, folder: Path) -> list[str]:
    """Lists a model's safetensors and GGUF files, with those that are only on the hub."""
    on_hub = None if is_folder(model) else _missing_files(model, folder, _WEIGHT_PATTERNS)
    return [*(path.name for pattern in _WEIGHT_PATTERNS for path in folder.glob(pattern)), *(on_hub or ())]


def _hub_snapshot(model: str, large_files: Sequence[str], revision: str) -> Path:
    """Downloads what the cache lacks. If the hub is out of reach, or `HF_HUB_OFFLINE` is set, the cache must do."""
    patterns = [*_SMALL_FILES, *large_files]
    cached = _cached_snapshot(model, revision)
    is_commit = cached and cached.name == revision
    if cached and is_commit and _missing_files(model, cached, [*patterns, *_subfolder_files(cached)]) == []:
        return cached  # a commit never changes
    try:
        commit = _served_commit(model, revision, is_patient=not cached)
    except Exception as error:  # the hub's HTTP client has errors of its own, which differ between its releases
        lacking = _lacking_file(model, cached, large_files) if cached else None
        if cached and not lacking:
            return cached
        raise _fetch_error(model, revision, error, lacking) from None
    try:
        return _download(model, patterns, commit or revision)
    except Exception as error:
        raise _fetch_error(model, revision, error) from None


def _subfolder_files(snapshot: Path) -> list[str]:
    """The patterns to fetch from subfolders. A Dense module's weights are small, and the dry run needs their header."""
    return [_NAMED_TEMPLATES, *module_configs(snapshot), *module_weights(snapshot)]


def _cached_snapshot(model: str, revision: str) -> Path | None:
    """Returns the revision's folder in the cache, whichever files it holds."""
    from huggingface_hub import snapshot_download  # slow to import, and a local folder does not need it

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _missing_files(model: str, snapshot: Path, patterns: Sequence[str]) -> list[str] | None:
    """Returns the commit's files that match a pattern and are not cached, or None if the cache has no list of them."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        names = [file.path for file in get_cached_repo_tree(model, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return None
    return [
        name
        for name in names
        if any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
        and not (snapshot / name).exists()
    ]


def _lacking_file(model: str, snapshot: Path, large_files: Sequence[str]) -> str | None:
    """Names a file without which the cached snapshot cannot be used.

    transformers caches only the files that it reads, so a snapshot need not be complete. Most files are reported by
    their readers if they are absent. Those checked here are optional, so their absence would change answers in silence.
    """
    if large_files and not any((snapshot / name).exists() for name in large_files):
        return "the weights"
    needed = [*_NEEDED_FOR_POOLING, *(_NEEDED_WITH_WEIGHTS if large_files else ())]
    if (snapshot / "tokenizer.json").exists():
        needed += _NEEDED_WITH_TOKENIZER
    return next(iter(_missing_files(model, snapshot, needed) or ()), None)


def _served_commit(model: str, revision: str, is_patient: bool) -> str | None:
    """Returns the commit that `config.json` is served from, or None if the file is absent, as for LoRA.

    `snapshot_download` would ask the hub's API for the commit. A mirror's API can name one whose files it lacks.
    This makes one attempt, and so also shows quickly whether the hub is in reach. Downloads retry for minutes.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    timeout_s = constants.HF_HUB_ETAG_TIMEOUT * (_PATIENCE if is_patient else 1)
    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision), timeout=timeout_s)
    except HfHubHTTPError as error:
        if error.response.status_code == 404 and not isinstance(error, RepositoryNotFoundError):
            return None
        raise
    if _COMMIT.fullmatch(revision):
        return revision
    return Path(hf_hub_download(model, "config.json", revision=revision, tqdm_class=_delayed_tqdm())).parent.name


def _download(model: str, patterns: list[str], revision: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    _limit_waiting()
    progress = _delayed_tqdm()
    snapshot = Path(  # in these patterns `*` matches `/` too, so subfolders are left out here
        snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=progress
        )
    )
    for name in _missing_files(model, snapshot, _subfolder_files(snapshot)) or ():
        hf_hub_download(model, name, revision=snapshot.name, tqdm_class=progress)
    return snapshot


def _limit_waiting() -> None:
    """The hub's client sets no timeout on calls to the hub's API, so a silent hub would hang the start for ever."""
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["request"]
    if _add_timeout not in hooks:
        hooks.append(_add_timeout)


def _add_timeout(request: Any) -> None:
    from huggingface_hub import constants

    default_s, given = constants.HF_HUB_ETAG_TIMEOUT * _PATIENCE, request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or default_s for phase, seconds in given.items()}


def _fetch_error(model: str, revision: str, error: Exception, lacking: str | None = None) -> SetupError:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    first_line = str(cause).strip().partition("\n")[0]
    detail = f"{type(cause).__name__}: {first_line[:200]}".rstrip(".: ")
    is_refusal = isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404)
    also = "" if revision == DEFAULT_REVISION else f", the revision {short_repr(revision)}"
    if isinstance(cause, OfflineModeIsEnabled):
        advice = f"HF_HUB_OFFLINE is set, so unset it, or check the name{also} and HF_HUB_CACHE"
    elif is_refusal or isinstance(cause, HFValidationError):
        advice = f"check the name{also} and, for a gated or private model, HF_TOKEN ({detail})"
    elif isinstance(cause, OSError) and cause.errno:
        advice = f"check that HF_HUB_CACHE is writable and has room ({detail})"
    else:
        advice = f"check the connection, HTTPS_PROXY and HF_ENDPOINT, or raise HF_HUB_ETAG_TIMEOUT ({detail})"
    partial = f", and the cached copy lacks {lacking}" if lacking else ""
    return SetupError(
        f"The model {short_repr(model, 120)} is not a folder and could not be fetched from the Hugging Face hub"
        f"{partial}; {advice}."
    )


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
