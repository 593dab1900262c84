"""A model without arithmetic, which checks every position that a token attends to, and a device that does its work
late."""

import itertools
import math
from collections import deque
from functools import partial

import numpy as np

from steadylm.protocol.beam_search import BeamCandidate
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.runner.logits_processor import TokenMask
from steadylm.runner.verification import parallel_samples, verify_in_parallel, verify_sequentially
from steadylm.scheduler.output import ModelRunnerOutput

VOCAB_SIZE = 24
END_TOKEN, NAN_TOKEN, DEADLY_TOKEN = 0, VOCAB_SIZE, VOCAB_SIZE + 1
"""The last two come only in prompts: one spoils its own logits, and one kills the engine."""
STOP_TOKEN = 7
"""Its letter is a stop string, which only `llm` knows of. The engine runs on past it."""
REPETITIVE_SEED = 4
"""Its requests mostly go round the same few tokens, so that n-grams are often right."""


class Crash(Exception):
    pass


class Matcher:
    """A grammar that allows a third of the tokens. Which third depends on every token that it has been given."""

    def __init__(self, output_ids=()):
        self._consumed = list(output_ids)

    @property
    def num_consumed(self):
        return len(self._consumed)

    @property
    def mask_time_s(self):
        """Every other mask is so slow that a step has room for only one."""
        return 0.015 * (self.num_consumed % 2)

    def consume(self, token_ids):
        self._consumed += token_ids

    def allowed_tokens(self):
        third = hash(tuple(self._consumed)) % 3
        return np.arange(VOCAB_SIZE) % 3 == third, third == END_TOKEN


def next_token(request, kv, allowed):
    if request.prompt_ids[-1] == NAN_TOKEN:
        return NO_TOKEN
    choices = range(VOCAB_SIZE) if allowed is None else np.flatnonzero(allowed).tolist()
    number = hash((tuple(kv), request.sampling.seed, request.sample_index))
    if request.sampling.seed == REPETITIVE_SEED and number // 1000 % 6:
        number = 1 + len(kv) % 3
    return choices[number % len(choices)]


def beam_candidates(request, kv):
    """Every token, the best first. The scores are coarse, so that some tie."""
    if request.prompt_ids[-1] == NAN_TOKEN:
        return (BeamCandidate(0, math.nan, math.nan),)
    scores = [-(hash((kv[-1], token)) % 97) / 8 for token in range(VOCAB_SIZE)]
    best_first = sorted(range(VOCAB_SIZE), key=scores.__getitem__, reverse=True)
    return tuple(BeamCandidate(token, scores[token], scores[token]) for token in best_first)


def stored(previous, token):
    """As with real keys and values, a slot's content depends on its token and on all before it."""
    return hash((previous, token))


def origin(request):
    """Adapters are named by numbers, and change every key and value."""
    return int(request.lora_name or 0)


def kv_of(request, tokens):
    return list(itertools.accumulate(tokens, stored, initial=origin(request)))[1:]


def run_alone(request, max_seq_len, has_stop_string):
    """The output and the finish reason, with no scheduler, blocks or cache."""
    kv, output, sampling = kv_of(request, request.prompt_ids), [], request.sampling
    while len(output) != sampling.max_tokens and len(kv) < max_seq_len:
        token = next_token(request, kv, Matcher(output).allowed_tokens()[0] if request.grammar else None)
        if token == NO_TOKEN or token in sampling.stop_token_ids:
            return output, "error" if token == NO_TOKEN else "stop"
        output.append(token)
        if (token,) in sampling.stop_words_list or (has_stop_string and token == STOP_TOKEN):
            return output, "stop"
        if request.replay_ids and (token != request.replay_ids[len(output) - 1] or output == [*request.replay_ids]):
            break
        kv.append(stored(kv[-1], token))
    return output, "length"


class Runner:
    """Keeps the state that the real runner keeps, and learns of it the same way: from the plans alone.

    Steps are queued, and run in order when they are waited for, or by chance before. A copy moves a block at a time, in
    any order and at any time after its place in that queue, and its targets hold garbage meanwhile.
    """

    def __init__(self, capacity, rng, predicts=False):
        self._size, self._windows, self._rng = capacity.block_size, [group.window for group in capacity.groups], rng
        self._blocks = [self._garbage() for _ in range(capacity.num_blocks)]
        self._draft_blocks = [self._garbage() for _ in range(capacity.num_blocks)]
        self._slots = [self._garbage() for _ in range(capacity.num_cpu_blocks)]
        width = capacity.blocks_for(capacity.max_seq_len)
        self._tables = [[[0] * width for _ in range(capacity.max_batch_size)] for _ in capacity.groups]
        self._occupants = [None] * capacity.max_batch_size
        self._masks = [None] * capacity.max_batch_size  # these are the host's
        self._slot_of, self._adapter_in = {}, {}
        self._queue, self._moves = deque(), {}
        self._admitted_at = [0] * capacity.max_batch_size if predicts and not any(self._windows) else None
        self._copy_speed = rng.choice([0.05, 0.5, 1])

    def forward(self, plan):
        for admission in plan.admissions:
            self._masks[admission.batch_slot] = admission.matcher and TokenMask(admission, VOCAB_SIZE)
        forks = [fork for admission in plan.admissions for fork in admission.forks]
        reads_blocks = forks or plan.state_loads  # a restore may overwrite those
        after_forks = [copy for copy in plan.copies if reads_blocks and not copy.to_cpu]
        self._queue.extend(partial(self._begin_copy, copy) for copy in plan.copies if copy not in after_forks)
        self._queue.extend(partial(self._load_state, *load) for load in plan.state_loads)
        self._queue.extend(partial(self._fork, *fork) for fork in forks)
        self._queue.extend(partial(self._begin_copy, copy) for copy in after_forks)
        draft_ids = []
        self._queue.append(partial(self._forward, plan, draft_ids))
        self._progress()
        return draft_ids

    def sample(self, plan, draft_ids):
        if plan.verifies and plan.verifies_in_parallel:
            batch_slots, lengths, depths = parallel_samples(plan)
            assert not any(self._masks[batch_slot] for batch_slot in batch_slots[depths > 0]), (
                "a mask needs a token that has not arrived"
            )
            drawn = self._draw(batch_slots, lengths)
            return lambda: verify_in_parallel(plan, drawn(), draft_ids)
        first = self._draw(plan.batch_slots[plan.sampled], plan.ends[plan.sampled])
        if not plan.verifies:
            return first
        return lambda: verify_sequentially(
            plan, first(), draft_ids, lambda batch_slots, lengths, _: self._draw(batch_slots, lengths)()
        )

    def _draw(self, batch_slots, lengths):
        batch_slots, lengths = batch_slots.tolist(), lengths.tolist()
        masks, results = [self._masks[batch_slot] for batch_slot in batch_slots], []
        allowed = [
            mask and np.unpackbits(mask.bits(length), bitorder="little")
            for mask, length in zip(masks, lengths, strict=True)
        ]
        candidates = {}

        def draw():
            for row, (batch_slot, length) in enumerate(zip(batch_slots, lengths, strict=True)):
                request, _, kv = self._occupants[batch_slot]
                if request.beam_step:
                    candidates[row] = beam_candidates(request, kv[:length])[: request.beam_step.num_candidates]
            results.append(list(map(self._sample, batch_slots, lengths, allowed)))

        self._queue.append(draw)
        self._progress()

        def wait():
            while not results:
                self._queue.popleft()()
            for mask, token in zip(masks, results[0], strict=True):
                if mask:
                    mask.history.append(max(token, 0))
            return ModelRunnerOutput(results[0], [0.0] * len(batch_slots), beam_candidates=candidates)

        return wait

    def ended_copies(self, wait):
        self._progress()
        ended = [copy_id for copy_id, moves in self._moves.items() if not moves]
        for copy_id in ended:
            del self._moves[copy_id]
        return ended

    def _progress(self):
        while self._queue and self._rng.random() < 0.4:
            self._queue.popleft()()
        for moves in self._moves.values():
            while moves and self._rng.random() < self._copy_speed:
                target, source = moves.pop(self._rng.randrange(len(moves)))
                target[:] = source

    def _garbage(self):
        return [-1] * (self._size + 2)

    def _begin_copy(self, copy):
        pairs = [
            (self._slots[slot], self._blocks[block]) for slot, block in zip(copy.cpu_blocks, copy.blocks, strict=True)
        ]
        self._moves[copy.id] = [(slot, list(block)) if copy.to_cpu else (block, slot) for slot, block in pairs]
        for target, _ in self._moves[copy.id]:
            target[:] = self._garbage()

    def _load_state(self, batch_slot, blocks):
        raise AssertionError("a snapshot for a model without recurrent layers")

    def _fork(self, source, target):
        self._blocks[target][:] = self._blocks[source]

    def _forward(self, plan, draft_ids):
        for admission in plan.admissions:
            tokens = admission.tokens.tolist()
            self._occupants[admission.batch_slot] = admission.request, tokens, kv_of(admission.request, tokens)
            self._slot_of[admission.batch_slot] = admission.lora_slot
            self._adapter_in[admission.lora_slot] = admission.request.lora_name
            if self._admitted_at:
                self._admitted_at[admission.batch_slot] = admission.cached_tokens
        for table, batch_slot, index, block in plan.new_blocks.tolist():
            self._tables[table][batch_slot][index] = block
        for entry, draft in plan.drafts.items():
            batch_slot, end = plan.batch_slots[entry], plan.ends[entry]
            tokens = self._occupants[batch_slot][1]
            tokens[end:] = draft.token_ids
            if draft.prefill:
                self._run_draft_model(batch_slot, draft)
            elif not draft.token_ids:
                self._predict(batch_slot, end, draft.size)
            assert len(tokens) == end + draft.size
            draft_ids += tokens[end:]
        entries = list(
            zip(plan.batch_slots.tolist(), plan.starts.tolist(), (plan.starts + plan.counts).tolist(), strict=True)
        )
        for table, window in enumerate(self._windows):
            for entry in entries:
                self._store(self._blocks, table, *entry)
            for batch_slot, start, end in entries:
                self._attend(self._blocks, table, batch_slot, max(start + 1 - window, 0) if window else 0, end)

    def _run_draft_model(self, batch_slot, draft):
        """It is the same model, but for slips, and has no window."""
        (request, tokens, kv), start, end = self._occupants[batch_slot], draft.prefill.start, draft.prefill.stop
        self._store(self._draft_blocks, 0, batch_slot, start, end)
        self._attend(self._draft_blocks, 0, batch_slot, 0, end)
        for length in range(end, end + draft.size):
            self._store(self._draft_blocks, 0, batch_slot, length - 1, length)
            right = max(next_token(request, kv[:length], None), 0)
            tokens.append(right if self._rng.random() < 0.8 else 1)

    def _predict(self, batch_slot, end, size):
        """Its layer has read each block with the token after it."""
        request, tokens, kv = self._occupants[batch_slot]
        if self._admitted_at:
            assert end - 1 > self._admitted_at[batch_slot], "a prediction has no state to start from"
            found = [self._blocks[block][-2] for block in self._tables[0][batch_slot][: (end - 2) // self._size]]
            assert found == kv[self._size : end - 1 : self._size], "a prediction sees wrong KV"
        ahead = kv[: end - 1]
        for _ in range(size):
            ahead.append(stored(ahead[-1], tokens[-1]))
            tokens.append(max(next_token(request, ahead, None), 0) if self._rng.random() < 0.8 else 1)

    def _store(self, blocks, table, batch_slot, start, end):
        """A block's last element says which table's layers wrote it. The one before is the prediction layer's."""
        (request, tokens, kv), entries = self._occupants[batch_slot], self._tables[table][batch_slot]
        assert self._adapter_in[self._slot_of[batch_slot]] == request.lora_name, "a row's slot has another adapter"
        for position, token in enumerate(tokens[start:end], start):
            if token == DEADLY_TOKEN:
                raise Crash
            kv[position : position + 1] = [stored(kv[position - 1] if position else origin(request), token)]
            block = blocks[entries[position // self._size]]
            block[position % self._size], block[-1] = kv[position], table
            if self._admitted_at and position > self._admitted_at[batch_slot] and position % self._size == 0:
                blocks[entries[position // self._size - 1]][-2] = kv[position]

    def _attend(self, blocks, table, batch_slot, start, end):
        found, (first, offset) = [], divmod(start, self._size)
        for block in self._tables[table][batch_slot][first : -(-end // self._size)]:
            found += blocks[block][:-2]
            assert blocks[block][-1] == table, "a layer reads another's KV"
        assert found[offset : offset + end - start] == self._occupants[batch_slot][2][start:end], (
            "a token sees wrong KV"
        )

    def _sample(self, batch_slot, length, allowed):
        request, tokens, kv = self._occupants[batch_slot]
        token = next_token(request, kv[:length], allowed)
        tokens[length:] = [max(token, 0)]
        return token
