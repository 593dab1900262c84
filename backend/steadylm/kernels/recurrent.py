"""The `RecurrentKernels` protocol, for layers that keep a fixed-size state in place of keys and values.

A kernel's `state` is float32, [batch slots, elements], and its layout is private to the kernels. It may be a slice of
the columns of a wider tensor, and so may every activation that these kernels read. Parameters are float32.

A sequence that starts at position 0 ignores what its row held. Any other sequence goes on from where it ended, or from
up to `max_rewind` positions before the furthest that it has reached. That is how rejected draft tokens are undone. A
row is self-contained, so a copy of its bytes can be resumed in any batch slot.

Prefill and decode both run the recurrence one token at a time, with the same arithmetic. So neither chunking nor
rewinding can change a bit.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from steadylm.kernels.interface import AttentionMetadata

STATE_ALIGNMENT = 16
"""Every state's size is a multiple of this many elements, so that states laid side by side start on cache lines."""
L2_NORM_EPS = 1e-6


def aligned(elements: int) -> int:
    return -(-elements // STATE_ALIGNMENT) * STATE_ALIGNMENT


class ConvShape(NamedTuple):
    """A depthwise causal convolution. Its state is a ring of its latest inputs, indexed by position."""

    channels: int
    width: int
    """The tokens that one output depends on, including its own."""
    max_rewind: int = 0

    @property
    def ring_size(self) -> int:
        return self.width + self.max_rewind

    @property
    def state_elements(self) -> int:
        return aligned(self.ring_size * self.channels)


class CausalConv(NamedTuple):
    shape: ConvShape
    weight: Tensor
    """[width, channels], contiguous. The last row multiplies the newest token."""
    bias: Tensor | None = None
    silu: bool = False


class ConvGates(NamedTuple):
    """Factors for a convolution's input and its output, each [tokens, channels]. LFM2 calls them B and C."""

    input: Tensor
    output: Tensor


class ScanShape(NamedTuple):
    """A scan in which each value head has a matrix S, [key size, value size]. Each token does:

        S = decay * S + outer(key, update)
        output = query @ S

    Neighboring value heads share a key head. In Mamba 2's terms, a key head is a group, the key size is the state size,
    the key is B, the query is C and the value is x.

    An update cannot be undone, so the stored matrices lag up to `max_rewind` tokens behind the sequence. The state also
    has a ring of the records of those pending tokens, which the next step replays. See `RecordLayout`.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    max_rewind: int = 0

    @property
    def key_features(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_size

    @property
    def record(self) -> "RecordLayout":
        values = aligned(self.key_features)
        decays = values + aligned(self.value_features)
        queries = decays + aligned(2 * self.value_heads)
        return RecordLayout(values, decays, decays + self.value_heads, queries, queries + aligned(self.key_features))

    @property
    def ring_start(self) -> int:
        """The matrices come first in the state, and then the ring."""
        return self.value_heads * self.key_size * aligned(self.value_size)

    @property
    def marker(self) -> int:
        """The index of the element after the ring. It holds the matrices' position, modulo `max_rewind + 1`."""
        return self.ring_start + self.max_rewind * self.record.queries

    @property
    def state_elements(self) -> int:
        return aligned(self.marker + 1)


class RecordLayout(NamedTuple):
    """Where each part starts in a record, which is one token's inputs to a scan, normalized and activated.

    The keys start at 0. A replayed token has no output, so the ring holds only what comes before the queries.
    """

    values: int
    decays: int
    rates: int
    """The factor of each value head's update: beta in the delta rule, and the time step in Mamba 2."""
    queries: int
    size: int


class GatedDeltaRule(NamedTuple):
    """Each tensor is [value heads], as in the checkpoint."""

    shape: ScanShape
    a_log: Tensor
    dt_bias: Tensor

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns views of the queries, keys and values."""
        queries, keys, values = qkv.split_with_sizes([*[self.shape.key_features] * 2, self.shape.value_features], 1)
        return queries, keys, values


class Mamba2Scan(NamedTuple):
    """Each tensor is [value heads], as in the checkpoint."""

    shape: ScanShape
    a_log: Tensor
    dt_bias: Tensor
    d: Tensor
    dt_limit: tuple[float, float] = (0.0, float("inf"))

    def split(self, xbc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns views of Mamba's C, B and x, which the scan uses as its queries, keys and values."""
        values, keys, queries = xbc.split_with_sizes([self.shape.value_features, *[self.shape.key_features] * 2], 1)
        return queries, keys, values


class RecurrentKernels(Protocol):
    def causal_conv(
        self, x: Tensor, conv: CausalConv, metadata: "AttentionMetadata", state: Tensor, gates: ConvGates | None = None
    ) -> Tensor:
        """Convolves each channel of `x` over its sequence's tokens. Inputs before position 0 are zeros."""

    def gated_delta_rule(
        self, qkv: Tensor, a: Tensor, b: Tensor, rule: GatedDeltaRule, metadata: "AttentionMetadata", state: Tensor
    ) -> Tensor:
        """Returns [tokens, value features]. A row of `qkv` has all queries, then all keys, then all values.

        Queries and keys are L2-normalized, and queries are also divided by the square root of their size. `a` and `b`
        are [tokens, value heads]:

            decay = exp(-exp(a_log) * softplus(a + dt_bias))
            update = sigmoid(b) * (value - decay * key @ S)
        """

    def mamba2_scan(
        self, xbc: Tensor, dt: Tensor, scan: Mamba2Scan, metadata: "AttentionMetadata", state: Tensor
    ) -> Tensor:
        """Returns [tokens, value features], with `d * x` added. A row of `xbc` has all of x, then B, then C.

        `dt` is [tokens, value heads]:

            step = clamp(softplus(dt + dt_bias), *dt_limit)
            decay = exp(-exp(a_log) * step)
            update = step * x
        """

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weights: Tensor, eps: float, norm_before_gate: bool) -> Tensor:
        """Returns `norm(x) * silu(gate)` if `norm_before_gate`, and otherwise `norm(x * silu(gate))`.

        `weights` is [groups, group size], and each group of a row is normalized alone.
        """
