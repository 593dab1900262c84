"""What must hold of the scheduler after every step, worked out afresh from its sequences."""

import math
from collections import Counter
from collections.abc import Sized

from steadylm.protocol.outputs import WaitReason
from steadylm.scheduler.fair_share import DEPOSIT_TOKENS
from steadylm.scheduler.preemption import PATIENCE_STEPS
from steadylm.scheduler.scheduler import HEADROOM_TOKENS
from steadylm.scheduler.sequence import SequenceStatus


def check_conservation(scheduler, plans_in_flight):
    pool, sequences = scheduler.block_pool, scheduler.sequences
    references, batch_slots = [0] * pool.num_blocks, list(scheduler.free_batch_slots)
    in_flight = {sequence_id for plan in plans_in_flight for sequence_id in plan.sequence_ids.tolist()}
    assert in_flight <= sequences.keys(), "a sequence was forgotten while a step referred to it"
    for sequence_id, sequence in sequences.items():
        holds = sequence.status is SequenceStatus.RUNNING or sequence_id in in_flight
        assert (sequence.batch_slot is not None) == holds, "a batch slot is held too long, or given back too soon"
        num_tables = len(scheduler.capacity.groups) if holds else 0
        assert len(sequence.block_tables) == num_tables, "blocks are held too long, or given back too soon"
        assert holds or sequence.status is SequenceStatus.WAITING, "an ended sequence lingers"
        if holds:
            batch_slots.append(sequence.batch_slot)
            for table in sequence.block_tables:
                for block in table.blocks[table.first :]:
                    references[block] += 1
    for each in scheduler.cpu_cache.in_flight.values():
        for block in each.held_blocks:
            references[block] += 1
    assert sorted(batch_slots) == list(range(scheduler.capacity.max_batch_size)), "a batch slot is lost or given twice"
    assert references == pool._ref_counts, "reference counts are wrong"
    assert references.count(0) == pool.num_free, "a block is lost or given twice"


def check_windows(scheduler, plan_in_flight):
    """A table holds all that a step in flight or the next one sees, and under two blocks before that."""
    size, cached = scheduler.capacity.block_size, scheduler.block_pool._evictable
    assert scheduler.block_pool._out_of_window.keys() <= cached.keys(), (
        "a block is in use, and first in line for eviction"
    )
    starts = dict(zip(plan_in_flight.sequence_ids.tolist(), plan_in_flight.starts.tolist(), strict=True))
    for sequence_id, sequence in scheduler.sequences.items():
        position = starts.get(sequence_id, sequence.num_computed)
        for (_, window), table in zip(scheduler.capacity.groups, sequence.block_tables, strict=False):
            first_seen = max(position + 1 - window, 0) if window else 0
            assert table.first * size <= first_seen, "a block in sight was given back"
            if sequence.status is SequenceStatus.RUNNING:
                assert first_seen - table.first * size < 2 * size, "a block out of sight is still held"


def _passed(scheduler, plan, request):
    """Whether a sequence still waits that has a higher priority, or is an earlier one of the same user."""
    return any(
        each.priority_key < request.priority_key
        and (each.request.priority < request.priority or each.request.user == request.user)
        for each in scheduler.sequences.values()
        if each.status is SequenceStatus.WAITING and each.request.id not in plan.preempted
    )


def check_order(scheduler, plan):
    """Returns whether a sequence was passed, which only the want of a LoRA slot excuses."""
    waiting = [each for each in scheduler.sequences.values() if each.status is SequenceStatus.WAITING]
    assert sorted(waiting, key=id) == sorted(scheduler.waiting, key=id), "the queue has lost a sequence"
    passed = any(_passed(scheduler, plan, admission.request) for admission in plan.admissions)
    assert not passed or scheduler.lora_slots._slots, "admitted out of order"
    return passed


def _lora_holders(scheduler):
    holders = Counter(each.request.lora_name for each in scheduler.sequences.values() if each.batch_slot is not None)
    del holders[""]
    return holders


def _next_in_line(scheduler):
    """The first in the queue. If other adapters hold every LoRA slot, also the first that may overtake it."""
    first, slots, holders = scheduler.waiting.first(), scheduler.lora_slots._slots, _lora_holders(scheduler)
    if first is None:
        return []
    if first.request.lora_name in ("", *holders) or len(holders) < len(slots):
        return [first]
    allowed, seen = {"", *holders} - {min(slots, key=lambda slot: slot.loaded_at).adapter}, set()
    for each in scheduler.waiting:
        is_held_back = each.account in seen and scheduler.shares.is_contested(each.request.priority)
        if each.request.lora_name in allowed and not is_held_back:
            return [first, each]
        seen.add(each.account)
    return [first]


def _most_blocks(capacity, sequence):
    """A generous bound on what a sequence holds and is promised."""
    return capacity.blocks_for(min(sequence.length + HEADROOM_TOKENS, sequence.max_length)) * len(capacity.groups)


def _num_leaving(scheduler):
    return scheduler.capacity.max_batch_size - len(scheduler.free_batch_slots) - len(scheduler.running)


def awaits_snapshot(scheduler, sequence):
    """A running sequence of no lower priority is about to save a state that this one could start from."""
    return scheduler._waiting_for is WaitReason.TOKEN_BUDGET and any(
        other.tokens[:stop] == sequence.tokens[:stop] and other.request.priority <= sequence.request.priority
        for other in scheduler.running
        for stop in other.snapshot_stops
    )


def _most_borrowed(capacity):
    """What a sequence with recurrent state may need only to start: a snapshot, and a beam's partial blocks."""
    return capacity.snapshot_blocks + len(capacity.groups) if capacity.snapshot_blocks else 0


def check_priority(scheduler, plan):
    """No priority inversion: the next sequence in the queue never waits for resources that a lower priority holds."""
    if len(plan):
        for sequence in _next_in_line(scheduler):
            _check_priority_of(sequence, scheduler, plan)


def _check_priority_of(first, scheduler, plan):
    capacity, reason = scheduler.capacity, scheduler._waiting_for
    lower = [each for each in scheduler.running if each.request.priority > first.request.priority]
    others = [each for each in scheduler.running if each not in lower]
    chunks = dict(zip(plan.sequence_ids.tolist(), (plan.ends - plan.starts).tolist(), strict=True))
    if reason is WaitReason.TOKEN_BUDGET and not scheduler.lora_slots._slots:
        assert all(chunks.get(each.request.id, 0) <= 1 for each in lower), "a lower priority took the token budget"
    has_tokens = len(others) < capacity.max_num_tokens and all(chunks.get(each.request.id, 0) <= 1 for each in others)
    if _num_leaving(scheduler) or not has_tokens or plan.admissions or scheduler.cpu_cache.in_flight:
        return
    if awaits_snapshot(scheduler, first):
        return
    needed = sum(_most_blocks(capacity, each) for each in (first, *others)) + _most_borrowed(capacity)
    has_blocks = needed <= capacity.num_blocks
    adapters = {each.request.lora_name for each in (first, *others)} - {""}
    has_adapter = len(adapters) <= len(scheduler.lora_slots._slots)
    assert not (lower and has_blocks and has_adapter), f"a higher priority waits for {reason} that a lower one has"


def _share(capacity, sequences):
    return max(
        len(sequences) / capacity.max_batch_size, sum(each.length for each in sequences) / capacity.max_total_tokens
    )


def _running_of(scheduler, account):
    return [each for each in scheduler.running if each.account is account]


def check_victims(scheduler, first, victims):
    """No victim has a higher priority. Returns those that give way to another user of their own priority."""
    assert all(each.request.priority >= first.request.priority for each in victims), "preempted for a lower priority"
    equals = [each for each in victims if each.request.priority == first.request.priority]
    for victim in equals:
        held = _running_of(scheduler, victim.account)
        rivals = {each.account for each in scheduler.waiting if each.request.priority == victim.request.priority}
        least = min(_share(scheduler.capacity, _running_of(scheduler, each)) for each in rivals)
        assert _share(scheduler.capacity, held) > 1.5 * least, "preempted though no waiting user holds clearly less"
        assert victim is not held[0], "a user's oldest sequence was preempted for fairness"
    return equals


class UnfairWaits:
    """Bounds the steps for which the next user of a priority waits while it is far below its share.

    Sequences that end or start meanwhile, of any priority, do not restart the count. Only a preemption does.
    """

    def __init__(self):
        self._steps = Counter()

    def check(self, scheduler, plan):
        """Returns whether this step counted."""
        before, self._steps, counted = self._steps, Counter(), False
        relieved = {each.request.priority for each in scheduler.fairness_victims}
        line = _next_in_line(scheduler)
        for priority in scheduler.shares.levels.keys() - relieved if line else ():
            if priority > line[-1].request.priority and len(line) == 1 and self._has_adapter(scheduler, line[0]):
                self._steps[priority] = before[priority]  # a higher priority waits, and goes first
            elif priority == line[-1].request.priority and self._is_far_below_its_share(scheduler, line[-1]):
                counted = self._could_start(scheduler, plan, line[-1])
                self._steps[priority] = before[priority] + counted
                assert self._steps[priority] <= PATIENCE_STEPS + 2, "a user far below its share is kept waiting"
        return counted

    @staticmethod
    def _has_adapter(scheduler, sequence):
        return scheduler.lora_slots.has_room_for(sequence.request.lora_name)

    def _is_far_below_its_share(self, scheduler, sequence):
        """Another user holds twice as much as it would, has been served more, and has a sequence to spare."""
        capacity, shares, own = scheduler.capacity, scheduler.shares, sequence.account
        if not self._has_adapter(scheduler, sequence):
            return False
        for other in shares.levels[own.priority].accounts.values():
            if other.num_running > 1 and other.tokens + DEPOSIT_TOKENS * (other.num_running - 1) > shares.standing(own):
                held = _running_of(scheduler, other)
                is_twice = _share(capacity, held) >= 2 * _share(capacity, [sequence, *_running_of(scheduler, own)])
                if is_twice and any(each.length - each.length_at_admission >= PATIENCE_STEPS for each in held[1:]):
                    return True
        return False

    @staticmethod
    def _could_start(scheduler, plan, sequence):
        """The step has tokens to spare, no room is about to be free, and any one victim would make room."""
        capacity, running = scheduler.capacity, scheduler.running
        has_tokens = len(plan) and len(running) < capacity.max_num_tokens and (plan.ends - plan.starts).max() == 1
        is_changing = plan.admissions or plan.preempted or _num_leaving(scheduler) or scheduler.cpu_cache.in_flight
        blocks = [_most_blocks(capacity, each) for each in running]
        needed = sum(blocks) - min(blocks) + _most_blocks(capacity, sequence) + _most_borrowed(capacity)
        is_held_up = is_changing or awaits_snapshot(scheduler, sequence)
        return bool(has_tokens and needed <= capacity.num_blocks and not is_held_up)


def check_adapters(scheduler, plan):
    """Whoever has a batch slot holds a LoRA slot. Whoever passed another has been through `check_overtaking`."""
    held = +Counter({slot.adapter: slot.ref_count for slot in scheduler.lora_slots._slots})
    assert held == _lora_holders(scheduler), "a slot is lost, or free while in use"
    for admission in plan.admissions:
        if _passed(scheduler, plan, admission.request):
            assert admission.request.id in scheduler.overtakers, "the first in the queue was out of order"


def check_overtaking(scheduler, sequence):
    """The sequence is about to pass the first. Only one that lacks a slot is passed, and never for the oldest slot."""
    slots, holders = scheduler.lora_slots._slots, _lora_holders(scheduler)
    assert scheduler.waiting.first().request.lora_name not in ("", *holders), "passed though it needed no slot"
    assert len(holders) == len(slots), "passed though a slot is free"
    assert sequence.request.lora_name != min(slots, key=lambda slot: slot.loaded_at).adapter, "it may starve"
    assert sequence is _next_in_line(scheduler)[-1], "another should have been the one to overtake"


def check_copies(scheduler):
    """What is being copied is neither free nor readable."""
    pool, slots = scheduler.block_pool, scheduler.cpu_cache.cpu_blocks
    copies = [each.copy for each in scheduler.cpu_cache.in_flight.values()]
    if not copies:
        return
    users = Counter(slot for copy in copies for slot in copy.cpu_blocks)
    assert [users[slot] for slot in range(slots.num_blocks)] == slots._ref_counts, "a slot is free while it is copied"
    assert not {slot for copy in copies if copy.to_cpu for slot in copy.cpu_blocks} & slots._key_of.keys(), (
        "read too soon"
    )
    arriving = {block for copy in copies if not copy.to_cpu for block in copy.blocks}
    assert all(pool.ref_count(block) == 1 for block in arriving), "a block is free or shared while it is copied"
    assert not arriving & pool._key_of.keys(), "a block can be found before it has arrived"


def check_drafts(scheduler, plan, earlier):
    assert not (earlier.verifies and len(plan)), "planned on lengths that are not known yet"
    if not plan.drafts:
        return
    speculation, prefill_tokens = scheduler.speculation, sum(len(draft.prefill) for draft in plan.drafts.values())
    assert len(scheduler.running) <= speculation.max_concurrency, "drafts in a large batch"
    assert plan.counts.sum() + prefill_tokens <= scheduler.capacity.max_num_tokens, (
        "drafts put the step over its budget"
    )
    for entry, draft in plan.drafts.items():
        sequence, end = scheduler.sequences[plan.sequence_ids[entry]], plan.starts[entry] + plan.counts[entry]
        assert draft.size <= speculation.max_draft_len, "a draft is too long"
        assert end < sequence.max_length, "a draft passes its sequence's limit"
        for table in sequence.block_tables:
            assert end <= len(table.blocks) * sequence.block_size, "a draft has no block"
            for block in table.blocks[plan.ends[entry] // sequence.block_size :]:
                assert block not in scheduler.block_pool._key_of, "a draft goes into a block that others can find"


def _lowest_prefill_limit(scheduler, plan):
    if not scheduler.prefill_limit:
        return math.inf
    entries = zip(plan.starts.tolist(), (plan.ends - plan.starts).tolist(), plan.sampled.tolist(), strict=True)
    starts = [start for start, count, sampled in entries if count > 1 or not sampled]
    return scheduler.prefill_limit.tokens_from(max(starts, default=0))


class PrefillBound:
    """Made before a step is planned. While a stream waits, no chunk passes the limit for its own position."""

    def __init__(self, scheduler):
        self._scheduler, self._queued = scheduler, list(scheduler.waiting)
        self._applies = scheduler.prefill_limit and any(each.is_decoding for each in scheduler.running)
        self._factor = 1 + min(len(self._queued), len(scheduler.free_batch_slots)) // 16
        self._lengths = {each: sequence.length for each, sequence in scheduler.sequences.items()}

    def check(self, plan):
        """Returns whether a chunk was cut short by a limit that is lower at its position than at 0."""
        if not self._applies:
            return False
        limit, quarter = self._scheduler.prefill_limit, self._scheduler.capacity.max_num_tokens // 4
        queued = (*(each.id for each in self._queued), *plan.preempted)
        short_prompts = sum(length for length in map(self._lengths.get, queued) if length <= quarter)
        spent, was_cut = 0, False
        for start, end in zip(plan.starts.tolist(), plan.ends.tolist(), strict=True):
            room, count = max(self._factor * limit.tokens_from(start) - spent, 0), end - start - 1
            assert count <= room + short_prompts, "a chunk keeps the streams waiting for too long"
            was_cut |= 0 < room <= count + 1 and limit.tokens_from(start) < limit.tokens_from(0)
            spent += count
        return was_cut


def check_progress(scheduler, plan, never_preempt):
    """For a plan made with no other in flight."""
    capacity, running = scheduler.capacity, scheduler.running
    assert plan.counts.sum() <= capacity.max_num_tokens, "the step is over its budget"
    if scheduler.sequences:
        veterans = [
            sequence for sequence in running if sequence.request.id not in {s.sequence_id for s in plan.admitted()}
        ]
        assert running, "nothing runs"
        veterans = [each for each in veterans if each.request.priority == running[0].request.priority]
        assert (veterans or running)[0].request.id in plan.sequence_ids.tolist(), "the oldest did not advance"
    if not capacity.has_kv_cache:
        if scheduler.waiting and scheduler.free_batch_slots:
            tokens_left = capacity.max_num_tokens - plan.counts.sum()
            assert scheduler.waiting.first().length > tokens_left, "an encoder's input waits though it fits in the step"
    elif (
        scheduler.waiting and scheduler.free_batch_slots and plan.counts.sum() + len(running) < capacity.max_num_tokens
    ):
        entries = zip(plan.sequence_ids.tolist(), plan.starts.tolist(), plan.ends.tolist(), strict=True)
        prefill = sum(
            end - start
            for each, start, end in entries
            if end - start > 1 or start < len(scheduler.sequences[each].request.prompt_ids)
        )
        streaming = plan.preempted or any(sequence.length > len(sequence.request.prompt_ids) for sequence in running)
        lacks_slot = not scheduler.lora_slots.has_room_for(scheduler.waiting.first().request.lora_name)
        if never_preempt or lacks_slot or (streaming and prefill >= _lowest_prefill_limit(scheduler, plan)):
            return
        if awaits_snapshot(scheduler, scheduler.waiting.first()):
            return
        # A generous bound on what the first in the queue and a little output for everyone could need.
        headroom = capacity.blocks_for(HEADROOM_TOKENS) + 1
        enough = capacity.blocks_for(scheduler.waiting.first().length) + headroom * (len(running) + 1)
        if any(group.window for group in capacity.groups):  # a prompt has yet to be given its windows' blocks
            enough += sum(capacity.blocks_for(sequence.tokens_due) for sequence in running)
        enough = enough * len(capacity.groups) + _most_borrowed(capacity)
        assert scheduler.block_pool.num_free < enough, "a sequence waits though there is plenty of room"


def _num_samples(request):
    """A beam search counts as its width."""
    beam_search = request.sequences[0].request.beam_search
    return beam_search.width if beam_search else len(request.sequences)


def holdings(manager):
    """The number of unfinished samples of each live request, oldest first.

    A search's beams that are not returned end with the first of those that are.
    """
    held = {}
    for request in manager.live():
        has_first = request.sequences[0].request.id in manager._sequences
        held[request] = (_num_samples(request) if has_first else len(request.sequences)) - request.num_finished
    return held


def _may_displace(newcomer, request, live):
    def account(each):
        return each.sequences[0].request.priority, each.sequences[0].request.user

    def held(each):
        return sum(samples for other, samples in live.items() if account(other) == account(each))

    if any(sequence.history.started_at_s is not None for sequence in request.sequences):
        return False
    if account(request)[0] != account(newcomer)[0]:
        return account(request)[0] > account(newcomer)[0]
    return held(request) > 1.25 * (held(newcomer) + _num_samples(newcomer))


def check_refusal(newcomer, live, max_samples):
    assert sum(live.values()) + _num_samples(newcomer) > max_samples, "refused though there was room"
    if _num_samples(newcomer) == 1:
        assert not any(_may_displace(newcomer, each, live) for each in live), "refused in favour of one with less claim"


def check_displacement(newcomer, before, manager, max_samples):
    """Returns the requests that the newcomer displaced."""
    after = holdings(manager)
    displaced = [request for request in before if request not in after]
    assert sum(after.values()) <= max_samples, "the queue is over its limit"
    if displaced:
        assert newcomer in after, "displaced for one that was refused"
        assert sum(after.values()) + max(map(before.get, displaced)) > max_samples, "displaced though there was room"
    for request in displaced:
        assert request.caller.displaced, "displaced without its error"
        assert _may_displace(newcomer, request, before), "displaced by one with no better claim"
    return displaced


def check_nothing_is_left(*owners):
    """Of objects that are idle. Any collection counts, so that a new side list cannot hide."""
    for owner in owners:
        for name, value in vars(owner).items():
            if isinstance(value, Sized) and name not in (
                "free_batch_slots",
                "_remembered",
                "limits",
                "_ranks",
                "queues",
                "_token_bytes",
            ):
                assert not len(value), f"{type(owner).__name__}.{name} still holds {len(value)} items"
