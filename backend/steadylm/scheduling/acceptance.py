"""How well a sequence's drafts have fared lately, and so how long a draft is worth its cost."""

import math

_PRIOR_HITS, _PRIOR_MISSES = 2, 1
_KEPT_PER_DRAFT = 0.9
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 32


class Acceptance:
    """It decides speed alone, so an engine that takes the sequence over may start it afresh."""

    def __init__(self) -> None:
        self._hits = self._misses = 0.0
        self._pause = self._paused = 0  # in steps

    def record(self, drafted: int, accepted: int) -> None:
        """The tokens after the first rejected one were never tried, and say nothing."""
        self._hits = self._hits * _KEPT_PER_DRAFT + accepted
        self._misses = self._misses * _KEPT_PER_DRAFT + (accepted < drafted)
        if accepted:
            self._pause = 0
        elif self._paused:
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._paused = 0

    def next_draft_len(self, token_cost: float) -> int:
        """The nth token of a draft saves a step with a chance of rate ** n, and costs `token_cost` steps.

        While not even the first pays, one token is tried after each pause, and a miss doubles the pause.
        """
        hits = self._hits + _PRIOR_HITS
        length = int(math.log(token_cost) / math.log(hits / (hits + self._misses + _PRIOR_MISSES)))
        self._paused += not length
        return length or int(self._paused > self._pause)
