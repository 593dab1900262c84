"""A program that runs or compiles the CPU's narrow kernels as another processor would.

The kernels choose their instructions as they are imported, so each processor needs a process of its own.
"""

import hashlib
import json
import sys

import torch

from perf.same_bits.x86_emulation import emulate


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
