"""All that the settings and the model's files say about its text."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from steadylm.core.errors import SetupError, quoted
from steadylm.core.hub import find_folder, open_checkpoint
from steadylm.core.settings import Settings
from steadylm.text.guides.lexicon import Lexicon
from steadylm.text.templates import check_template
from steadylm.text.tools.detect import detect_reasoning, detect_tool_format
from steadylm.text.vocabulary import Vocabulary, load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Language:
    tokenizer: "PreTrainedTokenizerFast"
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    tool_format: str
    reasons: bool
    """Whether answers may begin with thoughts, in `<think>` tags."""

    @classmethod
    def load(cls, settings: Settings) -> "Language":
        checkpoint = open_checkpoint(settings.model, weights=False)
        tokenizer = load_tokenizer(find_folder(settings.tokenizer) if settings.tokenizer else checkpoint.folder)
        if settings.chat_template:
            tokenizer.chat_template = _read_template(settings.chat_template)
        size, template = checkpoint.size("vocab_size"), tokenizer.chat_template or ""
        source = "\n".join(template.values()) if isinstance(template, dict) else template
        end_tokens = checkpoint.end_tokens() | ({tokenizer.eos_token_id} - {None})
        return cls(
            tokenizer,
            Vocabulary(tokenizer, size),
            frozenset(token for token in end_tokens if 0 <= token < size),
            detect_tool_format(source) if settings.tool_parser == "auto" else settings.tool_parser,
            detect_reasoning(source) if settings.reasoning_parser == "auto" else settings.reasoning_parser == "think",
        )

    def lexicon(self) -> Lexicon | None:
        """None if there is no token with which a guided output could end."""
        backend = self.tokenizer.backend_tokenizer
        size = max(self.vocabulary.size, backend.get_vocab_size())
        return Lexicon(backend.to_str(), size, tuple(sorted(self.end_tokens))) if self.end_tokens else None


def _read_template(setting: str) -> str:
    source = setting
    if os.path.exists(path := os.path.expanduser(setting)) or not ("{{" in setting or "{%" in setting):
        try:
            data = Path(path).read_bytes()
            source = data.decode(json.detect_encoding(data))  # a BOM and UTF-16; Jinja itself copes with CRLF
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise SetupError(f"The chat_template file {quoted(setting, 200)} cannot be read: {cause}.") from None
    check_template(source)
    return source
