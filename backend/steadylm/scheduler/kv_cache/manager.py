"""`KVCacheManager`: which blocks each sequence holds, and whether the pool has room for another sequence."""

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.block_pool import BlockPool
from steadylm.scheduler.kv_cache.offload import CPUOffloadCache
from steadylm.scheduler.kv_cache.snapshots import SnapshotCache
from steadylm.scheduler.output import BlockFork, SchedulerOutputBuilder, StateLoad
from steadylm.scheduler.sequence import BlockTable, Sequence

_NO_BLOCK = -1


class PrefixHit(NamedTuple):
    """The start of a sequence that is in the prefix cache, and need not be computed."""

    num_blocks: int
    keys: list[list[bytes]]
    """For each group, the keys of the blocks that it needs. Some of those may be offloaded to the CPU."""
    full_attention_blocks: int
    """The length of the hit in the full-attention groups. It exceeds `num_blocks` if that lacks a window or state."""
    snapshot_key: bytes = b""
    """With recurrent layers: the key of the snapshot at the end of the hit."""
    snapshot: tuple[bytes, ...] = ()
    """The keys of that snapshot's blocks. Some of those may be offloaded too."""
    partial_blocks: tuple[bytes, ...] = ()
    """If that snapshot is a beam's and lies within a block: for each group, the key of that block."""


class KVCacheManager:
    """Allocates blocks for all groups from one pool, by the rules of each group's `SingleTypeManager`.

    Every running sequence is promised the blocks for its next `headroom` tokens. Free blocks that are promised to
    nobody are "spare". Admissions are paid from spare blocks, and so is a chunk or draft beyond a group's `max_blocks`.
    """

    def __init__(self, capacity: Capacity, num_cpu_blocks: int, running: list[Sequence], headroom: int) -> None:
        self._capacity, self._running, self.headroom = capacity, running, headroom
        self.block_pool = BlockPool(capacity.num_blocks)
        self.cpu_cache = CPUOffloadCache(self.block_pool, num_cpu_blocks)
        self.snapshots = SnapshotCache(capacity, self.block_pool, self.cpu_cache) if capacity.snapshot_blocks else None
        self._managers = capacity.managers
        self._full_attention = [manager for manager in self._managers if manager.keeps_all_tokens]
        self._windowed = [manager for manager in self._managers if not manager.keeps_all_tokens]
        self.frees_early = bool(self._windowed)  # whether `free_unneeded` has anything to do
        self._num_spare: int | None = None

    def recount_spare(self) -> None:
        """Call this when a step begins, and when a sequence stops running."""
        self._num_spare = None

    @property
    def num_spare(self) -> int:
        """Counting visits every running sequence, so it is done on demand and the result is kept for the step."""
        if self._num_spare is None:
            self._num_spare = self.count_spare(self.headroom)
        return self._num_spare

    def count_spare(self, headroom: int) -> int:
        pool, running = self.block_pool, self._running
        lengths = [sequence.expected_blocks(headroom) for sequence in running]
        return pool.num_free - sum(manager.promised_blocks(pool, running, lengths) for manager in self._managers)

    def blocks_promised(self, sequence: Sequence) -> int:
        lengths = [sequence.expected_blocks(self.headroom)]
        return sum(manager.promised_blocks(self.block_pool, [sequence], lengths) for manager in self._managers)

    def blocks_released(self, sequence: Sequence, released: Counter[int]) -> int:
        """The blocks that freeing the sequence would free, after the references in `released`. It adds its own."""
        blocks = [block for table in sequence.block_tables for block in table.blocks[table.first :]]
        released.update(blocks)
        return sum(released[block] == self.block_pool.ref_count(block) for block in blocks)

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        """Returns the longest prefix that is a hit in every group, and ends at a snapshot if the model has state."""
        if not self.snapshots:
            return self._find_blocks(sequence)
        return self._find_parent_beam(sequence, self.snapshots) or self._find_snapshot(sequence, self.snapshots)

    def _find_blocks(self, sequence: Sequence, may_end_at: Callable[[int], bool] | None = None) -> PrefixHit:
        """`may_end_at` takes a length in blocks."""
        length = sequence.max_reusable_blocks if self._managers else 0
        for manager in self._full_attention:
            length = manager.longest_hit(partial(self._is_cached, sequence, manager.index), length)
        full_length, checked = length, None
        while length != checked:  # a shorter hit has another last window, which every group must check again
            checked = length
            for manager in self._windowed:
                length = manager.longest_hit(partial(self._is_cached, sequence, manager.index), length)
            if may_end_at:
                length = next(filter(may_end_at, range(length, 0, -1)), 0)
        keys = []
        for manager in self._managers:
            first = manager.first_block(length * sequence.block_size)
            keys.append([sequence.block_key(index, manager.index) for index in range(first, length)])
        return PrefixHit(length, keys, full_length if self._full_attention else length)

    def _find_snapshot(self, sequence: Sequence, snapshots: SnapshotCache) -> PrefixHit:
        hit = self._find_blocks(sequence, lambda length: bool(snapshots.find(sequence.block_key(length - 1))))
        if not hit.num_blocks:
            return hit
        key = sequence.block_key(hit.num_blocks - 1)
        hit = hit._replace(snapshot_key=key, snapshot=tuple(snapshots.find(key)))
        return hit if self._could_ever_start(sequence, hit) else self._find_blocks(sequence, lambda length: False)

    def _find_parent_beam(self, sequence: Sequence, snapshots: SnapshotCache) -> PrefixHit | None:
        """A beam can start from its parent's state only if it also finds all of its parent's keys and values."""
        step, inherited = sequence.request.beam_step, sequence.length - 1
        if step is None or step.forked_from is None:
            return None
        keys = tuple(sequence.partial_block_key(step.forked_from, inherited, each.index) for each in self._managers)
        partial_blocks = keys if inherited % sequence.block_size else ()
        if not (snapshot := snapshots.find(keys[0])) or not all(key in self.block_pool for key in partial_blocks):
            return None
        hit = self._find_blocks(sequence)
        hit = hit._replace(snapshot_key=keys[0], snapshot=tuple(snapshot), partial_blocks=partial_blocks)
        is_whole = hit.num_blocks == inherited // sequence.block_size
        return hit if is_whole and self._could_ever_start(sequence, hit) else None

    def _blocks_borrowed(self, hit: PrefixHit) -> int:
        """The blocks that a sequence needs only to start: a snapshot during a restore, and a beam's partial blocks."""
        if not hit.snapshot:
            return 0
        is_on_device = all(key in self.block_pool for key in itertools.chain(hit.snapshot, *hit.keys))
        return len(hit.partial_blocks) + (0 if is_on_device else len(hit.snapshot))

    def _could_ever_start(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether the sequence fits in an empty pool together with what it borrows. If not, it must do without."""
        length = min(sequence.length + self.headroom, sequence.max_length)
        return self._capacity.blocks_needed(length) + self._blocks_borrowed(hit) <= self._capacity.num_blocks

    def admission_cost(self, sequence: Sequence, hit: PrefixHit, headroom: int) -> int:
        """Returns the number of spare blocks that admitting the sequence would take."""
        new_blocks = sequence.expected_blocks(headroom) - hit.num_blocks
        tokens_due = sequence.length - hit.num_blocks * sequence.block_size
        return self._blocks_borrowed(hit) + sum(
            manager.admission_cost(list(map(self.block_pool.ref_count_of_key, keys)), new_blocks, tokens_due)
            for manager, keys in zip(self._managers, hit.keys, strict=True)
        )

    def restore(self, hit: PrefixHit) -> bool:
        """Starts to copy the hit's offloaded blocks back from the CPU. Returns True while any has yet to arrive."""
        is_pending = self.cpu_cache.restore(list(itertools.chain(*hit.keys, hit.snapshot)))
        if is_pending:
            self._num_spare = None
        return is_pending

    def admit(self, sequence: Sequence, hit: PrefixHit, cost: int, plan: SchedulerOutputBuilder) -> None:
        """Starts the sequence's block tables with the hit. Call it before the sequence joins the running list."""
        assert sequence.batch_slot is not None
        self._num_spare = self.num_spare - cost
        for group, keys in enumerate(hit.keys):
            first, blocks = hit.num_blocks - len(keys), self.block_pool.lookup(keys)
            for index, block in enumerate(blocks, first):
                self.block_pool.acquire(block)
                plan.new_blocks.append((group, sequence.batch_slot, index, block))
            sequence.block_tables.append(BlockTable([_NO_BLOCK] * first + blocks, first))
        if self.snapshots and hit.snapshot:
            self.snapshots.touch(hit.snapshot_key)
            plan.state_loads.append(StateLoad(sequence.batch_slot, tuple(self.block_pool.lookup(hit.snapshot))))
        sequence.num_cached_blocks = hit.num_blocks
        sequence.num_computed = sequence.num_reused = sequence.num_allocated = hit.num_blocks * sequence.block_size
        prompt_blocks = sequence.prompt_length // sequence.block_size
        # Later prompts are likely to look for a hit where this one left the cached prefix, or near its end.
        sequence.fork_points = (hit.full_attention_blocks, prompt_blocks - 1, prompt_blocks)

    def fork_partial_block(
        self, sequence: Sequence, hit: PrefixHit, plan: SchedulerOutputBuilder
    ) -> tuple[BlockFork, ...]:
        """Lets a beam that has just been admitted copy its parent's last block, so that it computes only one token.

        If that block has been evicted, the beam computes its tokens again. So it does with an MTP proposer, which needs
        the hidden states of the tokens that it has not seen.

        With recurrent layers it is too late for that choice: the beam's state is already the one that `hit` gave it.
        """
        step, inherited = sequence.request.beam_step, sequence.length - 1
        if step is None or step.forked_from is None or sequence.lookahead:
            return ()
        if not 0 < inherited - sequence.num_computed < sequence.block_size:
            return ()
        if self.snapshots and not hit.partial_blocks:
            return ()
        borrowed = self.block_pool.lookup(hit.partial_blocks)
        for block in borrowed:
            self.block_pool.acquire(block)
        self.allocate(sequence, sequence.length, plan)  # first, because it may evict a block that is not borrowed
        self.block_pool.free(borrowed)
        groups = range(len(sequence.block_tables))
        sources = self.block_pool.lookup(sequence.partial_block_key(step.forked_from, inherited, g) for g in groups)
        if len(sources) < len(groups):
            return ()
        sequence.num_computed = inherited
        return tuple(map(BlockFork, sources, (table.blocks[-1] for table in sequence.block_tables)))

    def limit_growth(self, sequence: Sequence, end: int) -> int:
        """Lowers `end` to a position that every group can reach with its promised blocks and the spare ones.

        With no step in flight, that always leaves at least one new token.
        """
        if not self._windowed:
            return end
        tables = [(manager, sequence.block_tables[manager.index]) for manager in self._windowed]
        limits = [max(t.first + manager.max_blocks(sequence.tokens_due), len(t.blocks)) for manager, t in tables]
        blocks = self._capacity.blocks_for(end)
        if blocks > min(limits):
            blocks = min(blocks, min(limits) + max(self.num_spare, 0) // len(limits))
            self._num_spare = self.num_spare - sum(max(blocks - limit, 0) for limit in limits)
        return min(end, blocks * sequence.block_size)

    def num_missing_blocks(self, sequence: Sequence, end: int) -> int:
        blocks = self._capacity.blocks_for(end)
        return sum(max(blocks - len(table.blocks), 0) for table in sequence.block_tables)

    def allocate(self, sequence: Sequence, end: int, plan: SchedulerOutputBuilder) -> None:
        """Allocates blocks for the positions up to `end`. The caller has checked that enough are free."""
        assert sequence.batch_slot is not None
        for manager in self._managers:
            blocks = sequence.block_tables[manager.index].blocks
            while len(blocks) * sequence.block_size < (max(end, sequence.length) if manager.keeps_all_tokens else end):
                blocks.append(self.block_pool.allocate())
                plan.new_blocks.append((manager.index, sequence.batch_slot, len(blocks) - 1, blocks[-1]))
        tables = sequence.block_tables  # the last is the shortest
        sequence.num_allocated = len(tables[-1].blocks) * sequence.block_size if tables else end

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Adds the sequence's newly filled blocks to the prefix cache, as soon as the step that fills them is planned.

        Another sequence may use them in that very step, because each layer stores a whole step's KV before it attends.
        """
        needed = (sequence.num_cached_blocks + 1) * sequence.block_size + sequence.lookahead
        while sequence.num_computed >= needed and len(sequence.tokens) >= needed:
            index = sequence.num_cached_blocks
            for group, table in enumerate(sequence.block_tables):
                self.block_pool.cache(table.blocks[index], sequence.block_key(index, group))
            sequence.num_cached_blocks += 1
            needed += sequence.block_size

    def free_unneeded(self, sequence: Sequence, position: int) -> None:
        """Frees the blocks that no token from `position` on attends to. A hit at a fork point stays possible."""
        size = sequence.block_size
        if position // size == sequence.freed_for_block:
            return
        sequence.freed_for_block = position // size
        self.cache_full_blocks(sequence)
        for manager in self._windowed:
            table, first = sequence.block_tables[manager.index], manager.first_block(position)
            if first > table.first:
                for fork in sequence.fork_points:
                    start = max(manager.first_block(fork * size), table.first)
                    self._protect(sequence, manager.index, range(start, min(fork, first)))
                self.block_pool.free(table.blocks[table.first : first], out_of_window=True)
                table.first = first

    def free(self, sequence: Sequence) -> None:
        """Frees all blocks. Those of windows go first, and so are evicted first: full-attention blocks save more."""
        self.cache_full_blocks(sequence)  # the last accepted draft may have filled one
        if sequence.request.beam_step:
            self._cache_partial_block(sequence)
        for manager in self._windowed:
            table = sequence.block_tables[manager.index]
            self._protect(sequence, manager.index, range(table.first, sequence.num_cached_blocks))
            self.block_pool.free(table.blocks[table.first :])
        by_position = zip(
            *(sequence.block_tables[manager.index].blocks for manager in self._full_attention), strict=True
        )
        self.block_pool.free(list(itertools.chain(*by_position)))
        sequence.block_tables, sequence.num_allocated, sequence.freed_for_block = [], 0, 0
        self._num_spare = None

    def _cache_partial_block(self, beam: Sequence) -> None:
        """Keeps a beam's last block for its children. It also discards an old one, lest these flush the cache.

        A search uses the same sequence ids in every step, and its beams grow by one token a step. So the cache may have
        three partial blocks under this beam's id:

        - `length`, from this step. The beams of the next step will fork from it.
        - `length - 1`, from the last step. A beam of this step that is still waiting may yet fork from it.
        - `length - 2`. Only the last step's beams forked from it, and this step began after all of those had ended.

        The same goes for the beam's snapshots.
        """
        length = beam.prompt_length + len(beam.request.output_ids)
        if beam.num_computed == length:
            if self.snapshots:
                self.snapshots.discard(beam.partial_block_key(beam.id, length - 2, 0))
            for group, table in enumerate(beam.block_tables):
                self.block_pool.discard(beam.partial_block_key(beam.id, length - 2, group))
                if length % beam.block_size:
                    self.block_pool.cache(table.blocks[-1], beam.partial_block_key(beam.id, length, group))

    def _is_cached(self, sequence: Sequence, group: int, index: int) -> bool:
        key = sequence.block_key(index, group)
        return key in self.block_pool or key in self.cpu_cache

    def _protect(self, sequence: Sequence, group: int, indices: range) -> None:
        for index in indices:
            self.block_pool.protect(sequence.block_tables[group].blocks[index], sequence.block_key(index, group))
