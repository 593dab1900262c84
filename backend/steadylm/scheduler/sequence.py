"""`Sequence`: the engine's one record of a prompt, its output so far, and everything that it holds."""

import hashlib
import math
from array import array
from dataclasses import dataclass
from enum import Enum, auto

from steadylm.protocol.outputs import NO_TOKEN, FinishReason, TokenOutput, TopLogprob
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.fair_share import Account
from steadylm.scheduler.output import Matcher
from steadylm.scheduler.prompt_images import prompt_images

_LOOP_CHECK_INTERVAL = 16
_LOOP_LIMITS = ((1024, 512), (4096, 2048))  # each is (tokens that must repeat, longest period)
_PRIOR_HITS, _PRIOR_MISSES = 2, 1
_DECAY_PER_DRAFT = 0.9
_MIN_PAUSE_STEPS, _MAX_PAUSE_STEPS = 4, 32


class SequenceStatus(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one KV cache group, in the order of their positions."""

    blocks: list[int]
    first: int
    """The entries before this index have been freed."""


class Sequence:
    """A request that is resumed after a restart is simply a sequence that already has output."""

    def __init__(
        self,
        request: SequenceRequest,
        matcher: Matcher | None,
        account: Account,
        max_seq_len: int,
        block_size: int,
        root_key: bytes,
        lookahead: int = 0,
    ) -> None:
        self.request, self.priority_key, self.account = request, request.priority_key, account
        self.matcher = matcher  # only the runner uses it, but it is kept here so that it survives a preemption
        self.last_mask_turn = 0  # see `MaskBudget`
        self.prompt_length = len(request.prompt_ids)
        self.images = prompt_images(request) if request.images else ()
        self.tokens = array("i", request.prompt_ids + request.output_ids)
        self.settled = self.tokens  # the prompt and the output; only in a replay does `tokens` have more
        self.length = len(self.tokens)  # also counts the tokens that steps in flight will sample
        self.max_length = min(max_seq_len, self.prompt_length + (request.sampling.max_tokens or max_seq_len))
        self.status = SequenceStatus.WAITING
        self.is_preempted = False
        self.steps_in_flight = 0
        self.acceptance = AcceptanceRate()

        self.batch_slot: int | None = None
        self.block_tables: list[BlockTable] = []  # one for each KV cache group
        self.num_allocated = 0  # the positions for which every table has a block
        self.num_computed = 0  # the tokens that have KV once the steps in flight have run, without unverified drafts
        self.num_reused = 0  # the tokens that came from the prefix cache at the last admission
        self.length_at_admission = 0
        self.num_lost = 0  # what `num_computed` was when the sequence was last preempted
        self.num_draft_computed = 0  # the tokens for which a draft model has KV
        self.num_cached_blocks = 0  # the leading blocks that have been added to the prefix cache
        self.freed_for_block = 0  # the block of the position that `free_unneeded` last ran for
        self.fork_points: tuple[int, ...] = ()  # lengths, in blocks, at which other prompts are likely to diverge
        self.snapshot_stops: list[int] = []  # the positions at which its prefill stops to save its recurrent state
        self.decode_snapshot: bytes | None = None  # the key of the snapshot that it took last while decoding

        self.block_size, self.lookahead = block_size, lookahead  # see `DraftPlanner.lookahead`
        self._keys = [root_key]  # followed by one key for each full block
        # Copies from `request`, which would be two cache misses away for every token.
        self.id, self._has_stop_words = request.id, bool(request.sampling.stop_words_list)
        self._end_tokens = frozenset(request.sampling.stop_token_ids)

    @property
    def tokens_due(self) -> int:
        """The tokens to compute before the next one can be sampled: one in decode, and more in prefill."""
        return self.length - self.num_computed if self.length < self.max_length else 0

    @property
    def is_decoding(self) -> bool:
        return self.num_computed >= max(self.length - 1, self.prompt_length)

    @property
    def max_reusable_blocks(self) -> int:
        """The most blocks that may come from the prefix cache. A position whose logits are needed must be computed."""
        length = self.length - self.num_claimed
        needs_prompt_logprobs = self.request.sampling.return_prompt_scores and length == self.prompt_length
        return 0 if needs_prompt_logprobs else (length - 1) // self.block_size

    @property
    def num_claimed(self) -> int:
        """How many of the last `tokens` a replay has yet to check."""
        return len(self.tokens) - len(self.settled)

    def expected_blocks(self, more_tokens: int) -> int:
        """The sequence's length in blocks after up to `more_tokens` more tokens."""
        return -(-min(self.length + more_tokens, self.max_length) // self.block_size)

    def block_key(self, index: int, group: int = 0) -> bytes:
        """The prefix cache key of a full block.

        It hashes `root_key`, which covers the cache salt and the LoRA adapter, and the tokens up to `lookahead` past
        the block's end. All placeholder tokens are alike, so it also hashes each image that has begun by then. KV cache
        group g appends g zero bytes, so that groups never share a key.
        """
        while len(self._keys) <= index + 1:
            start = (len(self._keys) - 1) * self.block_size
            stop = start + self.block_size + self.lookahead
            contents = self.tokens[start:stop].tobytes()
            for image in self.images:
                if start <= image.start < stop:
                    contents += image.prefix_key
            self._keys.append(hashlib.sha256(self._keys[-1] + contents).digest())
        return self._keys[index + 1] + bytes(group)

    def partial_block_key(self, sequence_id: int, length: int, group: int) -> bytes:
        """The prefix cache key of the last block of the beam with that id, when it had computed `length` tokens."""
        return self._keys[0] + b"beam %d %d %d" % (sequence_id, length, group)

    def mask_changes_within(self, draft_size: int) -> bool:
        """Whether the allowed tokens may differ among the positions of a draft that starts at `num_computed`."""
        request = self.request
        if request.grammar or any(len(word) > 1 for word in request.bad_words):
            return True
        min_length = self.prompt_length + request.sampling.min_tokens
        return self.num_computed < min_length <= self.num_computed + draft_size

    def accept_draft(self, drafted: int, accepted: int) -> None:
        """Each accepted draft token already has its KV, and has yielded one more sampled token."""
        self.acceptance.record(drafted, accepted)
        self.account.tokens += accepted
        self.num_computed += accepted
        self.length += accepted

    def append_token(self, token: int, logprob: float, top_logprobs: tuple[TopLogprob, ...]) -> TokenOutput:
        """Adds a sampled token, and returns the output for the frontend. An end token is not added."""
        if token == NO_TOKEN:
            return TokenOutput(self.id, NO_TOKEN, 0.0, FinishReason.ERROR)
        if token in self._end_tokens:
            return TokenOutput(self.id, NO_TOKEN, logprob, FinishReason.STOP, top_logprobs, end_token=token)
        self.settled.append(token)
        return TokenOutput(self.id, token, logprob, self._finish_reason(), top_logprobs)

    def _finish_reason(self) -> FinishReason | None:
        tokens = self.settled
        num_output = len(tokens) - self.prompt_length
        may_stop = self._has_stop_words or num_output % _LOOP_CHECK_INTERVAL == 0
        if may_stop and num_output >= (sampling := self.request.sampling).min_tokens:
            for word in sampling.stop_words_list:
                if word[-1] == tokens[-1] and len(word) <= num_output and tuple(tokens[-len(word) :]) == word:
                    return FinishReason.STOP
            if sampling.detect_loops and is_looping(tokens, num_output):
                return FinishReason.REPETITION
        return FinishReason.LENGTH if len(tokens) >= self.max_length else None


class PoolingSequence(Sequence):
    """The input of an embedding model or a reranker. It ends with its prompt, which may fill `max_seq_len`."""

    def __init__(
        self, request: SequenceRequest, account: Account, block_size: int, root_key: bytes, first_pooled: int
    ) -> None:
        """`first_pooled` is the first position whose hidden state is needed."""
        super().__init__(request, None, account, len(request.prompt_ids), block_size, root_key)
        self._first_pooled = first_pooled

    @property
    def tokens_due(self) -> int:
        return self.prompt_length - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return False

    @property
    def max_reusable_blocks(self) -> int:
        """The prefix cache has no hidden states, so a hit ends before the pooled positions."""
        return self._first_pooled // self.block_size

    def finish(self, pooled: bytes) -> TokenOutput:
        return TokenOutput(self.id, NO_TOKEN, 0.0, FinishReason.STOP if pooled else FinishReason.ERROR, pooled=pooled)


def may_be_looping(num_output: int) -> bool:
    """Whether `is_looping` checks an output of this length at all."""
    return num_output % _LOOP_CHECK_INTERVAL == 0 and num_output > _LOOP_LIMITS[0][0]


def is_looping(tokens: "array[int]", num_output: int) -> bool:
    """Whether the output, which is the last `num_output` tokens, ends in a long and exact repetition.

    For example, it is looping if each of the last 1,024 tokens equals the token 7 places before it. Tables and code
    look repetitive, but differ somewhere within that many tokens. The check has no state that a restart could lose.
    """
    if not may_be_looping(num_output):
        return False
    return any(
        tokens[-run:].tobytes() in tokens[-min(num_output, run + period) : -1].tobytes()
        for run, period in _LOOP_LIMITS
        if num_output > run
    )


class AcceptanceRate:
    """Chooses a sequence's draft length from its recent acceptance rate. It affects speed only, never the answer."""

    def __init__(self) -> None:
        self._hits = self._misses = 0.0
        self._pause_steps = self._steps_paused = 0

    def record(self, drafted: int, accepted: int) -> None:
        """A draft counts as one miss at most, because the tokens after the first rejected one were never tried."""
        self._hits = self._hits * _DECAY_PER_DRAFT + accepted
        self._misses = self._misses * _DECAY_PER_DRAFT + (1 if accepted < drafted else 0)
        if accepted:
            self._pause_steps = 0
        elif self._steps_paused:
            self._pause_steps = min(max(2 * self._pause_steps, _MIN_PAUSE_STEPS), _MAX_PAUSE_STEPS)
        self._steps_paused = 0

    def next_draft_len(self, token_cost: float) -> int:
        """The nth draft token saves a step with probability `rate ** n`, and is worth it if that exceeds `token_cost`.

        If not even the first is worth it, drafting pauses. One token is tried after the pause, and a miss doubles it.
        """
        hits = self._hits + _PRIOR_HITS
        rate = hits / (hits + self._misses + _PRIOR_MISSES)
        if length := int(math.log(token_cost) / math.log(rate)):
            return length
        self._steps_paused += 1
        return 1 if self._steps_paused > self._pause_steps else 0
