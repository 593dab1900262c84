"""In-flight batching: every step, running sequences advance and waiting ones join if there is room."""

import bisect
import hashlib
import itertools
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from steadylm.core.request import SequenceRequest
from steadylm.core.results import Prefilled, StepReport, StepStats, Verified, Wait
from steadylm.scheduling.adapter_slots import AdapterSlots
from steadylm.scheduling.allocator import Allocator
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.drafting import Speculation
from steadylm.scheduling.plan import NO_DRAFT, Admission, PlanBuilder, StepPlan, StepResult
from steadylm.scheduling.sequence import Sequence, State

if TYPE_CHECKING:
    from steadylm.text.guides.matching import Matcher

HEADROOM_TOKENS = 64
"""Output that each sequence is expected to add soon. Admitting without room for it would only lead to preemption."""

_RANK = attrgetter("rank")


class Scheduler:
    """Call `schedule` for a plan and `complete` with its result, in the same order. Plans may overlap.

    Nothing is planned behind a step that verifies drafts: sitting a whole step out would cost its sequences more.
    """

    def __init__(
        self,
        capacity: Capacity,
        reuse_prefixes: bool = True,
        never_evict: bool = False,
        speculation: Speculation | None = None,
        num_adapter_slots: int = 0,
    ) -> None:
        self.capacity, self.speculation = capacity, speculation
        self.adapter_slots = AdapterSlots(num_adapter_slots)
        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # both by rank
        self.running: list[Sequence] = []
        self.free_rows = list(reversed(range(capacity.max_batch_size)))
        headroom = capacity.max_seq_len if never_evict else HEADROOM_TOKENS
        self._allocator = Allocator(capacity, capacity.num_host_blocks * reuse_prefixes, self.running, headroom)
        self.pool, self.host_cache = self._allocator.pool, self._allocator.host_cache
        self._reuse_prefixes, self._has_windows = reuse_prefixes, any(capacity.windows)
        self._verifying = False
        self._waiting_for: Wait | None = None
        self._starved: tuple[int, ...] = ()
        self._recomputed = 0
        self._iterations = self._paused = self._reused_blocks = self._preemptions = self._drafted = self._accepted = 0

    def add(self, request: SequenceRequest, matcher: "Matcher | None" = None) -> None:
        sharers = (request.cache_salt, request.adapter, None if self._reuse_prefixes else request.group)
        root_key = hashlib.sha256(repr(sharers).encode()).digest()
        lookahead = self.speculation.lookahead if self.speculation else 0
        sequence = Sequence(request, matcher, self.capacity.max_seq_len, self.capacity.block_size, root_key, lookahead)
        assert request.id not in self.sequences
        assert 0 < len(sequence.tokens) < sequence.max_length
        assert self.capacity.blocks_needed(sequence.max_length) <= self.pool.num_blocks, "a sequence alone must fit"
        self.sequences[request.id] = sequence
        bisect.insort(self.waiting, sequence, key=_RANK)

    def cancel(self, sequence_id: int) -> None:
        sequence = self.sequences.get(sequence_id)
        if sequence is not None and sequence.state is not State.ENDED:
            self._move(sequence, State.ENDED)

    def schedule(self) -> StepPlan:
        plan = PlanBuilder()
        if self._verifying:
            return plan.build()
        # Each running sequence is sure of one token, so that no prompt, however long, stalls a stream.
        spare_tokens, set_aside = self._budget()
        self._starved = ()
        self._allocator.begin_step()
        for sequence in self.running:  # preemption shortens this list from its far end only
            count = min(sequence.tokens_due, 1 + spare_tokens - set_aside)
            if sequence.num_computed + count > sequence.room:
                count = self._make_room(sequence, count, plan)
            if count:
                self._advance(sequence, count, plan)
                spare_tokens -= count - 1

        obstacle = None
        while self.waiting and self.free_rows and spare_tokens:
            sequence = self.adapter_slots.next_in_line(self.waiting)
            if obstacle := self._admit(sequence, plan):
                break
            count = self._make_room(sequence, min(sequence.tokens_due, spare_tokens), plan)
            self._advance(sequence, count, plan)
            spare_tokens -= count
        self._waiting_for = (obstacle or (Wait.BUDGET if self.free_rows else Wait.ROW)) if self.waiting else None

        if self.speculation and len(self.running) <= self.speculation.max_concurrency:
            self._add_drafts(self.speculation, spare_tokens, plan)
        return plan.build(self.host_cache.take_copies())

    def complete(self, plan: StepPlan, result: StepResult) -> StepReport:
        draws = enumerate(zip(result.tokens, result.log_probs, strict=True))
        outputs, prefilled, prefill_tokens = [], [], 0
        verified = self._settle_drafts(plan, result)
        tops, further, running, ended = result.tops, result.further, State.RUNNING, State.ENDED  # this loop is hot
        entries = zip(*(a.tolist() for a in (plan.sequence_ids, plan.starts, plan.ends, plan.sampled)), strict=True)
        for sequence_id, start, end, sampled in entries:
            sequence = self.sequences[sequence_id]
            if end - start > 1 or not sampled or start < sequence.prompt_length:
                prefilled.append(Prefilled(sequence_id, end))
                prefill_tokens += end - start
            if sampled:
                index, (token, log_prob) = next(draws)
                if sequence.state is not ended:
                    outputs.append(output := sequence.extend(token, log_prob, tops.get(index, ())))
                    for draw in further.get(sequence_id, ()):
                        if not output.finish_reason:
                            outputs.append(output := sequence.extend(*draw))
                    if output.finish_reason:
                        self._move(sequence, ended)
            sequence.steps_in_flight -= 1
            if sequence.state is not running:
                self._release_if_idle(sequence)
            elif self._has_windows:  # a later step in flight starts at `end`
                self._allocator.slide(sequence, end if sequence.steps_in_flight else sequence.num_computed)

        self._iterations += bool(len(plan))
        stats = self._stats(len(plan), len(prefilled), prefill_tokens)
        return StepReport(
            tuple(outputs), stats, prompt_scores=result.prompt_scores, prefilled=tuple(prefilled), verified=verified
        )

    def _budget(self) -> tuple[int, int]:
        """The step's tokens beyond one for each running sequence, and how many of those are kept for short prompts."""
        spare_tokens, limit = self.capacity.max_num_tokens - len(self.running), self.capacity.max_prefill_beside_streams
        set_aside = self._short_prompt_tokens(spare_tokens // 4)
        if limit and len(self.sequences) > 1 and any(sequence.is_decoding for sequence in self.running):
            spare_tokens = min(spare_tokens, limit + set_aside)
        return spare_tokens, set_aside

    def _short_prompt_tokens(self, most: int) -> int:
        """Of the prompts next in line that fit whole in `most`. They need not wait for a long prefill to end."""
        lengths = (sequence.length for sequence in itertools.islice(self.waiting, len(self.free_rows)))
        return max(itertools.takewhile(lambda total: total <= most, itertools.accumulate(lengths)), default=0)

    def _make_room(self, sequence: Sequence, count: int, plan: PlanBuilder) -> int:
        """Give it blocks for up to `count` more tokens, preempting younger sequences if need be. Returns how many."""
        end = self._allocator.reach(sequence, sequence.num_computed + count)
        while self.pool.num_free < self._allocator.missing(sequence, end):
            leaving = self.capacity.max_batch_size - len(self.free_rows) - len(self.running)
            if (
                leaving or self.host_cache.holds_blocks or self.running[-1] is sequence
            ):  # the first two give some back soon
                self._starved += (sequence.request.id,)
                return 0
            plan.preempted.append(self.running[-1].request.id)
            self._move(self.running[-1], State.WAITING)
        self._allocator.grow(sequence, end, plan)
        return end - sequence.num_computed

    def _admit(self, sequence: Sequence, plan: PlanBuilder) -> Wait | None:
        """Give the sequence a row and its cached prefix, if its tokens and some output will fit, or say why not."""
        if sequence.steps_in_flight:
            return Wait.BLOCKS
        if not self.adapter_slots.has_room_for(sequence.request.adapter):
            return Wait.ADAPTER
        allocator = self._allocator
        prefix = allocator.find(sequence)
        cost = allocator.cost(sequence, prefix, allocator.headroom)
        if cost > allocator.spare:
            reserving = allocator.headroom > HEADROOM_TOKENS
            if reserving and allocator.cost(sequence, prefix, HEADROOM_TOKENS) <= allocator.spare_with(HEADROOM_TOKENS):
                return Wait.RESERVATIONS
            return Wait.BLOCKS
        if allocator.fetch(prefix):
            return Wait.HOST_CACHE

        sequence.row = row = self.free_rows.pop()
        allocator.attach(sequence, prefix, cost, plan)
        self._move(sequence, State.RUNNING)
        self._reused_blocks += prefix.length * len(sequence.tables)
        self._recomputed += max(sequence.num_lost - sequence.num_computed, 0)
        tokens, slot = np.array(sequence.tokens), self.adapter_slots.hold(sequence.request.adapter)
        plan.admissions.append(Admission(row, sequence.request, tokens, sequence.num_computed, sequence.matcher, slot))
        return None

    def _advance(self, sequence: Sequence, count: int, plan: PlanBuilder) -> None:
        row, start = sequence.row, sequence.num_computed
        assert row is not None
        sequence.num_computed = end = start + count
        sampled = end == sequence.length
        plan.entries.append((sequence.request.id, row, start, count, sampled))
        sequence.steps_in_flight += 1
        sequence.length += sampled
        self._allocator.publish(sequence)

    def _add_drafts(self, speculation: Speculation, spare_tokens: int, plan: PlanBuilder) -> None:
        """Decoding sequences share what is left of the step and of the pool. A draft displaces nothing."""
        plan.verifies_in_parallel = speculation.parallel_verification
        for entry, (sequence_id, _, _, count, sampled) in enumerate(plan.entries):
            if count > 1 or not sampled:
                continue
            sequence = self.sequences[sequence_id]
            blocks_each = max(self.pool.num_free // len(sequence.tables) - len(self.running), 0)
            most = min(
                sequence.acceptance.next_draft_len(speculation.token_cost),
                speculation.max_draft_len,
                sequence.max_length - sequence.length,
                sequence.room + blocks_each * self.capacity.block_size - sequence.num_computed,
                spare_tokens,
            )
            if self._has_windows:
                most = self._allocator.reach(sequence, sequence.num_computed + most) - sequence.num_computed
            draft = speculation.drafter.draft(sequence, self.pool, most, spare_tokens) if most else NO_DRAFT
            if draft.size or draft.unread:
                self._allocator.grow(sequence, sequence.num_computed + draft.size, plan)
                plan.drafts[entry] = draft
                spare_tokens -= draft.size + len(draft.unread)
                self._verifying |= draft.size > 0
                if sequence.mask_changes_within(draft.size):
                    plan.verifies_in_parallel = False

    def _settle_drafts(self, plan: StepPlan, result: StepResult) -> tuple[Verified, ...]:
        verified = []
        for entry, draft in plan.drafts.items():
            if draft.size:
                sequence_id = int(plan.sequence_ids[entry])
                accepted = len(result.further.get(sequence_id, ()))
                self.sequences[sequence_id].settle(draft.size, accepted)
                self._drafted += draft.size
                self._accepted += accepted
                self._verifying = False
                verified.append(Verified(sequence_id, draft.size, accepted))
        return tuple(verified)

    def _move(self, sequence: Sequence, state: State) -> None:
        """The only place where a sequence changes state."""
        source = self.running if sequence.state is State.RUNNING else self.waiting
        del source[bisect.bisect_left(source, sequence.rank, key=_RANK)]
        if state is not State.ENDED:
            bisect.insort(self.running if state is State.RUNNING else self.waiting, sequence, key=_RANK)
        preempted = state is State.WAITING
        self._preemptions += preempted
        self._paused += preempted - sequence.preempted
        sequence.state, sequence.preempted = state, preempted
        self._release_if_idle(sequence)

    def _release_if_idle(self, sequence: Sequence) -> None:
        """The one exit for all that a sequence holds. What a step in flight refers to is not free."""
        if sequence.state is State.RUNNING or sequence.steps_in_flight:
            return
        if sequence.row is not None:
            self.free_rows.append(sequence.row)
            self.adapter_slots.release(sequence.request.adapter)
            self._allocator.release(sequence)
            sequence.num_lost = sequence.num_computed
            sequence.row, sequence.num_computed, sequence.num_read = None, 0, 0
        if sequence.state is State.ENDED:
            del self.sequences[sequence.request.id]

    def _stats(self, scheduled: int, prefilling: int, prefill_tokens: int) -> StepStats:
        return StepStats(
            iteration=self._iterations,
            scheduled=scheduled,
            prefilling=prefilling,
            prefill_tokens=prefill_tokens,
            running=len(self.running),
            queued=len(self.waiting),
            paused=self._paused,
            waiting_for=self._waiting_for,
            starved=self._starved,
            used_blocks=self.pool.num_blocks - self.pool.num_free,
            touched_blocks=self.pool.num_touched + self.host_cache.slots.num_touched,
            total_new_blocks=self.pool.total_allocated,
            total_reused_blocks=self._reused_blocks,
            total_preemptions=self._preemptions,
            total_recomputed_tokens=self._recomputed,
            total_draft_tokens=self._drafted,
            total_accepted_tokens=self._accepted,
        )
