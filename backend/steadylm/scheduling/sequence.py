"""The one record of a sequence in the engine."""

import hashlib
from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from steadylm.core.request import SequenceRequest
from steadylm.core.results import NO_TOKEN, Alternative, FinishReason, TokenOutput
from steadylm.scheduling.acceptance import Acceptance
from steadylm.scheduling.loops import is_looping

if TYPE_CHECKING:
    from steadylm.text.guides.matching import Matcher


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass(slots=True)
class Table:
    """A sequence's blocks for some of the layers, by position."""

    window: int
    blocks: list[int]
    first: int
    """The entries before this are no longer held."""


class Sequence:
    """A prompt and its output so far, and whatever it holds. A resumed sequence is one that already has output."""

    def __init__(
        self,
        request: SequenceRequest,
        matcher: "Matcher | None",
        max_seq_len: int,
        block_size: int,
        root_key: bytes,
        lookahead: int = 0,
    ) -> None:
        self.request, self.rank = request, request.rank
        self.prompt_length = len(request.prompt_ids)
        self.matcher = matcher
        """The runner's to use. It is kept here so that it outlasts a preemption, and goes with the sequence."""
        self.tokens = array("i", request.prompt_ids + request.output_ids)
        self.length = len(self.tokens)
        """With the tokens that steps in flight will sample. The runner has those before we do."""
        self.max_length = min(max_seq_len, self.prompt_length + (request.sampling.max_tokens or max_seq_len))
        self.state = State.WAITING
        self.preempted = False

        self.row: int | None = None
        self.tables: list[Table] = []
        self.room = 0
        """The positions up to which every table has blocks."""
        self.slid_to = 0
        """The block whose window the tables last moved up to."""
        self.forks: tuple[int, ...] = ()
        """Lengths, in blocks, at which other prompts are likely to part from this one."""
        self.num_computed = 0
        """Tokens whose KV has been stored, or will be once the steps in flight have run. No draft counts unchecked."""
        self.num_reused = 0
        """What `num_computed` was at its admission."""
        self.num_lost = 0
        """What `num_computed` was when it last gave up its blocks."""
        self.num_published = 0
        """Leading blocks that the prefix cache knows of."""
        self.num_read = 0
        """Tokens whose KV a draft model has in `blocks`."""
        self.acceptance = Acceptance()
        self.steps_in_flight = 0

        self.block_size, self.lookahead = block_size, lookahead
        """A block is known by, and complete with, so many tokens after it."""
        self._keys = [root_key]  # then one for each full block, which also stands for all before it
        self._end_tokens = frozenset(request.sampling.stop_token_ids)

    @property
    def blocks(self) -> list[int]:
        """Of the first table, which is the one that a draft model uses."""
        return self.tables[0].blocks

    @property
    def tokens_due(self) -> int:
        """Tokens to compute before the next can be sampled: one when decoding, more when prefilling."""
        return self.length - self.num_computed if self.length < self.max_length else 0

    @property
    def is_decoding(self) -> bool:
        return self.num_computed >= max(self.length - 1, self.prompt_length)

    @property
    def reusable_blocks(self) -> int:
        """How many may come from the cache. A position whose logits are needed has to be computed."""
        scoring = self.request.sampling.return_prompt_scores and self.length == self.prompt_length
        return 0 if scoring else (self.length - 1) // self.block_size

    def block_key(self, index: int, table: int = 0) -> bytes:
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * self.block_size
            contents = self.tokens[start : start + self.block_size + self.lookahead].tobytes()
            self._keys.append(hashlib.sha256(self._keys[-1] + contents).digest())
        return self._keys[index + 1] + bytes(table)

    def mask_changes_within(self, draft_size: int) -> bool:
        """Whether the allowed tokens may differ among the draws that verify a draft from `num_computed` on."""
        request = self.request
        if request.grammar or any(len(word) > 1 for word in request.bad_words):
            return True
        may_end_at = self.prompt_length + request.sampling.min_tokens
        return self.num_computed < may_end_at <= self.num_computed + draft_size

    def settle(self, drafted: int, accepted: int) -> None:
        """An accepted token has its KV already, and has led to one more draw."""
        self.acceptance.record(drafted, accepted)
        self.num_computed += accepted
        self.length += accepted

    def extend(self, token: int, log_prob: float, top: tuple[Alternative, ...]) -> TokenOutput:
        """Take a sampled token, and say what the client gets of it."""
        if token == NO_TOKEN:
            return TokenOutput(self.request.id, NO_TOKEN, 0.0, FinishReason.ERROR)
        if token in self._end_tokens:
            return TokenOutput(self.request.id, NO_TOKEN, log_prob, FinishReason.STOP, top, end_token=token)
        self.tokens.append(token)
        return TokenOutput(self.request.id, token, log_prob, self._finish_reason(), top)

    def _finish_reason(self) -> FinishReason | None:
        sampling = self.request.sampling
        num_output = len(self.tokens) - self.prompt_length
        if num_output >= sampling.min_tokens:
            for word in sampling.stop_words_list:
                if word[-1] == self.tokens[-1] and len(word) <= num_output and tuple(self.tokens[-len(word) :]) == word:
                    return FinishReason.STOP
            if sampling.detect_loops and is_looping(self.tokens, num_output):
                return FinishReason.REPETITION
        return FinishReason.LENGTH if len(self.tokens) >= self.max_length else None
