"""The limits of one engine, and how many KV cache blocks a sequence takes under them."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from steadylm.scheduler.encoder_cache import VisionCapacity
from steadylm.scheduler.kv_cache.single_type_manager import MANAGERS, SingleTypeManager
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION, KVCacheGroup


class AttentionCost(NamedTuple):
    """What the layers with one window size add to a token's cost."""

    window: int
    """The most positions that a token attends to."""
    per_position: float
    """The arithmetic for each of those positions, as a fraction of all the token's matmuls."""


@dataclass(frozen=True)
class Capacity:
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    num_blocks: int
    block_size: int
    num_cpu_blocks: int = 0
    max_prefill_while_decoding: int | None = None
    """The most tokens of long prompts in a step that also decodes. It bounds the gap between a stream's tokens.

    It counts tokens at position 0. `PrefillLimit` allows fewer further into a prompt, or on a slow machine.
    A long queue raises the result: see `Scheduler._start_budget`.
    """
    groups: tuple[KVCacheGroup, ...] = (FULL_ATTENTION,)
    """Full attention comes first, then the windows in rising order. Any block of the pool can serve any group.

    An encoder has no group, and `num_blocks` is 0.
    """
    attention_costs: tuple[AttentionCost, ...] = ()
    """One for each window size. `PrefillLimit` estimates a chunk's time from them."""
    snapshot_blocks: int = 0
    """The blocks that one snapshot of a sequence's recurrent state fills. It is 0 without recurrent layers."""
    attention_dp_size: int = 1
    """The number of ranks whose batch slots and token budgets these limits add up. See `dp_attention.py`."""
    vision: VisionCapacity | None = None
    """None if the engine has no vision tower."""

    @cached_property
    def managers(self) -> tuple[SingleTypeManager, ...]:
        sizes = self.block_size, self.max_num_tokens
        return tuple(MANAGERS[group.kind](index, group, *sizes) for index, group in enumerate(self.groups))

    @property
    def has_kv_cache(self) -> bool:
        """Without one, a sequence cannot be chunked, so `max_num_tokens` is at least `max_seq_len`."""
        return bool(self.groups)

    @property
    def max_tile_tokens(self) -> int:
        """A bidirectional tile is computed in one chunk, which a step and every sliding window must have room for."""
        if not (self.vision and self.vision.bidirectional):
            return self.max_seq_len
        windows = (group.window or self.max_seq_len for group in self.groups)
        return min(self.max_num_tokens // self.attention_dp_size, *windows)

    @property
    def kv_cache_tokens(self) -> int:
        """How many tokens the pool holds if every layer keeps them all."""
        return self.num_blocks // max(len(self.groups), 1) * self.block_size

    @property
    def cpu_cache_tokens(self) -> int:
        return self.num_cpu_blocks // max(len(self.groups), 1) * self.block_size

    @cached_property
    def max_total_tokens(self) -> int:
        """The most tokens that the running sequences can have together. Past a window, a token takes less room."""
        if not self.has_kv_cache:
            return self.max_num_tokens
        return max(self.kv_cache_tokens, self.max_seq_len * self.num_blocks // self.blocks_held(self.max_seq_len))

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def blocks_held(self, length: int, num_computed: int | None = None) -> int:
        computed = length if num_computed is None else num_computed
        return sum(manager.blocks_held(length, computed) for manager in self.managers)

    def blocks_needed(self, length: int) -> int:
        return sum(manager.blocks_needed(length) for manager in self.managers)

    def fit_max_seq_len(self) -> "Capacity":
        """Returns a copy whose `max_seq_len` is lowered to the longest single sequence that the pool can hold."""
        longest = bisect.bisect_right(range(1, self.max_seq_len + 1), self.num_blocks, key=self.blocks_needed)
        return replace(self, max_seq_len=longest)
