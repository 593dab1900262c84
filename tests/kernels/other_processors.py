"""A program that runs or compiles the CPU's narrow kernels as another processor would.

The kernels choose their instructions as they are imported, so each processor needs a process of its own.
"""

import hashlib
import json
import sys

import torch
from llvmlite import ir

from steadylm.kernels.cpu import simd

I16, I32 = ir.IntType(16), ir.IntType(32)


def fields(b, vector, bits, per_lane, extend):
    """Splits each lane of `per_lane` fields into that many vectors of int32, the lowest field first."""
    count = vector.type.count * vector.type.element.width // bits
    wide = extend(b.bitcast(vector, ir.VectorType(ir.IntType(bits), count)), ir.VectorType(I32, count))
    indices = ir.VectorType(I32, count // per_lane)
    return [b.shuffle_vector(wide, wide, indices(list(range(first, count, per_lane)))) for first in range(per_lane)]


def sum_of_products(b, total, xs, ys):
    for x, y in zip(xs, ys, strict=True):
        total = b.add(total, b.mul(x, y))
    return total


def vpdpbusd(b, result, addend, unsigned, signed):
    return sum_of_products(b, addend, fields(b, unsigned, 8, 4, b.zext), fields(b, signed, 8, 4, b.sext))


def vpmaddwd(b, result, x, y):
    return sum_of_products(b, result(None), fields(b, x, 16, 2, b.sext), fields(b, y, 16, 2, b.sext))


def vpmaddubsw(b, result, unsigned, signed):
    wide = ir.VectorType(I32, result.count)
    total = sum_of_products(b, wide(None), fields(b, unsigned, 8, 2, b.zext), fields(b, signed, 8, 2, b.sext))
    for comparison, limit in ((">", wide([32767] * wide.count)), ("<", wide([-32768] * wide.count))):
        total = b.select(b.icmp_signed(comparison, total, limit), limit, total)
    return b.trunc(total, result)


def vdpbf16ps(b, result, addend, x, y):
    """The high halves come first. The instruction also flushes subnormal numbers, which the kernels never give it."""
    xs, ys = (fields(b, each, 16, 2, b.zext) for each in (x, y))
    for half in (1, 0):
        factors = (b.bitcast(b.shl(each[half], simd.INTS([16] * simd.LANES)), result) for each in (xs, ys))
        addend = simd.fma(b, *factors, addend)
    return addend


def emulate(features):
    """Makes the kernels choose what a processor with these features would, and spells its x86 instructions out."""
    instructions = {"vpdpbusd": vpdpbusd, "dpbf16ps": vdpbf16ps, "pmaddubs": vpmaddubsw, "pmadd.ub": vpmaddubsw}
    call_llvm = simd.call_llvm

    def spelled_out(b, name, result, *args):
        if not name.startswith("llvm.x86."):
            return call_llvm(b, name, result, *args)
        return next((each for key, each in instructions.items() if key in name), vpmaddwd)(b, result, *args)

    simd.has_feature, simd.call_llvm, simd.opaque = features.__contains__, spelled_out, lambda b, value: value


def digests(with_attention):
    """Returns a digest of each narrow kernel's results, on inputs that reach every tile height and the largest sums."""
    from steadylm.kernels.cpu.backend import CpuKernels
    from steadylm.kernels.interface import INT16, Heads
    from tests.kernels.paged_attention import attention_in_steps
    from tests.kernels.test_cpu_precisions import random_int4

    torch.manual_seed(0)
    weight, x, results = torch.randn(70, 330), torch.randn(19, 330), {}
    weight[0], weight[1], x[0], x[1, 1::2] = 1, -1, 1, 0
    cases = {"bfloat16": weight, "int8": weight, "int4": weight, "int4 by 32": random_int4(70, 330, 32, torch.float16)}
    for name, each in cases.items():
        kernels = CpuKernels(2, name.split()[0])
        matrix = kernels.pack(each)
        results[name] = torch.cat([kernels.linear(x[:rows], matrix) for rows in range(1, len(x) + 1)])
    if with_attention:
        sequence, rope = torch.randn(300, 5 * 38), torch.rand(300, 38)
        results["attention"] = attention_in_steps(kernels, [sequence], Heads(3, 1, 38), 32, 11, rope, INT16)
    assert all(result.isfinite().all() for result in results.values())
    return {name: hashlib.sha256(result.numpy().tobytes()).hexdigest() for name, result in results.items()}


def assembly():
    """Compiles the microkernels for numba's target, which this machine need not be able to run."""
    import numba
    import numpy as np

    from steadylm.kernels.cpu import integer_microkernels, matmul, matmul_integer, microkernels

    def pointer(dtype):
        return numba.types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def compiled(function, *argument_types):
        function.compile(argument_types)
        return function.inspect_asm(argument_types)

    @numba.njit
    def multiply_group(weights, rows, x, codes, stride, parameters, sums):
        integer_microkernels.multiply_group(weights, (rows, x, codes, stride, parameters, sums))

    size, words, floats, code = numba.int64, pointer(np.int32), pointer(np.float32), {}
    arrays = np.zeros((1, 1, 1, 1), np.uint8), np.zeros((1, 1), np.float32), np.zeros((1, 1, 1), np.float32)
    for name, panels in (("int8", matmul_integer.Int8Panels), ("int4", matmul_integer.Int4Panels)):
        weights = numba.typeof(panels(*arrays, arrays[0][0], 64))
        code[name] = compiled(multiply_group, weights, size, words, pointer(np.uint8), size, floats, floats)
    for name, x, out in (("bfloat16", matmul.BFLOAT16_ACTIVATIONS, np.float32), ("int16", np.int16, np.int32)):
        code[name] = compiled(
            microkernels.matmul_panel, size, pointer(x), size, words, size, size, pointer(out), size, numba.bool_, words
        )
    return code


if __name__ == "__main__":
    action, *features = sys.argv[1:]
    if features:
        emulate(features)
    print(json.dumps(assembly() if action == "compile" else digests(action == "with-attention")))
