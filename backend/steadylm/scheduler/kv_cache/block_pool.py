"""The pool of KV cache blocks, which is also the prefix cache."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Reference-counted blocks. A full block can be cached under a key that hashes its whole prefix.

    A cached block that nobody holds counts as free. It keeps its contents until it is evicted, in LRU order.

    Blocks that have left a sliding window are rarely needed again, and one long prompt makes enough of them to flush
    the cache. So they are evicted first once they are a quarter of the cache, and are never offloaded to the CPU.
    A block that was shared, or passed to `protect`, is exempt from that.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.has_draft_kv = bytearray(num_blocks)  # whether a draft model has also computed the whole block
        self.total_allocated = 0
        self.num_touched = 0  # the blocks that were ever used; the others take no physical memory on a CPU
        self._ref_counts = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # a stack, so that the same memory stays in use
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._out_of_window: OrderedDict[int, None] = OrderedDict()  # a subset of `_evictable`
        self._is_protected = bytearray(num_blocks)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._evicted: list[tuple[int, bytes]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def ref_count_of_key(self, key: bytes) -> int:
        return self._ref_counts[self._block_of[key]] if key in self._block_of else 0

    def allocate(self) -> int:
        """Takes a blank block, or else evicts a cached one. The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
            self.num_touched = max(self.num_touched, block + 1)
        else:
            crowded = 4 * len(self._out_of_window) > len(self._evictable)
            block = next(iter(self._out_of_window if crowded else self._evictable))
            if block not in self._out_of_window:
                self._evicted.append((block, self._key_of[block]))
            self._uncache(block)
        self._ref_counts[block], self.has_draft_kv[block], self._is_protected[block] = 1, False, False
        self.total_allocated += 1
        return block

    def take_evicted(self) -> list[tuple[int, bytes]]:
        """Returns the blocks evicted since the last call that are worth offloading, each with its old key."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def touch(self, keys: Iterable[bytes]) -> None:
        """Marks the cached blocks among `keys` as just used."""
        for key in keys:
            if (block := self._block_of.get(key, -1)) in self._evictable:
                self._evictable.move_to_end(block)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the blocks of `keys`, up to the first that is not cached."""
        return [self._block_of[key] for key in itertools.takewhile(self._block_of.__contains__, keys)]

    def acquire(self, block: int) -> None:
        """Takes a reference to a block that `lookup` found."""
        self._evictable.pop(block, None)
        self._out_of_window.pop(block, None)
        self._ref_counts[block] += 1
        self._is_protected[block] = True

    def free(self, blocks: list[int], out_of_window: bool = False) -> None:
        """Drops one reference to each block."""
        for block in reversed(blocks):  # later blocks are evicted first, since they are useless without their prefix
            assert self._ref_counts[block] > 0, f"block {block} was freed twice"
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._key_of:
                self._evictable[block] = None
                if out_of_window and not self._is_protected[block]:
                    self._out_of_window[block] = None
            else:
                self._blank.append(block)

    def cache(self, block: int, key: bytes) -> None:
        """Adds a full block to the prefix cache.

        Another block may have the same key. If that one is held, it stays the cached one. If it is free, `block`
        replaces it, because its eviction would otherwise cut off the blocks that will follow `block`.
        """
        if (duplicate := self._block_of.get(key, -1)) in self._evictable:
            self._is_protected[block] = self._is_protected[duplicate]
            self._uncache(duplicate)
            self._blank.append(duplicate)
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def protect(self, block: int, key: bytes) -> None:
        """Caches a block that is likely to be needed again, even after it has left its window."""
        self.cache(block, key)
        self._is_protected[self._block_of[key]] = True

    def discard(self, key: bytes) -> None:
        """Blanks the block that is cached under `key`, if there is one and nobody holds it."""
        if (block := self._block_of.get(key, -1)) in self._evictable:
            self._uncache(block)
            self._blank.append(block)

    def _uncache(self, block: int) -> None:
        del self._evictable[block], self._block_of[self._key_of.pop(block)]
        self._out_of_window.pop(block, None)
