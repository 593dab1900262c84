"""What models and the sampler may ask of a device.

Activations are contiguous, [tokens, features], in the kernels' `dtype`. The residual stream, the norms' weights, the
RoPE table and logits are float32. A batch-invariant implementation gives each token the same bits whatever other
tokens are in the call.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from steadylm.kernels.weights import Weight

FP8 = torch.uint8
"""How a cache of 8-bit floats is typed. They are E4M3 with a scale of 1, rounded to nearest even, and saturating."""


class Matrix(NamedTuple):
    """A weight matrix, in the layout of the kernels that packed it."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None
    """float32, for each output feature, if `data` is quantised."""
    group_scales: Tensor | None = None
    group_size: int = 0
    """A `Quantised` weight's `group`, and 0 for any other."""
    exact: bool = False


class KVCache(NamedTuple):
    """One layer's keys and values, in the layout of the kernels that made them."""

    keys: Tensor
    values: Tensor


class Parts(NamedTuple):
    """Of latent attention's vectors, a row for each: the features that know no position, and those that do."""

    plain: Tensor
    rotated: Tensor


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class Batch:
    """Where the tokens of one step belong. Sequences lie end to end; all tensors are int64."""

    positions: Tensor
    """[tokens]: each token's position in its sequence."""
    slots: Tensor
    """[tokens]: where its key and value go, as block * block_size + offset."""
    query_starts: Tensor
    """[sequences + 1]: each sequence's first token, then the number of tokens."""
    rows: Tensor
    """[sequences]: each sequence's row of `block_tables`."""
    block_tables: Tensor
    """[rows, blocks]. Entries past a sequence's end name some block of the pool, which may hold anything."""
    max_length: int
    """No sequence is longer. In a captured step this is the longest there can be, however short they are."""
    own: "Batch | None" = None
    """Under attention data parallelism, the part that is in this rank's cache. The rest has no slots or blocks here."""
    places: Tensor | None = None
    """In that part, [tokens]: each one's index in the whole batch, or that batch's length if it is padding."""
    padded: bool = False
    """Whether a ragged step was padded to a CUDA graph's shape, which only kernels that never wait are given.

    Any sequence may then have no tokens, and tokens may follow the last sequence's. Those have position 0 and a spare
    slot, and their results may be anything. So the shapes do not tell whether some sequence has several tokens.
    """


@dataclass(frozen=True)
class Inputs:
    """Of one forward pass."""

    token_ids: Tensor
    batches: tuple[Batch, ...]
    """One for each block table that the model's layers use. They differ only in `slots` and `block_tables`."""
    wanted: Tensor
    """The indices of the tokens whose final states are wanted."""
    adapter_slots: Tensor | None = None
    """[tokens, 1] int64: the slot of each token's LoRA adapter, or -1. None if no token has one."""
    wanted_adapter_slots: Tensor | None = None
    """Those of the `wanted` tokens."""


ForwardPass = Callable[[Inputs], Tensor]

Activation = Literal["silu", "gelu"]
"""GELU is its tanh approximation."""


class Routing(NamedTuple):
    """How a router's logits choose a token's experts. Of equals, the first is chosen."""

    per_token: int
    normalise: bool = True
    """Whether the chosen experts' scores are made to add up to 1."""
    scale: float = 1.0
    sigmoid: bool = False
    """Whether scores are each logit's sigmoid, and not their softmax."""
    groups: int = 1
    """Of neighbouring experts. A group is as good as its two best together."""
    open_groups: int = 1
    """The best groups, from which alone experts are chosen."""


class Grouping(NamedTuple):
    """Which matrix of a group each row of a product takes, in the form of the kernels that sorted them."""

    choices: Tensor
    """[tokens, choices a token] int64. Flattened, it has an entry for each row."""
    order: tuple[Tensor, ...] = ()


class Adjustments(NamedTuple):
    """What changes the logits of each batch row before a draw, in this order."""

    bias: Tensor
    """[rows, vocabulary] float32, added. It may be minus infinity."""
    counts: Tensor
    """[rows, vocabulary] int32: twice the token's count in the output, plus 1 if it is in the prompt."""
    penalties: Tensor
    """[rows, 3] float32: repetition, presence and frequency."""
    masks: Tensor
    """[rows, ceil(vocabulary / 8)] uint8: bit `token % 8` of byte `token // 8` is set if the token is allowed."""


class Draws(NamedTuple):
    """How to choose a token from each row of logits: [rows] each, float32 but for `top_k`."""

    temperature: Tensor
    """0 takes the first of the likeliest tokens."""
    top_k: Tensor
    """Off when 0 or less. Here and in `top_p`, tokens tied with the last one kept are kept too."""
    top_p: Tensor
    """Off at 0 and at 1."""
    min_p: Tensor
    uniform: Tensor
    """In [0, 1): the point on the kept tokens' cumulative distribution, in the order of their ids."""


class MLADecompressor(Protocol):
    """One layer's MLA over per-head keys and values, which is cheaper than the absorbed form for a long prefill.

    It takes some of a batch's sequences, and only the device knows which. So a step calls both of its ways to attend.
    """

    def may_take(self, batch: Batch) -> bool:
        """Whether a batch of this shape can have a sequence that is worth decompressing."""

    def attend_absorbed(self, queries: Parts, batch: Batch, cache: KVCache, scale: float) -> Tensor:
        """`Kernels.attend_latent` for the sequences that are not taken. The other rows may be anything."""

    def attend(self, queries: Parts, batch: Batch, cache: KVCache, scale: float, out: Tensor) -> None:
        """Writes the rows of the sequences that are taken. `out` is [tokens * heads, value size].

        These queries are not absorbed: their plain part is as wide as a head's key.
        """


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype
    """Of activations."""
    kv_dtype: torch.dtype
    """Of the KV cache, unless that is `FP8`."""
    never_waits: bool
    """Whether every call only launches work, by its arguments' shapes alone, so that a step can be captured."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros, for state that lasts."""

    def replaying(self, forward: ForwardPass) -> ForwardPass:
        """The same function, which may skip its Python when it has seen its inputs' shapes before.

        So `forward` must do all of its work through these kernels, and branch on nothing but shapes.
        """

    def through_torch(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, also in a replayed pass. Its result's shape may depend on theirs alone."""

    def pack(self, weight: Weight, exact: bool = False) -> Matrix:
        """Loses no precision beyond `dtype` unless told to. Quantised weights stay as narrow as they are.

        `exact` keeps a small, sensitive matrix and its inputs out of the rounding that the kernels were told to do.
        """

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> Matrix:
        """`count` matrices of one shape and kind, for `grouped_linear`. They are taken one at a time."""

    def repack(self, group: Matrix, index: int, weight: Weight) -> None:
        """Overwrite one matrix of a group, in line with the steps. Floats are rounded to the type of its first."""

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        """Views of one layer's [2, blocks, elements of a block], which is of `kv_dtype` or `FP8`.

        A latent layer has one plane instead of two, which the latent kernels take as its `values`.
        """

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        """The matrix's rows, so that tied embeddings are held once. It was not `Quantised`."""

    def new_residual(self, x: Tensor) -> Tensor:
        """Zeros of the same shape."""

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """Some rows of activations or of the residual stream."""

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        """In place. The bias is float32."""

    def add(self, x: Tensor, other: Tensor) -> None:
        """In place."""

    def scale(self, x: Tensor, factor: float) -> None:
        """In place."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear`, with a float32 result."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum normalised."""

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Likewise, about the mean."""

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """Normalise the runs that each row begins with, in place. `weights` is [runs, size]."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If `gated`, that of each row's first half, times its second half."""

    def route(self, logits: Tensor, preferences: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts, the best first, and their float32 shares: [tokens, per_token] each.

        `preferences` are added to the scores for choosing only. A token whose logits are NaN still gets real experts.
        """

    def group(self, choices: Tensor, count: int) -> Grouping:
        """`choices` is [tokens, choices a token], among `count` matrices. Any other number chooses none."""

    def grouped_linear(self, x: Tensor, group: Matrix, grouping: Grouping) -> Tensor:
        """A row for each choice: its matrix's product, or zeros. `x` has a row for each token, or for each choice."""

    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        """From a row for each choice to one for each token: their sum by `shares`, in the order of the choices."""

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        """Rotate queries and keys in place, and store keys and values. `rope` is [positions, cosines + sines]."""

    def sharing_attention_plans(self) -> AbstractContextManager[None]:
        """A block around one forward pass, in which attention may divide up a batch's work once for all layers.

        No batch's values may change inside it. A graph must capture all of the block, or none of it.
        """

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float, window: int = 0) -> Tensor:
        """Causal attention of the queries in `qkv`. Keys and values always come from the cache.

        With a window, a token sees that many positions, its own included. What it does not see may be NaN.
        """

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> Parts:
        """`x` has as many rows for each position. Their last features are rotated, and come out paired by halves.

        They go in paired by halves too, or as neighbours if `interleaved`.
        """

    def store_latent(self, latent: Parts, batch: Batch, cache: KVCache) -> None: ...

    def attend_latent(self, queries: Parts, batch: Batch, cache: KVCache, scale: float) -> Tensor:
        """Causal attention of a row for each token and head. A key is a stored vector; a value, its plain part."""

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        """None if these kernels keep MLA absorbed. Each head has its key's rows of the matrix, then its value's."""

    def adjust(self, logits: Tensor, entries: Tensor, rows: Tensor, adjustments: Adjustments) -> None:
        """Change `logits[entries[i]]` in place, by the adjustments of `rows[i]`."""

    def uniforms(self, seeds: Tensor, samples: Tensor, positions: Tensor) -> Tensor:
        """For `Draws`. Counter-based, so that a resumed sequence draws what it would have, with no state to restore.

        Each is the 3-byte BLAKE2b digest of its three numbers, packed as `<qII`, read little-endian and over 2**24.
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token for each row, or NO_TOKEN where a logit is NaN or the largest is infinite."""

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """The log-softmax of each row at its tokens, which are [rows, any number]."""
