"""What each layer of a model keeps in the KV cache.

A model declares one `KVCacheSpec` for each layer. The spec gives the shape of the layer's tensors, what the layer
costs, and the `KVCacheGroup` that it belongs in. The group's kind selects the manager of its blocks.

To add a kind of layer, subclass `KVCacheSpec`. If its blocks are kept or freed by new rules, also add a `GroupKind` and
a manager in `single_type_manager.py`.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class GroupKind(StrEnum):
    FULL_ATTENTION = "full_attention"
    SLIDING_WINDOW = "sliding_window"


class KVCacheGroup(NamedTuple):
    """Layers that share a block table, because they keep the same tokens. A sequence has one table for each group."""

    kind: GroupKind
    window: int = 0


FULL_ATTENTION = KVCacheGroup(GroupKind.FULL_ATTENTION)


def attention_groups(*windows: int) -> tuple[KVCacheGroup, ...]:
    """One group for each window size, where 0 stands for full attention."""
    return tuple(KVCacheGroup(GroupKind.SLIDING_WINDOW, window) if window else FULL_ATTENTION for window in windows)


class TokenShape(NamedTuple):
    """What one layer stores for one token."""

    num_planes: int
    """2 for a key and a value, or 1 for MLA's latent vector."""
    num_heads: int
    head_size: int

    @property
    def num_features(self) -> int:
        return self.num_heads * self.head_size


@dataclass(frozen=True)
class KVCacheSpec:
    """The base class describes a layer that keeps a key and a value for every token. Heads are those of one rank."""

    num_heads: int
    num_kv_heads: int
    head_size: int

    @property
    def heads(self) -> tuple[int, int, int]:
        """In the order that the kernels' `Heads` takes them."""
        return self.num_heads, self.num_kv_heads, self.head_size

    @property
    def group(self) -> KVCacheGroup | None:
        """None for a layer that has no keys and values of its own between steps."""
        return FULL_ATTENTION

    @property
    def token_shape(self) -> TokenShape:
        return TokenShape(2, self.num_kv_heads, self.head_size)

    @property
    def activation_features(self) -> int:
        """The width of one token's queries, keys, values and attention output together."""
        return 2 * self.num_heads * self.head_size + self.token_shape.num_planes * self.token_shape.num_features

    def projection_weights(self, hidden_size: int) -> int:
        """An estimate of the number of weights in the layer's projections."""
        return hidden_size * self.activation_features

    def attended_tokens(self, seq_len: int) -> int:
        """How many positions the last token of a sequence attends to."""
        return seq_len


@dataclass(frozen=True)
class FullAttentionSpec(KVCacheSpec):
    pass


@dataclass(frozen=True)
class SlidingWindowSpec(KVCacheSpec):
    window: int
    """How many positions a token attends to, its own included."""

    @property
    def group(self) -> KVCacheGroup:
        return KVCacheGroup(GroupKind.SLIDING_WINDOW, self.window)

    def attended_tokens(self, seq_len: int) -> int:
        return min(self.window, seq_len)


@dataclass(frozen=True)
class MLASpec(KVCacheSpec):
    """Multi-head latent attention keeps one vector of `head_size` for each token, which is both key and value."""

    @property
    def token_shape(self) -> TokenShape:
        return TokenShape(1, self.num_kv_heads, self.head_size)

    def projection_weights(self, hidden_size: int) -> int:
        return 4 * hidden_size**2  # the projections are low-rank; DeepSeek-V3's factor is 3.6


@dataclass(frozen=True)
class EncoderOnlySpec(KVCacheSpec):
    """Bidirectional attention. A token's keys depend on the tokens after it, so nothing can be kept or reused."""

    @property
    def group(self) -> None:
        return None


@dataclass(frozen=True)
class SharedKVSpec(KVCacheSpec):
    """A layer that stores nothing, and attends to the keys and values of an earlier layer, as in Gemma 4."""

    source: int
    """That layer's index in the model's `kv_cache_specs`. Both layers get the same `LayerKVCache`."""
    window: int = 0
    """That layer's window, or 0 for full attention."""

    @property
    def group(self) -> None:
        return None

    @property
    def activation_features(self) -> int:
        return 2 * self.num_heads * self.head_size

    def attended_tokens(self, seq_len: int) -> int:
        return min(self.window or seq_len, seq_len)


@dataclass(frozen=True, kw_only=True)
class RecurrentStateSpec(KVCacheSpec):
    """A layer that sums up all earlier tokens in a state of fixed size: a gated delta net, Mamba or a convolution.

    It has no attention heads and no block table. Its state is one float32 row for each batch slot, which
    `runner/recurrent_state.py` allocates. The prefix cache keeps copies of such rows: see `snapshots.py`.
    """

    state_elements: int
    """The length of a row. It must be the same on every rank."""
    max_rewind: int = 0
    """How many rejected draft tokens the state can undo."""
    projected_features: int = 0
    """The outputs of the layer's input projections plus the inputs of its output projection. For estimates only."""
    num_heads: int = 0
    num_kv_heads: int = 0
    head_size: int = 0

    @property
    def group(self) -> None:
        return None

    @property
    def activation_features(self) -> int:
        return self.projected_features

    def attended_tokens(self, seq_len: int) -> int:
        return 0


def attention_spec(heads: tuple[int, int, int], window: int = 0) -> KVCacheSpec:
    """The spec of an ordinary attention layer. A window of 0 means full attention."""
    return SlidingWindowSpec(*heads, window) if window else FullAttentionSpec(*heads)
