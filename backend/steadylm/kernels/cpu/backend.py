"""`CpuKernels` implements `Kernels`. Each method allocates its output and passes NumPy views to a numba kernel."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cpu import (
    attention,
    attention_int16,
    elementwise,
    encoder_attention,
    gemm_tiling,
    int16_cache,
    matmul,
    mla,
    moe,
    norms,
    packing,
    pooling,
    sampling,
)
from steadylm.kernels.cpu.graph_replay import GraphReplayer
from steadylm.kernels.cpu.int16_cache import Int16Blocks
from steadylm.kernels.cpu.matmul import HAS_BFLOAT16_UNIT
from steadylm.kernels.cpu.matmul_dequantize import dequantizing_matmul
from steadylm.kernels.cpu.matmul_integer import AnyIntegerPanels, activations_shape, integer_matmul
from steadylm.kernels.cpu.memory import Arena, ScratchPool
from steadylm.kernels.cpu.microkernels import PANEL
from steadylm.kernels.cpu.quantize import quantize_int4
from steadylm.kernels.cpu.recurrent_backend import CpuRecurrentKernels
from steadylm.kernels.cpu.simd import Floats, Ints
from steadylm.kernels.cpu.thread_pool import start_thread_pool
from steadylm.kernels.integer_formats import INT8
from steadylm.kernels.interface import (
    INT16,
    PLAIN_ATTENTION,
    Activation,
    AttentionMetadata,
    AttentionOptions,
    ClampedSwiGLU,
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
from steadylm.kernels.quantize_on_load import GROUP_SIZE, fits_int4, quantize_int8
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import Weight

__all__ = ["HAS_BFLOAT16_UNIT", "CpuKernels", "MatmulPrecision"]

MatmulPrecision = Literal["float32", "bfloat16", "int8", "int4"]
"""The precision of the linear layers. With any but float32, attention multiplies int16. All else is float32."""

_ITEMSIZES = {"float32": (None, None), "bfloat16": (2, 2), "int8": (1, 1), "int4": (0.5 + 2.5 / GROUP_SIZE, 1)}
"""The bytes of a packed weight, in a linear layer and in an embedding table.

An int4 group's float16 scale and four-bit zero point take 2.5 bytes.
"""
_EMPTY, _EMPTY_TABLE, _EMPTY_INDICES = np.empty(0, np.float32), np.empty((0, 0), np.float32), np.empty(0, np.int64)
"""These stand for absent arrays, so that numba compiles one signature."""


def _arrays(*tensors: Tensor) -> tuple[NDArray[Any], ...]:
    return tuple(map(Tensor.numpy, tensors))


def _is_int16(cache: KVCache) -> bool:
    return cache.keys.dtype is torch.int32  # `int16_cache.view_storage` views it as words of two integers


def _rope_arguments(rope: Tensor | None, metadata: AttentionMetadata) -> tuple[Floats, Ints]:
    """Returns the table and the positions that `elementwise.rotate_heads` takes."""
    if rope is None:
        return _EMPTY_TABLE, _EMPTY_INDICES
    if metadata.rope_rows is None:
        return rope.numpy(), metadata.positions.numpy()
    assert metadata.rope_rows.shape == (len(metadata.positions), rope.shape[1])
    return metadata.rope_rows.numpy(), _EMPTY_INDICES


def _write(group: PackedMatrix, index: int, weight: Weight) -> None:
    group.check_accepts(weight)
    packing.write(group, index, weight)


class CpuKernels(CpuRecurrentKernels):
    def __init__(self, threads: int, matmul_precision: MatmulPrecision = "float32") -> None:
        # Loading a library that was built with -ffast-math turns flushing on. The pool's threads inherit this mode.
        torch.set_flush_denormal(False)
        self.device, self.dtype = torch.device("cpu"), torch.float32
        weight_itemsize, embedding_itemsize = _ITEMSIZES[matmul_precision]
        self.platform: Platform = CpuPlatform(
            self.device, batch_invariant=True, weight_itemsize=weight_itemsize, embedding_itemsize=embedding_itemsize
        )
        self._arena, self._pool = Arena(), start_thread_pool(threads)
        self.matmul_precision = matmul_precision
        self.kv_dtype = torch.float32 if matmul_precision == "float32" else INT16
        self._scratch = ScratchPool(self._arena)
        self._empty = self._scratch.empty
        self.allocate = self._arena.allocate
        self.uniforms = ReferenceKernels(self.device).uniforms
        replayer = GraphReplayer(self._pool, self._scratch)
        self.with_graph_replay, self.call_torch = replayer.with_graph_replay, replayer.call_torch

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        return self.pack_group([weight], 1, exact)

    def quantize_shard(self, shard: Weight, whole: Iterable[Weight]) -> Weight:
        if self.matmul_precision == "int4" and isinstance(shard, Tensor) and fits_int4(shard):
            return quantize_int4(self._pool, shard, whole)
        return shard

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        precision = "int8" if self.matmul_precision == "int4" else self.matmul_precision
        return self._pack([weight], 1, precision)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        return self._pack(weights, count, "float32" if exact else self.matmul_precision)._replace(exact=exact)

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        _write(group, index, self._round(weight, "float32" if group.exact else self.matmul_precision))

    def _pack(self, weights: Iterable[Weight], count: int, precision: MatmulPrecision) -> PackedMatrix:
        allocate = partial(packing.allocate, count=count, arena=self._arena)
        return fill_group(allocate, _write, map(partial(self._round, precision=precision), weights), count)

    def _round(self, weight: Weight, precision: MatmulPrecision) -> Weight:
        """Rounds or quantizes a weight to `precision`. One that the checkpoint has quantized stays as it is."""
        if precision == "float32" or not isinstance(weight, Tensor):
            return weight
        if precision == "bfloat16":
            return functional.hardshrink(weight.bfloat16(), matmul.BFLOAT16_FLUSH)
        if precision == "int4" and fits_int4(weight):
            return quantize_int4(self._pool, weight)
        return quantize_int8(weight)

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        if storage.dtype is INT16 and len(storage) == 2:  # MLA has one plane, which holds float16
            return int16_cache.view_storage(storage, block_size, heads)
        keys = storage[0].view(-1, heads.kv, heads.size, block_size)
        return KVCache(keys, storage[-1].view(-1, heads.kv, block_size, heads.size))

    def embed(self, matrix: PackedMatrix, token_ids: Tensor) -> Tensor:
        assert matrix.format in (None, INT8)
        out = self._empty((len(token_ids), matrix.in_features))
        if matrix.format:
            packing.unpack_int8_rows(self._pool, packing.quantized_panels(matrix), token_ids.numpy(), out)
        else:
            packing.unpack_rows(self._pool, matrix.data.numpy(), token_ids.numpy(), out)
        return torch.from_numpy(out)

    def new_residual(self, x: Tensor) -> Tensor:
        out = self._empty(x.shape)
        elementwise.clear(self._pool, out)
        return torch.from_numpy(out)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._empty((len(indices), x.shape[1]))
        elementwise.take(self._pool, x.numpy(), indices.numpy(), out)
        return torch.from_numpy(out)

    def permute_inputs(self, x: Tensor, orders: Tensor, choices: Tensor | None = None) -> Tensor:
        by_row = _EMPTY_INDICES if choices is None else choices.view(-1).numpy()
        out = self._empty((len(x) if choices is None else len(by_row), orders.shape[1]))
        elementwise.permute_inputs(self._pool, x.numpy(), orders.numpy(), by_row, out)
        return torch.from_numpy(out)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        elementwise.add_bias(self._pool, x.numpy(), bias.numpy())

    def add(self, x: Tensor, other: Tensor) -> None:
        elementwise.add(self._pool, x.numpy(), other.numpy())

    def scale(self, x: Tensor, factor: float) -> None:
        elementwise.scale(self._pool, x.numpy(), np.float32(factor))

    def multiply(self, x: Tensor, other: Tensor) -> None:
        assert all(size in (1, wanted) for size, wanted in zip(other.shape, x.shape, strict=True))
        assert other.stride(1) == 1 or other.shape[1] == 1 or not len(other)
        elementwise.multiply(self._pool, x.numpy(), other.numpy())

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        elementwise.soft_cap(self._pool, logits.numpy(), float(cap))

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
        pool, precision = self._pool, "float32" if matrix.exact else self.matmul_precision
        if matrix.input_scales is not None:
            unscaled, x = x, self._empty(x.shape)
            gemm_tiling.scale_inputs(pool, unscaled, sorted_rows, matrix.input_scales.numpy(), x)
        if matrix.format:
            weights = packing.quantized_panels(matrix)
            if isinstance(weights, AnyIntegerPanels) and precision in ("int8", "int4"):
                quantized = self._empty(activations_shape(len(x), matrix.in_features, weights.encoding), np.int32)
                integer_matmul(pool, sorted_rows, x, quantized, weights, out)
            else:
                dequantizing_matmul(pool, sorted_rows, x, weights, out)
        elif precision == "bfloat16" and matrix.data.dtype is torch.int32:
            rounded = self._empty(x.shape, matmul.BFLOAT16_ACTIVATIONS)
            matmul.round_to_bfloat16(pool, x, rounded)
            matmul.float_matmul(pool, sorted_rows, rounded, matrix.data.numpy(), out)
        else:
            matmul.float_matmul(pool, sorted_rows, x, matrix.data.numpy(), out)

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
        if isinstance(activation, ClampedSwiGLU):
            assert gated
            elementwise.clamped_swiglu(self._pool, x.numpy(), float(activation.alpha), float(activation.limit), out)
        else:
            elementwise.activate(self._pool, x.numpy(), elementwise.ACTIVATIONS.index(activation), out)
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
        self, qkv: Tensor, rope: Tensor | None, metadata: AttentionMetadata, cache: KVCache, heads: Heads
    ) -> None:
        inputs = qkv.numpy(), *_rope_arguments(rope, metadata), metadata.slot_mapping.numpy()
        if _is_int16(cache):
            int16_cache.rope_and_store(self._pool, *inputs, Int16Blocks.of(cache, heads))
        else:
            elementwise.rope_and_store(self._pool, *inputs, *_arrays(*cache))

    def rope_queries(self, queries: Tensor, rope: Tensor, metadata: AttentionMetadata, heads: Heads) -> None:
        elementwise.rope_queries(self._pool, queries.numpy(), *_rope_arguments(rope, metadata), heads.size)

    def share_attention_plans(self) -> AbstractContextManager[None]:
        return nullcontext()

    def attend(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        heads: Heads,
        scale: float,
        window: int = 0,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        out = self._empty((qkv.shape[0], heads.query * heads.size))
        inputs = _arrays(qkv, metadata.positions, options.last_visible(metadata))
        inputs += _arrays(metadata.query_starts, metadata.batch_slots, metadata.block_tables)
        scoring = scale, window, _EMPTY if options.sinks is None else options.sinks.numpy(), float(options.soft_cap)
        if _is_int16(cache):
            attention_int16.attend(self._pool, *inputs, Int16Blocks.of(cache, heads), *scoring, out)
        else:
            attention.attend(self._pool, *inputs, *_arrays(*cache), *scoring, out)
        return torch.from_numpy(out)

    def attend_bidirectional(self, qkv: Tensor, metadata: AttentionMetadata, heads: Heads, scale: float) -> Tensor:
        out, query_starts = self._empty((len(qkv), heads.query * heads.size)), metadata.query_starts.numpy()
        encoder_attention.attend(self._pool, qkv.numpy(), query_starts, heads.size, np.float32(scale), out)
        return torch.from_numpy(out)

    def attend_patches(self, qkv: Tensor, rows: range, heads: Heads, scale: float) -> Tensor:
        out = self._empty((len(rows), heads.query * heads.size))
        encoder_attention.attend_patches(self._pool, qkv.numpy(), rows, heads.size, np.float32(scale), out)
        return torch.from_numpy(out)

    def pool_rows(self, x: Tensor, row_starts: Tensor, batch_slots: Tensor, totals: Tensor, maximum: bool) -> None:
        pooling.pool_rows(self._pool, *_arrays(x, row_starts, batch_slots), maximum, totals.numpy())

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
