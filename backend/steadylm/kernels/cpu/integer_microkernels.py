"""The microkernels of the int8 and int4 matmuls: one quantizes a group of activations, and one multiplies it.

Weights are unsigned codes with a zero point. A 32-bit word holds neighboring codes of one output feature, and the 32
features of a panel have their words side by side. That layout is the same on every processor.

Activations have 8 bits. Two words precede a group of them: its scale, and a term that cancels the zero points.

A step multiplies one word of activations by one word of weights in each lane, and adds up the products:

| Processor | int8 weights                        | int4 weights                       |
|-----------|-------------------------------------|------------------------------------|
| VNNI      | 4 bytes: `vpdpbusd`                 | 4 bytes: `vpdpbusd`                |
| AVX2      | 4 bytes: `vpmaddubsw`, then widened | 4 bytes: `vpmaddubsw`, 16-bit sums |
| Any other | 2 16-bit values                     | 2 16-bit values                    |

`vpmaddubsw` adds neighboring products in 16 bits. So on every processor, a group's scale keeps the sum of two
neighboring activations within 128. A 16-bit sum then holds one such pair times int8 codes, or 16 times int4 codes.

Where codes are narrower than the instruction's operands, shifts and masks split a word into several steps. The first
step gets, for example, the even codes, and the second the odd ones. The activations are stored in that order.

Reduction order: a group's sum is an exact integer, so the instructions do not affect it. It is then scaled and added to
the result in float32, by the same operations everywhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from steadylm.kernels.cpu import simd
from steadylm.kernels.cpu.microkernels import PANEL, disable_unrolling, dot_int16
from steadylm.kernels.cpu.simd import FLOATS, I32, I64, INTS, LANES, ROUNDER, broadcast, has_feature

_SCALE, _ZERO_POINT_TERM, HEADER_WORDS = range(3)
INT8_ZERO_POINT = 128

# These kernels use the processor's own vector width, as no sum crosses lanes.
WIDTH, _MAX_ACCUMULATORS = (16, 16) if has_feature("avx512bw") else (8, 12) if has_feature("avx2") else (4, 12)
TILE_ROWS = _MAX_ACCUMULATORS // 2
_DIRECT_ROWS = 2
"""Up to this many rows split the codes in registers. More rows share a copy that is split once, in the L1 cache."""
_MIN_SCALE = 1e-30  # keeps the inverse finite

_HAS_VNNI = has_feature("avx512vnni") or has_feature("avxvnni")
_FLOAT = ir.FloatType()
_WORDS, _FLOATS = ir.VectorType(I32, WIDTH), ir.VectorType(_FLOAT, WIDTH)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), 2 * WIDTH), ir.VectorType(ir.IntType(8), 4 * WIDTH)


_Tile = dict[tuple[int, int], ir.Value]
"""A vector for each row and first column."""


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
    dot: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    to_int32: Callable[[ir.IRBuilder, ir.Value], ir.Value] = lambda _b, sums: sums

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
    neighbors, operands = (
        INTS([lane ^ 1 for lane in range(LANES)]),
        ir.VectorType(ir.IntType(encoding.operand_bits), LANES),
    )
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


def _vector_at(b: ir.IRBuilder, address: ir.Value, *offsets: ir.Value | int) -> ir.Value:
    """Returns the address of the vector that starts this many elements further on."""
    for offset in offsets:
        address = b.gep(address, [I64(offset) if isinstance(offset, int) else offset])
    return b.bitcast(address, ir.VectorType(address.type.pointee, WIDTH).as_pointer())


class _GroupEmitter:
    """Emits the body of `multiply_group`."""

    def __init__(self, b: ir.IRBuilder, encoding: Encoding, x: ir.Value, parameters: ir.Value, sums: ir.Value) -> None:
        self._b, self._encoding, self._x, self._parameters, self._sums = b, encoding, x, parameters, sums

    def emit(self, rows: ir.Value, codes: ir.Value) -> None:
        b, steps_per_word = self._b, self._encoding.steps_per_word
        if steps_per_word == 1:
            self._tiles(rows, codes)
            return
        with b.if_else(b.icmp_signed("<=", rows, I64(_DIRECT_ROWS))) as (few, many):
            with few:
                self._last_tile(rows, _DIRECT_ROWS, I64(0), codes, steps_per_word)
            with many:
                self._tiles(rows, self._split_all(codes))

    def _split(self, word: ir.Value, part: int, steps_per_word: int) -> ir.Value:
        """Returns the operand of one of the word's steps."""
        if steps_per_word == 1:
            return word
        b, code_bits, operand_bits = self._b, self._encoding.code_bits, self._encoding.operand_bits
        fields = _SHORTS if operand_bits == 16 else _BYTES
        shifted = b.lshr(b.bitcast(word, fields), fields([part * code_bits] * fields.count))
        return b.bitcast(b.and_(shifted, fields([2**code_bits - 1] * fields.count)), _WORDS)

    def _split_all(self, codes: ir.Value) -> ir.Value:
        """Returns a copy of the group's codes with a word for each step."""
        b, encoding = self._b, self._encoding
        copy = simd.emit_stack_array(b, I32, encoding.steps * PANEL)
        with _loop(b, I64(encoding.code_words)) as index:
            source, target = b.mul(index, I64(PANEL)), b.mul(index, I64(encoding.steps_per_word * PANEL))
            for column in range(0, PANEL, WIDTH):
                word = b.load(_vector_at(b, codes, source, column), align=4)
                for part in range(encoding.steps_per_word):
                    operand = self._split(word, part, encoding.steps_per_word)
                    b.store(operand, _vector_at(b, copy, target, part * PANEL + column))
        return copy

    def _tiles(self, rows: ir.Value, operands: ir.Value) -> None:
        b = self._b
        whole_tiles = b.udiv(rows, I64(TILE_ROWS))
        with _loop(b, whole_tiles) as tile:
            self._tile(TILE_ROWS, b.mul(tile, I64(TILE_ROWS)), operands, 1)
        done = b.mul(whole_tiles, I64(TILE_ROWS))
        self._last_tile(b.sub(rows, done), TILE_ROWS - 1, done, operands, 1)

    def _last_tile(self, rows: ir.Value, max_rows: int, first: ir.Value, codes: ir.Value, steps_per_word: int) -> None:
        for height in range(1, max_rows + 1):
            with self._b.if_then(self._b.icmp_signed("==", rows, I64(height))):
                self._tile(height, first, codes, steps_per_word)

    def _tile(self, height: int, first_row: ir.Value, codes: ir.Value, steps_per_word: int) -> None:
        """Passes over the panel as many columns at a time as the registers allow."""
        b, row_words = self._b, HEADER_WORDS + self._encoding.steps
        width = min(PANEL, (4 if height <= _DIRECT_ROWS else 2) * WIDTH)
        x = simd.opaque(b, b.gep(self._x, [b.mul(first_row, I64(row_words))]))
        rows = [b.gep(x, [I64(row * row_words)]) for row in range(height)]
        with _loop(b, I64(PANEL // width)) as index:
            column = b.mul(index, I64(width))
            simd.forget_memory(b)
            totals = self._dot_products(rows, simd.opaque(b, b.gep(codes, [column])), width, steps_per_word)
            sums = simd.opaque(b, b.gep(self._sums, [b.add(b.mul(first_row, I64(PANEL)), column)]))
            self._add_scaled(totals, rows, b.gep(self._parameters, [column]), sums)

    def _dot_products(self, rows: list[ir.Value], codes: ir.Value, width: int, steps_per_word: int) -> _Tile:
        b, encoding, columns = self._b, self._encoding, range(0, width, WIDTH)
        totals = {
            (row, column): self._word(x, _ZERO_POINT_TERM) if encoding.code_bits == 8 else _WORDS(None)
            for row, x in enumerate(rows)
            for column in columns
        }
        for step in range(encoding.steps):
            index, part = divmod(step, steps_per_word)
            words = (b.load(_vector_at(b, codes, index * PANEL + column), align=4) for column in columns)
            operands = [self._split(word, part, steps_per_word) for word in words]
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
def multiply_group(_typing: Any, weights: Any, rows: Any, x: Any, codes: Any, parameters: Any, sums: Any) -> Any:
    """Adds the product of one group of activations and one panel of `weights.encoding` to `sums`, which is [rows, 32].

    For int4, `parameters` points to the group's 32 scales and then its 32 zero points, all as float32.
    """

    def emit(context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        _, rows, x, codes, parameters, sums = args
        emitter = _GroupEmitter(b, weights.instance_class.encoding, x, parameters, sums)
        emitter.emit(rows, b.bitcast(codes, I32.as_pointer()))
        return context.get_dummy_value()

    return types.void(weights, types.int64, x, codes, parameters, sums), emit
