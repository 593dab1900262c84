"""The rules by which one KV cache group gets and frees blocks. `KVCacheManager` combines those of all groups."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from steadylm.scheduler.kv_cache.block_pool import BlockPool
from steadylm.scheduler.kv_cache.spec import GroupKind, KVCacheGroup
from steadylm.scheduler.sequence import Sequence


class SingleTypeManager(ABC):
    """A manager has no state of its own. It works on `sequence.block_tables[index]`."""

    keeps_all_tokens: ClassVar[bool]
    """If so, the table gets blocks for a whole prompt at admission. If not, it grows by chunks and frees as it goes."""

    def __init__(self, index: int, group: KVCacheGroup, block_size: int, max_num_tokens: int) -> None:
        self.index, self._group, self._block_size, self._max_num_tokens = index, group, block_size, max_num_tokens

    @abstractmethod
    def first_block(self, position: int) -> int:
        """The index of the first block that the table must keep to compute the token at `position`."""

    @abstractmethod
    def max_blocks(self, tokens_due: int) -> int:
        """The most blocks that the table is promised at a time, while `tokens_due` tokens wait to be computed."""

    @abstractmethod
    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        """The longest prefix, of at most `limit` blocks, for which the blocks that this group needs are cached."""

    @abstractmethod
    def admission_cost(self, hit_ref_counts: list[int], new_blocks: int, tokens_due: int) -> int:
        """The free blocks that a new sequence takes, given the reference counts of the blocks in its prefix hit."""

    @abstractmethod
    def promised_blocks(self, pool: BlockPool, sequences: list[Sequence], lengths: list[int]) -> int:
        """The free blocks that the sequences need to reach `lengths`, which are in blocks."""

    def blocks_held(self, length: int, num_computed: int) -> int:
        """The blocks that a running sequence holds between two steps."""
        return self._blocks_for(length if self.keeps_all_tokens else num_computed) - self.first_block(num_computed)

    def blocks_needed(self, length: int) -> int:
        """The smallest pool in which a sequence can reach `length`, however much of that is prompt."""
        return min(self._blocks_for(length), self.max_blocks(length))

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)


class FullAttentionManager(SingleTypeManager):
    keeps_all_tokens = True

    def first_block(self, position: int) -> int:
        return 0

    def max_blocks(self, tokens_due: int) -> int:
        return sys.maxsize

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        return next((index for index in range(limit) if not is_cached(index)), limit)

    def admission_cost(self, hit_ref_counts: list[int], new_blocks: int, tokens_due: int) -> int:
        return new_blocks + hit_ref_counts.count(0)  # a cached block that nobody holds counts as free

    def promised_blocks(self, pool: BlockPool, sequences: list[Sequence], lengths: list[int]) -> int:
        index = self.index
        return sum(lengths) - sum([len(sequence.block_tables[index].blocks) for sequence in sequences])


class SlidingWindowManager(SingleTypeManager):
    keeps_all_tokens = False

    def first_block(self, position: int) -> int:
        # The window is counted from the start of the position's block, because a prefix hit ends there.
        return max(position // self._block_size - self._blocks_for(self._group.window), 0)

    def max_blocks(self, tokens_due: int) -> int:
        """Covers the window, a prefill chunk of at most that length, and a token for each of two steps in flight."""
        chunk = max(min(tokens_due, self._group.window, self._max_num_tokens), 1)
        return self._blocks_for(self._group.window) + self._blocks_for(chunk) + 1

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        length, window_blocks = limit, self._blocks_for(self._group.window)
        for index in reversed(range(limit)):
            if index < length - window_blocks:
                break
            if not is_cached(index):
                length = index
        return length

    def admission_cost(self, hit_ref_counts: list[int], new_blocks: int, tokens_due: int) -> int:
        # A block with one holder costs one too. That holder expects to free it as its window moves, and no longer can.
        return min(new_blocks + sum(count < 2 for count in hit_ref_counts), self.max_blocks(tokens_due))

    def promised_blocks(self, pool: BlockPool, sequences: list[Sequence], lengths: list[int]) -> int:
        """Each block that leaves a window pays for a new one, unless another sequence still holds it."""
        total, window_blocks = 0, self._blocks_for(self._group.window)
        for sequence, length in zip(sequences, lengths, strict=True):
            table = sequence.block_tables[self.index]
            leaving = table.blocks[table.first : max(length - window_blocks, 0)]
            shared = sum(pool.ref_count(block) > 1 for block in leaving)
            end = min(length, table.first + self.max_blocks(sequence.tokens_due) + shared)
            total += max(end - len(table.blocks), 0)
        return total


MANAGERS: dict[GroupKind, type[SingleTypeManager]] = {
    GroupKind.FULL_ATTENTION: FullAttentionManager,
    GroupKind.SLIDING_WINDOW: SlidingWindowManager,
}
