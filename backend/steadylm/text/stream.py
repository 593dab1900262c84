"""Incremental decoding and stop strings."""

import bisect
import codecs
from collections.abc import Collection, Iterable

from steadylm.text.vocabulary import TextSpan, Vocabulary


class StopStrings:
    def __init__(self, strings: Iterable[str], kept: bool = False) -> None:
        """`kept` leaves the one that matched in the text."""
        self.kept = kept
        self._stops = tuple(sorted({string.encode() for string in strings if string}))

    def __bool__(self) -> bool:
        return bool(self._stops)

    def first_match(self, data: bytes, old_length: int) -> tuple[int, int] | None:
        """Where the earliest stop string begins and ends, of those not within the first `old_length` bytes."""
        ends = [end for end in range(old_length + 1, len(data) + 1) if data.endswith(self._stops, 0, end)]
        return min(
            ((end - len(stop), end) for end in ends for stop in self._stops if data.endswith(stop, 0, end)),
            default=None,
        )

    def partial_length(self, data: bytes) -> int:
        """The length of the longest ending of `data` that more bytes could make a stop string."""
        for start in range(len(data)):
            ending = data[start:]
            nearest = bisect.bisect_right(self._stops, ending)
            if nearest < len(self._stops) and self._stops[nearest].startswith(ending):
                return len(ending)
        return 0


class TextStream:
    """One output's text. However it is cut into spans, they join to the same string.

    It holds back half a character, and anything that may yet turn out to be a stop string.
    """

    def __init__(
        self, vocabulary: Vocabulary, stops: StopStrings, skip_special_tokens: bool, kept_ids: Collection[int] = ()
    ) -> None:
        """`kept_ids` are not skipped. A span skips all special tokens or none, so the others stay out of it."""
        self._vocabulary, self._stops, self._skip = vocabulary, stops, skip_special_tokens and not kept_ids
        self._kept_ids = kept_ids if skip_special_tokens else ()
        self._token_ids: list[int] = []  # those not yet wholly shown
        self._data = bytearray()  # their bytes, up to any stop string
        self._shown = self._held = 0  # bytes at the start and at the end of `_data`
        self.stopped_by = ""

    def echo(self, prompt_ids: Iterable[int]) -> None:
        """Start the text with the prompt, in which no stop string counts."""
        self._token_ids = list(filter(self._belongs, prompt_ids))
        self._data = bytearray().join(map(self._piece, self._token_ids))
        self._shown = int(self._vocabulary.drops_first_space and self._data.startswith(b" "))

    def add(self, token_id: int, may_stop: bool = True) -> bool:
        """True if the token completes a stop string, which is then cut off. Nothing may be added after that."""
        if not self._belongs(token_id):
            return False
        window_start = len(self._data) - self._held
        self._token_ids.append(token_id)
        self._data += self._piece(token_id)
        if not self._stops:
            return False
        window = bytes(self._data[window_start:])
        match = self._stops.first_match(window, self._held) if may_stop else None
        if match is not None:
            start, end = match
            self.stopped_by = window[start:end].decode()
            del self._data[window_start + (end if self._stops.kept else start) :]
        self._held = self._stops.partial_length(window) if match is None else 0
        return match is not None

    def take(self, final: bool) -> TextSpan:
        """What can be shown and has not been."""
        end = len(self._data)
        if not final:
            _, whole = codecs.utf_8_decode(self._data[self._shown : end - self._held], "replace", False)
            end = self._shown + whole
        span = TextSpan(tuple(self._token_ids), self._shown, end, self._skip)

        spent_tokens = spent_bytes = 0
        for size in map(len, map(self._piece, self._token_ids)):
            if spent_bytes + size > end:
                break
            spent_tokens, spent_bytes = spent_tokens + 1, spent_bytes + size
        del self._token_ids[:spent_tokens], self._data[:spent_bytes]
        self._shown = end - spent_bytes
        return span

    def _belongs(self, token_id: int) -> bool:
        return not self._kept_ids or token_id in self._kept_ids or token_id not in self._vocabulary.special_ids

    def _piece(self, token_id: int) -> bytes:
        return self._vocabulary.piece(token_id, self._skip)
