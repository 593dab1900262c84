"""Continuous batching: in every step the running sequences advance, and waiting ones are admitted if there is room."""

import bisect
import hashlib
import itertools
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from steadylm.protocol.outputs import DraftAcceptance, EngineOutputs, PrefillProgress, SchedulerStats, WaitReason
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.manager import KVCacheManager
from steadylm.scheduler.output import Admission, Matcher, ModelRunnerOutput, SchedulerOutput, SchedulerOutputBuilder
from steadylm.scheduler.sequence import Sequence, SequenceStatus
from steadylm.scheduler.speculation import SpecDecodeConfig

HEADROOM_TOKENS = 64
"""The output that each sequence is expected to add soon. Admitting without room for it would only cause preemption."""

_MAX_LORA_QUEUE_SCAN = 256
_PRIORITY = attrgetter("priority_key")


class Scheduler:
    """Call `schedule` to plan a step, and `complete` with its result. Steps may overlap, and complete in order.

    No step is planned while one with draft tokens is in flight. The lengths of its sequences are unknown, and leaving
    them out of the next step would cost them more than the overlap gains.
    """

    def __init__(
        self,
        capacity: Capacity,
        reuse_prefixes: bool = True,
        never_preempt: bool = False,
        speculation: SpecDecodeConfig | None = None,
        num_lora_slots: int = 0,
    ) -> None:
        """With `never_preempt` (GUARANTEED_NO_EVICT), a sequence reserves blocks for its longest possible output."""
        self.capacity, self.speculation, self._reuse_prefixes = capacity, speculation, reuse_prefixes
        self.lora_slots = LoRASlots(num_lora_slots)
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # both lists are sorted by `priority_key`, the most urgent first
        self.running: list[Sequence] = []
        self.free_batch_slots = list(reversed(range(capacity.max_batch_size)))
        headroom = capacity.max_seq_len if never_preempt else HEADROOM_TOKENS
        self._kv = KVCacheManager(capacity, capacity.num_cpu_blocks if reuse_prefixes else 0, self.running, headroom)
        self.block_pool, self.cpu_cache = self._kv.block_pool, self._kv.cpu_cache
        self._drafts_in_flight = False

        self._waiting_for: WaitReason | None = None  # this and the following are only for `SchedulerStats`
        self._starved: tuple[int, ...] = ()
        self._num_steps = self._num_preempted = self._num_preemptions = self._num_recomputed = 0
        self._num_reused_blocks = self._num_drafted = self._num_accepted = 0

    def add(self, request: SequenceRequest, matcher: Matcher | None = None) -> None:
        # Only sequences with the same scope share blocks. Without reuse, the samples of one prompt still do.
        scope = (request.cache_salt, request.lora_name, None if self._reuse_prefixes else request.parent_id)
        root_key = hashlib.sha256(repr(scope).encode()).digest()
        capacity, lookahead = self.capacity, self.speculation.planner.lookahead if self.speculation else 0
        sequence = Sequence(request, matcher, capacity.max_seq_len, capacity.block_size, root_key, lookahead)
        assert request.id not in self.sequences
        assert 0 < len(sequence.tokens) < sequence.max_length
        assert capacity.blocks_needed(sequence.max_length) <= capacity.num_blocks, "a sequence alone must fit"
        self.sequences[request.id] = sequence
        bisect.insort(self.waiting, sequence, key=_PRIORITY)

    def cancel(self, sequence_id: int) -> None:
        sequence = self.sequences.get(sequence_id)
        if sequence is not None and sequence.status is not SequenceStatus.FINISHED:
            self._set_status(sequence, SequenceStatus.FINISHED)

    def schedule(self) -> SchedulerOutput:
        plan = SchedulerOutputBuilder()
        if self._drafts_in_flight:
            return plan.build()
        # One token is set aside for each running sequence, so that no prompt can stall a stream. `budget` is the rest.
        budget, for_short_prompts = self._token_budget()
        self._starved = ()
        self._kv.begin_step()
        for sequence in self.running:  # preemption removes only sequences that this loop has yet to reach
            count = min(sequence.tokens_due, 1 + budget - for_short_prompts)
            if sequence.num_computed + count > sequence.num_allocated:
                count = self._allocate(sequence, count, plan)
            if count:
                self._add_entry(sequence, count, plan)
                budget -= count - 1

        obstacle = None
        while self.waiting and self.free_batch_slots and budget:
            sequence = self.lora_slots.next_to_admit(self.waiting)
            if obstacle := self._try_admit(sequence, plan):
                break
            count = self._allocate(sequence, min(sequence.tokens_due, budget), plan)
            self._add_entry(sequence, count, plan)
            budget -= count
        if self.waiting and not obstacle:
            obstacle = WaitReason.TOKEN_BUDGET if self.free_batch_slots else WaitReason.BATCH_SLOT
        self._waiting_for = obstacle

        if self.speculation and len(self.running) <= self.speculation.max_concurrency:
            self._add_drafts(self.speculation, budget, plan)
        return plan.build(self.cpu_cache.take_copies())

    def complete(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> EngineOutputs:
        samples = enumerate(zip(result.tokens, result.logprobs, strict=True))
        outputs, prefilled, prefill_tokens = [], [], 0
        verified = self._accept_drafts(plan, result)
        top_logprobs, extra_tokens = result.top_logprobs, result.extra_tokens  # locals, because the loop is hot
        running, finished, frees_early = SequenceStatus.RUNNING, SequenceStatus.FINISHED, self._kv.frees_early
        entries = zip(*(a.tolist() for a in (plan.sequence_ids, plan.starts, plan.ends, plan.sampled)), strict=True)
        for sequence_id, start, end, sampled in entries:
            sequence = self.sequences[sequence_id]
            # A prefill chunk is part of a prompt, or of a recomputation after preemption. It may be one token long.
            is_prefill = end - start > 1 or not sampled or start < sequence.prompt_length
            if is_prefill:
                prefilled.append(PrefillProgress(sequence_id, end))
                prefill_tokens += end - start
            if sampled:
                index, (token, logprob) = next(samples)
                if sequence.status is not finished:
                    outputs.append(output := sequence.append_token(token, logprob, top_logprobs.get(index, ())))
                    for extra in extra_tokens.get(sequence_id, ()):
                        if not output.finish_reason:
                            outputs.append(output := sequence.append_token(*extra))
                    if output.finish_reason:
                        self._set_status(sequence, finished)
            sequence.steps_in_flight -= 1
            if sequence.status is not running:
                self._release_if_idle(sequence)
            elif frees_early:  # if the next step is already in flight, it starts at `end`
                self._kv.free_unneeded(sequence, end if sequence.steps_in_flight else sequence.num_computed)

        if len(plan):
            self._num_steps += 1
        stats = self._stats(len(plan), len(prefilled), prefill_tokens)
        return EngineOutputs(
            tuple(outputs), stats, prompt_logprobs=result.prompt_logprobs, prefilled=tuple(prefilled), verified=verified
        )

    def _token_budget(self) -> tuple[int, int]:
        """Returns the step's tokens beyond one per running sequence, and the part of them kept for short prompts."""
        budget, limit = self.capacity.max_num_tokens - len(self.running), self.capacity.max_prefill_while_decoding
        # The next prompts that fit whole in a quarter of the budget need not wait for a long prefill to end.
        lengths = (sequence.length for sequence in itertools.islice(self.waiting, len(self.free_batch_slots)))
        totals = itertools.takewhile(lambda total: total <= budget // 4, itertools.accumulate(lengths))
        for_short_prompts = max(totals, default=0)
        if limit and len(self.sequences) > 1 and any(sequence.is_decoding for sequence in self.running):
            return min(budget, limit + for_short_prompts), for_short_prompts
        return budget, for_short_prompts

    def _allocate(self, sequence: Sequence, count: int, plan: SchedulerOutputBuilder) -> int:
        """Allocates blocks for up to `count` more tokens, and returns how many. It may preempt later sequences."""
        end = self._kv.limit_growth(sequence, sequence.num_computed + count)
        while self.block_pool.num_free < self._kv.num_missing_blocks(sequence, end):
            # A sequence that has stopped running keeps its batch slot and blocks until its last step completes.
            num_leaving = self.capacity.max_batch_size - len(self.free_batch_slots) - len(self.running)
            blocks_return_soon = num_leaving or self.cpu_cache.holds_blocks
            if blocks_return_soon or self.running[-1] is sequence:
                self._starved += (sequence.request.id,)
                return 0
            plan.preempted.append(self.running[-1].request.id)
            self._set_status(self.running[-1], SequenceStatus.WAITING)
        self._kv.allocate(sequence, end, plan)
        return end - sequence.num_computed

    def _try_admit(self, sequence: Sequence, plan: SchedulerOutputBuilder) -> WaitReason | None:
        """Gives the sequence a batch slot and its cached prefix, or returns the reason why it must wait."""
        if sequence.steps_in_flight:  # it was preempted, and has not released its blocks yet
            return WaitReason.BLOCKS
        if not self.lora_slots.has_room_for(sequence.request.lora_name):
            return WaitReason.LORA_SLOT
        kv = self._kv
        hit = kv.find_prefix(sequence)
        cost = kv.admission_cost(sequence, hit, kv.headroom)
        if cost > kv.num_spare:
            reserves_more = kv.headroom > HEADROOM_TOKENS
            if reserves_more and kv.admission_cost(sequence, hit, HEADROOM_TOKENS) <= kv.count_spare(HEADROOM_TOKENS):
                return WaitReason.RESERVATIONS  # it would fit without `never_preempt`
            return WaitReason.BLOCKS
        is_copying_from_cpu = kv.restore(hit)
        if is_copying_from_cpu:
            return WaitReason.CPU_OFFLOAD

        sequence.batch_slot = batch_slot = self.free_batch_slots.pop()
        kv.admit(sequence, hit, cost, plan)
        self._set_status(sequence, SequenceStatus.RUNNING)
        self._num_reused_blocks += hit.num_blocks * len(sequence.block_tables)
        self._num_recomputed += max(sequence.num_lost - sequence.num_computed, 0)
        request, tokens, num_cached = sequence.request, np.array(sequence.tokens), sequence.num_computed
        lora_slot = self.lora_slots.acquire(request.lora_name)
        plan.admissions.append(Admission(batch_slot, request, tokens, num_cached, sequence.matcher, lora_slot))
        return None

    def _add_entry(self, sequence: Sequence, count: int, plan: SchedulerOutputBuilder) -> None:
        batch_slot, start = sequence.batch_slot, sequence.num_computed
        assert batch_slot is not None
        sequence.num_computed = end = start + count
        sampled = end == sequence.length
        plan.entries.append((sequence.request.id, batch_slot, start, count, sampled))
        sequence.steps_in_flight += 1
        if sampled:
            sequence.length += 1
        self._kv.cache_full_blocks(sequence)

    def _add_drafts(self, speculation: SpecDecodeConfig, budget: int, plan: SchedulerOutputBuilder) -> None:
        """Gives decoding sequences what is left of the token budget and of the pool. A draft never preempts."""
        plan.verifies_in_parallel = speculation.parallel_verification
        for entry, (sequence_id, _, _, count, sampled) in enumerate(plan.entries):
            if count > 1 or not sampled:
                continue
            sequence = self.sequences[sequence_id]
            start = sequence.num_computed
            # One free block per group is left for each running sequence.
            free_blocks = max(self.block_pool.num_free // len(sequence.block_tables) - len(self.running), 0)
            max_size = min(
                sequence.acceptance.next_draft_len(speculation.token_cost),
                speculation.max_draft_len,
                sequence.max_length - sequence.length,
                sequence.num_allocated + free_blocks * sequence.block_size - start,
                budget,
            )
            if not (max_size := self._kv.limit_growth(sequence, start + max_size) - start):
                continue
            draft = speculation.planner.plan(sequence, self.block_pool, max_size, budget)
            if draft.size or draft.prefill:
                self._kv.allocate(sequence, start + draft.size, plan)
                plan.drafts[entry] = draft
                budget -= draft.size + len(draft.prefill)
                if draft.size:
                    self._drafts_in_flight = True
                if sequence.mask_changes_within(draft.size):
                    plan.verifies_in_parallel = False

    def _accept_drafts(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> tuple[DraftAcceptance, ...]:
        verified = []
        for entry, draft in plan.drafts.items():
            if draft.size:
                sequence_id = int(plan.sequence_ids[entry])
                accepted = len(result.extra_tokens.get(sequence_id, ()))
                self.sequences[sequence_id].accept_draft(draft.size, accepted)
                self._num_drafted += draft.size
                self._num_accepted += accepted
                self._drafts_in_flight = False
                verified.append(DraftAcceptance(sequence_id, draft.size, accepted))
        return tuple(verified)

    def _set_status(self, sequence: Sequence, status: SequenceStatus) -> None:
        """The only place where a sequence changes status. A move to WAITING is a preemption."""
        source = self.running if sequence.status is SequenceStatus.RUNNING else self.waiting
        del source[bisect.bisect_left(source, sequence.priority_key, key=_PRIORITY)]
        if sequence.is_preempted:
            self._num_preempted -= 1
        sequence.status, sequence.is_preempted = status, status is SequenceStatus.WAITING
        if sequence.is_preempted:
            self._num_preemptions += 1
            self._num_preempted += 1
            bisect.insort(self.waiting, sequence, key=_PRIORITY)
        elif status is SequenceStatus.RUNNING:
            bisect.insort(self.running, sequence, key=_PRIORITY)
        self._release_if_idle(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        """The only place that releases what a sequence holds. Nothing is released while a step in flight uses it."""
        if sequence.status is SequenceStatus.RUNNING or sequence.steps_in_flight:
            return
        if sequence.batch_slot is not None:
            self.free_batch_slots.append(sequence.batch_slot)
            self.lora_slots.release(sequence.request.lora_name)
            self._kv.free(sequence)
            sequence.num_lost = sequence.num_computed
            sequence.batch_slot, sequence.num_computed, sequence.num_draft_computed = None, 0, 0
        if sequence.status is SequenceStatus.FINISHED:
            del self.sequences[sequence.request.id]

    def _stats(self, scheduled: int, prefilling: int, prefill_tokens: int) -> SchedulerStats:
        return SchedulerStats(
            iteration=self._num_steps,
            scheduled=scheduled,
            prefilling=prefilling,
            prefill_tokens=prefill_tokens,
            running=len(self.running),
            queued=len(self.waiting),
            preempted=self._num_preempted,
            waiting_for=self._waiting_for,
            starved=self._starved,
            used_blocks=self.block_pool.num_blocks - self.block_pool.num_free,
            touched_blocks=self.block_pool.num_touched + self.cpu_cache.cpu_blocks.num_touched,
            total_new_blocks=self.block_pool.total_allocated,
            total_reused_blocks=self._num_reused_blocks,
            total_preemptions=self._num_preemptions,
            total_recomputed_tokens=self._num_recomputed,
            total_draft_tokens=self._num_drafted,
            total_accepted_tokens=self._num_accepted,
        )


@dataclass
class _LoRASlot:
    index: int
    adapter: str = ""
    ref_count: int = 0
    loaded_at: int = 0
    released_at: int = 0


class LoRASlots:
    """Tracks which LoRA adapters are on the device. The adapter name "" stands for the base model, and needs no slot.

    A sequence holds its adapter's slot for as long as its batch slot. An idle adapter is evicted in LRU order.
    """

    def __init__(self, count: int) -> None:
        self._slots = [_LoRASlot(index) for index in range(count)]
        self._clock = itertools.count(1)

    def has_room_for(self, adapter: str) -> bool:
        return not adapter or any(slot.adapter == adapter or not slot.ref_count for slot in self._slots)

    def next_to_admit(self, waiting: list[Sequence]) -> Sequence:
        """Returns the first waiting sequence, or one that may overtake it while it waits for a LoRA slot.

        A sequence may overtake if it needs no adapter, or if its adapter is loaded and is not the oldest loaded one.
        The oldest slot thus drains, so the first sequence cannot starve.
        """
        if self.has_room_for(waiting[0].request.lora_name):
            return waiting[0]
        _oldest, *others = sorted(self._slots, key=lambda slot: slot.loaded_at)
        allowed = {"", *(slot.adapter for slot in others)}
        candidates = itertools.islice(waiting, _MAX_LORA_QUEUE_SCAN)
        return next((sequence for sequence in candidates if sequence.request.lora_name in allowed), waiting[0])

    def acquire(self, adapter: str) -> int | None:
        """Returns the slot that has the adapter, or that it must be loaded into. The caller checked `has_room_for`."""
        if not adapter:
            return None
        slot = self._find(adapter)
        if slot is None:
            slot = min((each for each in self._slots if not each.ref_count), key=lambda each: each.released_at)
            slot.adapter, slot.loaded_at = adapter, next(self._clock)
        slot.ref_count += 1
        return slot.index

    def release(self, adapter: str) -> None:
        if adapter:
            slot = self._find(adapter)
            assert slot is not None
            assert slot.ref_count, f"the slot of {adapter} was released twice"
            slot.ref_count, slot.released_at = slot.ref_count - 1, next(self._clock)

    def _find(self, adapter: str) -> _LoRASlot | None:
        return next((slot for slot in self._slots if slot.adapter == adapter), None)
