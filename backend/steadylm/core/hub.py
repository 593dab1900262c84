"""From a model's name to its files."""

from pathlib import Path

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError, quoted

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHTS = ["model*.safetensors"]


def open_checkpoint(model: str, *, weights: bool) -> Checkpoint:
    """Open a folder, or download a hub model. One that we cannot serve is refused before its weights are fetched."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint.open(folder.absolute())
    if model.startswith(("/", ".", "~")) or folder.is_file():
        raise SetupError(f"The model {model} is not a folder; give the folder that holds config.json, or a hub name.")
    checkpoint = Checkpoint.open(_download(model, _SMALL_FILES))
    return Checkpoint.open(_download(model, _SMALL_FILES + _WEIGHTS)) if weights else checkpoint


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # only hub names need it

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise SetupError(
            f"The model {quoted(model, 120)} is not a folder and could not be fetched from the Hugging Face hub;"
            f" check the name, the connection and, for a gated model, HF_TOKEN ({cause})."
        ) from None
