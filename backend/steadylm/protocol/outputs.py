"""What the engine reports to the frontend: `StepStarted` before a step, and `EngineOutputs` after it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

NO_TOKEN = -1
"""In place of a token id: the logits allowed no token, or the sampled token was a stop token and was dropped."""


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    REPETITION = "repetition"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    ERROR = "error"


class WaitReason(StrEnum):
    """Why a sequence is waiting. The queue is served in order, so the reason of its head applies to all of it."""

    BATCH_SLOT = "row"
    BLOCKS = "blocks"
    RESERVATIONS = "reservations"
    """Blocks are free, but GUARANTEED_NO_EVICT has reserved them for other sequences."""
    TOKEN_BUDGET = "budget"
    """Other prefills use the step's whole token budget."""
    CPU_OFFLOAD = "host cache"
    LORA_SLOT = "adapter slot"
    """The only reason for which later sequences may overtake the head of the queue."""
    GRAMMAR = "grammar"
    ENGINE = "engine"


class TopLogprob(NamedTuple):
    token: int
    logprob: float


class TokenLogprobs(NamedTuple):
    """A token's logprob, and the likeliest tokens at its position."""

    token: int
    logprob: float
    top_logprobs: tuple[TopLogprob, ...] = ()


class PromptLogprobs(NamedTuple):
    """The logprobs of prompt tokens from `position` on. They are reported again if the prefill starts over."""

    sequence_id: int
    position: int
    logprobs: tuple[TokenLogprobs, ...]


class TokenOutput(NamedTuple):
    sequence_id: int
    token: int
    logprob: float
    finish_reason: FinishReason | None
    top_logprobs: tuple[TopLogprob, ...] = ()
    end_token: int = NO_TOKEN
    """The stop token that was sampled and dropped, if any. The logprobs then describe this token."""
    pooled: bytes = b""
    """A pooling sequence's embedding or scores, as float32. It comes with the finish reason, and with `NO_TOKEN`."""
    error: str = ""
    """With `FinishReason.ERROR`, the cause, if it was not the model's logits."""


class AdmittedSequence(NamedTuple):
    """A sequence that has been given a batch slot."""

    sequence_id: int
    cached_tokens: int


class PrefillProgress(NamedTuple):
    sequence_id: int
    position: int


class DraftAcceptance(NamedTuple):
    sequence_id: int
    draft_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class StepStarted:
    """Sent before a step that admits or preempts. If the engine then dies, the frontend knows who had started."""

    admitted: tuple[AdmittedSequence, ...]
    began_at_s: float = 0.0
    preempted: tuple[int, ...] = ()
    """The ids of sequences preempted for this step. Apply these before `admitted`."""


@dataclass(frozen=True)
class SchedulerStats:
    """The work of one step, and the scheduler's state after it. Counts are of sequences unless named otherwise."""

    iteration: int = 0
    scheduled: int = 0
    prefilling: int = 0
    prefill_tokens: int = 0
    running: int = 0
    encoding: int = 0
    """Images that the vision encoder is encoding, or is about to."""
    queued: int = 0
    preempted: int = 0
    """Sequences that were preempted and have not resumed. They also count in `queued`."""
    waiting_for: WaitReason | None = None
    """Why the scheduler's queue waits. None if it is empty; `queued` also counts sequences that wait for a grammar."""
    starved: tuple[int, ...] = ()
    """The ids of running sequences that skipped this step because no KV block was free."""
    used_blocks: int = 0
    touched_blocks: int = 0
    """KV cache blocks and CPU blocks that are resident in memory, because they have been used or prefaulted."""
    total_new_blocks: int = 0
    total_reused_blocks: int = 0
    total_preemptions: int = 0
    total_recomputed_tokens: int = 0
    """Tokens computed a second time because their sequence was preempted."""
    total_draft_tokens: int = 0
    total_accepted_tokens: int = 0
    encoder_cache_bytes: int = 0
    """The bytes of the vision encoder's outputs that are held now."""
    total_images: int = 0
    """Counted when their sequence is admitted."""
    total_images_in_prefix: int = 0
    """Those of `total_images` that were inside a prefix cache hit, and so needed no embeddings."""
    total_encoder_cache_hits: int = 0
    total_images_encoded: int = 0
    total_encoder_failures: int = 0

    def __add__(self, other: "SchedulerStats") -> "SchedulerStats":
        """Combines two schedulers' statistics. Counts add, `starved` is joined, and the first `waiting_for` is kept."""
        sums = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "waiting_for"}
        return SchedulerStats(waiting_for=self.waiting_for or other.waiting_for, **sums)


@dataclass(frozen=True)
class EngineOutputs:
    outputs: tuple[TokenOutput, ...]
    stats: SchedulerStats
    began_at_s: float = 0.0
    ended_at_s: float = 0.0
    """Both times are on the monotonic clock, which all processes of a machine share."""
    prompt_logprobs: tuple[PromptLogprobs, ...] = ()
    prefilled: tuple[PrefillProgress, ...] = ()
    verified: tuple[DraftAcceptance, ...] = ()
