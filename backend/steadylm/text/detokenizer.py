"""Incremental decoding of one output, and the search for its stop strings."""

import bisect
import codecs
from collections.abc import Collection, Iterable

from steadylm.protocol.response import TextSpan
from steadylm.text.vocabulary import Vocabulary


class StopStrings:
    def __init__(self, strings: Iterable[str], include_in_output: bool = False) -> None:
        self.include_in_output = include_in_output
        self._stops = tuple(sorted({string.encode() for string in strings if string}))

    def __bool__(self) -> bool:
        return bool(self._stops)

    def first_match(self, data: bytes, old_length: int) -> tuple[int, int] | None:
        """The start and end of the earliest stop string that ends after the first `old_length` bytes."""
        ends = [end for end in range(old_length + 1, len(data) + 1) if data.endswith(self._stops, 0, end)]
        return min(
            ((end - len(stop), end) for end in ends for stop in self._stops if data.endswith(stop, 0, end)),
            default=None,
        )

    def partial_length(self, data: bytes) -> int:
        """The length of the longest suffix of `data` that could grow into a stop string."""
        for start in range(len(data)):
            ending = data[start:]
            nearest = bisect.bisect_right(self._stops, ending)
            if nearest < len(self._stops) and self._stops[nearest].startswith(ending):
                return len(ending)
        return 0


class IncrementalDetokenizer:
    """Turns one output's tokens into spans of text. However the spans are cut, they join to the same string.

    It holds back an incomplete UTF-8 character, and any text that could still become a stop string.
    """

    def __init__(
        self, vocabulary: Vocabulary, stops: StopStrings, skip_special_tokens: bool, kept_ids: Collection[int] = ()
    ) -> None:
        """`kept_ids` are special tokens to keep.

        A `TextSpan` can only skip all special tokens or none. So with `kept_ids`, this class drops the other special
        tokens itself, and its spans skip none.
        """
        self._vocabulary, self._stops, self._skip_special_tokens = (
            vocabulary,
            stops,
            skip_special_tokens and not kept_ids,
        )
        self._has_stops = bool(stops)
        self._kept_ids = kept_ids if skip_special_tokens else ()
        self._token_ids: list[int] = []  # the tokens whose bytes have not all been sent
        self._data = bytearray()  # their bytes, up to any stop string
        self._sent_bytes = 0  # how many bytes at the start of `_data` have been sent
        self._held_bytes = 0  # how many bytes at its end could still become a stop string
        self.stopped_by = ""

    def echo(self, prompt_ids: Iterable[int]) -> None:
        """Start the text with the prompt. Stop strings in the prompt are ignored."""
        self._token_ids = list(filter(self._is_in_text, prompt_ids))
        self._data = bytearray().join(map(self._token_bytes, self._token_ids))
        self._sent_bytes = int(self._vocabulary.drops_first_space and self._data.startswith(b" "))

    def add(self, token_id: int, may_stop: bool = True) -> bool:
        """Return True if the token completes a stop string. The text is then cut, and nothing more may be added."""
        if self._kept_ids and not self._is_in_text(token_id):
            return False
        self._token_ids.append(token_id)
        if not self._has_stops:
            return False  # `take` looks up the bytes of several tokens at once, which costs less
        token_bytes = self._token_bytes(token_id)
        self._data += token_bytes
        window_start = len(self._data) - len(token_bytes) - self._held_bytes
        window = bytes(self._data[window_start:])
        match = self._stops.first_match(window, self._held_bytes) if may_stop else None
        if match is not None:
            start, end = match
            self.stopped_by = window[start:end].decode()
            del self._data[window_start + (end if self._stops.include_in_output else start) :]
        self._held_bytes = self._stops.partial_length(window) if match is None else 0
        return match is not None

    def take(self, final: bool) -> TextSpan:
        """Return the text that is safe to send and has not been sent."""
        if not self._has_stops:
            self._data = bytearray(self._vocabulary.join_bytes(self._token_ids, self._skip_special_tokens))
        end = len(self._data)
        if not final:
            _, complete_bytes = codecs.utf_8_decode(
                self._data[self._sent_bytes : end - self._held_bytes], "replace", False
            )
            end = self._sent_bytes + complete_bytes
        span = TextSpan(tuple(self._token_ids), self._sent_bytes, end, self._skip_special_tokens)
        if end == len(self._data):
            self._token_ids, self._data, self._sent_bytes = [], bytearray(), 0
            return span

        done_tokens = done_bytes = 0
        for size in map(len, map(self._token_bytes, self._token_ids)):
            if done_bytes + size > end:
                break
            done_tokens, done_bytes = done_tokens + 1, done_bytes + size
        del self._token_ids[:done_tokens], self._data[:done_bytes]
        self._sent_bytes = end - done_bytes
        return span

    def text_bytes(self, token_id: int) -> bytes:
        """What the token adds to the text. A special token that is skipped adds nothing."""
        return self._token_bytes(token_id) if self._is_in_text(token_id) else b""

    def _is_in_text(self, token_id: int) -> bool:
        return not self._kept_ids or token_id in self._kept_ids or token_id not in self._vocabulary.special_ids

    def _token_bytes(self, token_id: int) -> bytes:
        return self._vocabulary.token_bytes(token_id, self._skip_special_tokens)
