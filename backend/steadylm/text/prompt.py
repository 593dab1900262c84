"""The text fields of a request, as tokens."""

import bisect
from functools import cached_property
from typing import TYPE_CHECKING

from steadylm.core.errors import RequestError
from steadylm.core.request import MAX_WORD_TOKENS, Prompting, Tokenized, Words, unpadded
from steadylm.text.chat import ChatTemplate, Rendered
from steadylm.text.language import Language

if TYPE_CHECKING:
    from tokenizers import Encoding

_SOURCES = ("text_input", "messages", "input_ids")
_GOES_WITH = {"input_lengths": "input_ids"} | dict.fromkeys(
    ("add_generation_prompt", "tools", "chat_template_kwargs", "chat_template"), "messages"
)


class PromptEncoder:
    """Safe to use from several threads."""

    def __init__(self, language: Language, add_special_tokens: bool = True) -> None:
        self._backend, self._vocabulary = language.tokenizer.backend_tokenizer, language.vocabulary
        self._template = ChatTemplate(language.tokenizer, language.vocabulary, language.tool_format)
        self._added_ids = frozenset(language.vocabulary.added.values())
        self._add_special_tokens = add_special_tokens

    def encode(self, prompting: Prompting) -> Tokenized:
        given = [name for name in _SOURCES if getattr(prompting, name) is not None]
        if len(given) != 1:
            raise RequestError(
                f"send exactly one of {', '.join(_SOURCES)}; this request has {' and '.join(given) or 'none'}"
            )
        for name, source in _GOES_WITH.items():
            if getattr(prompting, name) is not None and given[0] != source:
                raise RequestError(f"{name} goes with {source} only")
        if prompting.add_special_tokens and prompting.input_ids is not None:
            raise RequestError("add_special_tokens cannot be true with input_ids, which are taken as they are")
        prompt_ids = self._prompt_ids(prompting) if getattr(prompting, given[0]) else ()
        if not prompt_ids:
            raise RequestError(f"{given[0]} is empty; a prompt needs at least 1 token")
        prompt_ids = prompt_ids[-(prompting.truncate_prompt_tokens or 0) :]
        return Tokenized(prompt_ids, len(prompt_ids), self._bad_words(prompting), self._bias(prompting), given[0])

    def _prompt_ids(self, prompting: Prompting) -> tuple[int, ...]:
        if prompting.input_ids is not None:
            return unpadded(prompting.input_ids, prompting.input_lengths)
        if prompting.messages is not None:
            return self._encode_chat(self._template.render(prompting), bool(prompting.add_special_tokens))
        special = self._add_special_tokens if prompting.add_special_tokens is None else prompting.add_special_tokens
        return tuple(self._encode(prompting.text_input or "", special).ids)

    def _encode(self, text: str, add_special_tokens: bool = False) -> "Encoding":
        encodings: list[Encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return encodings[0]  # the batch form is the one that releases the GIL

    def _encode_chat(self, chat: Rendered, add_special_tokens: bool) -> tuple[int, ...]:
        encoding = self._encode(chat.text, add_special_tokens)
        if not chat.literals:
            return tuple(encoding.ids)
        token_ids: list[int] = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            nearest = bisect.bisect_right(chat.literals, start, key=lambda literal: literal.stop)
            literal = nearest < len(chat.literals) and chat.literals[nearest].start < end
            token_ids += self._spell(chat.text[start:end]) if literal and token_id in self._added_ids else [token_id]
        return tuple(token_ids)

    @cached_property
    def _plain_tokens(self) -> dict[bytes, int]:
        plain = (token_id for token_id in range(self._vocabulary.size) if token_id not in self._added_ids)
        return {self._vocabulary.piece(token_id): token_id for token_id in plain}

    def _spell(self, text: str) -> list[int]:
        """Ordinary tokens for a marker's characters, longest first. A byte with no token is dropped, as elsewhere."""
        data, token_ids = text.encode(), []
        while data:
            length = next((n for n in range(len(data), 0, -1) if data[:n] in self._plain_tokens), 0)
            token_ids += [self._plain_tokens[data[:length]]] if length else []
            data = data[max(length, 1) :]
        return token_ids

    def _bad_words(self, prompting: Prompting) -> Words:
        words = {spelling for word in prompting.bad_words if word for spelling in (word, " " + word.lstrip(" "))}
        encoded = {tuple(self._encode(word).ids) for word in words} - {()}
        if (count := sum(map(len, encoded))) > MAX_WORD_TOKENS:
            raise RequestError(f"bad_words come to {count} tokens; the limit is {MAX_WORD_TOKENS}")
        return tuple(sorted(encoded))

    def _bias(self, prompting: Prompting) -> tuple[float, ...]:
        words, weights = prompting.embedding_bias_words, prompting.embedding_bias_weights
        if len(words) != len(weights):
            raise RequestError(
                f"embedding_bias_words has {len(words)} items, but embedding_bias_weights {len(weights)}"
            )
        bias = [0.0] * self._vocabulary.size if words else []
        for word, weight in zip(words, weights, strict=True):
            for token_id in self._encode(word).ids:
                if token_id < len(bias):
                    bias[token_id] += weight
        return tuple(bias)
