"""CPU offload: blocks that the pool evicts are saved in host memory, and restored when a prompt hits them."""

import itertools
from typing import NamedTuple

from steadylm.scheduler.kv_cache.block_pool import BlockPool
from steadylm.scheduler.output import BlockCopy


class _CopyInFlight(NamedTuple):
    copy: BlockCopy
    keys: list[bytes]
    held_blocks: list[int]


class CPUOffloadCache:
    """A second `BlockPool`, of CPU blocks, and the copies between it and the device's pool.

    A copy holds a reference to every block that it has yet to read or write, and its targets are cached only when it
    has ended. So a block that is being copied is neither free nor readable.

    A copy belongs to no sequence. The sequence that needs it waits in the queue, and may be cancelled meanwhile.
    """

    def __init__(self, pool: BlockPool, num_cpu_blocks: int) -> None:
        self._pool, self.cpu_blocks = pool, BlockPool(num_cpu_blocks)
        self.in_flight: dict[int, _CopyInFlight] = {}
        self._keys_in_flight: set[bytes] = set()
        self._new_restores: list[BlockCopy] = []
        self._ids = itertools.count()

    def __contains__(self, key: bytes) -> bool:
        return key in self.cpu_blocks or key in self._keys_in_flight

    @property
    def holds_blocks(self) -> bool:
        """Whether a copy holds blocks of the device's pool, which will be free again when it ends."""
        return any(each.held_blocks for each in self.in_flight.values())

    def restore(self, keys: list[bytes]) -> bool:
        """Starts to restore the blocks of a prefix hit that the pool lacks. Returns True while any is missing.

        The caller has checked that the pool has room for them.
        """
        missing = [key for key in keys if key not in self._pool]
        if wanted := [key for key in missing if key not in self._keys_in_flight]:
            present = self._pool.lookup(key for key in keys if key in self._pool)
            for block in present:  # otherwise, allocating the missing blocks could evict these
                self._pool.acquire(block)
            cpu_blocks = self.cpu_blocks.lookup(wanted)
            for cpu_block in cpu_blocks:
                self.cpu_blocks.acquire(cpu_block)
            blocks = [self._pool.allocate() for _ in cpu_blocks]
            self._new_restores.append(self._start(False, blocks, cpu_blocks, wanted, held_blocks=present + blocks))
        return bool(missing)

    def take_copies(self) -> tuple[BlockCopy, ...]:
        """Returns the copies for the step being planned. The save is first, as restores may overwrite its blocks."""
        restores, self._new_restores = self._new_restores, []
        return (*self._save(self._pool.take_evicted()), *restores)

    def copy_ended(self, copy_id: int) -> None:
        copy, keys, held_blocks = self.in_flight.pop(copy_id)
        pool, targets = (self.cpu_blocks, copy.cpu_blocks) if copy.to_cpu else (self._pool, copy.blocks)
        for target, key in zip(targets, keys, strict=True):
            pool.cache(target, key)
        self._keys_in_flight.difference_update(keys)
        self.cpu_blocks.free(list(copy.cpu_blocks))
        self._pool.free(held_blocks)

    def _save(self, evicted: list[tuple[int, bytes]]) -> list[BlockCopy]:
        """If not all fit, those evicted last are saved. They are the starts of prefixes, which the others depend on."""
        self.cpu_blocks.touch(key for _, key in evicted)
        unsaved = [(block, key) for block, key in reversed(evicted) if key not in self][: self.cpu_blocks.num_free]
        if not unsaved:
            return []
        blocks, keys = map(list, zip(*unsaved, strict=True))
        cpu_blocks = [self.cpu_blocks.allocate() for _ in unsaved]
        self.cpu_blocks.take_evicted()  # there is no further tier to save these to
        return [self._start(True, blocks, cpu_blocks, keys, held_blocks=[])]

    def _start(
        self, to_cpu: bool, blocks: list[int], cpu_blocks: list[int], keys: list[bytes], held_blocks: list[int]
    ) -> BlockCopy:
        copy = BlockCopy(next(self._ids), to_cpu, tuple(blocks), tuple(cpu_blocks))
        self.in_flight[copy.id] = _CopyInFlight(copy, keys, held_blocks)
        self._keys_in_flight.update(keys)
        return copy
