"""Each recurrent kernel with random parameters, beside transformers' functions for the same layer.

A case's `rows` have one row of random inputs for each token. The kernels get slices of their columns, as from a fused
projection.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn import functional

from steadylm.kernels.interface import AttentionMetadata
from steadylm.kernels.recurrent import CausalConv, ConvGates, ConvShape, GatedDeltaRule, Mamba2Scan, ScanShape


def normal(*shape, seed=0, device="cpu"):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device)


def metadata_of(chunks, device, padding_tokens=0):
    """Each chunk is (batch slot, first position, number of tokens). The recurrent kernels need no blocks."""

    def integers(values):
        return torch.tensor(list(values), dtype=torch.int64, device=device)

    positions = [position for _, start, count in chunks for position in range(start, start + count)]
    return AttentionMetadata(
        positions=integers(positions + [0] * padding_tokens),
        slot_mapping=integers([]),
        query_starts=integers(accumulate((count for *_, count in chunks), initial=0)),
        batch_slots=integers(batch_slot for batch_slot, *_ in chunks),
        block_tables=integers([]),
        max_seq_len=1 + max(positions, default=0),
        padded=padding_tokens > 0,
    )


@dataclass(frozen=True)
class ConvCase:
    channels: int
    width: int
    has_bias: bool = False
    is_gated: bool = False
    """LFM2's convolution has gates, and the others have SiLU."""

    @property
    def features(self):
        return 3 * self.channels

    def parameters(self, max_rewind=0, device="cpu"):
        weight = normal(self.width, self.channels, seed=1, device=device)
        bias = normal(self.channels, seed=2, device=device) if self.has_bias else None
        return CausalConv(ConvShape(self.channels, self.width, max_rewind), weight, bias, silu=not self.is_gated)

    def run(self, kernels, conv, rows, metadata, state):
        *gates, x = rows.chunk(3, dim=1)
        return kernels.causal_conv(x, conv, metadata, state, ConvGates(*gates) if self.is_gated else None)

    def expected(self, rows):
        from transformers.models.lfm2.modeling_lfm2 import causal_conv1d_fn

        conv, (before, after, x) = self.parameters(), rows.T[None].chunk(3, dim=1)
        if self.is_gated:
            return (after * causal_conv1d_fn(before * x, conv.weight.T, conv.bias))[0].T
        return causal_conv1d_fn(x, conv.weight.T, conv.bias, "silu")[0].T


@dataclass(frozen=True)
class ScanCase:
    shape: ScanShape

    @property
    def features(self):
        return 2 * self.shape.key_features + self.shape.value_features + 2 * self.shape.value_heads

    def _head_parameters(self, device):
        """The first head forgets slowly, and the last one at once."""
        a_log, dt_bias, d = normal(3, self.shape.value_heads, seed=1)
        a_log[-1], dt_bias[-1] = 5, 4
        a_log[0], dt_bias[0] = 1, -7
        return [each.to(device, copy=True) for each in (a_log, dt_bias, d)]

    def _split(self, rows):
        heads = self.shape.value_heads
        return rows.split([self.features - 2 * heads, heads, heads], dim=1)


class DeltaRuleCase(ScanCase):
    def parameters(self, max_rewind=0, device="cpu"):
        return GatedDeltaRule(self.shape._replace(max_rewind=max_rewind), *self._head_parameters(device)[:2])

    def run(self, kernels, rule, rows, metadata, state):
        return kernels.gated_delta_rule(*self._split(rows), rule, metadata, state)

    def expected(self, rows):
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

        (shape, a_log, dt_bias), (qkv, a, b) = self.parameters(), self._split(rows)
        queries, keys, values = qkv[None].tensor_split([shape.key_features, 2 * shape.key_features], dim=2)
        out, _ = torch_recurrent_gated_delta_rule(
            queries.unflatten(2, (shape.key_heads, -1)),
            keys.unflatten(2, (shape.key_heads, -1)),
            values.unflatten(2, (shape.value_heads, -1)),
            g=-a_log.exp() * functional.softplus(a[None] + dt_bias),
            beta=b[None].sigmoid(),
            use_qk_l2norm_in_kernel=True,
        )
        return out[0].flatten(1)


@dataclass(frozen=True)
class Mamba2Case(ScanCase):
    dt_limit: tuple[float, float] = (0.0, float("inf"))

    def parameters(self, max_rewind=0, device="cpu"):
        return Mamba2Scan(self.shape._replace(max_rewind=max_rewind), *self._head_parameters(device), self.dt_limit)

    def run(self, kernels, scan, rows, metadata, state):
        return kernels.mamba2_scan(*self._split(rows)[:2], scan, metadata, state)

    def expected(self, rows):
        from transformers.models.granitemoehybrid.modeling_granitemoehybrid import mamba2_chunk_scan

        (shape, a_log, dt_bias, d, dt_limit), (xbc, dt, _) = self.parameters(), self._split(rows)
        x, b, c = xbc[None].split([shape.value_features, shape.key_features, shape.key_features], dim=2)
        out = mamba2_chunk_scan(
            x.unflatten(2, (shape.value_heads, -1)),
            dt[None],
            -a_log.exp(),
            b.unflatten(2, (shape.key_heads, -1)),
            c.unflatten(2, (shape.key_heads, -1)),
            chunk_size=4,
            D=d,
            dt_bias=dt_bias,
            dt_softplus=True,
            dt_limit=dt_limit,
        )
        return out[0].flatten(1)


def run_whole(case, kernels, rows):
    """Returns the outputs of one sequence that is computed in one step, from a state of NaN."""
    parameters = case.parameters(device=kernels.device)
    state = torch.full((1, parameters.shape.state_elements), torch.nan, device=kernels.device)
    metadata = metadata_of([(0, 0, len(rows))], kernels.device)
    return case.run(kernels, parameters, rows.to(kernels.device, kernels.dtype), metadata, state)
