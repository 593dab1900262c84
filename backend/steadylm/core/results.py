"""What the engine reports after a step."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

NO_TOKEN = -1
"""Stands for a token where there is none: the logits allowed no choice, or an end token was dropped."""


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"


class TokenOutput(NamedTuple):
    sequence_id: int
    token: int
    log_prob: float
    finish_reason: FinishReason | None


class Started(NamedTuple):
    """A sequence has been given a batch row."""

    sequence_id: int
    cached_tokens: int


@dataclass(frozen=True)
class StepStats:
    """The work of one step, and the scheduler's state after it. Counts are of sequences unless named otherwise."""

    iteration: int = 0
    scheduled: int = 0
    prefilling: int = 0
    prefill_tokens: int = 0
    running: int = 0
    queued: int = 0
    paused: int = 0
    """Preempted and not yet resumed; these are among the queued."""
    used_blocks: int = 0
    total_reused_blocks: int = 0
    total_preemptions: int = 0


@dataclass(frozen=True)
class StepReport:
    started: tuple[Started, ...]
    outputs: tuple[TokenOutput, ...]
    stats: StepStats
    began_at_s: float = 0.0
    ended_at_s: float = 0.0
    """On the monotonic clock, which all processes of a machine share."""
