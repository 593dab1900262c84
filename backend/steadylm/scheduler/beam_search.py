"""Beam search, as in transformers' `generate(num_beams=...)`. This is only the arithmetic: it runs no model."""

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from steadylm.protocol.beam_search import BeamCandidate, BeamSearchParams, EarlyStopping
from steadylm.protocol.outputs import FinishReason, TokenLogprobs, TopLogprob
from steadylm.system import portable_math

StopCheck = Callable[[tuple[int, ...]], FinishReason | None]
"""Says why an output ends with its last token, if it does."""


class Beam(NamedTuple):
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprobs, ...] = ()
    """One for each token, and one more if the beam has finished with an end token."""
    cum_score: float = 0.0
    parent: int | None = None
    """Its index among the running beams before its last token was added."""
    finish_reason: FinishReason | None = None


class NextTokens(NamedTuple):
    """What the model says about the token that follows one beam."""

    candidates: Sequence[BeamCandidate]
    """At least the `BeamSearch.num_candidates` with the highest scores."""
    top_logprobs: tuple[TopLogprob, ...] = ()


class BeamSearch:
    """Call `advance` with the next tokens of the `running` beams until there are none. `finished` is the result."""

    def __init__(
        self, params: BeamSearchParams, max_tokens: int, end_token_ids: Collection[int], check_stop: StopCheck
    ) -> None:
        self._params, self._max_tokens, self._check_stop = params, max_tokens, check_stop
        self._end_token_ids = frozenset(end_token_ids)
        self.running = [Beam()]
        self.finished: list[Beam] = []
        """Both lists have at most `width` beams, the best first."""
        self._num_settled = 0

    @property
    def num_candidates(self) -> int:
        """How many next tokens to ask of *each* beam. `_num_continuations` is the limit for all beams together.

        One beam may be the parent of all `width` next beams. Its best candidates may also include every end token, but
        each only once, so those are added and not multiplied. The second `width` is for candidates that complete a stop
        word.
        """
        return 2 * self._params.width + len(self._end_token_ids)

    @property
    def _num_continuations(self) -> int:
        """How many of *all* the beams' candidates a step considers. It is the number that transformers keeps.

        Each of the `width` beams may offer every end token, and `width` continuations must be left after those. With no
        end token it is still `2 * width`. For example, 4 beams with 3 end tokens offer 11 candidates each. At most 12
        of the 44 are end tokens, so the best 16 have 4 that are not.
        """
        return max(2, 1 + len(self._end_token_ids)) * self._params.width

    def score(self, beam: Beam) -> float:
        """What finished beams are ranked by. An end token counts toward the length."""
        return self._normalize(beam.cum_score, len(beam.logprobs))

    def advance(self, next_tokens: Sequence[NextTokens]) -> None:
        """Takes one `NextTokens` for each running beam. Ties go to the better beam, and then to the lower token id."""
        width = self._params.width
        continuations = [
            (-(beam.cum_score + candidate.score), parent, candidate)
            for parent, (beam, following) in enumerate(zip(self.running, next_tokens, strict=True))
            for candidate in following.candidates
            if candidate.score > -math.inf
        ]
        best = heapq.nsmallest(self._num_continuations, continuations)
        running: list[Beam] = []
        for rank, (_, parent, candidate) in enumerate(best):
            beam = self._extend(parent, candidate, next_tokens[parent].top_logprobs)
            if beam.finish_reason is None:
                running.append(beam)
            elif rank < width:  # a lower one would not have been among the beams
                self.finished.append(beam)
            if len(running) == width or (rank + 1 >= width and len(beam.logprobs) == self._max_tokens):
                break
        self.finished = sorted(self.finished, key=self.score, reverse=True)[:width]
        self.running = running if running and self._may_improve(running[0]) else []

    def num_settled(self) -> int:
        """How many leading tokens every returned beam is sure to have, while the search is running."""
        first, *others = self.running + self.finished[: self._params.num_returned]
        for position in range(self._num_settled, len(first.token_ids)):
            token = first.token_ids[position : position + 1]
            if any(other.token_ids[position : position + 1] != token for other in others):
                break
            self._num_settled += 1
        return self._num_settled

    def _extend(self, parent: int, candidate: BeamCandidate, top_logprobs: tuple[TopLogprob, ...]) -> Beam:
        beam = self.running[parent]
        logprobs = (*beam.logprobs, TokenLogprobs(candidate.token, candidate.logprob, top_logprobs))
        cum_score = beam.cum_score + candidate.score
        if candidate.token in self._end_token_ids:
            return Beam(beam.token_ids, logprobs, cum_score, parent, FinishReason.STOP)
        token_ids = (*beam.token_ids, candidate.token)
        finish_reason = self._check_stop(token_ids)
        if finish_reason is None and len(token_ids) == self._max_tokens:
            finish_reason = FinishReason.LENGTH
        return Beam(token_ids, logprobs, cum_score, parent, finish_reason)

    def _may_improve(self, best_running: Beam) -> bool:
        params = self._params
        if len(self.finished) < params.width:
            return True
        if params.early_stopping is EarlyStopping.TRUE:
            return False
        gains_by_length = params.early_stopping is EarlyStopping.NEVER and params.length_penalty > 0
        length = self._max_tokens if gains_by_length else len(best_running.token_ids)
        return self._normalize(best_running.cum_score, length) > self.score(self.finished[-1])

    def _normalize(self, cum_score: float, length: int) -> float:
        return cum_score / portable_math.power(length, self._params.length_penalty)
