"""The microkernels of the int8 and int4 matmuls: one quantizes a group of activations, and one multiplies it.

Weights are unsigned codes with a zero point. A 32-bit word holds neighboring codes of one output feature, and the 32
features of a panel have their words side by side. Those rows of words are dealt in turn to `PLANES` planes, far apart
in memory, so that a core reads that many streams.

Activations have 8 bits. Two words precede a group of them: its scale, and a term that cancels the zero points.

A step multiplies one word of activations by one word of weights in each lane, and adds up the products:

| Processor | int8 weights                        | int4 weights                       |
|-----------|-------------------------------------|------------------------------------|
| VNNI      | 4 bytes: `vpdpbusd`                 | 4 bytes: `vpdpbusd`                |
| AVX2      | 4 bytes: `vpmaddubsw`, then widened | 4 bytes: `vpmaddubsw`, 16-bit sums |
| Any other | 2 16-bit values                     | 2 16-bit values                    |

`vpmaddubsw` adds two neighboring products in 16 bits, and saturates. So a group's scale keeps the sum of activations
`2i` and `2i + 1` within 128, and every processor uses that scale. Codes are unsigned, so such a pair adds at most
128 * 255 with int8 codes, or 128 * 15 with int4 codes. A 16-bit sum therefore holds one pair of int8, or 16 of int4.

Where codes are narrower than the instruction's operands, shifts and masks split a word into several steps. The first
step gets, for example, the even codes, and the second the odd ones. The activations are stored in that order.

Reduction order: a group's sum is an exact integer, so the instructions do not affect it. It is then scaled and added to
the result in float32, by the same operations everywhere.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu import simd
from steadylm.kernels.cpu.microkernels import PANEL, disable_unrolling, dot_int16, emit_prefetch
from steadylm.kernels.cpu.simd import FLOATS, I32, I64, INTS, LANES, ROUNDER, broadcast, has_feature

_SCALE, _ZERO_POINT_TERM = 0, 1  # the words that precede a group of activations
HEADER_WORDS = 2
INT8_ZERO_POINT = 128

# These kernels use the processor's own vector width, as no sum crosses lanes.
WIDTH = 16 if has_feature("avx512bw") else 8 if has_feature("avx2") else 4
TILE_ROWS = 8 if WIDTH == 16 else 4
"""A tile is two vectors wide. With more rows, AVX2 would run out of registers."""
PLANES, _PREFETCH_LINES = (1, 96) if WIDTH == 16 else (4, 16)
"""The streams that the weights are read in, and how many cache lines ahead each is prefetched.

Zen 3 (AVX2) gets up to a third more bandwidth from four streams than from one. Zen 5 (AVX-512) gets an eighth less
from four than from one. Other processors are unmeasured, and follow the one with their vector width.
"""
_DIRECT_ROWS = 2
"""Up to this many rows split the codes in registers. More rows share a copy that is split once, in the L1 cache."""
_LINE_WORDS = 16  # a cache line
_MIN_SCALE = 1e-30  # keeps the inverse finite

_HAS_VNNI = has_feature("avx512vnni") or has_feature("avxvnni")
_FLOAT = ir.FloatType()
_WORDS, _FLOATS = ir.VectorType(I32, WIDTH), ir.VectorType(_FLOAT, WIDTH)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), 2 * WIDTH), ir.VectorType(ir.IntType(8), 4 * WIDTH)

_Tile = dict[tuple[int, int], ir.Value]
"""A vector for each row and first column."""
_Planes = list[ir.Value]
"""The addresses of rows of 32 words. With `n` planes, row `i` is row `i // n` of plane `i % n`."""


def _dot_vnni(b: ir.IRBuilder, x: ir.Value, codes: ir.Value, addend: ir.Value) -> ir.Value:
    return simd.call_llvm(b, f"llvm.x86.avx512.vpdpbusd.{32 * WIDTH}", _WORDS, addend, codes, x)


def _multiply_bytes(b: ir.IRBuilder, x: ir.Value, codes: ir.Value) -> ir.Value:
    name = "llvm.x86.avx512.pmaddubs.w.512" if WIDTH == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return simd.call_llvm(b, name, _SHORTS, b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES))


def _dot_bytes(b: ir.IRBuilder, x: ir.Value, codes: ir.Value, addend: ir.Value) -> ir.Value:
    return b.add(addend, _add_short_pairs(b, _multiply_bytes(b, x, codes)))


def _dot_bytes_to_shorts(b: ir.IRBuilder, x: ir.Value, codes: ir.Value, addend: ir.Value) -> ir.Value:
    return b.bitcast(b.add(b.bitcast(addend, _SHORTS), _multiply_bytes(b, x, codes)), _WORDS)


def _add_short_pairs(b: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if WIDTH == 16 else "llvm.x86.avx2.pmadd.wd"
    return simd.call_llvm(b, name, _WORDS, b.bitcast(sums, _SHORTS), _SHORTS([1] * _SHORTS.count))


@dataclass(frozen=True)
class Encoding:
    """How this processor multiplies codes of one width."""

    code_bits: int
    group_size: int
    """How many activations share a scale."""
    operand_bits: int
    """The width at which the instruction takes codes and activations."""
    dot: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    """Emits one step. It takes the activations, the codes and the sums so far."""
    to_int32: Callable[[ir.IRBuilder, ir.Value], ir.Value] = lambda _b, sums: sums
    """Finishes a group's sums, if `dot` keeps them in 16 bits."""

    @property
    def steps_per_word(self) -> int:
        return self.operand_bits // self.code_bits

    @property
    def steps(self) -> int:
        """The steps of a group, which is also the number of words that its activations take."""
        return self.group_size * self.operand_bits // 32

    @property
    def code_words(self) -> int:
        """The words that one feature's codes take in a group."""
        return self.group_size * self.code_bits // 32


def encoding_for(code_bits: int, group_size: int) -> Encoding:
    if _HAS_VNNI:
        return Encoding(code_bits, group_size, 8, _dot_vnni)
    if not has_feature("avx2"):
        return Encoding(code_bits, group_size, 16, dot_int16)
    if code_bits == 8:
        return Encoding(code_bits, group_size, 8, _dot_bytes)
    return Encoding(code_bits, group_size, 8, _dot_bytes_to_shorts, _add_short_pairs)


@intrinsic
def quantize_group(_typing: Any, weights: Any, source: Any, count: Any, target: Any) -> Any:
    """Quantizes a group of activations for `weights.encoding`. Past `count` values, it pads the group with zeros.

    The largest magnitude of a value, or of two neighbors' sum, becomes 127. If it is not finite, nor is the scale.
    """
    encoding = weights.instance_class.encoding
    neighbors = INTS([lane ^ 1 for lane in range(LANES)])
    operands = ir.VectorType(ir.IntType(encoding.operand_bits), LANES)
    per_word = 32 // encoding.code_bits
    in_step_order = INTS(sorted(range(LANES), key=lambda k: (k // per_word, k % encoding.steps_per_word, k)))

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        (_, source, count, target), starts = args, range(0, encoding.group_size, LANES)
        vectors = [simd.load(b, source, I64(start), count, _FLOAT(0)) for start in starts]
        pair_sums = [b.fadd(each, b.shuffle_vector(each, each, neighbors)) for each in vectors]
        scale = b.fdiv(simd.emit_max_magnitude(b, vectors + pair_sums), _FLOAT(127))
        scale = b.select(b.fcmp_ordered("<", scale, _FLOAT(_MIN_SCALE)), _FLOAT(_MIN_SCALE), scale)
        inverse, rounder = simd.splat(b, b.fdiv(_FLOAT(1), scale)), FLOATS([ROUNDER] * LANES)
        first, total = b.bitcast(b.gep(target, [I64(HEADER_WORDS)]), operands.as_pointer()), INTS(None)
        for index, vector in enumerate(vectors):
            integers = b.sub(b.bitcast(b.fadd(b.fmul(vector, inverse), rounder), INTS), b.bitcast(rounder, INTS))
            ordered = b.shuffle_vector(integers, integers, in_step_order)
            b.store(b.trunc(ordered, operands), b.gep(first, [I64(index)]), align=4)
            total = b.sub(total, integers)
        negated_sum = simd.call_llvm(b, f"llvm.vector.reduce.add.v{LANES}i32", I32, total)
        if encoding.code_bits == 8:  # the integer sums start from this
            zero_point_term = b.mul(negated_sum, I32(INT8_ZERO_POINT))
        else:  # each feature's zero point is multiplied by this
            zero_point_term = b.bitcast(b.sitofp(negated_sum, _FLOAT), I32)
        b.store(b.bitcast(scale, I32), b.gep(target, [I64(_SCALE)]))
        b.store(zero_point_term, b.gep(target, [I64(_ZERO_POINT_TERM)]))
        return context.get_dummy_value()

    return types.void(weights, source, types.int64, target), emit


@contextmanager
def _loop(b: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    with cgutils.for_range(b, count) as loop:
        yield loop.index
        body = b.block
    disable_unrolling(body.terminator)


def _vector_at(b: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    """Returns the address of the vector that starts `offset` elements further on."""
    return b.bitcast(b.gep(address, [I64(offset)]), ir.VectorType(address.type.pointee, WIDTH).as_pointer())


def _load_codes(b: ir.IRBuilder, planes: _Planes, row: int, column: int) -> ir.Value:
    index, plane = divmod(row, len(planes))
    return b.load(_vector_at(b, planes[plane], index * PANEL + column), align=4)


class _GroupEmitter:
    """Emits the body of `multiply_group`.

    Methods that take `steps_per_word` get 1 if their codes are split already.
    """

    def __init__(self, b: ir.IRBuilder, encoding: Encoding, arguments: Sequence[ir.Value]) -> None:
        self._b, self._encoding = b, encoding
        self._rows, self._x, codes, plane_bytes, self._parameters, self._sums = arguments
        starts = (b.gep(codes, [b.mul(plane_bytes, I64(plane))]) for plane in range(PLANES))
        self._codes = [b.bitcast(start, I32.as_pointer()) for start in starts]

    def emit(self) -> None:
        b, steps_per_word = self._b, self._encoding.steps_per_word
        if steps_per_word == 1:
            self._tiles(self._codes)
            return
        with b.if_else(b.icmp_signed("<=", self._rows, I64(_DIRECT_ROWS))) as (few, many):
            with few:
                self._last_tile(I64(0), _DIRECT_ROWS, self._codes, steps_per_word)
            with many:
                self._tiles([self._split_all()])

    def _split(self, word: ir.Value, part: int, steps_per_word: int) -> ir.Value:
        """Returns the operand of one of the word's steps."""
        if steps_per_word == 1:
            return word
        b, code_bits, operand_bits = self._b, self._encoding.code_bits, self._encoding.operand_bits
        fields = _SHORTS if operand_bits == 16 else _BYTES
        shifted = b.lshr(b.bitcast(word, fields), fields([part * code_bits] * fields.count))
        return b.bitcast(b.and_(shifted, fields([2**code_bits - 1] * fields.count)), _WORDS)

    def _split_all(self) -> ir.Value:
        """Returns a copy of the group's codes with a row of words for each step."""
        b, encoding = self._b, self._encoding
        copy = simd.emit_stack_array(b, I32, encoding.steps * PANEL)
        for step, column in itertools.product(range(encoding.steps), range(0, PANEL, WIDTH)):
            index, part = divmod(step, encoding.steps_per_word)
            operand = self._split(_load_codes(b, self._codes, index, column), part, encoding.steps_per_word)
            b.store(operand, _vector_at(b, copy, step * PANEL + column))
        return copy

    def _tiles(self, operands: _Planes) -> None:
        b = self._b
        whole_tiles = b.udiv(self._rows, I64(TILE_ROWS))
        with _loop(b, whole_tiles) as index:
            self._tile(index, TILE_ROWS, operands, 1)
        self._last_tile(whole_tiles, TILE_ROWS - 1, operands, 1)

    def _last_tile(self, index: ir.Value, max_height: int, codes: _Planes, steps_per_word: int) -> None:
        """Emits a tile of each height, and runs the one that fits the rows from tile `index` on, if any are left."""
        b = self._b
        rows_left = b.sub(self._rows, b.mul(index, I64(TILE_ROWS)))
        for height in range(1, max_height + 1):
            with b.if_then(b.icmp_signed("==", rows_left, I64(height))):
                self._tile(index, height, codes, steps_per_word)

    def _tile(self, index: ir.Value, height: int, codes: _Planes, steps_per_word: int) -> None:
        """Passes over the panel as many columns at a time as the registers allow."""
        b, row_words = self._b, HEADER_WORDS + self._encoding.steps
        first_row, width = b.mul(index, I64(TILE_ROWS)), min(PANEL, (4 if height <= _DIRECT_ROWS else 2) * WIDTH)
        x = simd.opaque(b, b.gep(self._x, [b.mul(first_row, I64(row_words))]))
        rows = [b.gep(x, [I64(row * row_words)]) for row in range(height)]
        self._prefetch(index)
        with _loop(b, I64(PANEL // width)) as column_pass:
            column = b.mul(column_pass, I64(width))
            simd.forget_memory(b)
            planes = [simd.opaque(b, b.gep(plane, [column])) for plane in codes]
            totals = self._dot_products(rows, planes, width, steps_per_word)
            sums = simd.opaque(b, b.gep(self._sums, [b.add(b.mul(first_row, I64(PANEL)), column)]))
            self._add_scaled(totals, rows, b.gep(self._parameters, [column]), sums)

    def _prefetch(self, tile: ir.Value) -> None:
        """Each tile prefetches its share of a later group. All at once, they would stall the core."""
        b, lines = self._b, self._encoding.code_words * PANEL // _LINE_WORDS // PLANES
        tiles = b.udiv(b.add(self._rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
        share = b.udiv(b.add(tiles, I64(lines - 1)), tiles)
        first = b.mul(tile, share)
        with _loop(b, simd.call_llvm(b, "llvm.smin.i64", I64, share, b.sub(I64(lines), first))) as line:
            offset = b.mul(b.add(b.add(first, line), I64(_PREFETCH_LINES)), I64(_LINE_WORDS))
            for plane in self._codes:
                emit_prefetch(b, b.gep(plane, [offset]), 1)

    def _dot_products(self, rows: list[ir.Value], codes: _Planes, width: int, steps_per_word: int) -> _Tile:
        b, encoding, columns = self._b, self._encoding, range(0, width, WIDTH)
        totals = {
            (row, column): self._word(x, _ZERO_POINT_TERM) if encoding.code_bits == 8 else _WORDS(None)
            for row, x in enumerate(rows)
            for column in columns
        }
        for step in range(encoding.steps):
            index, part = divmod(step, steps_per_word)
            operands = [self._split(_load_codes(b, codes, index, column), part, steps_per_word) for column in columns]
            for row, x in enumerate(rows):
                word = self._word(x, HEADER_WORDS + step)
                for column, operand in zip(columns, operands, strict=True):
                    totals[row, column] = simd.opaque(b, encoding.dot(b, word, operand, totals[row, column]))
        return totals

    def _add_scaled(self, totals: _Tile, rows: list[ir.Value], parameters: ir.Value, sums: ir.Value) -> None:
        """Each operation is applied to the whole tile before the next, so that none waits for the one before."""
        b = self._b

        def apply(operation: Callable[[int, int, ir.Value], ir.Value]) -> None:
            totals.update({place: simd.opaque(b, operation(*place, total)) for place, total in totals.items()})

        def header(row: int, index: int) -> ir.Value:
            return b.bitcast(self._word(rows[row], index), _FLOATS)

        apply(lambda _row, _column, total: self._encoding.to_int32(b, total))
        apply(lambda _row, _column, total: b.sitofp(total, _FLOATS))
        if self._encoding.code_bits == 4:
            apply(
                lambda row, column, total: simd.fma(
                    b, b.load(_vector_at(b, parameters, PANEL + column)), header(row, _ZERO_POINT_TERM), total
                )
            )
            apply(lambda _row, column, total: b.fmul(total, b.load(_vector_at(b, parameters, column))))
        for (row, column), total in totals.items():
            target = _vector_at(b, sums, row * PANEL + column)
            b.store(simd.fma(b, total, header(row, _SCALE), b.load(target)), target)

    def _word(self, row: ir.Value, index: int) -> ir.Value:
        return broadcast(self._b, self._b.load(self._b.gep(row, [I64(index)])), WIDTH)


@intrinsic
def multiply_group(_typing: Any, weights: Any, arguments: Any) -> Any:
    """Adds the product of one group of activations and one panel of `weights.encoding` to some sums.

    The arguments are the number of rows, the first row's activations, the group's codes in the first plane, the bytes
    between planes, the parameters, and the sums, which are [rows, 32]. The parameters are for int4: the group's 32
    scales and then its 32 zero points, all as float32.
    """

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        _GroupEmitter(b, weights.instance_class.encoding, cgutils.unpack_tuple(b, args[1])).emit()
        return context.get_dummy_value()

    return types.void(weights, arguments), emit
