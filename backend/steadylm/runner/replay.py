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
    """The position of the first claimed token in its sequence."""
    claimed_ids: list[int]
    logits_indices: range
    """The rows of the step's batch whose logits predict the claimed tokens."""


class PendingReplay(NamedTuple):
    sequence_id: int
    parts: list[Callable[[], list[TokenLogprobs]]]

    def wait(self) -> list[TokenLogprobs]:
        return [sample for wait in self.parts for sample in wait()]


class _Claim(NamedTuple):
    tokens: NDArray[np.int32]
    """The prompt, and then the claimed output."""
    first_claimed: int


class Replayer:
    def __init__(self, sampler: Sampler, compute_logits: Callable[[Tensor], Tensor]) -> None:
        self._sampler, self._compute_logits = sampler, compute_logits
        self._claims: dict[int, _Claim] = {}
        """By batch slot. If a replay ends early, its claim stays until the next admission to that slot."""

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            if admission.num_claimed:
                self._claims[admission.batch_slot] = _Claim(admission.tokens, len(admission.settled_tokens))
            else:
                self._claims.pop(admission.batch_slot, None)

    def take_chunks(self, plan: SchedulerOutput) -> list[ReplayChunk]:
        """Returns the claimed tokens that this step checks, and forgets the claims that end. Call it once a step."""
        chunks = []
        for batch_slot, claim in list(self._claims.items()):
            for entry in np.flatnonzero(plan.batch_slots == batch_slot):  # one at most
                start, end = int(plan.starts[entry]), int(plan.ends[entry])
                position = max(start + 1, claim.first_claimed)
                if claimed_ids := claim.tokens[position : end + 1].tolist():
                    index = int(plan.counts[:entry].sum()) + position - 1 - start
                    indices = range(index, index + len(claimed_ids))
                    sequence_id = int(plan.sequence_ids[entry])
                    chunks.append(ReplayChunk(sequence_id, batch_slot, position, claimed_ids, indices))
                if end == len(claim.tokens):
                    del self._claims[batch_slot]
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
