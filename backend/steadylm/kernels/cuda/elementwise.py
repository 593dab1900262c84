"""The kernels that treat each token alone: activations, a quantized matmul's inputs, and RoPE with the KV write.

Layout: activations are [tokens, features] and the cache is [slots, kv_heads, head_size]. A program takes as many
whole or part rows as fill a tile. Arithmetic is float32. There is no reduction.

The norms and the router share this file's tiles. Each of these kernels has one tile for a shape, whatever the number of
tokens. So a norm's reduction order cannot depend on the batch, and no token count needs a variant of its own.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div, padded, tanh, to_fp8
from steadylm.kernels.interface import FP8, Activation, AttentionMetadata, ClampedSwiGLU, Heads, KVCache
from steadylm.kernels.platform import GpuInfo

TILE = 1024
"""Elements: 16 bytes of bfloat16 for each thread of four warps."""
_TILE_SIZES = (TILE // 2, TILE, 2 * TILE, 4 * TILE)
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * _GELU_LINEAR.value)
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


class RowTile(NamedTuple):
    """For a kernel whose programs take whole rows."""

    rows: int
    warps: int


class PatchTile(NamedTuple):
    """For an elementwise kernel, whose programs may take part of a row."""

    rows: int
    columns: int
    warps: int


def type_name(dtype: torch.dtype) -> str:
    """For the shapes in the tile table."""
    return str(dtype).removeprefix("torch.")


def row_tile(kernel: str, shape: str, width: int, gpu: GpuInfo, warps: int = 4) -> RowTile:
    """For rows of `width` elements. The fallback is `TILE` elements on `warps` warps."""
    columns = padded(width)
    fallback = RowTile(ceil_div(TILE, columns), warps)
    return gpu.tiles.choose(kernel, shape, None, fallback, partial(_row_tiles, columns))


def patch_tile(kernel: str, shape: str, width: int, gpu: GpuInfo) -> PatchTile:
    """For rows of `width` elements. The fallback is `TILE` elements on four warps."""
    columns = min(padded(width), TILE)
    fallback = PatchTile(TILE // columns, columns, warps=4)
    return gpu.tiles.choose(kernel, shape, None, fallback, partial(_patch_tiles, padded(width)))


def _warp_counts(elements: int) -> list[int]:
    """Those that give each thread 4 to 32 of a tile's elements."""
    return [warps for warps in (2, 4, 8, 16, 32) if 4 <= elements // (32 * warps) <= 32]


def _row_tiles(columns: int) -> Iterator[RowTile]:
    for rows in sorted({ceil_div(elements, columns) for elements in _TILE_SIZES}):
        for warps in _warp_counts(rows * columns):
            yield RowTile(rows, warps)


def _patch_tiles(width: int) -> Iterator[PatchTile]:
    for elements in _TILE_SIZES:
        columns = min(width, elements)
        for warps in _warp_counts(elements):
            yield PatchTile(elements // columns, columns, warps)


@triton.jit
def program_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, feature = program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, live = x + token * ((1 + GATED) * FEATURES) + feature, (token < tokens) & (feature < FEATURES)
    value = tl.load(source, live, 0.0).to(tl.float32)
    if ACTIVATION == "gelu_erf":
        value *= 0.5 + 0.5 * tl.erf(value * _SQRT_HALF)
    elif ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif ACTIVATION == "relu2":
        value = tl.where(value < 0, 0.0, value * value)
    elif ACTIVATION == "sigmoid":
        value = 1 / (1 + tl.exp(-value))
    elif ACTIVATION == "tanh":
        value = tanh(value)
    elif ACTIVATION == "soft_cap":
        value = LIMIT * tanh(value / LIMIT)
    elif ACTIVATION == "clamped_swiglu":
        value = tl.where(value > LIMIT, LIMIT, value)
        value = value / (1 + tl.exp(value * -ALPHA))
    else:  # SiLU and the tanh approximation of GELU are both a value times a sigmoid
        logit = value * (value * value * _GELU_CUBIC + _GELU_LINEAR) if ACTIVATION == "gelu" else value
        value = value / (1 + tl.exp(-logit))
    if GATED:
        up = tl.load(source + FEATURES, live, 0.0).to(tl.float32)
        if ACTIVATION == "clamped_swiglu":
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        value *= up
    tl.store(out + token * FEATURES + feature, value, live)


def _launch_activate(x: Tensor, out: Tensor, name: str, gpu: GpuInfo, alpha: float = 0, limit: float = 0) -> None:
    (tokens, features), gated = out.shape, x.shape[1] > out.shape[1]
    shape = f"{features} {type_name(x.dtype)} {name}{' gated' if gated else ''}"
    rows, columns, warps = patch_tile("activation", shape, features, gpu)
    _activate[ceil_div(tokens, rows), ceil_div(features, columns)](
        *(x, out, tokens, name, gated, float(alpha), float(limit), features, rows, columns),
        num_warps=warps,
        enable_fp_fusion=False,
    )


def activate(x: Tensor, activation: Activation, gated: bool, gpu: GpuInfo) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // (1 + gated))
    if isinstance(activation, ClampedSwiGLU):
        assert gated
        _launch_activate(x, out, "clamped_swiglu", gpu, activation.alpha, activation.limit)
    else:
        _launch_activate(x, out, activation, gpu)
    return out


def soft_cap(logits: Tensor, cap: float, gpu: GpuInfo) -> None:
    """Working in place is safe, because every tile gives each element to only one thread."""
    _launch_activate(logits, logits, "soft_cap", gpu, limit=cap)


@triton.jit(do_not_specialize=["rows", "repeats", "count"], do_not_specialize_on_alignment=["choices"])
def _prepare_inputs(
    x: tl.tensor,
    table: tl.tensor,
    choices: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    count: tl.tensor,
    SCALE: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`repeats` neighboring rows of the result come from one row of `x`. `table` has `count` rows."""
    row, feature = program_rows(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, live = x + row // repeats * IN_FEATURES, (row < rows) & (feature < FEATURES)
    if choices is None:
        entry = tl.load(table + feature, feature < FEATURES, 0)
    else:
        matrix = tl.minimum(tl.maximum(tl.load(choices + row, row < rows, 0), 0), count - 1)
        entry = tl.load(table + matrix * FEATURES + feature, live, 0)
    value = tl.load(source + feature, live, 0.0).to(tl.float32) * entry if SCALE else tl.load(source + entry, live)
    tl.store(out + row * FEATURES + feature, value, live)


def prepare_inputs(
    x: Tensor, operation: Literal["permute", "scale"], table: Tensor, choices: Tensor | None, gpu: GpuInfo
) -> Tensor:
    """Permutes or scales the activations of a quantized matmul. With `choices`, the result has a row for each choice.

    `table` has a row for each matrix: its `input_order`, or its `input_scales`. An order may be longer than a row of
    `x`, because a shard's groups are padded with repeated inputs.
    """
    rows, (count, features) = len(x) if choices is None else choices.numel(), table.shape
    out = x.new_empty(rows, features)
    tile = patch_tile("prepare_inputs", f"{features} {type_name(x.dtype)} {operation}", features, gpu)
    _prepare_inputs[ceil_div(rows, tile.rows), ceil_div(features, tile.columns)](
        *(x, table, None if choices is None else choices.contiguous(), out, rows, rows // max(len(x), 1), count),
        *(operation == "scale", x.shape[1], features, tile.rows, tile.columns),
        num_warps=tile.warps,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "by_token"], do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor | None,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor | None,
    values: tl.tensor | None,
    tokens: tl.tensor,
    by_token: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token, and a column is a pair of features. With `by_token`, `rope` has a row a token.

    Padding tokens race for their shared slot, which no live token reads.
    """
    row, pair = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
    token, head = row // (QUERY_HEADS + 2 * KV_HEADS), row % (QUERY_HEADS + 2 * KV_HEADS)
    live = (token < tokens) & (pair < SIZE // 2)
    rotates, is_value = live & (head < QUERY_HEADS + KV_HEADS), live & (head >= QUERY_HEADS + KV_HEADS)
    is_key = rotates & (head >= QUERY_HEADS)
    low, high = pair, pair + SIZE // 2
    if ROTARY % SIZE:  # partial RoPE: the rotated features pair up among themselves, and so do the others
        is_rotary = pair < ROTARY // 2
        low, high = pair + tl.where(is_rotary, 0, ROTARY // 2), pair + tl.where(is_rotary, ROTARY // 2, SIZE // 2)
        rotates &= is_rotary

    source = qkv + row * SIZE
    first, second = tl.load(source + low, live, 0.0), tl.load(source + high, live, 0.0)
    slot = tl.load(slots + token, token < tokens, 0)
    if ROTARY:
        angles = rope + tl.where(by_token != 0, token, tl.load(positions + token, token < tokens, 0)) * ROTARY + pair
        cos, sin = tl.load(angles, rotates, 0.0), tl.load(angles + ROTARY // 2, rotates, 0.0)
        tl.debug_barrier()  # several threads may read an element that one of them overwrites

        x, y = first.to(tl.float32), second.to(tl.float32)
        first = tl.where(rotates, (x * cos - y * sin).to(first.dtype), first)
        second = tl.where(rotates, (y * cos + x * sin).to(second.dtype), second)
        tl.store(source + low, first, rotates)
        tl.store(source + high, second, rotates)

    if keys is not None:
        first, second = to_fp8(first, keys.dtype.element_ty), to_fp8(second, keys.dtype.element_ty)
        at = (slot * KV_HEADS + head - QUERY_HEADS) * SIZE
        tl.store(keys + at + low, first, is_key)
        tl.store(keys + at + high, second, is_key)
        at -= KV_HEADS * SIZE
        tl.store(values + at + low, first, is_value)
        tl.store(values + at + high, second, is_value)


def rope_and_store(
    qkv: Tensor, rope: Tensor | None, metadata: AttentionMetadata, cache: KVCache | None, heads: Heads, gpu: GpuInfo
) -> None:
    """Without a cache, `heads.kv` is 0."""
    stored = " fp8-cache" if cache and cache.keys.dtype == FP8 else ""
    shape = f"{heads.query}x{heads.kv}x{heads.size} {type_name(qkv.dtype)}{stored}"
    rows, warps = row_tile("rope", shape, heads.size // 2, gpu)
    rotary_dim, by_token = 0 if rope is None else rope.shape[1], rope is not None and metadata.rope_rows is not None
    _rope_and_store[(ceil_div(qkv.numel() // heads.size, rows),)](
        *(qkv, metadata.rope_rows if by_token else rope, metadata.positions, metadata.slot_mapping),
        *(cache or (None, None)),
        *(len(qkv), int(by_token), *heads, rotary_dim, rows, padded(heads.size // 2)),
        num_warps=warps,
        enable_fp_fusion=False,
    )


def rope_queries(queries: Tensor, rope: Tensor, metadata: AttentionMetadata, heads: Heads, gpu: GpuInfo) -> None:
    rope_and_store(queries, rope, metadata, None, heads._replace(kv=0), gpu)
