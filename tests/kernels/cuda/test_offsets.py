"""Tensors past 2**31 and 2**32 elements. Without a card, only the pages that are touched become resident."""

import mmap

import pytest
import torch

from steadylm.kernels.interface import FP8, Batch, Heads
from tests.kernels.cuda.cases import DEVICE, ON_CARD, assert_same_bits, integers, kernels, normal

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
        batch = Batch(positions, slots, integers([0, 11, 12]), integers([0, 0]), table[None], 12)
        backend.rope_and_store(qkv, normal(12, 16), batch, cache, heads)
        return backend.attend(qkv, batch, cache, heads, 0.25), cache.keys[table], cache.values[table]

    near = prefill_and_decode([2, 1, 0], backend.allocate((2, 3, block_elements), FP8))
    beyond = prefill_and_decode([far, far // 2, 0], _sparse_zeros(2 * (far + 1) * block_elements, FP8))
    for actual, expected in zip(beyond, near, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.skipif(not ON_CARD, reason="needs a GPU")
def test_far_rows_of_activations_and_logits_serve_as_near_ones_do():
    backend, tokens = kernels(torch.bfloat16), 2**31 // 4096 + 1
    x, matrix = _sparse_zeros(tokens * 4096, torch.bfloat16).view(tokens, 4096), backend.pack(normal(4096, 4096))
    x[-1] = normal(4096)
    assert_same_bits(backend.linear(x, matrix)[-1:], backend.linear(x[-1:], matrix))
    assert_same_bits(backend.gated_silu(x)[-1:], backend.gated_silu(x[-1:]))
    residual, weight = _sparse_zeros(tokens * 4096, torch.float32).view(tokens, 4096), normal(4096)
    near = backend.add_rms_norm(x[-1:], residual[-1:].clone(), weight, 1e-5)
    assert_same_bits(backend.add_rms_norm(x, residual, weight, 1e-5)[-1:], near)
