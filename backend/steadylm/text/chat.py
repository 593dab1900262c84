"""Chat messages to a prompt, in which only the template can write a turn marker."""

import json
import re
import uuid
from typing import TYPE_CHECKING, Any, NamedTuple

from steadylm.core.errors import RequestError, quoted
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Message = dict[str, Any]


class Rendered(NamedTuple):
    text: str
    literals: list[range]
    """Where the messages themselves spell a marker. These characters are to be tokenized as plain text."""


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        # Some models do not flag their markers as special, so any added token that the template uses counts.
        source = str(tokenizer.chat_template)
        markers = {*vocabulary.special, *(token for token in vocabulary.added if token.strip() and token in source)}
        self._markers = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")

    def render(self, messages_json: str, add_generation_prompt: bool) -> Rendered:
        if not self._tokenizer.chat_template:
            raise RequestError("messages cannot be used, as the model has no chat template; send text_input")
        messages, nonce = _parse(messages_json), uuid.uuid4().hex
        try:
            text = self._tokenizer.apply_chat_template(  # in Jinja's sandbox
                self._mask(messages, nonce), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"messages were refused by the model's chat template: {quoted(str(error), 200)}"
            ) from None

        parts = re.split(f"{nonce}([0-9]+)x", str(text))
        literals, length = [], 0
        for index, part in enumerate(parts):
            if index % 2:
                parts[index] = self._markers[int(part)]
                literals.append(range(length, length + len(parts[index])))
            length += len(parts[index])
        return Rendered("".join(parts), literals)

    def _mask(self, value: Any, nonce: str) -> Any:
        """Swap each marker for a placeholder, which can be found again after the template has run."""
        if isinstance(value, str):
            return self._marker.sub(lambda match: f"{nonce}{self._markers.index(match[0])}x", value)
        if isinstance(value, list):
            return [self._mask(item, nonce) for item in value]
        if isinstance(value, dict):
            return {self._mask(key, nonce): self._mask(item, nonce) for key, item in value.items()}
        return value


def _parse(text: str) -> list[Message]:
    try:
        messages = json.loads(text.removeprefix("\ufeff"))
        json.dumps(messages, ensure_ascii=False).encode()  # an escape can spell half a surrogate pair
    except (ValueError, RecursionError) as error:
        raise RequestError(f"messages must be JSON of valid Unicode text: {quoted(str(error), 120)}") from None
    if not isinstance(messages, list) or not messages:
        raise RequestError('messages must be a list with at least one {"role": ..., "content": ...}')
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: Any, name: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError(f"{name} must be an object with a string role")
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"{name}.content must be a string or a list of text parts")
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
