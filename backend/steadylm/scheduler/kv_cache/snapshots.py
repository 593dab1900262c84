"""`SnapshotCache`: the prefix cache of recurrent state.

Keys and values can be reused up to any block. A recurrent state can be reused only at the position where it was saved.
So in a model with recurrent layers, a prefix hit must end at a snapshot: a copy of one batch slot's state.

A snapshot fills `Capacity.snapshot_blocks` ordinary blocks. No sequence holds them. They are cached blocks from the
start, so they are evicted and offloaded like any others, and never make a sequence wait. A snapshot that has lost a
block is gone.
"""

import itertools
from collections import OrderedDict

from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.block_pool import BlockPool
from steadylm.scheduler.kv_cache.offload import CPUOffloadCache


class SnapshotCache:
    """A snapshot's blocks are cached under its unique id, and an index leads from a prefix's key to that id.

    There are two reasons for this. The key may depend on a token that has not arrived when the snapshot is planned.
    And two snapshots of one prefix differ in what they keep to undo draft tokens, so their blocks must never be mixed.
    """

    def __init__(self, capacity: Capacity, pool: BlockPool, cpu_cache: CPUOffloadCache) -> None:
        self._size, self._pool, self._cpu_cache = capacity.snapshot_blocks, pool, cpu_cache
        self._ids = itertools.count()
        self._id_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first; some have been evicted
        self._max_entries = 2 * (pool.num_blocks + cpu_cache.cpu_blocks.num_blocks) // self._size + 1

    def find(self, key: bytes) -> list[bytes]:
        """Returns the keys of the snapshot's blocks, some of which may be offloaded. Empty if any block is gone."""
        if key not in self._id_of:
            return []
        block_keys = self._block_keys(self._id_of[key])
        if all(each in self._pool or each in self._cpu_cache for each in block_keys):
            return block_keys
        self.discard(key)
        return []

    def allocate(self, count: int) -> list[tuple[int, tuple[int, ...]]]:
        """Returns the id and the blocks of each new snapshot. There are fewer than `count` if the pool lacks room.

        Call it last in a step, because a later eviction would offload these blocks before they have been written.
        """
        count = min(count, self._pool.num_free // self._size)
        snapshots = [(next(self._ids), tuple(self._pool.allocate() for _ in range(self._size))) for _ in range(count)]
        for snapshot_id, blocks in snapshots:
            for block, key in zip(blocks, self._block_keys(snapshot_id), strict=True):
                self._pool.cache(block, key)
            self._pool.free(list(blocks))
        return snapshots

    def publish(self, snapshot_id: int, key: bytes) -> bool:
        """Lets `find` see a snapshot. If the key already has one, that one stays and the result is False."""
        if self.find(key):
            self.drop(snapshot_id)
            self.touch(key)
            return False
        self._id_of[key] = snapshot_id
        if len(self._id_of) > self._max_entries:
            self.discard(next(iter(self._id_of)))
        return True

    def touch(self, key: bytes) -> None:
        """Marks the snapshot as just used, if there is one."""
        if key in self._id_of:
            self._id_of.move_to_end(key)
            self._pool.touch(self._block_keys(self._id_of[key]))

    def discard(self, key: bytes) -> None:
        if key in self._id_of:
            self.drop(self._id_of.pop(key))

    def drop(self, snapshot_id: int) -> None:
        """Blanks the blocks of a snapshot that `find` cannot see."""
        for key in self._block_keys(snapshot_id):
            self._pool.discard(key)

    def _block_keys(self, snapshot_id: int) -> list[bytes]:
        return [b"state %d %d" % (snapshot_id, part) for part in range(self._size)]
