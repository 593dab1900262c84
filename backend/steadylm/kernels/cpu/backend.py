"""`CpuKernels` implements `Kernels`. Each method allocates its output and passes NumPy views to a numba kernel."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.cpu import attention, elementwise, gemm_tiling, matmul, mla, moe, norms, packing, sampling
from steadylm.kernels.cpu.graph_replay import GraphReplayer
from steadylm.kernels.cpu.matmul_dequantize import dequantizing_matmul
from steadylm.kernels.cpu.memory import Arena, ScratchPool
from steadylm.kernels.cpu.microkernels import PANEL
from steadylm.kernels.cpu.simd import Floats, has_feature
from steadylm.kernels.cpu.thread_pool import start_thread_pool
from steadylm.kernels.interface import (
    Activation,
    AttentionMetadata,
    Grouping,
    Heads,
    KVCache,
    LogitsAdjustments,
    MLADecompressor,
    MLAVectors,
    MoERouting,
    PackedMatrix,
    SamplingMetadata,
    fill_group,
)
from steadylm.kernels.platform import CpuPlatform, Platform
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import Weight

MatmulPrecision = Literal["float32", "bfloat16", "int8"]
"""The precision of the linear layers' multiplications. All other arithmetic is float32."""

HAS_BFLOAT16_UNIT = has_feature("avx512bf16")
_WEIGHT_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "int8": torch.int8}
_EMPTY = np.empty(0, np.float32)
"""Stands for an absent array, so that numba compiles one signature."""


def _arrays(*tensors: Tensor) -> tuple[NDArray[Any], ...]:
    return tuple(map(Tensor.numpy, tensors))


class CpuKernels:
    def __init__(self, threads: int, matmul_precision: MatmulPrecision = "float32") -> None:
        assert matmul_precision != "bfloat16" or HAS_BFLOAT16_UNIT
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self._weight_dtype = _WEIGHT_DTYPES[matmul_precision]
        itemsize = self._weight_dtype.itemsize if self._weight_dtype else None
        self.platform: Platform = CpuPlatform(self.device, batch_invariant=True, weight_itemsize=itemsize)
        self._arena, self._pool = Arena(), start_thread_pool(threads)
        self.matmul_precision = matmul_precision
        self.kv_dtype = torch.float32 if matmul_precision == "float32" else torch.float16
        self._scratch = ScratchPool(self._arena)
        self._empty = self._scratch.empty
        self.allocate = self._arena.allocate
        self.uniforms = ReferenceKernels(self.device).uniforms
        replayer = GraphReplayer(self._pool, self._scratch)
        self.with_graph_replay, self.call_torch = replayer.with_graph_replay, replayer.call_torch

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        return self.pack_group([weight], 1, exact)

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        return self.pack(weight)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        allocate = partial(
            packing.allocate, count=count, dtype=None if exact else self._weight_dtype, arena=self._arena
        )
        return fill_group(allocate, self.repack, weights, count)._replace(exact=exact)

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        group.check_accepts(weight)
        packing.write(group, index, weight)

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.view(torch.int16) if storage.dtype is torch.float16 else storage  # numba has no float16
        keys = planes[0].view(-1, heads.kv, heads.size, block_size)
        return KVCache(keys, planes[-1].view(-1, heads.kv, block_size, heads.size))

    def embed(self, matrix: PackedMatrix, token_ids: Tensor) -> Tensor:
        assert not matrix.group_size
        out = self._empty((len(token_ids), matrix.in_features))
        scales = _EMPTY if matrix.scales is None else matrix.scales.numpy().ravel()
        packing.unpack_rows(self._pool, matrix.data.numpy(), scales, token_ids.numpy(), out)
        return torch.from_numpy(out)

    def new_residual(self, x: Tensor) -> Tensor:
        out = self._empty(x.shape)
        elementwise.clear(self._pool, out)
        return torch.from_numpy(out)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._empty((len(indices), x.shape[1]))
        elementwise.take(self._pool, x.numpy(), indices.numpy(), out)
        return torch.from_numpy(out)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        elementwise.add_bias(self._pool, x.numpy(), bias.numpy())

    def add(self, x: Tensor, other: Tensor) -> None:
        elementwise.add(self._pool, x.numpy(), other.numpy())

    def scale(self, x: Tensor, factor: float) -> None:
        elementwise.scale(self._pool, x.numpy(), np.float32(factor))

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        out = self._empty((len(x), matrix.out_features))
        self._matmul(gemm_tiling.UNSORTED, x.numpy(), matrix, out)
        return torch.from_numpy(out)

    logits = linear

    def group_rows(self, choices: Tensor, count: int) -> Grouping:
        sorted_rows = tuple(self._empty((size,), np.int64) for size in (choices.numel(), count + 1, count + 1))
        gemm_tiling.sort_rows(self._pool, choices.numpy(), sorted_rows)
        return Grouping(choices, tuple(map(torch.from_numpy, sorted_rows)))

    def grouped_linear(self, x: Tensor, group: PackedMatrix, grouping: Grouping) -> Tensor:
        sorted_rows, count = _arrays(*grouping.order), grouping.choices.numel()
        assert len(x) in (count, len(grouping.choices))
        assert (len(sorted_rows[1]) - 1) * -(-group.out_features // PANEL) == len(group.data)
        gathered, out = self._empty((count, group.in_features)), self._empty((count, group.out_features))
        gemm_tiling.gather_rows(self._pool, x.numpy(), sorted_rows, gathered, out)
        self._matmul(sorted_rows, gathered, group, out)
        return torch.from_numpy(out)

    def _matmul(self, sorted_rows: gemm_tiling.SortedRows, x: Floats, matrix: PackedMatrix, out: Floats) -> None:
        pool, panels = self._pool, matrix.data.numpy()
        if matrix.scales is not None and matrix.group_scales is not None:
            weights = panels, matrix.scales.numpy(), matrix.group_scales.numpy(), matrix.group_size
            dequantizing_matmul(pool, sorted_rows, x, weights, out)
        elif matrix.scales is not None:
            groups = -(-matrix.in_features // matmul.INT8_GROUP)
            quantized = self._empty((groups, len(x), matmul.GROUP_WORDS), np.int32)
            matmul.int8_matmul(pool, sorted_rows, x, quantized, panels, matrix.scales.numpy(), out)
        elif self.matmul_precision == "bfloat16" and matrix.data.dtype is torch.int32 and not matrix.exact:
            pairs = self._empty((len(x), panels.shape[1]), np.int32)
            matmul.round_to_bfloat16(pool, x, pairs)
            matmul.float_matmul(pool, sorted_rows, pairs, panels, out)
        else:
            matmul.float_matmul(pool, sorted_rows, x, panels, out)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._empty(x.shape)
        norms.add_rms_norm(self._pool, x.numpy(), residual.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._empty(x.shape)
        norms.add_layer_norm(self._pool, *_arrays(x, residual, weight, bias), eps, out)
        return torch.from_numpy(out)

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        norms.rms_norm(self._pool, x.numpy(), weights.numpy(), eps)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = self._empty((len(x), x.shape[1] // 2 if gated else x.shape[1]))
        elementwise.activate(self._pool, x.numpy(), activation == "gelu", out)
        return torch.from_numpy(out)

    def moe_route(self, logits: Tensor, correction_bias: Tensor | None, routing: MoERouting) -> tuple[Tensor, Tensor]:
        shape = len(logits), routing.top_k
        bias = _EMPTY if correction_bias is None else correction_bias.numpy()
        expert_ids, expert_weights = self._empty(shape, np.int64), self._empty(shape)
        rules = routing.renormalize, float(routing.scale), routing.sigmoid, routing.num_groups, routing.top_k_groups
        moe.moe_route(self._pool, logits.numpy(), bias, rules, expert_ids, expert_weights)
        return torch.from_numpy(expert_ids), torch.from_numpy(expert_weights)

    def moe_combine(self, x: Tensor, expert_weights: Tensor) -> Tensor:
        out = self._empty((len(expert_weights), x.shape[1]))
        moe.moe_combine(self._pool, x.numpy(), expert_weights.numpy(), out)
        return torch.from_numpy(out)

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, metadata: AttentionMetadata, cache: KVCache, heads: Heads
    ) -> None:
        elementwise.rope_and_store(self._pool, *_arrays(qkv, rope, metadata.positions, metadata.slot_mapping, *cache))

    def share_attention_plans(self) -> AbstractContextManager[None]:
        return nullcontext()

    def attend(
        self, qkv: Tensor, metadata: AttentionMetadata, cache: KVCache, heads: Heads, scale: float, window: int = 0
    ) -> Tensor:
        out = self._empty((qkv.shape[0], heads.query * heads.size))
        inputs = _arrays(
            qkv, metadata.positions, metadata.query_starts, metadata.batch_slots, metadata.block_tables, *cache
        )
        attention.attend(self._pool, *inputs, scale, window, out)
        return torch.from_numpy(out)

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> MLAVectors:
        out = self._empty((len(x), x.shape[1] - rope.shape[1])), self._empty((len(x), rope.shape[1]))
        mla.split_and_rotate(self._pool, x.numpy(), rope.numpy(), positions.numpy(), interleaved, out)
        return MLAVectors(*map(torch.from_numpy, out))

    def store_latent(self, latent: MLAVectors, metadata: AttentionMetadata, cache: KVCache) -> None:
        parts = _arrays(*latent)
        mla.store_latent(self._pool, parts, metadata.slot_mapping.numpy(), cache.values.numpy())

    def attend_mla(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        out = self._empty(queries.nope.shape)
        inputs = _arrays(
            metadata.positions, metadata.query_starts, metadata.batch_slots, metadata.block_tables, cache.values
        )
        mla.attend_mla(self._pool, _arrays(*queries), *inputs, scale, out)
        return torch.from_numpy(out)

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        return None  # decompressing would give a token other bits in prefill than in decode

    def adjust_logits(
        self, logits: Tensor, logit_rows: Tensor, batch_slots: Tensor, adjustments: LogitsAdjustments
    ) -> None:
        sampling.adjust_logits(self._pool, *_arrays(logits, logit_rows, batch_slots), _arrays(*adjustments))

    def sample(self, logits: Tensor, params: SamplingMetadata) -> Tensor:
        out = np.empty(logits.shape[0], np.int64)
        sampling.sample(self._pool, logits.numpy(), _arrays(*params), out)
        return torch.from_numpy(out)

    def logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        out = np.empty(token_ids.shape, np.float32)
        sampling.logprobs(self._pool, logits.numpy(), token_ids.numpy(), out)
        return torch.from_numpy(out)
