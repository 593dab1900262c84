"""The kernels that treat each token alone: the norm, the gated activation, and RoPE with the KV write.

Layout: activations are [tokens, features] and the cache is [slots, kv_heads, head_size]. A program takes as many
whole or part rows as fill a tile. Arithmetic is float32.

Reduction order: only the norm has one, a tree over the row that is fixed by the row's width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div, narrowed, padded
from steadylm.kernels.interface import Batch, Heads, KVCache

_TILE = 1024
"""Elements: 16 bytes of bfloat16 for each thread of four warps."""


@triton.jit
def _program_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, feature = _program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    at, live = token * FEATURES + feature, (token < tokens) & (feature < FEATURES)
    total = tl.load(residual + at, live, 0.0) + tl.load(x + at, live, 0.0).to(tl.float32)
    gain = tl.load(weight + feature, feature < FEATURES, 0.0)
    scale = tl.rsqrt(tl.sum(total * total, 1) / FEATURES + eps)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites
    tl.store(residual + at, total, live)
    tl.store(out + at, total * scale[:, None] * gain, live)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    (tokens, features), out = x.shape, torch.empty_like(x)
    columns = padded(features)
    rows, warps = ceil_div(_TILE, columns), min(max(columns // 512, 4), 16)
    _add_rms_norm[(ceil_div(tokens, rows),)](
        x, residual, weight, out, tokens, float(eps), features, rows, columns, num_warps=warps, enable_fp_fusion=False
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gated_silu(
    gate_up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, feature = _program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, live = gate_up + token * (2 * FEATURES) + feature, (token < tokens) & (feature < FEATURES)
    gate, up = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + FEATURES, live, 0.0).to(tl.float32)
    tl.store(out + token * FEATURES + feature, gate / (1 + tl.exp(-gate)) * up, live)


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, features = len(gate_up), gate_up.shape[1] // 2
    out, columns = gate_up.new_empty(tokens, features), min(padded(features), _TILE)
    rows = _TILE // columns
    grid = ceil_div(tokens, rows), ceil_div(features, columns)
    _gated_silu[grid](gate_up, out, tokens, features, rows, columns, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token. Padding tokens race for their shared slot, which no live token reads."""
    row, feature = _program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, head = row // (QUERY_HEADS + 2 * KV_HEADS), row % (QUERY_HEADS + 2 * KV_HEADS)
    live = (token < tokens) & (feature < SIZE // 2)
    rotates, is_value = live & (head < QUERY_HEADS + KV_HEADS), live & (head >= QUERY_HEADS + KV_HEADS)
    is_key = rotates & (head >= QUERY_HEADS)

    source = qkv + row * SIZE + feature
    first, second = tl.load(source, live, 0.0), tl.load(source + SIZE // 2, live, 0.0)
    angles = rope + tl.load(positions + token, token < tokens, 0) * SIZE + feature
    cos, sin = tl.load(angles, rotates, 0.0), tl.load(angles + SIZE // 2, rotates, 0.0)
    slot = tl.load(slots + token, token < tokens, 0)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites

    x, y = first.to(tl.float32), second.to(tl.float32)
    first = tl.where(rotates, (x * cos - y * sin).to(first.dtype), first)
    second = tl.where(rotates, (y * cos + x * sin).to(second.dtype), second)
    tl.store(source, first, rotates)
    tl.store(source + SIZE // 2, second, rotates)

    first, second = narrowed(first, keys.dtype.element_ty), narrowed(second, keys.dtype.element_ty)
    at = (slot * KV_HEADS + head - QUERY_HEADS) * SIZE + feature
    tl.store(keys + at, first, is_key)
    tl.store(keys + at + SIZE // 2, second, is_key)
    at -= KV_HEADS * SIZE
    tl.store(values + at, first, is_value)
    tl.store(values + at + SIZE // 2, second, is_value)


def rope_and_store(qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
    columns = padded(heads.size // 2)
    rows = ceil_div(_TILE, columns)
    _rope_and_store[(ceil_div(qkv.numel() // heads.size, rows),)](
        qkv, rope, batch.positions, batch.slots, *cache, len(qkv), *heads, rows, columns, enable_fp_fusion=False
    )
