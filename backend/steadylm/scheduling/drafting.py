"""Where drafts come from: a sequence's own tokens, a smaller model, or the model's own prediction layer."""

import itertools
from array import array
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from steadylm.scheduling.blocks import BlockPool
from steadylm.scheduling.plan import NO_DRAFT, Draft
from steadylm.scheduling.sequence import Sequence


class Drafter(Protocol):
    def draft(self, sequence: Sequence, pool: BlockPool, most: int, spare_tokens: int) -> Draft:
        """Up to `most` tokens to follow the sequence's `num_computed`, for no more work than `spare_tokens`."""


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    max_draft_len: int
    max_concurrency: int
    """With more sequences running, a step has no idle arithmetic to spend on drafts."""
    token_cost: float
    """Of making and checking one draft token, in steps. Above 0 and below 1."""
    parallel_verification: bool = False
    """Whether to draw at all of a step's draft positions at once, where its masks allow that."""

    @property
    def lookahead(self) -> int:
        """How many tokens past its end a block's contents depend on."""
        return int(isinstance(self.drafter, PredictionDrafter))


@dataclass(frozen=True)
class NGramDrafter:
    """Finds the longest ending of the sequence that has occurred in it before, and drafts what followed there."""

    max_ngram_size: int
    use_oldest: bool

    def draft(self, sequence: Sequence, pool: BlockPool, most: int, spare_tokens: int) -> Draft:
        tokens = sequence.tokens
        if (end := self._find_match(tokens)) is None:
            return NO_DRAFT
        # A token that is still in flight is taken to be the first that followed. Past the end, the match repeats.
        in_flight = sequence.num_computed - len(tokens)
        followed = tokens[end + 1 : end + 1 + in_flight + most]
        return Draft(most, tuple(itertools.islice(itertools.cycle(followed), in_flight, in_flight + most)))

    def _find_match(self, tokens: "array[int]") -> int | None:
        """The position of the last token of the best match."""
        values, size = np.frombuffer(tokens, np.int32), min(self.max_ngram_size, len(tokens))
        (ends,) = (values[:-1] == tokens[-1]).nonzero()
        if not len(ends):
            return None
        preferred = 0 if self.use_oldest else -1
        for back in range(1, size):
            end = int(ends[preferred])
            if len(ends) == 1 or tokens[max(end + 1 - size, 0) : end + 1] == tokens[-size:]:  # no other can beat it
                break
            longer = ends[(ends >= back) & (values[ends - back] == tokens[-1 - back])]
            if not len(longer):
                break
            ends = longer
        return int(ends[preferred])


@dataclass(frozen=True)
class ModelDrafter:
    """The runner makes the tokens, with a model that keeps its own KV under the same block numbers.

    That model reads a sequence only when it is to draft for it, so it costs nothing while drafting has backed off.
    """

    context_length: int

    def draft(self, sequence: Sequence, pool: BlockPool, most: int, spare_tokens: int) -> Draft:
        end, size = sequence.num_computed, sequence.block_size
        most = min(most, self.context_length - end)
        if most < 1:
            return NO_DRAFT
        start = sequence.num_read
        while start // size < (end - 1) // size and pool.is_read[sequence.blocks[start // size]]:
            start += size - start % size
        sequence.num_read = stop = min(end, start + spare_tokens)
        for block in sequence.blocks[start // size : stop // size]:
            pool.is_read[block] = True
        return Draft(min(most, spare_tokens - (stop - start)), unread=range(start, stop))


@dataclass(frozen=True)
class PredictionDrafter:
    """The runner makes the tokens, with a layer that follows every step and keeps its KV in the model's own blocks.

    That layer's slot holds a state and the token after it. It starts from the state that the step before has left.
    """

    def draft(self, sequence: Sequence, pool: BlockPool, most: int, spare_tokens: int) -> Draft:
        return Draft(most if sequence.num_computed - 1 > sequence.num_reused else 0)
