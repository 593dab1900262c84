"""The host half of speculative decoding, which plans drafts without torch. The device half is in `spec_decode/`."""

import itertools
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from steadylm.scheduler.kv_cache.block_pool import BlockPool
from steadylm.scheduler.output import NO_DRAFT, Draft
from steadylm.scheduler.sequence import Sequence


class DraftPlanner(ABC):
    """The part of a `Proposer` that the scheduler calls."""

    lookahead: ClassVar[int] = 0
    """How many tokens after a KV cache block its contents depend on. They become part of its prefix cache key."""

    @abstractmethod
    def plan(self, sequence: Sequence, pool: BlockPool, max_size: int, token_budget: int) -> Draft:
        """Plans up to `max_size` tokens after `sequence.num_computed`. Draft and prefill must fit `token_budget`."""

    def warmup_draft(self, size: int, length: int) -> Draft:
        """The most expensive draft of `size` tokens for a sequence of `length` tokens."""
        return Draft(size, (0,) * size)

    def max_length(self, max_seq_len: int) -> int:
        """The longest that a sequence and its draft can be together."""
        return max_seq_len


@dataclass(frozen=True)
class SpecDecodeConfig:
    planner: DraftPlanner
    max_draft_len: int
    max_concurrency: int
    """With more running sequences than this, a step has no idle compute to spend, and nothing is drafted."""
    token_cost: float
    """The time to propose and verify one draft token, as a fraction of a step. It is above 0 and below 1."""
    parallel_verification: bool = False
    """Whether to sample all draft positions at once, in the steps whose token masks allow that."""


@dataclass(frozen=True)
class NGramPlanner(DraftPlanner):
    """Finds the longest suffix of the sequence that also occurs earlier in it, and drafts what followed there."""

    max_ngram_size: int
    use_oldest: bool

    def plan(self, sequence: Sequence, pool: BlockPool, max_size: int, token_budget: int) -> Draft:
        tokens = sequence.tokens
        if (end := self._find_match(tokens)) is None:
            return NO_DRAFT
        # A token still in flight is assumed to continue the match. A continuation that is too short is repeated.
        in_flight = sequence.num_computed - len(tokens)
        continuation = itertools.cycle(tokens[end + 1 : end + 1 + in_flight + max_size])
        return Draft(max_size, tuple(itertools.islice(continuation, in_flight, in_flight + max_size)))

    def _find_match(self, tokens: "array[int]") -> int | None:
        """Returns the position of the last token of the best match."""
        values, size = np.frombuffer(tokens, np.int32), min(self.max_ngram_size, len(tokens))
        (ends,) = (values[:-1] == tokens[-1]).nonzero()
        if not len(ends):
            return None
        preferred = 0 if self.use_oldest else -1
        for back in range(1, size):  # keep the matches that are one token longer
            end = int(ends[preferred])
            if len(ends) == 1 or tokens[max(end + 1 - size, 0) : end + 1] == tokens[-size:]:  # no other can beat it
                break
            longer = ends[(ends >= back) & (values[ends - back] == tokens[-1 - back])]
            if not len(longer):
                break
            ends = longer
        return int(ends[preferred])


@dataclass(frozen=True)
class DraftModelPlanner(DraftPlanner):
    """Plans for a draft model, which keeps its own KV under the block numbers of the first KV cache group.

    The draft model catches up on a sequence only when it is about to draft, so it costs nothing during a pause.
    """

    context_length: int
    is_recurrent: bool = False
    """If so, it computes each sequence from position 0, because its state is not part of the target's snapshots."""

    def plan(self, sequence: Sequence, pool: BlockPool, max_size: int, token_budget: int) -> Draft:
        end, size, blocks = sequence.num_computed, sequence.block_size, sequence.block_tables[0].blocks
        max_size = min(max_size, self.context_length - end)
        if max_size < 1:
            return NO_DRAFT
        start = sequence.num_draft_computed
        num_skippable = 0 if self.is_recurrent else (end - 1) // size
        while start // size < num_skippable and pool.has_draft_kv[blocks[start // size]]:
            start += size - start % size  # skip a block that it computed for another sequence
        sequence.num_draft_computed = stop = min(end, start + token_budget)
        for block in blocks[start // size : stop // size]:
            pool.has_draft_kv[block] = True
        return Draft(min(max_size, token_budget - (stop - start)), prefill=range(start, stop))

    def warmup_draft(self, size: int, length: int) -> Draft:
        return Draft(size, prefill=range(length))

    def max_length(self, max_seq_len: int) -> int:
        return min(max_seq_len, self.context_length)


@dataclass(frozen=True)
class MTPPlanner(DraftPlanner):
    """Plans for the model's own multi-token prediction layer, which keeps its KV in the model's blocks."""

    lookahead = 1  # the layer's KV at a position depends on the next token

    def plan(self, sequence: Sequence, pool: BlockPool, max_size: int, token_budget: int) -> Draft:
        # The layer starts from the hidden state of the previous token, and a token from the prefix cache has none.
        return Draft(max_size if sequence.num_computed - 1 > sequence.num_reused else 0)
