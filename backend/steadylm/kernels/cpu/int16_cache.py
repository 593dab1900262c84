"""The int16 KV cache of the bfloat16, int8 and int4 precisions: its layout, and how keys and values are written to it.

Layout: see `Int16Blocks`. Each key and each value has a scale of its own, so no token depends on a later one.
Reduction order: a key's squares are summed lane by lane, and then across the lanes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.cpu.elementwise import rotate_heads
from steadylm.kernels.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    ROUNDER,
    VECTOR,
    Floats,
    Ints,
    Pointer,
    as_floats,
    at,
    compiled,
    emit_max_magnitude,
    fma,
    load,
    splat,
    sum_lanes,
)
from steadylm.kernels.cpu.thread_pool import ThreadPool, num_items, rows_of, work_item
from steadylm.kernels.interface import Heads, KVCache

INT16_MAX = np.float32(32767)
MIN_SCALE = np.float32(1e-20)
"""Added to each scale, so that its inverse is finite."""


class Int16Blocks(NamedTuple):
    """One layer's cache. A word holds the two int16 that one step of the microkernel multiplies, or a float32 scale.

    `features` and `tokens` are the head size and the block size, rounded up to even numbers.
    """

    keys: NDArray[np.int32]
    """[blocks, kv_heads, features / 2 + 1, tokens]. A word pairs neighboring features. The last row has the scales."""
    values: NDArray[np.int32]
    """[blocks, kv_heads, tokens / 2, features + 2]. A word pairs neighboring tokens. Their two scales end the row."""
    block_size: int
    head_size: int

    @classmethod
    def of(cls, cache: KVCache, heads: Heads) -> "Int16Blocks":
        """Takes what `view_storage` returned. It restores the keys' padding, so that the array is contiguous."""
        keys = cache.keys.as_strided((*cache.keys.shape[:3], cache.keys.stride(2)), cache.keys.stride())
        return cls(keys.numpy(), cache.values.numpy(), cache.keys.shape[3], heads.size)


def view_storage(storage: Tensor, block_size: int, heads: Heads) -> KVCache:
    """Views one layer's storage in the layout of `Int16Blocks`.

    `KVCache` has no field for the block size. So an odd block's padding is cut from the keys, whose shape then has it.
    """
    token_pairs, feature_pairs = -(-block_size // 2), -(-heads.size // 2)
    keys, values = storage.view(torch.int32)
    return KVCache(
        keys.view(-1, heads.kv, feature_pairs + 1, 2 * token_pairs)[..., :block_size],
        values.view(-1, heads.kv, token_pairs, 2 * feature_pairs + 2),
    )


@intrinsic
def store_int16(_typing: Any, address: Any, start: Any, vector: Any) -> Any:
    """Rounds a vector to nearest even, and stores it at `address[start:]`. All 16 lanes are written."""
    shorts = ir.VectorType(ir.IntType(16), LANES)

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        integers = b.trunc(b.bitcast(b.fadd(args[2], FLOATS([ROUNDER] * LANES)), INTS), shorts)
        b.store(integers, b.bitcast(b.gep(args[0], [args[1]]), shorts.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.void(address, types.int64, VECTOR), emit


@intrinsic
def _max_magnitude(_typing: Any, first: Any, second: Any) -> Any:
    return types.float32(VECTOR, VECTOR), lambda _context, b, _signature, args: emit_max_magnitude(b, args)


@compiled
def _quantize(source: Pointer, size: int, bound: np.float32, target: Pointer) -> np.float32:
    """Maps `bound` to 32,767, and returns the scale. `target` is padded with zeros to whole vectors."""
    scale = bound / INT16_MAX + MIN_SCALE
    inverse = splat(np.float32(1) / scale)
    for i in range(0, size, LANES):
        store_int16(target, i, load(source, i, size, 0.0) * inverse)
    return scale


@compiled
def quantize_by_norm(source: Pointer, size: int, target: Pointer) -> np.float32:
    """Quantizes a query or a key to an L2 norm of 32,767, so that their dot product fits in int32 at any head size."""
    squares = splat(0.0)
    for i in range(0, size, LANES):
        x = load(source, i, size, 0.0)
        squares = fma(x, x, squares)
    scale: np.float32 = _quantize(source, size, np.sqrt(sum_lanes(squares)), target)
    return scale


@compiled
def _quantize_by_maximum(source: Pointer, size: int, target: Pointer) -> np.float32:
    largest = np.float32(0)
    for i in range(0, size, LANES):
        largest = _max_magnitude(splat(largest), load(source, i, size, 0.0))
    scale: np.float32 = _quantize(source, size, largest, target)
    return scale


@work_item
def _rope_and_store(item: int, qkv: Floats, rope: Floats, positions: Ints, slots: Ints, cache: Int16Blocks) -> None:
    keys, values, block_size, size = cache
    kv_heads, pairs = keys.shape[1], keys.shape[2] - 1
    first_key, first_value = qkv.shape[1] - 2 * kv_heads * size, qkv.shape[1] - kv_heads * size
    words = np.empty(pairs + LANES, np.int32)
    integers, value_halves = words.view(np.int16), values.view(np.int16)
    for row in rows_of(item, len(qkv)):
        rotate_heads(qkv, row, first_value, size, rope, positions)
        block, offset = divmod(slots[row], block_size)
        for head in range(kv_heads):
            scale = quantize_by_norm(at(qkv, (row, first_key + head * size)), size, at(integers, (0,)))
            as_floats(at(keys, (block, head, pairs, offset)))[0] = scale
            for i in range(pairs):
                at(keys, (block, head, i, offset))[0] = words[i]

            scale = _quantize_by_maximum(at(qkv, (row, first_value + head * size)), size, at(integers, (0,)))
            as_floats(at(values, (block, head, offset // 2, 2 * pairs)))[offset % 2] = scale
            target = at(value_halves, (block, head, offset // 2, offset % 2))
            for i in range(size):
                target[2 * i] = integers[i]
            if offset == block_size - 1 and block_size % 2:
                # The padding after an odd block is multiplied by the probability of the next block's first token.
                for i in range(size):
                    target[2 * i + 1] = 0


@compiled
def rope_and_store(
    pool: ThreadPool, qkv: Floats, rope: Floats, positions: Ints, slot_mapping: Ints, cache: Int16Blocks
) -> None:
    _rope_and_store(pool, num_items(len(qkv)), (qkv, rope, positions, slot_mapping, cache))
