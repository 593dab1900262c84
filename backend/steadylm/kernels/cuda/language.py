"""Helpers that the kernels share: the tile matmul, a sum, tanh, and FP8 conversions.

Reduction order: `dot` adds to its accumulator in steps of 16 products, in rising order, as tensor cores do. In float32
it adds one product at a time. An element therefore depends neither on its place in a tile nor on how the inner
dimension is tiled.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MAX_TREE_DEPTH = tl.constexpr(20)
"""Triton's largest tensor has 2**20 elements."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int) -> int:
    """The least power of two that holds `size`, as a tile's sides must be."""
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + a @ b`, finished before the program goes on. It is safe wherever `a` comes from.

    Hopper's `wgmma` is asynchronous, and reads a computed left operand from registers. Triton lets a loop's next turn
    overwrite those registers before the read, which corrupts results silently. Triton does wait for
    a `dot` whose result is used within the loop, so an empty instruction uses it.
    """
    sums = async_dot(a, b, sums)
    if not INTERPRETED and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        sums = tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, is_pure=False, pack=1)
    return sums


@triton.jit
def async_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`dot`, which may overlap a loop's next turn. `a` must be as it was loaded, so that it is in shared memory."""
    if INTERPRETED:  # NumPy has no bfloat16, and its matmul chooses an order by shape
        if a.dtype.is_fp8():  # the interpreter's own cast takes NaN for 480
            a, b = (
                from_fp8(a.to(tl.uint8, bitcast=True), tl.float32),
                from_fp8(b.to(tl.uint8, bitcast=True), tl.float32),
            )
        a = tl.permute(tl.reshape(a.to(tl.float32), (a.shape[0], a.shape[1] // 16, 16)), (1, 0, 2))
        b = tl.reshape(b.to(tl.float32), (b.shape[0] // 16, 16, b.shape[1]))
        steps = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        sums = tl.sum(tl.where(tl.arange(0, a.shape[0])[:, None, None] == 0, sums[None] + steps, steps), 0)
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit
def row_sums(x: tl.tensor, PAIRWISE: tl.constexpr) -> tl.tensor:
    """Returns [rows, 1]. With PAIRWISE, neighbors are added in pairs, then neighboring pairs, and so on.

    `tl.sum` orders its terms by the threads that hold them. Triton deals the elements out by the tile and by the
    alignment of strides and pointers, all of which change when heads are sharded. A sum of two terms has no order.
    """
    if PAIRWISE:
        for _ in tl.static_range(_MAX_TREE_DEPTH):
            if x.shape[1] > 1:
                pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
                if INTERPRETED:  # the same sums, without the cost of interpreting `tl.sum`
                    even, odd = tl.split(pairs)
                    x = even + odd
                else:
                    x = tl.sum(pairs, 2)
    else:
        x = tl.sum(x, 1, keep_dims=True)
    return x


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def to_fp8(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts activations to the KV cache's `dtype`, where uint8 stands for E4M3. Other dtypes are simply cast."""
    if dtype == tl.uint8:
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # The last place of 2**14 is E4M3's least step, so the addition does the rounding.
        subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 0x3C800000, subnormal, normal)  # 2**-6
        code = tl.where(bits & 0x7FFFFFFF > 0x7F800000, 0x7F, code)
        values = (code | bits >> 24 & 0x80).to(tl.uint8)
    return values


@triton.jit
def from_fp8(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts KV cache values to activations of `dtype`. This is exact."""
    if stored.dtype == tl.uint8:
        if not INTERPRETED and cuda_capability_geq(8, 9):
            half = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            code = stored.to(tl.uint16)
            bits = tl.where(code & 0x7F == 0x7F, 0x7E00, (code & 0x7F) << 7 | (code & 0x80) << 8)
            half = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0  # the exponents' biases differ by 8
        stored = half.to(tl.float32).to(dtype)
    return stored
