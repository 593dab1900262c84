"""Counts the tokens that an output spends on reasoning, for `usage` and for a thinking budget.

The gateway finds the reasoning in the text, but one chunk of text can hold many tokens. So the server counts them.
"""

import bisect
import itertools
from array import array
from collections.abc import Callable, Iterable
from enum import Enum, auto

from steadylm.protocol.grammar import ReasoningMarkers
from steadylm.text.tool_parsers.formats import REASONING_PARSERS, TOOL_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.turn import ReasoningState


def reasoning_markers(output_format: OutputFormat, state: ReasoningState) -> ReasoningMarkers:
    reasoning = REASONING_PARSERS[output_format.reasoning_format]
    syntaxes = TOOL_PARSERS[output_format.tool_format].syntaxes if reasoning.ends_at_call else ()
    ends = (reasoning.end, *(opener for syntax in syntaxes for opener in syntax.openers))
    return ReasoningMarkers(reasoning.begin, ends, state is ReasoningState.OPEN, reasoning.repeats)


class _Part(Enum):
    START = auto()
    """It is not yet known whether the output starts with the opening marker."""
    REASONING = auto()
    ANSWER = auto()


class ReasoningCounter:
    """Finds the reasoning where `OutputScanner` does. A token counts if any of its bytes are between the markers.

    For example, `<think>`, `Hm`, `.</`, `think>`, `Yes` has two such tokens. The count depends only on the tokens so
    far, and not on how they were split among the calls to `add`.
    """

    def __init__(self, markers: ReasoningMarkers, token_bytes: Callable[[int], bytes]) -> None:
        self._begin, self._ends = markers.begin.encode(), [marker.encode() for marker in markers.ends]
        self._is_opened_by_prompt, self._repeats, self._token_bytes = markers.is_open, markers.repeats, token_bytes
        self._text, self._token_ends = bytearray(), array("q")  # the offset in the text at which each token ends
        self._part, self._part_start = _Part.START, 0
        self._cursor = 0  # no marker that ends the present part starts before this offset
        self._in_earlier_parts = 0

    @property
    def count(self) -> int:
        """Until the output ends, this leaves out the last few bytes, which may be the start of a marker."""
        return self._in_earlier_parts + self._count_in_part(self._cursor)

    def has_reached(self, budget: int) -> bool:
        """Whether the output is in the middle of reasoning, and has spent so many tokens on it."""
        if self._part is _Part.START:
            return self._is_opened_by_prompt and len(self._token_ends) >= budget
        return self._part is _Part.REASONING and self._in_earlier_parts + self._count_in_part(len(self._text)) >= budget

    def end_marker_progress(self) -> int:
        """How many bytes of the marker that ends reasoning the output ends with."""
        return max(length for length in range(len(self._ends[0])) if self._text.endswith(self._ends[0][:length]))

    def add(self, token_ids: Iterable[int], final: bool) -> None:
        if self._part is _Part.ANSWER and not self._repeats:
            return
        pieces = list(map(self._token_bytes, token_ids))
        offsets = itertools.accumulate(map(len, pieces), initial=len(self._text))
        self._token_ends.extend(itertools.islice(offsets, 1, None))
        self._text += b"".join(pieces)
        if self._part is _Part.START:
            self._read_start(final)
        while self._part is not _Part.START and self._find_next_part(final):
            pass

    def _read_start(self, final: bool) -> None:
        rest = self._text[self._cursor :].lstrip()
        self._cursor = len(self._text) - len(rest)
        if rest.startswith(self._begin):
            self._enter(_Part.REASONING, self._cursor + len(self._begin))
        elif final or not self._begin.startswith(rest):
            self._enter(_Part.REASONING if self._is_opened_by_prompt else _Part.ANSWER, 0)

    def _find_next_part(self, final: bool) -> bool:
        is_reasoning = self._part is _Part.REASONING
        if not is_reasoning and not self._repeats:
            return False
        markers = self._ends if is_reasoning else [self._begin]
        found = [(at, len(marker)) for marker in markers if (at := self._text.find(marker, self._cursor)) >= 0]
        if not found:
            num_undecided = 0 if final else max(map(len, markers)) - 1
            self._cursor = max(self._cursor, len(self._text) - num_undecided)
            return False
        at, length = min(found)
        self._in_earlier_parts += self._count_in_part(at)
        self._enter(_Part.ANSWER if is_reasoning else _Part.REASONING, at + length)
        return True

    def _enter(self, part: _Part, at: int) -> None:
        self._part, self._part_start, self._cursor = part, at, at

    def _count_in_part(self, end: int) -> int:
        if self._part is not _Part.REASONING or end == self._part_start:
            return 0
        return bisect.bisect(self._token_ends, end - 1) - bisect.bisect(self._token_ends, self._part_start) + 1
