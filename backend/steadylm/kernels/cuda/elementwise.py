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

from steadylm.kernels.cuda.language import ceil_div, padded, to_fp8
from steadylm.kernels.interface import FP8, Activation, AttentionMetadata, Heads, KVCache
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
    elif ACTIVATION == "tanh":
        value = 2 / (1 + tl.exp(-2 * value)) - 1
    else:  # SiLU and the tanh approximation of GELU are both a value times a sigmoid
        logit = value * (value * value * _GELU_CUBIC + _GELU_LINEAR) if ACTIVATION == "gelu" else value
        value = value / (1 + tl.exp(-logit))
    if GATED:
        value *= tl.load(source + FEATURES, live, 0.0).to(tl.float32)
    tl.store(out + token * FEATURES + feature, value, live)


def activate(x: Tensor, activation: Activation, gated: bool, gpu: GpuInfo) -> Tensor:
    tokens, features = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty(tokens, features)
    shape = f"{features} {type_name(x.dtype)} {activation}{' gated' if gated else ''}"
    rows, columns, warps = patch_tile("activation", shape, features, gpu)
    _activate[ceil_div(tokens, rows), ceil_div(features, columns)](
        x, out, tokens, activation, gated, features, rows, columns, num_warps=warps, enable_fp_fusion=False
    )
    return out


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
    row, feature = program_rows(ROWS), tl.arange(0, COLUMNS)[None, :]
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

    first, second = to_fp8(first, keys.dtype.element_ty), to_fp8(second, keys.dtype.element_ty)
    at = (slot * KV_HEADS + head - QUERY_HEADS) * SIZE + feature
    tl.store(keys + at, first, is_key)
    tl.store(keys + at + SIZE // 2, second, is_key)
    at -= KV_HEADS * SIZE
    tl.store(values + at, first, is_value)
    tl.store(values + at + SIZE // 2, second, is_value)


def rope_and_store(
    qkv: Tensor, rope: Tensor, metadata: AttentionMetadata, cache: KVCache, heads: Heads, gpu: GpuInfo
) -> None:
    stored = " fp8-cache" if cache.keys.dtype == FP8 else ""
    shape = f"{heads.query}x{heads.kv}x{heads.size} {type_name(qkv.dtype)}{stored}"
    rows, warps = row_tile("rope", shape, heads.size // 2, gpu)
    _rope_and_store[(ceil_div(qkv.numel() // heads.size, rows),)](
        *(
            qkv,
            rope,
            metadata.positions,
            metadata.slot_mapping,
            *cache,
            len(qkv),
            *heads,
            rows,
            padded(heads.size // 2),
        ),
        num_warps=warps,
        enable_fp_fusion=False,
    )
