"""Checks that a checkpoint which is to replace a model's weights goes with the tokenizer that is being served."""

from pathlib import Path

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.file_digests import file_digest
from steadylm.checkpoint.snapshot import TOKENIZER_FILES
from steadylm.system.errors import SetupError
from steadylm.text.tokenizer import ModelTokenizer, load_tokenizer

_SAMPLE = " It's 12345.6 km,\n\n\tsaid Zoë:  你好 🙂 x_y(CamelCase)"
"""Two tokenizers with one vocabulary can still split a text differently, or add different tokens to it."""
_ADVICE = "The tokenizer cannot change while the server runs; start a new server for this checkpoint."


class TokenizerCheck:
    """It compares what the files mean, because each release of transformers writes them differently."""

    def __init__(self, served: ModelTokenizer) -> None:
        self._served = served
        self._accepted_files = _digests(Path(served.settings.model))

    def check(self, checkpoint: Checkpoint) -> None:
        """A checkpoint without tokenizer files passes. So do any files, if the `tokenizer` setting names others."""
        served, settings = self._served, self._served.settings
        listed = {each for each in checkpoint.eos_token_ids() if each in range(served.vocabulary.size)}
        if new_ids := listed - served.eos_token_ids:
            raise SetupError(f"It has the EOS token {min(new_ids)}, which the served model lacks. {_ADVICE}")
        files = _digests(checkpoint.folder)
        if not files or files == self._accepted_files or settings.tokenizer not in (None, settings.model):
            return
        ours, theirs = served.hf_tokenizer, load_tokenizer(checkpoint.folder)
        if theirs.get_vocab() != ours.get_vocab():
            raise SetupError(f"Its vocabulary is not the served model's. {_ADVICE}")
        if theirs.backend_tokenizer.encode(_SAMPLE).ids != ours.backend_tokenizer.encode(_SAMPLE).ids:
            raise SetupError(f"Its tokenizer encodes text differently from the served model's. {_ADVICE}")
        if theirs.chat_template not in (None, ours.chat_template) and not settings.chat_template:
            raise SetupError(f"Its chat template is not the served model's. {_ADVICE}")
        self._accepted_files = files


def _digests(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for pattern in TOKENIZER_FILES for path in folder.glob(pattern)}
