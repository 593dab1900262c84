"""Continuous batching: in every step the running sequences advance, and waiting ones are admitted if there is room."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

import numpy as np

from steadylm.protocol.outputs import (
    DraftAcceptance,
    EngineOutputs,
    PrefillProgress,
    SchedulerStats,
    TokenLogprobs,
    TokenOutput,
    WaitReason,
)
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.encoder_cache import EncoderCache, failed_sequences
from steadylm.scheduler.fair_share import FairShares, WaitingQueue
from steadylm.scheduler.kv_cache.manager import KVCacheManager
from steadylm.scheduler.lora_slots import LoRASlots
from steadylm.scheduler.mask_budget import MaskBudget
from steadylm.scheduler.output import Admission, Matcher, ModelRunnerOutput, SchedulerOutput, SchedulerOutputBuilder
from steadylm.scheduler.preemption import Patience, PreemptionPlanner, victim_for_blocks
from steadylm.scheduler.prefill_limit import PrefillLimit
from steadylm.scheduler.replay import ReplaySequence
from steadylm.scheduler.sequence import PoolingSequence, Sequence, SequenceStatus
from steadylm.scheduler.snapshot_planner import SnapshotPlanner
from steadylm.scheduler.speculation import SpecDecodeConfig
from steadylm.scheduler.token_budget import TokenBudget

HEADROOM_TOKENS = 64
"""The output that each sequence is expected to add soon. Admitting without room for it would only cause preemption."""

_LONG_QUEUE = 16
_PRIORITY_KEY, _PRIORITY = attrgetter("priority_key"), attrgetter("account.priority")
_PREEMPTION_HELPS = (WaitReason.BATCH_SLOT, WaitReason.BLOCKS, WaitReason.LORA_SLOT)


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
        pooled_positions: Callable[[SequenceRequest], range] | None = None,
    ) -> None:
        """With `never_preempt` (GUARANTEED_NO_EVICT), a sequence reserves blocks for its longest possible output.

        Nothing preempts it then, not even a higher priority. Nor is anything preempted without a KV cache, because a
        sequence then ends in the step that admits it.

        A pooling model gives `pooled_positions`, the positions whose hidden states a request needs.
        """
        self.capacity, self.speculation, self._reuse_prefixes = capacity, speculation, reuse_prefixes
        self._never_preempt, self._pooled_positions = never_preempt or not capacity.has_kv_cache, pooled_positions
        self.lora_slots, self.shares = LoRASlots(num_lora_slots), FairShares()
        self.encoder_cache = EncoderCache(capacity.vision) if capacity.vision else None
        self._ranks = [self]  # the schedulers that use those three
        self.encoder_budget = 0  # what the last plan left for the vision tower, in tokens
        self.sequences: dict[int, Sequence] = {}
        self.waiting = WaitingQueue(self.shares)
        self.running: list[Sequence] = []  # sorted by `priority_key`, the most urgent first
        self._leaving: dict[int, Sequence] = {}  # they have stopped running, but a step in flight uses their room
        self.free_batch_slots = list(reversed(range(capacity.max_batch_size)))
        headroom = capacity.max_seq_len if never_preempt else HEADROOM_TOKENS
        self._kv = KVCacheManager(capacity, capacity.num_cpu_blocks if reuse_prefixes else 0, self.running, headroom)
        self.block_pool, self.cpu_cache = self._kv.block_pool, self._kv.cpu_cache
        self._snapshots: SnapshotPlanner | None = None  # only for a model with recurrent layers
        if self._kv.snapshots:
            expects_turns = reuse_prefixes and not pooled_positions
            self._snapshots = SnapshotPlanner(capacity, self._kv.snapshots, self.running, expects_turns)
        self._drafts_in_flight = False
        self._patience, self._mask_budget = Patience(capacity, self.running), MaskBudget()
        self.prefill_limit = PrefillLimit(capacity) if capacity.max_prefill_while_decoding else None
        self._newly_preempted: list[int] = []

        self._waiting_for: WaitReason | None = None  # this and the following are only for `SchedulerStats`
        self._starved: tuple[int, ...] = ()
        self._num_steps = self._num_preempted = self._num_preemptions = self._num_recomputed = 0
        self._num_reused_blocks = self._num_drafted = self._num_accepted = 0

    def join(self, other: "Scheduler") -> None:
        """Shares another rank's LoRA slots, users' counters and encoder cache. Call it before adding any sequence."""
        self.lora_slots, self.shares, self._ranks = other.lora_slots, other.shares, other._ranks
        self.encoder_cache = other.encoder_cache
        self.waiting = WaitingQueue(self.shares)
        self._ranks.append(self)

    def add(self, request: SequenceRequest, matcher: Matcher | None = None) -> None:
        # Only sequences with the same scope share blocks. Without reuse, the samples of one prompt still do.
        scope = (request.cache_salt, request.lora_name, None if self._reuse_prefixes else request.parent_id)
        root_key = hashlib.sha256(repr(scope).encode()).digest()
        capacity, lookahead = self.capacity, self.speculation.planner.lookahead if self.speculation else 0
        account = self.shares.open(request.priority, request.user)
        sequence: Sequence
        if self._pooled_positions:
            positions = self._pooled_positions(request)
            sequence = PoolingSequence(request, account, capacity.block_size, root_key, positions.start)
        else:
            kind = ReplaySequence if request.replay_ids else Sequence
            sequence = kind(request, matcher, account, capacity.max_seq_len, capacity.block_size, root_key, lookahead)
        assert request.id not in self.sequences
        assert sequence.tokens_due > 0
        assert sequence.max_length <= capacity.max_seq_len
        assert capacity.blocks_needed(sequence.max_length) <= capacity.num_blocks, "a sequence alone must fit"
        for image in request.images:
            assert self.encoder_cache
            assert all(span.stop - span.start <= capacity.max_tile_tokens for span in image.spans)
        self.sequences[request.id] = sequence
        self.waiting.add(sequence)

    def cancel(self, sequence_id: int) -> None:
        sequence = self.sequences.get(sequence_id)
        if sequence is not None and sequence.status is not SequenceStatus.FINISHED:
            self._set_status(sequence, SequenceStatus.FINISHED)

    def schedule(self) -> SchedulerOutput:
        """Plans one priority after another: its running sequences advance, and then its waiting ones start."""
        plan = SchedulerOutputBuilder()
        if self._drafts_in_flight:
            return plan.build()
        self._starved, self._waiting_for = (), None
        self._kv.recount_spare()
        budget, may_admit = self._start_budget(), True
        deferred = self._mask_budget.start_step(self.running)
        if self.encoder_cache:
            deferred = deferred | self._advance_whole_tile(self.encoder_cache, budget, plan)
        for priority in sorted(self.shares.levels):
            left_before = budget.left
            self._advance(priority, budget, deferred, plan)
            if may_admit:
                may_admit = self._admit(priority, budget, plan)
            self.shares.advance_clock(priority, left_before - budget.left)

        if self.speculation and len(self.running) <= self.speculation.max_concurrency:
            self._add_drafts(self.speculation, budget.allowance, plan)
        if self.encoder_cache:
            self.encoder_budget = budget.for_encoder
            if len(self._ranks) == 1:  # otherwise `DPAttentionScheduler` plans it for all ranks
                plan.encoder = self.encoder_cache.plan(self.running, plan.admissions, self.encoder_budget)
        if self._snapshots:
            self._snapshots.add_saves(self.sequences, plan)
        plan.preempted, self._newly_preempted = self._newly_preempted, []
        return plan.build(self.cpu_cache.take_copies())

    def complete(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> EngineOutputs:
        samples = enumerate(zip(result.tokens, result.logprobs, strict=True))
        outputs: list[TokenOutput] = []
        prefilled, prefill_tokens = [], 0
        verified = self._accept_drafts(plan, result)
        # These are locals because the loop is hot.
        top_logprobs, extra_tokens, pooled = result.top_logprobs, result.extra_tokens, result.pooled
        running, finished, frees_early = SequenceStatus.RUNNING, SequenceStatus.FINISHED, self._kv.frees_early
        entries = zip(*(a.tolist() for a in (plan.sequence_ids, plan.starts, plan.ends, plan.sampled)), strict=True)
        for sequence_id, start, end, sampled in entries:
            sequence = self.sequences[sequence_id]
            # A prefill chunk is part of a prompt, or of a recomputation after preemption. It may be one token long.
            is_prefill = end - start > 1 or not sampled or start < sequence.prompt_length
            if is_prefill:
                prefilled.append(PrefillProgress(sequence_id, end))
                prefill_tokens += end - start
                outputs += self._append_replayed(sequence, result.replayed.get(sequence_id, ()))
            if sampled:
                index, (token, logprob) = next(samples)
                if pooled and sequence.status is not finished:
                    assert isinstance(sequence, PoolingSequence)
                    outputs.append(sequence.finish(pooled[index]))
                    self._set_status(sequence, finished)
                elif sequence.status is not finished:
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

        if self._snapshots:
            self._snapshots.complete(plan.state_saves, extra_tokens)
        if result.encoded:
            outputs += self._complete_images(result)
        if len(plan):
            self._num_steps += 1
            if self.prefill_limit:
                self.prefill_limit.record(plan, bool(prefilled), result.forward_s)
        stats = self._stats(len(plan), len(prefilled), prefill_tokens)
        if self.encoder_cache and len(self._ranks) == 1:
            stats = self.encoder_cache.with_stats(stats)
        return EngineOutputs(
            tuple(outputs), stats, prompt_logprobs=result.prompt_logprobs, prefilled=tuple(prefilled), verified=verified
        )

    def _append_replayed(self, sequence: Sequence, samples: Iterable[TokenLogprobs]) -> Iterator[TokenOutput]:
        for sample in samples:
            if sequence.status is SequenceStatus.FINISHED:
                return
            yield (output := sequence.append_token(*sample))
            if output.finish_reason:
                self._set_status(sequence, SequenceStatus.FINISHED)

    def _complete_images(self, result: ModelRunnerOutput) -> list[TokenOutput]:
        """Ends the sequences that need an image which could not be encoded, and returns their last outputs."""
        assert self.encoder_cache
        self.encoder_cache.complete(result.encoded)
        outputs = failed_sequences(self.running, result.encoded)
        for output in outputs:
            self._set_status(self.sequences[output.sequence_id], SequenceStatus.FINISHED)
        return outputs

    def _start_budget(self) -> TokenBudget:
        """The tokens of long prompts are limited while any sequence is decoding.

        A low limit keeps the gaps in streams short, but makes the queue wait. So it is multiplied by one more for every
        `_LONG_QUEUE` sequences that wait although a batch slot is free for them.
        """
        limit, num_tokens = self.prefill_limit, self.capacity.max_num_tokens
        if limit and len(self.sequences) > 1 and any(sequence.is_decoding for sequence in self.running):
            factor = 1 + min(len(self.waiting), len(self.free_batch_slots)) // _LONG_QUEUE
            return TokenBudget(num_tokens, lambda position: factor * limit.tokens_from(position))
        return TokenBudget(num_tokens, lambda position: num_tokens)

    def _advance_whole_tile(
        self, encoder_cache: EncoderCache, budget: TokenBudget, plan: SchedulerOutputBuilder
    ) -> set[Sequence]:
        """Plans the next bidirectional tile ahead of everything else. Returns its sequence, if there is one."""
        if tile := encoder_cache.next_whole_tile(self.running, self.capacity.max_num_tokens):
            sequence, count = tile
            if sequence.num_computed + count <= sequence.num_allocated or self._allocate(sequence, count, plan):
                self._add_entry(sequence, count, plan)
                budget.spend_on_prefill(count)
                return {sequence}
        return set()

    def _advance(
        self, priority: int, budget: TokenBudget, deferred: set[Sequence], plan: SchedulerOutputBuilder
    ) -> None:
        """Gives each running sequence of this priority its one token, and prefills as much more as `budget` allows."""
        start = bisect.bisect_left(self.running, priority, key=_PRIORITY)
        end = bisect.bisect_right(self.running, priority, key=_PRIORITY)
        running, num_lower = self.running[start : min(end, start + budget.left)], len(self.running) - end
        if deferred:
            running = [sequence for sequence in running if sequence not in deferred]
        next_prompts = self._next_prompts(priority, len(self.free_batch_slots) + num_lower)
        for_short_prompts = budget.start_priority(len(running), num_lower, next_prompts)
        for sequence in running:
            if sequence.is_preempted:  # just now, for an earlier sequence
                continue
            if (count := sequence.tokens_due) > 1:
                budget.start_chunk(sequence.num_computed)
                count = min(count, 1 + budget.allowance - for_short_prompts)
            if count > 1 or sequence.images:
                count = self._limit_chunk(sequence, count)
            if sequence.num_computed + count > sequence.num_allocated:
                count = self._allocate(sequence, count, plan)
            if count:
                self._add_entry(sequence, count, plan)
                if count > 1:
                    budget.spend_on_prefill(count - 1)

    def _limit_chunk(self, sequence: Sequence, count: int) -> int:
        """Shortens a chunk for its masks, a snapshot or an image that is not ready. The result may be 0."""
        count = self._mask_budget.limit_replay(sequence, count)
        if self._snapshots:
            count = self._snapshots.limit_chunk(sequence, count)
        if self.encoder_cache and sequence.images:
            count = self.encoder_cache.limit_chunk(sequence, count)
        return count

    def _next_prompts(self, priority: int, max_count: int) -> Iterator[int]:
        """Yields the lengths of the first sequences in the queue, as long as they have this priority."""
        for sequence in itertools.islice(self.waiting, max_count):
            if sequence.account.priority != priority:
                return
            yield sequence.length

    def _admit(self, priority: int, budget: TokenBudget, plan: SchedulerOutputBuilder) -> bool:
        """Admits waiting sequences of this priority, until one must wait. Returns whether lower priorities may follow.

        While the first in the queue waits for a LoRA slot, it holds nobody up: those who may overtake it take its turn.
        """
        while (sequence := self.waiting.first()) and sequence.account.priority <= priority:
            obstacle = self._admit_or_preempt(sequence, self.waiting, priority, budget, plan)
            if obstacle and self.lora_slots.is_full_without(sequence.request.lora_name):
                self._waiting_for = self._waiting_for or obstacle
                sequence = next(self.lora_slots.overtakers(self.waiting), None)
                if sequence is None or sequence.account.priority > priority:
                    break
                line = self.lora_slots.overtakers(self.waiting)
                obstacle = self._admit_or_preempt(sequence, line, priority, budget, plan)
            if obstacle:
                self._waiting_for = obstacle
                if obstacle is WaitReason.TOKEN_BUDGET:  # it has the first claim, so lower priorities prefill nothing
                    budget.prefill_left = 0
                if self.shares.is_contested(sequence.account.priority):
                    self._patience.count_wait(sequence)
                else:
                    self._patience.reset(priority)
                return False
        self._patience.reset(priority)
        return True

    def _admit_or_preempt(
        self,
        sequence: Sequence,
        line: Iterable[Sequence],
        priority: int,
        budget: TokenBudget,
        plan: SchedulerOutputBuilder,
    ) -> WaitReason | None:
        """Admits the sequence, which is the first of `line`, or preempts others for it, or returns why it must wait.

        After None, the caller looks at the queue again. It preempts only in the turn of its own `priority`.
        Later, a victim might be one that this step has admitted.
        """
        budget.leave_only(len(self.running) - bisect.bisect_right(self.running, priority, key=_PRIORITY))
        obstacle = self._try_admit(sequence, budget.allowance, plan)
        if obstacle is None:
            if sequence.tokens_due > 1:  # only now is it known how much of the prompt is cached
                budget.start_chunk(sequence.num_computed)
            count = self._limit_chunk(sequence, min(sequence.tokens_due, max(budget.allowance, 1)))
            if not (count := self._allocate(sequence, count, plan)):  # it waits for an image, in its batch slot
                return None
            if sequence.is_decoding:
                budget.spend_on_decode()
            else:
                budget.spend_on_prefill(count)
            self._add_entry(sequence, count, plan)
            return None
        may_preempt = budget.allowance and obstacle in _PREEMPTION_HELPS and sequence.account.priority == priority
        if may_preempt and (victims := self._find_victims(sequence, line, budget.allowance)):
            self._preempt(victims)
            return None
        return obstacle

    def _find_victims(self, first: Sequence, line: Iterable[Sequence], budget: int) -> list[Sequence]:
        """Returns the sequences to preempt for `first`, and for as many after it in `line` as one step can start."""
        # A restore from the CPU holds blocks only for a moment, and they may be the very ones that `first` needs.
        if self._never_preempt or first.steps_in_flight or self.cpu_cache.holds_blocks:
            return []
        priority, required = first.account.priority, list[Sequence]()
        if not self.lora_slots.has_room_for(first.request.lora_name):
            running = itertools.chain(*(rank.running for rank in self._ranks))
            if not (required := self.lora_slots.victims_for(priority, running)):
                return []
        among_equals = self._patience.has_run_out(priority) and self.shares.is_contested(priority)
        if not (required or among_equals or (self.running and self.running[-1].account.priority > priority)):
            return []

        planner = PreemptionPlanner(
            self.capacity, self._kv, self.shares, self.running, self._leaving.values(), among_equals
        )
        victims = planner.victims_for(first, [each for each in required if each.request.id in self.sequences])
        if victims is None:
            return []
        if required:
            self.lora_slots.drain(required[0].request.lora_name)
            return victims + [each for each in required if each.request.id not in self.sequences]
        budget -= first.length
        for sequence in itertools.islice(line, 1, None):
            is_ready = not sequence.steps_in_flight and self.lora_slots.has_room_for(sequence.request.lora_name)
            if budget <= 0 or sequence.account.priority > priority or not is_ready:
                break
            if (more := planner.victims_for(sequence)) is None:
                break
            victims += more
            budget -= sequence.length
        return victims

    def _preempt(self, victims: list[Sequence]) -> None:
        """A victim that this step has planned already gets its token, and releases its room when the step completes."""
        for victim in victims:
            owner = next(rank for rank in self._ranks if victim.request.id in rank.sequences)
            owner._newly_preempted.append(victim.request.id)
            owner._set_status(victim, SequenceStatus.WAITING)

    def _allocate(self, sequence: Sequence, count: int, plan: SchedulerOutputBuilder) -> int:
        """Allocates blocks for up to `count` more tokens, and returns how many. It may preempt other sequences."""
        end = self._kv.limit_growth(sequence, sequence.num_computed + count)
        while self.block_pool.num_free < self._kv.num_missing_blocks(sequence, end):
            blocks_return_soon = self._leaving or self.cpu_cache.holds_blocks
            if (
                blocks_return_soon
                or (victim := victim_for_blocks(self.running, self.capacity, self.shares)) is sequence
            ):
                self._starved += (sequence.request.id,)
                return 0
            self._preempt([victim])
        self._kv.allocate(sequence, end, plan)
        return self._limit_chunk(sequence, end - sequence.num_computed)  # a window may have cut into a tile

    def _try_admit(self, sequence: Sequence, budget: int, plan: SchedulerOutputBuilder) -> WaitReason | None:
        """Gives the sequence a batch slot and its cached prefix, or returns the reason why it must wait."""
        if not self.free_batch_slots:
            return WaitReason.BATCH_SLOT
        if budget < (1 if self.capacity.has_kv_cache else sequence.length):  # chunks need a KV cache between them
            return WaitReason.TOKEN_BUDGET
        if sequence.steps_in_flight:  # it was preempted, and has not released its blocks yet
            return WaitReason.BLOCKS
        if not self.lora_slots.has_room_for(sequence.request.lora_name):
            return WaitReason.LORA_SLOT
        kv = self._kv
        hit = kv.find_prefix(sequence)
        if self._snapshots and self._snapshots.is_hit_coming(sequence, hit):
            return WaitReason.TOKEN_BUDGET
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
        sequence.length_at_admission = sequence.length
        kv.admit(sequence, hit, cost, plan)
        forks = kv.fork_partial_block(sequence, hit, plan)
        if self._snapshots:
            self._snapshots.choose_stops(sequence, hit)
        self._set_status(sequence, SequenceStatus.RUNNING)
        if not (sequence.request.beam_step and sequence.request.output_ids):  # those are its own search's blocks
            self._num_reused_blocks += hit.num_blocks * len(sequence.block_tables)
        self._num_recomputed += max(sequence.num_lost - sequence.num_computed, 0)
        request, tokens, num_cached = sequence.request, np.array(sequence.tokens), sequence.num_computed
        lora_slot = self.lora_slots.acquire(request.lora_name)
        plan.admissions.append(
            Admission(batch_slot, request, tokens, num_cached, sequence.matcher, lora_slot, forks, sequence.num_claimed)
        )
        return None

    def _add_entry(self, sequence: Sequence, count: int, plan: SchedulerOutputBuilder) -> None:
        batch_slot, start = sequence.batch_slot, sequence.num_computed
        assert batch_slot is not None
        sequence.num_computed = end = start + count
        sampled = end == sequence.length
        plan.entries.append((sequence.id, batch_slot, start, count, sampled))
        sequence.steps_in_flight += 1
        sequence.account.tokens += count
        if sampled:
            sequence.length += 1
        self._kv.cache_full_blocks(sequence)

    def _add_drafts(self, speculation: SpecDecodeConfig, budget: int, plan: SchedulerOutputBuilder) -> None:
        """Gives decoding sequences what is left of the token budget and of the pool. A draft never preempts."""
        plan.verifies_in_parallel = speculation.parallel_verification
        for entry, (sequence_id, _, _, count, sampled) in enumerate(plan.entries):
            sequence = self.sequences[sequence_id]
            if count > 1 or not sampled or sequence.is_preempted:
                continue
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
            max_size = self._mask_budget.limit_draft(sequence, max_size)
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
        if sequence.status is SequenceStatus.RUNNING:
            del self.running[bisect.bisect_left(self.running, sequence.priority_key, key=_PRIORITY_KEY)]
            self._leaving[sequence.request.id] = sequence
            self._kv.recount_spare()
            self.shares.refund_deposit(sequence.account)
        else:
            self.waiting.remove(sequence)
        if sequence.is_preempted:
            self._num_preempted -= 1
        sequence.status, sequence.is_preempted = status, status is SequenceStatus.WAITING
        if sequence.is_preempted:
            self._num_preemptions += 1
            self._num_preempted += 1
            self.waiting.add(sequence)
        elif status is SequenceStatus.RUNNING:
            bisect.insort(self.running, sequence, key=_PRIORITY_KEY)
            sequence.account.num_running += 1
        self._release_if_idle(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        """The only place that releases what a sequence holds. Nothing is released while a step in flight uses it."""
        if sequence.status is SequenceStatus.RUNNING or sequence.steps_in_flight:
            return
        if sequence.batch_slot is not None:
            del self._leaving[sequence.request.id]
            self.free_batch_slots.append(sequence.batch_slot)
            self.lora_slots.release(sequence.request.lora_name)
            if self._snapshots:
                self._snapshots.release(sequence)
            self._kv.free(sequence)
            sequence.num_lost = sequence.num_computed
            sequence.batch_slot, sequence.num_computed, sequence.num_draft_computed = None, 0, 0
        if sequence.status is SequenceStatus.FINISHED:
            del self.sequences[sequence.request.id]
            self.shares.close(sequence.account)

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
