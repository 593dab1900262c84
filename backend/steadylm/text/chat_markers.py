"""Keeps a client's text from becoming a marker, such as the `<|im_end|>` that ends a turn.

A marker is a special token, or an added token that the template uses. A text can get one into the prompt in two ways.

- It spells the marker. Such markers are swapped for placeholders while the template runs.
- The template assembles the marker from pieces of text. For example, a template that deletes `/no_think` makes one
  from `<|im_/no_thinkend|>`. To notice that, a chat is rendered again without the brackets in its texts. If the
  prompt's markers change, the chat is rendered with a placeholder for each bracket.

`RenderedChat.literals` says where the placeholders were. `PromptEncoder` tokenizes a marker there as plain text.
"""

import bisect
import re
import uuid
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.text.vocabulary import Vocabulary

_BRACKET = re.compile(r"""[^\w\s/.,:'"-]""")
"""The characters that set a marker apart from prose, such as `<`, `|` and `]`."""


class RenderedChat(NamedTuple):
    text: str
    literals: list[range]
    """The places that hold a client's text, although they may look like a marker or a part of one."""
    image_order: tuple[int, ...] = ()
    """For each image in the text, its number in the request. Reshaping a chat can reorder the results of calls."""

    def is_literal(self, start: int, stop: int) -> bool:
        """Whether any of the text from `start` to `stop` is in a literal."""
        # The first literal that ends after `start` is the first that could overlap.
        nearest = bisect.bisect_right(self.literals, start, key=lambda literal: literal.stop)
        return nearest < len(self.literals) and self.literals[nearest].start < stop


class MarkerGuard:
    def __init__(self, vocabulary: Vocabulary, template_source: str) -> None:
        used = (token for token in vocabulary.added_tokens if token.strip() and token in template_source)
        markers = {*vocabulary.special_tokens, *used}
        self._markers, self._brackets = _Placeholders(markers), set(_BRACKET.findall("".join(markers)))
        self._blanks = str.maketrans(dict.fromkeys(self._brackets, "_"))

    @cached_property
    def _markers_and_brackets(self) -> "_Placeholders":
        return _Placeholders({*self._markers.strings, *self._brackets})

    def render(self, render: Callable[[Any], str | RequestError], inputs: Any) -> RenderedChat | RequestError:
        """Call `render` with `inputs`, which is JSON data in which every string counts as a client's text."""
        nonce = uuid.uuid4().hex
        masked = self._markers.mask(inputs, nonce)
        prompt = render(masked)
        if isinstance(prompt, RequestError):
            return prompt
        blanked = _map_strings(masked, lambda text: text.translate(self._blanks))
        if blanked == masked or self._have_same_markers(prompt, render(blanked)):
            return self._markers.unmask(prompt, nonce)
        prompt = render(self._markers_and_brackets.mask(inputs, nonce))
        return prompt if isinstance(prompt, RequestError) else self._markers_and_brackets.unmask(prompt, nonce)

    def _have_same_markers(self, prompt: str, other: str | RequestError) -> bool:
        find_markers = self._markers.pattern.findall
        return isinstance(other, str) and find_markers(prompt) == find_markers(other)


class _Placeholders:
    """Hides some strings from a template. A placeholder is a random nonce, followed by the number of its string."""

    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(strings, key=lambda string: (-len(string), string))
        self._numbers = {string: number for number, string in enumerate(self.strings)}
        self.pattern = re.compile("|".join(map(re.escape, self.strings)) or "(?!)")

    def mask(self, value: Any, nonce: str) -> Any:
        def placeholder(match: re.Match[str]) -> str:
            return f"{nonce}{self._numbers[match[0]]:06}x"

        return _map_strings(value, lambda text: self.pattern.sub(placeholder, text))

    def unmask(self, text: str, nonce: str) -> RenderedChat:
        parts = re.split(f"{nonce}([0-9]{{6}})x", text.encode(errors="replace").decode())
        literals, length = [], 0
        for index, part in enumerate(parts):
            if index % 2:
                parts[index] = self.strings[int(part) % len(self.strings)]  # a template can alter the number
                literals.append(range(length, length + len(parts[index])))
            length += len(parts[index])
        return RenderedChat("".join(parts), literals)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    return value
