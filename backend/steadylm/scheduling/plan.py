"""What passes between the scheduler and the runner."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.core.request import SequenceRequest
from steadylm.core.results import Alternative, PromptScores, Started

if TYPE_CHECKING:
    from steadylm.text.guides.matching import Matcher


class Admission(NamedTuple):
    """A batch row has a new occupant."""

    row: int
    request: SequenceRequest
    tokens: NDArray[np.int32]
    cached_tokens: int
    matcher: "Matcher | None"


class Copy(NamedTuple):
    """Between blocks of the pool and slots of the host cache. It starts before its plan's step, and may end much later.

    A save reads its blocks at the start, so that the step may overwrite them.
    """

    id: int
    to_host: bool
    blocks: tuple[int, ...]
    slots: tuple[int, ...]


@dataclass(frozen=True)
class StepPlan:
    """One step: entry `i` computes `counts[i]` tokens of row `rows[i]`, from position `starts[i]`.

    The runner keeps each row's tokens and block table, so a plan carries only what changes. It names no
    token, and so can be made before the previous step's tokens are known.
    """

    admissions: tuple[Admission, ...]
    new_blocks: NDArray[np.int64]
    """[n, 3]: a row, an index into its block table, and the block."""
    sequence_ids: NDArray[np.int64]
    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    sampled: NDArray[np.bool_]
    """Whether the entry reaches its sequence's end, so that the next token is drawn."""
    copies: tuple[Copy, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def started(self) -> tuple[Started, ...]:
        return tuple(Started(admission.request.id, admission.cached_tokens) for admission in self.admissions)


class StepResult(NamedTuple):
    """A token and its log-probability for each sampled entry of a plan, in order."""

    tokens: list[int]
    log_probs: list[float]
    tops: Mapping[int, tuple[Alternative, ...]] = MappingProxyType({})
    """By index into those two, where asked for."""
    prompt_scores: tuple[PromptScores, ...] = ()


@dataclass
class PlanBuilder:
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)
    entries: list[tuple[int, int, int, int, bool]] = field(default_factory=list)
    """Sequence id, row, start, count, sampled."""

    def build(self, copies: tuple[Copy, ...] = ()) -> StepPlan:
        ids, rows, starts, counts, sampled = np.fromiter(itertools.chain(*self.entries), np.int64).reshape(-1, 5).T
        new_blocks = np.array(self.new_blocks, np.int64).reshape(-1, 3)
        return StepPlan(tuple(self.admissions), new_blocks, ids, rows, starts, counts, sampled.astype(bool), copies)
