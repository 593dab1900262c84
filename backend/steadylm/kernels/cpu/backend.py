"""The kernel interface over the numba kernels: allocates their outputs and hands them arrays."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.cpu import (
    attention,
    attention_latent,
    bands,
    integers,
    linear,
    norms,
    packing,
    quantised,
    router,
    rows,
    sampling,
)
from steadylm.kernels.cpu.adjust import adjust
from steadylm.kernels.cpu.arena import Arena
from steadylm.kernels.cpu.bfloat16 import round_to_bfloat16
from steadylm.kernels.cpu.compiler import Floats, has_feature
from steadylm.kernels.cpu.scratch import Scratch
from steadylm.kernels.cpu.tapes import Recorder
from steadylm.kernels.cpu.team import start_team
from steadylm.kernels.cpu.tile import PANEL
from steadylm.kernels.groups import check_fits, filled
from steadylm.kernels.interface import (
    Activation,
    Adjustments,
    Batch,
    Draws,
    Grouping,
    Heads,
    KVCache,
    Matrix,
    MLADecompressor,
    Parts,
    Routing,
)
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import Weight

Products = Literal["float32", "bfloat16", "int8"]
"""What the linear layers multiply in. All other arithmetic is float32."""

HAS_BFLOAT16_UNIT = has_feature("avx512bf16")
_ROUNDED = {"float32": None, "bfloat16": torch.bfloat16, "int8": torch.int8}
_UNSCALED = np.empty(0, np.float32)


class CpuKernels:
    def __init__(self, threads: int, products: Products = "float32") -> None:
        assert products != "bfloat16" or HAS_BFLOAT16_UNIT
        self.device, self.dtype, self.never_waits = torch.device("cpu"), torch.float32, False
        self._arena, self._team = Arena(), start_team(threads)
        self.products = products
        self.kv_dtype = torch.float32 if products == "float32" else torch.float16
        self._scratch = Scratch(self._arena)
        self._empty = self._scratch.empty
        self.allocate = self._arena.allocate
        self.uniforms = ReferenceKernels(self.device).uniforms
        recorder = Recorder(self._team, self._scratch)
        self.replaying, self.through_torch = recorder.replaying, recorder.through_torch

    def pack(self, weight: Weight, exact: bool = False) -> Matrix:
        return self.pack_group([weight], 1, exact)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> Matrix:
        blank = partial(packing.blank, count=count, dtype=None if exact else _ROUNDED[self.products], arena=self._arena)
        return filled(blank, self.repack, weights, count)._replace(exact=exact)

    def repack(self, group: Matrix, index: int, weight: Weight) -> None:
        check_fits(group, weight)
        packing.write(group, index, weight)

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.view(torch.int16) if storage.dtype is torch.float16 else storage  # numba has no float16
        return KVCache(
            planes[0].view(-1, heads.kv, heads.size, block_size), planes[-1].view(-1, heads.kv, block_size, heads.size)
        )

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        assert not matrix.group_size
        out = self._empty((len(token_ids), matrix.in_features))
        scales = _UNSCALED if matrix.scales is None else matrix.scales.numpy().ravel()
        packing.unpack_rows(self._team, matrix.data.numpy(), scales, token_ids.numpy(), out)
        return torch.from_numpy(out)

    def new_residual(self, x: Tensor) -> Tensor:
        out = self._empty(x.shape)
        rows.clear(self._team, out)
        return torch.from_numpy(out)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._empty((len(indices), x.shape[1]))
        rows.take(self._team, x.numpy(), indices.numpy(), out)
        return torch.from_numpy(out)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        rows.add_bias(self._team, x.numpy(), bias.numpy())

    def add(self, x: Tensor, other: Tensor) -> None:
        rows.add(self._team, x.numpy(), other.numpy())

    def scale(self, x: Tensor, factor: float) -> None:
        rows.scale(self._team, x.numpy(), np.float32(factor))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._empty((len(x), matrix.out_features))
        self._multiply(bands.UNSORTED, x.numpy(), matrix, out)
        return torch.from_numpy(out)

    logits = linear

    def group(self, choices: Tensor, count: int) -> Grouping:
        sorting = tuple(self._empty((size,), np.int64) for size in (choices.numel(), count + 1, count + 1))
        bands.sort(self._team, choices.numpy(), sorting)
        return Grouping(choices, tuple(map(torch.from_numpy, sorting)))

    def grouped_linear(self, x: Tensor, group: Matrix, grouping: Grouping) -> Tensor:
        sorting, count = tuple(map(Tensor.numpy, grouping.order)), grouping.choices.numel()
        assert len(x) in (count, len(grouping.choices))
        assert (len(sorting[1]) - 1) * -(-group.out_features // PANEL) == len(group.data)
        gathered, out = self._empty((count, group.in_features)), self._empty((count, group.out_features))
        bands.gather(self._team, x.numpy(), sorting, gathered, out)
        self._multiply(sorting, gathered, group, out)
        return torch.from_numpy(out)

    def _multiply(self, sorting: bands.Sorting, x: Floats, matrix: Matrix, out: Floats) -> None:
        team, panels = self._team, matrix.data.numpy()
        if matrix.scales is not None and matrix.group_scales is not None:
            weights = panels, matrix.scales.numpy(), matrix.group_scales.numpy(), matrix.group_size
            quantised.multiply(team, sorting, x, weights, out)
        elif matrix.scales is not None:
            rounded = self._empty((-(-matrix.in_features // integers.GROUP), len(x), integers.GROUP_WORDS), np.int32)
            integers.multiply(team, sorting, x, rounded, panels, matrix.scales.numpy(), out)
        elif self.products == "bfloat16" and matrix.data.dtype is torch.int32 and not matrix.exact:
            round_to_bfloat16(team, x, pairs := self._empty((len(x), panels.shape[1]), np.int32))
            linear.multiply(team, sorting, pairs, panels, out)
        else:
            linear.multiply(team, sorting, x, panels, out)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._empty(x.shape)
        norms.add_rms_norm(self._team, x.numpy(), residual.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._empty(x.shape)
        norms.add_layer_norm(self._team, *map(Tensor.numpy, (x, residual, weight, bias)), eps, out)
        return torch.from_numpy(out)

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        norms.rms_norm(self._team, x.numpy(), weights.numpy(), eps)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = self._empty((len(x), x.shape[1] // (1 + gated)))
        rows.activate(self._team, x.numpy(), activation == "gelu", out)
        return torch.from_numpy(out)

    def route(self, logits: Tensor, preferences: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        shape, added = (len(logits), routing.per_token), _UNSCALED if preferences is None else preferences.numpy()
        chosen, shares = self._empty(shape, np.int64), self._empty(shape)
        router.route(
            self._team, logits.numpy(), added, (routing.normalise, float(routing.scale), *routing[3:]), chosen, shares
        )
        return torch.from_numpy(chosen), torch.from_numpy(shares)

    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        out = self._empty((len(shares), x.shape[1]))
        router.mix(self._team, x.numpy(), shares.numpy(), out)
        return torch.from_numpy(out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        rows.rope_and_store(self._team, *map(Tensor.numpy, (qkv, rope, batch.positions, batch.slots, *cache)))

    def sharing_attention_plans(self) -> AbstractContextManager[None]:
        return nullcontext()

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float, window: int = 0) -> Tensor:
        out = self._empty((qkv.shape[0], heads.query * heads.size))
        inputs = map(Tensor.numpy, (qkv, batch.positions, batch.query_starts, batch.rows, batch.block_tables, *cache))
        attention.attend(self._team, *inputs, scale, window, out)
        return torch.from_numpy(out)

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> Parts:
        out = self._empty((len(x), x.shape[1] - rope.shape[1])), self._empty((len(x), rope.shape[1]))
        attention_latent.split_and_rotate(self._team, x.numpy(), rope.numpy(), positions.numpy(), interleaved, out)
        return Parts(*map(torch.from_numpy, out))

    def store_latent(self, latent: Parts, batch: Batch, cache: KVCache) -> None:
        parts = tuple(map(Tensor.numpy, latent))
        attention_latent.store_latent(self._team, parts, batch.slots.numpy(), cache.values.numpy())

    def attend_latent(self, queries: Parts, batch: Batch, cache: KVCache, scale: float) -> Tensor:
        out = self._empty(queries.plain.shape)
        inputs = map(Tensor.numpy, (batch.positions, batch.query_starts, batch.rows, batch.block_tables, cache.values))
        attention_latent.attend_latent(self._team, tuple(map(Tensor.numpy, queries)), *inputs, scale, out)
        return torch.from_numpy(out)

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        return None  # prefill and decode have to give the same bits

    def adjust(self, logits: Tensor, entries: Tensor, rows: Tensor, adjustments: Adjustments) -> None:
        adjust(self._team, *map(Tensor.numpy, (logits, entries, rows)), tuple(map(Tensor.numpy, adjustments)))

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        out = np.empty(logits.shape[0], np.int64)
        sampling.sample(self._team, logits.numpy(), tuple(map(Tensor.numpy, draws)), out)
        return torch.from_numpy(out)

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        out = np.empty(token_ids.shape, np.float32)
        sampling.log_probs(self._team, logits.numpy(), token_ids.numpy(), out)
        return torch.from_numpy(out)
