"""What passes between the scheduler and the runner."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.core.request import SequenceRequest
from steadylm.core.results import Admitted, Alternative, PromptScores, Score, Started

if TYPE_CHECKING:
    from steadylm.text.guides.matching import Matcher


class Admission(NamedTuple):
    """A batch row has a new occupant."""

    row: int
    request: SequenceRequest
    tokens: NDArray[np.int32]
    cached_tokens: int
    matcher: "Matcher | None"
    adapter_slot: int | None = None
    """Where the request's adapter is, or is to be put before the step."""


class Copy(NamedTuple):
    """Between blocks of the pool and slots of the host cache. It starts before its plan's step, and may end much later.

    A save reads its blocks at the start, so that the step may overwrite them.
    """

    id: int
    to_host: bool
    blocks: tuple[int, ...]
    slots: tuple[int, ...]


class Draft(NamedTuple):
    """Guesses at the tokens that follow an entry's own."""

    size: int = 0
    token_ids: tuple[int, ...] = ()
    """Empty if the draft model is to make them."""
    unread: range = range(0)
    """The positions that the draft model computes first. Until they reach the sequence's end, the size is 0."""


NO_DRAFT = Draft()


@dataclass(frozen=True)
class StepPlan:
    """One step: entry `i` computes `counts[i]` tokens of row `rows[i]`, from position `starts[i]`.

    The runner keeps each row's tokens and block tables, so a plan carries only what changes. It names no
    token but drafts, and so can be made before the previous step's tokens are known.
    """

    admissions: tuple[Admission, ...]
    new_blocks: NDArray[np.int64]
    """[n, 4]: which block table, of which row, an index into it, and the block."""
    sequence_ids: NDArray[np.int64]
    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    sampled: NDArray[np.bool_]
    """Whether the entry reaches its sequence's end, so that the next token is drawn."""
    draft_counts: NDArray[np.int64]
    """How many of `counts`, at the end, are draft tokens."""
    drafts: Mapping[int, Draft]
    """By entry."""
    copies: tuple[Copy, ...] = ()
    preempted: tuple[int, ...] = ()
    """Sequence ids."""
    verifies_in_parallel: bool = False
    """Whether tokens are drawn at all of the drafts' positions at once, and not one position after another."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """Where each entry ends without its draft."""
        return self.starts + self.counts - self.draft_counts

    @property
    def verifies(self) -> bool:
        """If so, only the step's result tells how long its sequences are."""
        return any(draft.size for draft in self.drafts.values())

    def started(self) -> tuple[Started, ...]:
        return tuple(Started(admission.request.id, admission.cached_tokens) for admission in self.admissions)

    def announcement(self, began_at_s: float = 0.0) -> Admitted | None:
        """Who joins the batch and who is put out of it, if anyone."""
        return Admitted(self.started(), began_at_s, self.preempted) if self.admissions or self.preempted else None


class StepResult(NamedTuple):
    """A token and its log-probability for each sampled entry of a plan, in order."""

    tokens: list[int]
    log_probs: list[float]
    tops: Mapping[int, tuple[Alternative, ...]] = MappingProxyType({})
    """By index into those two, where asked for."""
    prompt_scores: tuple[PromptScores, ...] = ()
    further: Mapping[int, list[Score]] = MappingProxyType({})
    """By sequence id: one more draw for each draft token that was accepted."""


@dataclass
class PlanBuilder:
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    entries: list[tuple[int, int, int, int, bool]] = field(default_factory=list)
    """Sequence id, row, start, count, sampled."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    preempted: list[int] = field(default_factory=list)
    verifies_in_parallel: bool = False

    def build(self, copies: tuple[Copy, ...] = ()) -> StepPlan:
        ids, rows, starts, counts, sampled = np.fromiter(itertools.chain(*self.entries), np.int64).reshape(-1, 5).T
        new_blocks = np.array(self.new_blocks, np.int64).reshape(-1, 4)
        drafted = np.zeros_like(counts)
        for entry, draft in self.drafts.items():
            drafted[entry] = draft.size
        entries = ids, rows, starts, counts + drafted, sampled.astype(bool), drafted
        admissions, preempted = tuple(self.admissions), tuple(self.preempted)
        return StepPlan(admissions, new_blocks, *entries, self.drafts, copies, preempted, self.verifies_in_parallel)
