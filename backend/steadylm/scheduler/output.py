"""What passes between the scheduler and the model runner in each step."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steadylm.protocol.beam_search import BeamCandidate
from steadylm.protocol.images import ImageInput
from steadylm.protocol.outputs import AdmittedSequence, PromptLogprobs, StepStarted, TokenLogprobs, TopLogprob
from steadylm.protocol.request import SequenceRequest

IntArray = NDArray[np.int64]


class Matcher(Protocol):
    """A sequence's position in its structured output grammar. See `GrammarMatcher`."""

    num_consumed: int
    mask_time_s: float

    def consume(self, token_ids: list[int]) -> None: ...

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]: ...


class BlockFork(NamedTuple):
    """A copy of one device block to another, before the step computes anything. A step's forks run in order."""

    source: int
    target: int


class Admission(NamedTuple):
    """A new or preempted sequence takes a batch slot. If it must wait for an image, the step has no entry for it."""

    batch_slot: int
    request: SequenceRequest
    tokens: NDArray[np.int32]
    cached_tokens: int
    matcher: Matcher | None
    lora_slot: int | None = None
    """The slot of the request's LoRA adapter. The runner loads the adapter there if the slot holds another."""
    forks: tuple[BlockFork, ...] = ()
    """For a beam, how it gets the last of its `cached_tokens`, which do not fill a block."""
    num_claimed: int = 0
    """For a replay, how many of the last `tokens` are only claimed. The runner samples at each of their positions."""

    @property
    def settled_tokens(self) -> NDArray[np.int32]:
        """The prompt and the output so far."""
        return self.tokens[: len(self.tokens) - self.num_claimed]


class BlockCopy(NamedTuple):
    """A copy between device blocks and CPU blocks. It starts before its step, and may end many steps later.

    A save to the CPU reads its blocks at once, so the step may overwrite them.
    """

    id: int
    to_cpu: bool
    blocks: tuple[int, ...]
    cpu_blocks: tuple[int, ...]


class StateLoad(NamedTuple):
    """Before the step, a snapshot in `blocks` becomes the recurrent state of a batch slot."""

    batch_slot: int
    blocks: tuple[int, ...]


class StateSave(NamedTuple):
    """After the step's forward pass, a batch slot's recurrent state is copied to `blocks` as the snapshot `id`."""

    batch_slot: int
    blocks: tuple[int, ...]
    id: int


class Draft(NamedTuple):
    """The draft tokens that one step is to verify for one sequence."""

    size: int = 0
    token_ids: tuple[int, ...] = ()
    """Empty if the proposer computes the tokens on the device."""
    prefill: range = range(0)
    """The positions that a draft model must compute first. `size` is 0 until they reach the end of the sequence."""


NO_DRAFT = Draft()


class EncoderTask(NamedTuple):
    """An image for the vision tower. It is in every plan until its result has come back, or nobody needs it."""

    id: int
    key: bytes
    image: ImageInput


class EncoderPlan(NamedTuple):
    """The vision tower's part of a step. It follows the forward pass, which may still read what is evicted."""

    tasks: tuple[EncoderTask, ...]
    evicted: tuple[bytes, ...]
    num_tokens: int
    """The budget: the tower may do as much arithmetic as this many tokens take in the language model."""


class EncoderResult(NamedTuple):
    task_id: int
    key: bytes
    error: str = ""


@dataclass(frozen=True)
class SchedulerOutput:
    """The plan of one step. Entry `i` computes `counts[i]` tokens of `batch_slots[i]`, from position `starts[i]`.

    The runner keeps each batch slot's tokens and block tables, so a plan carries only the changes. It does not contain
    the last sampled tokens, and can therefore be made while the previous step is still running.
    """

    admissions: tuple[Admission, ...]
    new_blocks: IntArray
    """[n, 4]: the KV cache group, the batch slot, the index in the block table, and the block to write there."""
    sequence_ids: IntArray
    batch_slots: IntArray
    starts: IntArray
    counts: IntArray
    sampled: NDArray[np.bool_]
    """Whether the entry samples a token. Only an unfinished prefill does not."""
    draft_counts: IntArray
    """How many of the entry's last tokens are draft tokens."""
    drafts: Mapping[int, Draft]
    """Keyed by entry index."""
    copies: tuple[BlockCopy, ...] = ()
    preempted: tuple[int, ...] = ()
    """The ids of the sequences that were preempted to make room for this step."""
    verifies_in_parallel: bool = False
    """Whether all draft positions are sampled at once. See `runner/verification.py`."""
    state_loads: tuple[StateLoad, ...] = ()
    state_saves: tuple[StateSave, ...] = ()
    encoder: EncoderPlan | None = None

    def __len__(self) -> int:
        return len(self.batch_slots)

    @property
    def has_work(self) -> bool:
        return bool(len(self) or self.encoder)

    @cached_property
    def ends(self) -> IntArray:
        """The position at which each entry ends, not counting its draft tokens."""
        return self.starts + self.counts - self.draft_counts

    @property
    def verifies(self) -> bool:
        """Whether the step has draft tokens. If so, its sequences' lengths are unknown until it has completed."""
        return any(draft.size for draft in self.drafts.values())

    def admitted(self) -> tuple[AdmittedSequence, ...]:
        return tuple(AdmittedSequence(admission.request.id, admission.cached_tokens) for admission in self.admissions)

    def step_started(self, began_at_s: float = 0.0) -> StepStarted | None:
        """The message that tells the frontend who was admitted and who was preempted, or None if nobody was."""
        return StepStarted(self.admitted(), began_at_s, self.preempted) if self.admissions or self.preempted else None


class ModelRunnerOutput(NamedTuple):
    """The result of one step: a token and its logprob for each sampled entry of the plan, in order."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: Mapping[int, tuple[TopLogprob, ...]] = MappingProxyType({})
    """Keyed by index into `tokens`, for the requests that ask for them."""
    prompt_logprobs: tuple[PromptLogprobs, ...] = ()
    extra_tokens: Mapping[int, list[TokenLogprobs]] = MappingProxyType({})
    """Keyed by sequence id: the tokens that follow the one in `tokens`. Each accepted draft token yields one."""
    forward_s: float = 0.0
    """How long the forward pass took the host. On a GPU, that is only the time to launch it."""
    pooled: Sequence[bytes] = ()
    """From a pooling model: the result that stands in for each of `tokens`. It is empty if it was not finite."""
    beam_candidates: Mapping[int, tuple[BeamCandidate, ...]] = MappingProxyType({})
    """Keyed by index into `tokens`, for the sequences that are beams."""
    encoded: tuple[EncoderResult, ...] = ()
    """The vision tower's tasks that have ended in this step."""
    replayed: Mapping[int, list[TokenLogprobs]] = MappingProxyType({})
    """Keyed by sequence id: what was sampled at the claimed positions of a replay. These precede any in `tokens`."""


@dataclass
class SchedulerOutputBuilder:
    admissions: list[Admission] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    entries: list[tuple[int, int, int, int, bool]] = field(default_factory=list)
    """Each is (sequence id, batch slot, start, count without draft tokens, sampled)."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    preempted: list[int] = field(default_factory=list)
    verifies_in_parallel: bool = False
    state_loads: list[StateLoad] = field(default_factory=list)
    state_saves: list[StateSave] = field(default_factory=list)
    encoder: EncoderPlan | None = None

    def build(self, copies: tuple[BlockCopy, ...] = ()) -> SchedulerOutput:
        entries = np.fromiter(itertools.chain(*self.entries), np.int64).reshape(-1, 5)
        ids, batch_slots, starts, counts, sampled = entries.T
        draft_counts = np.zeros_like(counts)
        for entry, draft in self.drafts.items():
            draft_counts[entry] = draft.size
        return SchedulerOutput(
            admissions=tuple(self.admissions),
            new_blocks=np.array(self.new_blocks, np.int64).reshape(-1, 4),
            sequence_ids=ids,
            batch_slots=batch_slots,
            starts=starts,
            counts=counts + draft_counts,
            sampled=sampled.astype(bool),
            draft_counts=draft_counts,
            drafts=self.drafts,
            copies=copies,
            preempted=tuple(self.preempted),
            verifies_in_parallel=self.verifies_in_parallel,
            state_loads=tuple(self.state_loads),
            state_saves=tuple(self.state_saves),
            encoder=self.encoder,
        )
