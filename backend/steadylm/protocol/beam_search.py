"""What the engine is told about a beam search, and about one step of one of its beams."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

MAX_BEAM_WIDTH = 128
"""The most that the `max_beam_width` setting can allow."""
MAX_LENGTH_PENALTY = 10
MAX_BEAM_END_TOKENS = 64
"""Each end token costs every beam one more candidate in every step."""
NO_SAMPLING_VALUES = {"temperature": (0, 1), "top_k": (-1, 0, 1), "top_p": (0, 1), "min_p": (0,)}
"""A beam search draws nothing at random. These values change no logit and turn sampling off, so it accepts them."""


class EarlyStopping(StrEnum):
    """When a search that has `width` finished beams ends. The values are those of transformers' `early_stopping`."""

    TRUE = "true"
    """At once."""
    FALSE = "false"
    """When no running beam scores better, at its present length, than the worst finished one."""
    NEVER = "never"
    """When no running beam could do so at any length."""


@dataclass(frozen=True)
class BeamSearchParams:
    """Each returned beam is a `SequenceRequest` that has these. Its `sample_index` is its rank, with 0 for the best."""

    sequence_ids: tuple[int, ...]
    """An id for each running beam. The scheduler orders sequences by id, so these are assigned on arrival."""
    num_returned: int
    length_penalty: float
    early_stopping: EarlyStopping
    stop_words: tuple[str, ...] = ()
    """The frontend looks for those of other requests. Here they decide which beams go on, so the engine must too."""
    skipped_token_ids: tuple[int, ...] = ()
    """The special tokens that are left out of the text in which `stop_words` are looked for."""

    @property
    def width(self) -> int:
        return len(self.sequence_ids)


class BeamStep(NamedTuple):
    """Marks a sequence that computes the last token of a running beam, and reports the candidates for the next."""

    num_candidates: int
    forked_from: int | None
    """The id of the sequence that computed all earlier tokens in the step before. None in a search's first step."""


class BeamCandidate(NamedTuple):
    token: int
    logprob: float
    """The model's own."""
    score: float
    """The logprob after bias and penalties, or -inf if the token is not allowed."""


def why_not_with_beams(name: str, value: float | None) -> str:
    """What is wrong with this value of one of `NO_SAMPLING_VALUES`, or ""."""
    if value is None or value in NO_SAMPLING_VALUES[name]:
        return ""
    allowed = " or ".join(map(str, NO_SAMPLING_VALUES[name]))
    return f"cannot be {value:g} in a beam search, which does not sample; leave it out or send {allowed}"
