"""`SnapshotPlanner`: where a sequence saves its recurrent state, so that other sequences can start from there.

A snapshot can be taken only at the end of a step. So in a prefill, a chunk is made to end at each of these stops:

- the fork point, where the prompt left the keys and values that were cached, such as the end of a system prompt;
- the last block boundary before the end of the prompt, from which the next turn of a chat continues;
- each multiple of a long interval.

In decoding, a step ends at every position anyway. A sequence then saves its state at each multiple of a short interval,
and keeps only the latest of those snapshots. That one serves the next turn, and the sequence itself after a preemption.
A beam saves its state after its one token, for the beams of the search's next step.

Both intervals grow with the size of a snapshot. None of these choices can change an answer.
"""

from collections.abc import Mapping, Sized
from typing import NamedTuple

from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.manager import PrefixHit
from steadylm.scheduler.kv_cache.snapshots import SnapshotCache
from steadylm.scheduler.output import SchedulerOutputBuilder, StateSave
from steadylm.scheduler.sequence import Sequence

_TEMPLATE_TAIL_TOKENS = 8
"""A chat's next turn may lack the last tokens of this turn's prompt, such as an opening `<think>`."""
_MAX_BLOCKS_PER_BLOCK_SAVED = 16
"""A snapshot is worth its memory if it saves computing at least one block of tokens for this many of its blocks."""
_MIN_LONG_INTERVAL_BLOCKS = 32
_LONG_INTERVAL_PER_SNAPSHOT_BLOCK = 4
"""So the snapshots within a long prompt add at most a quarter to the memory of its keys and values."""


def short_interval(capacity: Capacity) -> int:
    """The tokens between snapshots in decoding. A prefill's stops are also at least this far apart."""
    return -(-capacity.snapshot_blocks // _MAX_BLOCKS_PER_BLOCK_SAVED) * capacity.block_size


def long_interval(capacity: Capacity) -> int:
    """The tokens between snapshots in a long prompt. In blocks it is a power of two, as most token budgets are."""
    blocks = max(_LONG_INTERVAL_PER_SNAPSHOT_BLOCK * capacity.snapshot_blocks, _MIN_LONG_INTERVAL_BLOCKS)
    return capacity.block_size << (blocks - 1).bit_length()


class _Save(NamedTuple):
    sequence: Sequence
    end: int
    """Where its entry of the plan ends, without draft tokens."""
    sampled: bool


class SnapshotPlanner:
    def __init__(self, capacity: Capacity, cache: SnapshotCache, running: list[Sequence], expects_turns: bool) -> None:
        """Without `expects_turns`, no later prompt is expected to continue a sequence. Only forks get snapshots."""
        self._capacity, self._cache, self._running, self._expects_turns = capacity, cache, running, expects_turns
        self._short_interval, self._long_interval = short_interval(capacity), long_interval(capacity)
        self._in_flight: dict[int, _Save] = {}  # by snapshot id

    def is_hit_coming(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether a running prefill will save a longer prefix of this sequence than `hit`.

        If so, the sequence should wait for that, and not compute the same tokens beside it. It never waits for a lower
        priority. Nor does it wait for a prompt with an image ahead, since that would hold up the queue for the encoder.
        """
        for other in self._running:
            if not other.snapshot_stops or other.account.priority > sequence.account.priority:
                continue
            if any(image.stop > other.num_computed for image in other.images):
                continue
            lengths = (stop // sequence.block_size for stop in other.snapshot_stops)
            useful = (length for length in lengths if hit.num_blocks < length <= sequence.max_reusable_blocks)
            if (length := next(useful, 0)) and other.block_key(length - 1) == sequence.block_key(length - 1):
                return True
        return False

    def choose_stops(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Call this when the sequence is admitted."""
        capacity, previous = self._capacity, hit.num_blocks * sequence.block_size
        sequence.snapshot_stops = []
        if capacity.blocks_needed(sequence.length) + capacity.snapshot_blocks > capacity.num_blocks:
            return
        candidates = [hit.full_attention_blocks * sequence.block_size]
        if self._expects_turns:
            candidates += [self._end_of_prompt(sequence), *range(0, sequence.length, self._long_interval)]
        for position in sorted(candidates):
            if position >= previous + self._short_interval:
                sequence.snapshot_stops.append(previous := position)

    @staticmethod
    def limit_chunk(sequence: Sequence, count: int) -> int:
        """Shortens the sequence's next chunk so that it does not pass a stop."""
        start = sequence.num_computed
        return next((min(count, stop - start) for stop in sequence.snapshot_stops if stop > start), count)

    def add_saves(self, sequences: Mapping[int, Sequence], plan: SchedulerOutputBuilder) -> None:
        """Call this when the rest of the plan is complete. A save for which the pool has no room is left out."""
        saves = []
        for entry, (sequence_id, _, start, count, sampled) in enumerate(plan.entries):
            save = _Save(sequences[sequence_id], start + count, sampled)
            if self._is_due(save, plan.drafts[entry].size if entry in plan.drafts else 0):
                saves.append(save)
        snapshots = self._cache.allocate(len(saves))
        for save, (snapshot_id, blocks) in zip(saves, snapshots, strict=False):
            assert save.sequence.batch_slot is not None
            plan.state_saves.append(StateSave(save.sequence.batch_slot, blocks, snapshot_id))
            self._in_flight[snapshot_id] = save
            self._keep_window(save)
        for save in saves[len(snapshots) :]:
            if not save.sampled:
                save.sequence.snapshot_stops.remove(save.end)

    def complete(self, saves: tuple[StateSave, ...], accepted: Mapping[int, Sized]) -> None:
        """Publishes a step's snapshots, once its tokens are known. `accepted` has each sequence's accepted drafts."""
        for each in saves:
            sequence, end, sampled = self._in_flight.pop(each.id)
            if not sampled:
                sequence.snapshot_stops.remove(end)
                self._cache.publish(each.id, sequence.block_key(end // sequence.block_size - 1))
            elif sequence.request.beam_step:
                self._cache.publish(each.id, sequence.partial_block_key(sequence.id, end, 0))
            else:
                self._publish_decoded(each.id, sequence, end, end + len(accepted.get(sequence.id, ())))

    def release(self, sequence: Sequence) -> None:
        """A sequence's blocks age from when it frees them. So should the snapshots that make them useful."""
        if end_of_prompt := self._end_of_prompt(sequence):
            self._cache.touch(sequence.block_key(end_of_prompt // sequence.block_size - 1))
        if sequence.decode_snapshot:
            self._cache.touch(sequence.decode_snapshot)

    @staticmethod
    def _end_of_prompt(sequence: Sequence) -> int:
        return max(sequence.prompt_length - _TEMPLATE_TAIL_TOKENS, 0) // sequence.block_size * sequence.block_size

    def _is_due(self, save: _Save, draft_size: int) -> bool:
        if not save.sampled:
            return save.end in save.sequence.snapshot_stops
        if save.sequence.request.beam_step:
            return not save.sequence.lookahead  # see `KVCacheManager.fork_partial_block`
        tokens_to_next_multiple = -save.end % self._short_interval
        return self._expects_turns and tokens_to_next_multiple <= draft_size  # accepted drafts may reach it

    def _keep_window(self, save: _Save) -> None:
        """In a model that also has sliding windows, a hit needs the window that ends at the snapshot.

        The KV cache manager protects the window before each of `fork_points` from early eviction, so this adds one.
        """
        sequence, interval = save.sequence, self._short_interval
        position = save.end + -save.end % interval if save.sampled else save.end
        first_held = sequence.block_tables[-1].first  # that table has the longest window
        if self._capacity.groups[-1].window:
            ahead = (each for each in sequence.fork_points if each > first_held)
            sequence.fork_points = (*ahead, position // sequence.block_size)

    def _publish_decoded(self, snapshot_id: int, sequence: Sequence, end: int, accepted_end: int) -> None:
        """The kernels can resume a state from any position of the step's draft. So this keys it by the last one due."""
        valid_end = min(accepted_end, len(sequence.tokens) - sequence.lookahead)
        position = valid_end // self._short_interval * self._short_interval
        if position < end:  # the draft was rejected before that position, or the sequence has ended
            self._cache.drop(snapshot_id)
            return
        key = sequence.block_key(position // sequence.block_size - 1)
        is_new = self._cache.publish(snapshot_id, key)
        if sequence.decode_snapshot and sequence.decode_snapshot != key:
            self._cache.discard(sequence.decode_snapshot)
        sequence.decode_snapshot = key if is_new else None
