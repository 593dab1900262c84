"""`Replayer`: samples the positions of claimed outputs while they are prefilled. See `scheduler/replay.py`.

These samples depend only on the claim, and never on a token that a step in flight has yet to deliver. So they are
launched with the forward pass, a few rows of logits at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steadylm.protocol.outputs import TokenLogprobs
from steadylm.runner.sampler import LOGPROBS_CHUNK_SIZE, Sampler
from steadylm.scheduler.output import Admission, SchedulerOutput


class ReplayChunk(NamedTuple):
    """The claimed tokens of one sequence that one step checks."""

    sequence_id: int
    batch_slot: int
    position: int
    """Of the first of them."""
    claimed_ids: list[int]
    logits_indices: range
    """In the step's batch, the tokens just before them."""


class PendingReplay(NamedTuple):
    sequence_id: int
    parts: list[Callable[[], list[TokenLogprobs]]]

    def wait(self) -> list[TokenLogprobs]:
        return [sample for wait in self.parts for sample in wait()]


class _Claim(NamedTuple):
    tokens: NDArray[np.int32]
    """The prompt too."""
    first_claimed: int


class Replayer:
    def __init__(self, sampler: Sampler, compute_logits: Callable[[Tensor], Tensor]) -> None:
        self._sampler, self._compute_logits = sampler, compute_logits
        self._claims: dict[int, _Claim] = {}  # by batch slot; the slot's next admission removes one

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            if admission.num_claimed:
                self._claims[admission.batch_slot] = _Claim(admission.tokens, len(admission.settled_tokens))
            else:
                self._claims.pop(admission.batch_slot, None)

    def chunks(self, plan: SchedulerOutput) -> list[ReplayChunk]:
        if not self._claims:
            return []
        chunks, first_index = [], 0
        columns = plan.sequence_ids, plan.batch_slots, plan.starts, plan.counts
        for sequence_id, batch_slot, start, count in zip(*(column.tolist() for column in columns), strict=True):
            if claim := self._claims.get(batch_slot):
                position = max(start + 1, claim.first_claimed)
                if claimed_ids := claim.tokens[position : start + count + 1].tolist():
                    index = first_index + position - 1 - start
                    indices = range(index, index + len(claimed_ids))
                    chunks.append(ReplayChunk(sequence_id, batch_slot, position, claimed_ids, indices))
            first_index += count
        return chunks

    def sample(self, chunks: list[ReplayChunk], hidden_states: Tensor) -> Iterator[PendingReplay]:
        """`hidden_states` has a row for each of the chunks' `logits_indices`.

        It goes on past a difference, because the ranks must all compute the same logits, and only rank 0 could tell.
        """
        for chunk, states in zip(chunks, hidden_states.split([len(each.claimed_ids) for each in chunks]), strict=True):
            parts = []
            for offset in range(0, len(states), LOGPROBS_CHUNK_SIZE):
                rows = slice(offset, offset + LOGPROBS_CHUNK_SIZE)
                parts.append(
                    self._sampler.sample_claimed(
                        self._compute_logits(states[rows]),
                        chunk.batch_slot,
                        chunk.position + offset,
                        chunk.claimed_ids[rows],
                    )
                )
            yield PendingReplay(chunk.sequence_id, parts)
