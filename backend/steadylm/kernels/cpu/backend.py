"""The kernel interface over the numba kernels: allocates their outputs and hands them arrays."""

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.cpu import attention, linear, rows, sampling
from steadylm.kernels.cpu.adjust import adjust
from steadylm.kernels.cpu.arena import Arena
from steadylm.kernels.cpu.team import start_team
from steadylm.kernels.cpu.tile import PANEL
from steadylm.kernels.interface import Adjustments, Batch, Draws, Heads, KVCache, Matrix
from steadylm.kernels.reference import ReferenceKernels


class CpuKernels:
    def __init__(self, threads: int) -> None:
        self.device, self.dtype, self.never_waits = torch.device("cpu"), torch.float32, False
        self._arena = Arena()
        self.allocate = self._arena.allocate
        self.uniforms = ReferenceKernels(self.device).uniforms
        self._team = start_team(threads)

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(linear.pack(weight, self._arena), len(weight))

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        keys, values = storage
        return KVCache(
            keys.view(-1, heads.kv, heads.size, block_size), values.view(-1, heads.kv, block_size, heads.size)
        )

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        return linear.unpack_rows(matrix.data, token_ids)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        source, panels = x.numpy(), matrix.data.numpy()
        out = np.empty((len(source), len(panels) * PANEL), np.float32)
        linear.multiply(self._team, source, panels, out)
        return torch.from_numpy(np.ascontiguousarray(out[:, : matrix.out_features]))

    logits = linear

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rows.add_rms_norm(self._team, x.numpy(), residual.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        tokens, features = gate_up.shape
        out = np.empty((tokens, features // 2), np.float32)
        rows.gated_silu(self._team, gate_up.numpy(), out)
        return torch.from_numpy(out)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        rows.rope_and_store(self._team, *map(Tensor.numpy, (qkv, rope, batch.positions, batch.slots, *cache)))

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float, window: int = 0) -> Tensor:
        out = np.empty((qkv.shape[0], heads.query * heads.size), np.float32)
        inputs = map(Tensor.numpy, (qkv, batch.positions, batch.query_starts, batch.rows, batch.block_tables, *cache))
        attention.attend(self._team, *inputs, scale, window, out)
        return torch.from_numpy(out)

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
