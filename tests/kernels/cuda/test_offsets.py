"""Tensors past 2**31 and 2**32 elements. Without a card, only the pages that are touched become resident."""

import mmap
from contextlib import contextmanager

import pytest
import torch
from triton.runtime import interpreter

from steadylm.kernels.interface import FP8, AttentionMetadata, Heads, PackedMatrix
from steadylm.kernels.recurrent import ScanShape
from tests.kernels.cuda.cases import DEVICE, ON_CARD, assert_same_bits, integers, kernels, normal
from tests.kernels.cuda.interpreting import program_order
from tests.kernels.recurrent_cases import ConvCase, DeltaRuleCase, metadata_of

_MAP_NORESERVE = 0x4000


def _sparse_zeros(count, dtype):
    if ON_CARD:
        return torch.zeros(count, dtype=dtype, device=DEVICE)
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype)


@pytest.mark.parametrize("deterministic", [True, False])
def test_far_blocks_of_a_cache_serve_as_near_ones_do(deterministic):
    backend, heads, block_size = kernels(torch.float16, deterministic), Heads(4, 2, 16), 4
    block_elements = block_size * heads.kv * heads.size
    far = 2**32 // block_elements

    def prefill_and_decode(blocks, storage):
        cache = backend.kv_cache(storage.view(2, -1, block_elements), block_size, heads)
        table, positions, qkv = integers(blocks), integers(range(12)), normal(12, 8 * 16, dtype=torch.float16)
        slots = table[positions // block_size] * block_size + positions % block_size
        batch = AttentionMetadata(positions, slots, integers([0, 11, 12]), integers([0, 0]), table[None], 12)
        backend.rope_and_store(qkv, normal(12, 16), batch, cache, heads)
        return backend.attend(qkv, batch, cache, heads, 0.25), cache.keys[table], cache.values[table]

    near = prefill_and_decode([2, 1, 0], backend.allocate((2, 3, block_elements), FP8))
    beyond = prefill_and_decode([far, far // 2, 0], _sparse_zeros(2 * (far + 1) * block_elements, FP8))
    for actual, expected in zip(beyond, near, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("case", [ConvCase(20, 4), DeltaRuleCase(ScanShape(1, 2, 8, 4))], ids=["conv", "scan"])
def test_far_rows_of_recurrent_state_serve_as_near_ones_do(case):
    """A batch slot's row has the state of all layers, so the rows of one layer lie far apart."""
    backend, parameters, rows = kernels(), case.parameters(2, DEVICE), normal(6, case.features)
    size, far = parameters.shape.state_elements, 2**31 // 2**25

    def prefill_and_decode(state):
        for start, count in ((0, 5), (4, 1), (5, 1)):
            metadata = metadata_of([(len(state) - 1, start, count)], DEVICE)
            yield case.run(backend, parameters, rows[start : start + count], metadata, state)

    near = prefill_and_decode(backend.allocate((1, size), torch.float32))
    beyond = prefill_and_decode(_sparse_zeros((far + 1) * 2**25, torch.float32).view(far + 1, -1)[:, :size])
    for actual, expected in zip(beyond, near, strict=True):
        assert_same_bits(actual, expected)


@contextmanager
def _only_last_programs():
    """Spare the interpreter all but the last program along each grid's first axis. A card runs them all."""
    with program_order(reverse=False), pytest.MonkeyPatch.context() as patch:
        run, set_index = interpreter.InterpretedFunction.run, interpreter.InterpreterBuilder.set_grid_idx

        def run_last(function, *arguments, grid, **options):
            def set_last(builder, _, y, z):
                builder.set_grid_dim(grid[0], *builder.grid_dim[1:])
                set_index(builder, grid[0] - 1, y, z)

            patch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", set_last)
            return run(function, *arguments, grid=(1, *grid[1:]), **options)

        patch.setattr(interpreter.InterpretedFunction, "run", run_last)
        yield


def test_far_rows_of_activations_and_weights_serve_as_near_ones_do():
    backend, rows = kernels(torch.float16), 2**31 // 64 + 1
    x, residual = (_sparse_zeros(rows * 64, dtype).view(rows, 64) for dtype in (torch.float16, torch.float32))
    x[-1] = normal(64)
    matrix, weight, last = backend.pack(normal(64, 64)), normal(64), x[-1:].clone()

    def last_results(x, residual):
        yield backend.linear(x, matrix)[-1].clone()
        yield backend.logits(last, PackedMatrix(x, *x.shape))[0, -1:].clone()
        yield backend.activate(x, "silu", True)[-1].clone()
        yield backend.add_rms_norm(x, residual, weight, 1e-5)[-1].clone()

    near = list(last_results(last, residual[-1:].clone()))
    with _only_last_programs():
        for actual, expected in zip(last_results(x, residual), near, strict=True):
            assert_same_bits(actual, expected)
