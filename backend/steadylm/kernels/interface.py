"""The `Kernels` protocol, through which models run their layers and the sampler samples, and its argument types.

Activations are contiguous, [tokens, features], in the kernels' `dtype`. The residual stream, the norms' weights, the
RoPE table and logits are float32. A batch-invariant implementation gives a token the same bits whatever other tokens
are in the call.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from steadylm.kernels.platform import Platform
from steadylm.kernels.recurrent import RecurrentKernels
from steadylm.kernels.weights import QuantFormat, QuantizedWeight, Weight
from steadylm.scheduler.kv_cache.spec import TokenShape
from steadylm.system.errors import SetupError

FP8 = torch.uint8
"""The dtype of an FP8 KV cache. Values are E4M3 with a scale of 1, rounded to nearest even, and saturating."""

INT16 = torch.int16
"""The dtype of the CPU's integer KV cache, in which each key and value has a float32 scale. MLA keeps float16 in it."""


def kv_plane_elements(shape: TokenShape, block_size: int, dtype: torch.dtype) -> int:
    """Returns the size of one layer's keys, or of its values, in one block."""
    if dtype is not INT16 or shape.num_planes == 1:
        return block_size * shape.num_features
    tokens, features = (size + size % 2 for size in (block_size, shape.head_size))  # the integers are stored in pairs
    return tokens * shape.num_heads * (features + 2)


class PackedMatrix(NamedTuple):
    """A weight matrix, or a group of same-shaped matrices, in the layout of the kernels that packed it."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None
    """A float32 scale for each output feature, if `data` is quantized."""
    group_scales: Tensor | None = None
    group_size: int = 0
    """The inputs that share one of `group_scales`, as in `QuantizedWeight`. It is 0 for any other weight."""
    exact: bool = False
    """See `Kernels.pack`."""
    format: QuantFormat | None = None
    """Set if the matrix was packed from a `QuantizedWeight`."""
    zero_points: Tensor | None = None
    input_scales: Tensor | None = None
    """See `QuantizedWeight.input_scales`. A group has a row of them for each matrix."""

    def check_accepts(self, weight: Weight) -> None:
        """Raises unless `weight` can be one of this group's matrices."""
        assert tuple(weight.shape) == (self.out_features, self.in_features)
        if isinstance(weight, QuantizedWeight):
            is_alike = (
                (weight.format, weight.group_size) == (self.format, self.group_size)
                and (weight.input_scales is None) == (self.input_scales is None)
                and (self.group_scales is None or self.group_scales.dtype is weight.group_scales.dtype)
            )
        else:
            is_alike = self.format is None
        if not is_alike:
            raise SetupError(
                "The experts of one layer are quantized in different ways; use a checkpoint in which they share a"
                " format, a group size and the dtype of their scales."
            )


def fill_group(
    allocate: Callable[[Weight], PackedMatrix],
    write: Callable[[PackedMatrix, int, Weight], None],
    weights: Iterable[Weight],
    count: int,
) -> PackedMatrix:
    """Packs a group with a backend's `allocate` and `write`. Each weight is freed before the next one is read."""
    group, remaining = None, iter(weights)
    for index in range(count):
        weight = next(remaining)
        group = group or allocate(weight)
        write(group, index, weight)
        del weight
    assert group is not None
    assert next(remaining, None) is None
    return group


class KVCache(NamedTuple):
    """One layer's keys and values, in the layout of the kernels that made them."""

    keys: Tensor
    values: Tensor


class MLAVectors(NamedTuple):
    """MLA queries or latent vectors, one in each row, split into the part without RoPE and the part with it."""

    nope: Tensor
    rope: Tensor


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class AttentionMetadata:
    """Where one step's tokens belong. The sequences' tokens lie end to end. Indices and positions are int64."""

    positions: Tensor
    """[tokens]: each token's position in its sequence."""
    slot_mapping: Tensor
    """[tokens]: the cache slot of each token's key and value, as block * block_size + offset."""
    query_starts: Tensor
    """[sequences + 1]: the index of each sequence's first token, followed by the number of tokens."""
    batch_slots: Tensor
    """[sequences]: each sequence's row of `block_tables`."""
    block_tables: Tensor
    """[batch slots, blocks]. Entries past a sequence's end are valid block ids, but their blocks may hold anything."""
    max_seq_len: int
    """An upper bound on the sequences' lengths. In a CUDA graph it is the longest that the server allows."""
    local: "AttentionMetadata | None" = None
    """Under DP attention, the sequences that this rank caches. The others have no slots or blocks here."""
    token_indices: Tensor | None = None
    """Set in `local`. [tokens]: each token's index in the whole batch. Padding gets that batch's length."""
    padded: bool = False
    """Whether a prefill or mixed step was padded to a CUDA graph's shape. Needs `Platform.supports_cuda_graphs`.

    Any sequence may then be empty, so the shapes do not tell whether some sequence has several tokens. Padding tokens
    follow the last sequence. They have position 0 and a spare slot, and their results are undefined.
    """
    rope_rows: Tensor | None = None
    """[tokens, cos + sin] float32: each token's RoPE angles, in place of the table's row for its position (M-RoPE)."""
    last_visible: Tensor | None = None
    """[tokens]: the last position that each token sees in a layer with `AttentionOptions.bidirectional_spans`.

    It is the token's own position, except in a bidirectional span such as an image, where it is the span's last
    position. A step must not end inside a span. None means that the step has no span.
    """


class AttentionOptions(NamedTuple):
    """The ways in which a layer may differ from plain causal attention."""

    sinks: Tensor | None = None
    """[query heads] float32: a logit that joins each of the head's softmaxes, and has no value."""
    soft_cap: float = 0.0
    """If not 0, each scaled score becomes `soft_cap * tanh(score / soft_cap)`."""
    bidirectional_spans: bool = False
    """Whether the layer follows `AttentionMetadata.last_visible`."""

    def last_visible(self, metadata: AttentionMetadata) -> Tensor:
        """Returns the last position that each token sees in this layer."""
        if self.bidirectional_spans and metadata.last_visible is not None:
            return metadata.last_visible
        return metadata.positions


PLAIN_ATTENTION = AttentionOptions()


class ImageFeatures(NamedTuple):
    """The vision tower's outputs for the image tokens of one step, in the kernels' dtype."""

    token_indices: Tensor
    """[image tokens] int64: each one's index in the batch."""
    embeddings: Tensor
    """[image tokens, hidden size]. They replace the placeholder tokens' embeddings, after any scaling."""
    deepstack: tuple[Tensor, ...] = ()
    """The ith is added to the output of layer i. Each has the shape of `embeddings`."""


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass."""

    token_ids: Tensor
    attention_metadata: tuple[AttentionMetadata, ...]
    """One for each KV cache group. They differ only in `slot_mapping` and `block_tables`.

    An encoder has no group. It gets one, whose `slot_mapping`, `batch_slots` and `block_tables` are empty.
    """
    logits_indices: Tensor
    """The indices of the tokens whose final hidden states are returned."""
    lora_slots: Tensor | None = None
    """[tokens, 1] int64: the slot of each token's LoRA adapter, or -1. None if no token has one."""
    logits_lora_slots: Tensor | None = None
    """`lora_slots[logits_indices]`."""
    token_types: Tensor | None = None
    """[tokens] int64, for an encoder: 1 in the second text of a pair, and otherwise 0."""
    images: ImageFeatures | None = None
    """None if the step has no image token. A pass that has some is never captured or replayed."""


ForwardPass = Callable[[ForwardBatch], Tensor]


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's activation, which is always gated: `(up + 1) * gate * sigmoid(alpha * gate)`.

    The gate is first limited to at most `limit`, and `up` to between `-limit` and `limit`.
    """

    alpha: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_erf", "relu", "relu2", "sigmoid", "tanh"] | ClampedSwiGLU
"""`gelu` is the tanh approximation of GELU, and `gelu_erf` is the exact function. `relu2` is the square of ReLU."""


class MoERouting(NamedTuple):
    """How a router's logits choose a token's experts. A tie goes to the lower index."""

    top_k: int
    renormalize: bool = True
    """Whether the chosen experts' weights are divided by their sum, before `scale` multiplies them."""
    scale: float = 1.0
    sigmoid: bool = False
    """Whether the scores are the logits' sigmoids instead of their softmax."""
    num_groups: int = 1
    """Experts form this many groups of neighbors. A group's score is the sum of its two best experts' scores."""
    top_k_groups: int = 1
    """Experts are chosen only from this many best groups."""


class Grouping(NamedTuple):
    """The matrix that each row of a grouped matmul uses: its expert, its LoRA adapter or its head. See `group_rows`."""

    choices: Tensor
    """[tokens, top_k] int64. Flattened, it has an entry for each row of the result."""
    order: tuple[Tensor, ...] = ()
    """The rows sorted by matrix, in a form that is private to the kernels."""


class LogitsAdjustments(NamedTuple):
    """The changes made to each batch slot's logits before sampling. They apply in the order of the fields."""

    bias: Tensor
    """[batch slots, vocabulary] float32, added to the logits. It may be minus infinity."""
    counts: Tensor
    """[batch slots, vocabulary] int32: twice the token's count in the output, plus 1 if it is in the prompt."""
    penalties: Tensor
    """[batch slots, 3] float32: repetition, presence and frequency."""
    masks: Tensor
    """[batch slots, ceil(vocabulary / 8)] uint8: bit `token % 8` of byte `token // 8` is set for an allowed token."""


class SamplingMetadata(NamedTuple):
    """The sampling parameters of each row of logits. Each tensor is [rows], and float32 except for `top_k`."""

    temperature: Tensor
    """0 is greedy. A tie goes to the lowest token id."""
    top_k: Tensor
    """Off when 0 or less. Here and in `top_p`, tokens tied with the last one kept are kept too."""
    top_p: Tensor
    """Off at 0 and at 1."""
    min_p: Tensor
    uniform: Tensor
    """In [0, 1): the point on the kept tokens' cumulative distribution, in the order of their ids."""


class MLADecompressor(Protocol):
    """One layer's MLA over per-head keys and values, which is cheaper than the absorbed form for a long prefill.

    Only some of a batch's sequences are decompressed, and the GPU decides which. So a step calls both `attend_absorbed`
    and `attend`, and each computes its own sequences' rows.
    """

    def may_take(self, metadata: AttentionMetadata) -> bool:
        """Whether a batch of this shape can have a sequence that is worth decompressing."""

    def attend_absorbed(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        """Runs `Kernels.attend_mla` for the sequences that stay absorbed. The other rows are undefined."""

    def attend(
        self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float, out: Tensor
    ) -> None:
        """Writes the decompressed sequences' rows of `out`, which is [tokens * heads, value size].

        These queries are not absorbed: their `nope` part is as wide as a head's key.
        """


class Kernels(RecurrentKernels, Protocol):
    device: torch.device
    dtype: torch.dtype
    """The dtype of activations."""
    kv_dtype: torch.dtype
    """The dtype of the KV cache, unless the settings choose `FP8`."""
    platform: Platform

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns zeros for long-lived state, such as the KV cache."""

    def with_graph_replay(self, forward: ForwardPass) -> ForwardPass:
        """Wraps `forward` so that, for input shapes seen before, its kernels may be replayed without running its
        Python.

        `forward` must therefore do all of its work through these kernels, and branch on nothing but shapes.
        """

    def call_torch(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Calls `function(*inputs)`, in a replayed pass too.

        The result's shape may depend only on the inputs' shapes.
        """

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        """Copies a weight into the kernels' layout. Quantized weights stay quantized.

        Weights lose no precision beyond `dtype`, unless the settings ask for int4, int8, bfloat16 or FP8 matmuls.
        `exact` exempts a small, sensitive matrix and its inputs from that rounding.
        """

    def quantize_shard(self, shard: Weight, whole: Iterable[Weight]) -> Weight:
        """Prepares some outputs of a matrix for `pack` or `pack_group`, so that they round as in the whole matrix.

        `whole` yields the parts that the matrix fuses. Only int4 reads them, because its input scales depend on all
        outputs. In any other precision, an output's rounding depends on nothing else, and `shard` is returned.
        """

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        """Like `pack`, for an embedding table or an LM head. These lose too much in int4, so they keep more bits."""

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        """Packs `count` matrices of one shape and format for `grouped_linear`. It reads one weight at a time."""

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        """Overwrites one matrix of a group, in order with the queued steps. Floats are rounded to the group's dtype."""

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        """Views one layer's storage, [2, blocks, `kv_plane_elements`] in `kv_dtype` or `FP8`, as keys and values.

        An MLA layer's storage has one plane instead of two. The MLA kernels use it as `values`.
        """

    def embed(self, matrix: PackedMatrix, token_ids: Tensor) -> Tensor:
        """Looks up rows of an unquantized weight that `pack_embedding` packed, so tied embeddings are stored once."""

    def new_residual(self, x: Tensor) -> Tensor:
        """Returns float32 zeros in the shape of `x`."""

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns `x[indices]`, for activations or the residual stream."""

    def permute_inputs(self, x: Tensor, orders: Tensor, choices: Tensor | None = None) -> Tensor:
        """Gathers each row's features for a matrix whose inputs were reordered. `orders` is int64, [matrices, inputs].

        Without `choices`, every row uses `orders[0]`. With them, the rows are as in `grouped_linear`: the result has
        one for each choice, in the order of the chosen matrix. A choice that selects no matrix may use any order.
        """

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        """Adds a float32 bias to each row, in place."""

    def add(self, x: Tensor, other: Tensor) -> None:
        """Adds `other` to `x`, in place."""

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies `x` by `factor`, in place."""

    def multiply(self, x: Tensor, other: Tensor) -> None:
        """Multiplies `x` by `other`, in place. A single row or column of `other` is broadcast.

        `other` may be a slice of a wider tensor's columns.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces float32 logits with `cap * tanh(logits / cap)`, in place."""

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """Like `linear`, but the result is float32."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMSNorm of the sum."""

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the LayerNorm of the sum.

        In an encoder, the residual stream is the previous norm's result, so `residual` may also be in `dtype`.
        """

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """Normalizes each row's leading heads in place, as QK-norm does. `weights` is [heads, head size]."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If `gated`, returns the activation of each row's first half, times its second half."""

    def moe_route(self, logits: Tensor, correction_bias: Tensor | None, routing: MoERouting) -> tuple[Tensor, Tensor]:
        """Returns each token's expert ids, the best first, and their float32 weights. Both are [tokens, top_k].

        `correction_bias` affects the choice but not the weights. A token whose logits are NaN still gets valid ids.
        """

    def group_rows(self, choices: Tensor, count: int) -> Grouping:
        """Sorts rows by matrix. `choices` is [tokens, top_k]. A choice outside `range(count)` selects no matrix."""

    def grouped_linear(self, x: Tensor, group: PackedMatrix, grouping: Grouping) -> Tensor:
        """Returns a row for each choice: its input times the chosen matrix, or zeros if it selects no matrix.

        `x` has either a row for each token or a row for each choice.
        """

    def moe_combine(self, x: Tensor, expert_weights: Tensor) -> Tensor:
        """Reduces a row for each choice to a row for each token: the weighted sum, in the order of the choices."""

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor | None, metadata: AttentionMetadata, cache: KVCache, heads: Heads
    ) -> None:
        """Applies RoPE to queries and keys in place, and caches keys and values.

        `rope` is [positions, cos + sin], or None for no RoPE. A table that is narrower than a head rotates only the
        head's first features.
        """

    def rope_queries(self, queries: Tensor, rope: Tensor, metadata: AttentionMetadata, heads: Heads) -> None:
        """Like `rope_and_store`, for a layer that has no keys or values of its own."""

    def share_attention_plans(self) -> AbstractContextManager[None]:
        """Encloses one forward pass, so that attention can plan a batch's work once for all layers.

        No batch's values may change inside the block. A CUDA graph must capture all of the block or none of it.
        """

    def attend(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        heads: Heads,
        scale: float,
        window: int = 0,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        """Causal paged attention of the queries that start each row of `qkv`. Keys and values are read from the cache.

        With a sliding `window`, a token sees that many positions up to and including its own. Slots that it does not
        see may hold NaN.
        """

    def attend_bidirectional(self, qkv: Tensor, metadata: AttentionMetadata, heads: Heads, scale: float) -> Tensor:
        """An encoder's attention: each token sees all of its own sequence. Every query head has its own KV head.

        Keys and values are read from `qkv`, so every sequence must be whole.
        """

    def attend_patches(self, qkv: Tensor, rows: range, heads: Heads, scale: float) -> Tensor:
        """These rows of `attend_bidirectional`, for one sequence. So a large image can take several steps."""

    def pool_rows(self, x: Tensor, row_starts: Tensor, batch_slots: Tensor, totals: Tensor, maximum: bool) -> None:
        """Adds the rows `row_starts[i]:row_starts[i + 1]` to the float32 `totals[batch_slots[i]]`, in rising order.

        With `maximum`, it keeps the largest value of each feature instead, or NaN if there is one.
        """

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> MLAVectors:
        """Splits each row into its `nope` and `rope` parts, and rotates the latter. `x` is [tokens * heads, features].

        RoPE pairs feature `i` with `i + half` in the result. The input is paired likewise, or by neighbors if
        `interleaved`.
        """

    def store_latent(self, latent: MLAVectors, metadata: AttentionMetadata, cache: KVCache) -> None: ...

    def attend_mla(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        """Absorbed MLA, with a row for each token and head.

        A key is a cached vector, and a value is its `nope` part.
        """

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        """Returns None if MLA always stays absorbed. For each head, `kv_b_proj` has key rows and then value rows."""

    def adjust_logits(
        self, logits: Tensor, logit_rows: Tensor, batch_slots: Tensor, adjustments: LogitsAdjustments
    ) -> None:
        """Applies the adjustments of batch slot `batch_slots[i]` to `logits[logit_rows[i]]`, in place."""

    def uniforms(self, seeds: Tensor, samples: Tensor, positions: Tensor) -> Tensor:
        """Returns `SamplingMetadata.uniform`. It is counter-based, so a resumed sequence has no RNG state to restore.

        A value is the 3-byte BLAKE2b digest of its three numbers packed as `<qII`, read little-endian, over 2**24.
        """

    def sample(self, logits: Tensor, params: SamplingMetadata) -> Tensor:
        """Returns a token for each row, or NO_TOKEN where a logit is NaN or the largest logit is infinite."""

    def logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Returns each row's log-softmax at its `token_ids`, which are [rows, any number]."""
