"""The CPU's `RecurrentKernels`. Each method allocates its output and passes NumPy views to a numba kernel."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from steadylm.kernels.cpu import causal_conv, norms
from steadylm.kernels.cpu.causal_conv import Sequences
from steadylm.kernels.cpu.scan import Gating, Layout, prepare, run_scan
from steadylm.kernels.cpu.simd import Floats
from steadylm.kernels.cpu.thread_pool import ThreadPool
from steadylm.kernels.interface import AttentionMetadata
from steadylm.kernels.recurrent import L2_NORM_EPS, CausalConv, ConvGates, GatedDeltaRule, Mamba2Scan, ScanShape

_NO_VECTOR, _NO_ROWS = np.empty(0, np.float32), np.empty((0, 0), np.float32)
"""They stand for absent arrays, so that numba compiles one signature."""


def _rows(columns: Tensor) -> Floats:
    """Widens a slice of a tensor's columns to its row stride. The kernels never touch the columns that this adds.

    The slice itself is contiguous only when it has one row, and numba would compile a kernel for each case.
    """
    assert columns.stride(1) == 1 or columns.shape[1] == 1
    array, width = columns.numpy(), max(columns.stride(0), columns.shape[1])
    return as_strided(array, (len(array), width), (width * array.itemsize, array.itemsize))


def _sequences(metadata: AttentionMetadata) -> Sequences:
    return metadata.positions.numpy(), metadata.query_starts.numpy(), metadata.batch_slots.numpy()


class CpuRecurrentKernels:
    _pool: ThreadPool
    _empty: Callable[..., Floats]

    def causal_conv(
        self, x: Tensor, conv: CausalConv, metadata: AttentionMetadata, state: Tensor, gates: ConvGates | None = None
    ) -> Tensor:
        assert x.shape[1] == conv.shape.channels
        assert state.shape[1] >= conv.shape.state_elements
        out = self._empty(x.shape)
        causal_conv.causal_conv(
            self._pool,
            _rows(x),
            (_rows(gates.input), _rows(gates.output)) if gates else (_NO_ROWS, _NO_ROWS),
            conv.weight.numpy(),
            _NO_VECTOR if conv.bias is None else conv.bias.numpy(),
            conv.silu,
            _sequences(metadata),
            _rows(state),
            conv.shape.ring_size,
            out,
        )
        return torch.from_numpy(out)

    def gated_delta_rule(
        self, qkv: Tensor, a: Tensor, b: Tensor, rule: GatedDeltaRule, metadata: AttentionMetadata, state: Tensor
    ) -> Tensor:
        gating = Gating(_rows(a), _rows(b), rule.a_log.numpy(), rule.dt_bias.numpy(), 0.0, math.inf)
        return self._scan(rule.split(qkv), gating, _NO_VECTOR, rule.shape, metadata, state)

    def mamba2_scan(
        self, xbc: Tensor, dt: Tensor, scan: Mamba2Scan, metadata: AttentionMetadata, state: Tensor
    ) -> Tensor:
        dt_min, dt_max = map(float, scan.dt_limit)
        gating = Gating(_rows(dt), _NO_ROWS, scan.a_log.numpy(), scan.dt_bias.numpy(), dt_min, dt_max)
        return self._scan(scan.split(xbc), gating, scan.d.numpy(), scan.shape, metadata, state)

    def _scan(
        self,
        inputs: Sequence[Tensor],
        gating: Gating,
        skip: Floats,
        shape: ScanShape,
        metadata: AttentionMetadata,
        state: Tensor,
    ) -> Tensor:
        assert state.shape[1] >= shape.state_elements
        layout, tokens = Layout.of(shape), len(gating.dt)
        records, out = self._empty((tokens, layout.record_size)), self._empty((tokens, shape.value_features))
        prepare(self._pool, tuple(map(_rows, inputs)), gating, L2_NORM_EPS, layout, records)
        run_scan(self._pool, records, skip, _sequences(metadata), layout, _rows(state), out)
        return torch.from_numpy(out)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weights: Tensor, eps: float, norm_before_gate: bool) -> Tensor:
        assert x.shape[1] == gate.shape[1] == weights.numel()
        out = self._empty(x.shape)
        norms.gated_rms_norm(self._pool, _rows(x), _rows(gate), weights.numpy(), eps, norm_before_gate, out)
        return torch.from_numpy(out)
