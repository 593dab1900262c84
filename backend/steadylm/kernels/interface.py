"""What models and the sampler may ask of a device.

Activations are contiguous float32, [tokens, features]. A batch-invariant implementation gives each token
the same bits whatever other tokens are in the call.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Matrix(NamedTuple):
    """A weight matrix, in the layout of the kernels that packed it."""

    data: Tensor
    out_features: int


class KVCache(NamedTuple):
    """One layer's keys and values, in the layout of the kernels that made them."""

    keys: Tensor
    values: Tensor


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
    block_tables: Tensor
    """[sequences, blocks]"""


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


class Kernels(Protocol):
    device: torch.device

    def pack(self, weight: Tensor) -> Matrix:
        """Take [out, in] weights in bfloat16, float16 or float32, losing no precision."""

    def new_kv_cache(self, num_blocks: int, block_size: int, heads: Heads) -> KVCache:
        """Float32 storage for one layer."""

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        """The matrix's rows, so that tied embeddings are held once."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the sum normalised."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        """Rotate queries and keys in place, and store keys and values. `rope` is [positions, cosines + sines]."""

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float) -> Tensor:
        """Causal attention of the queries in `qkv`. Keys and values always come from the cache."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token for each row, or NO_TOKEN where a logit is NaN or the largest is infinite."""

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """The log-softmax of each row at its tokens, which are [rows, any number]."""
