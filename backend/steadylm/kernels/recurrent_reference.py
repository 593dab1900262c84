"""The recurrent kernels in plain torch. They are the definition that the faster ones are tested against."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.recurrent import L2_NORM_EPS, CausalConv, ConvGates, GatedDeltaRule, Mamba2Scan, ScanShape

if TYPE_CHECKING:
    from steadylm.kernels.interface import AttentionMetadata


class ReferenceRecurrentKernels:
    def causal_conv(
        self, x: Tensor, conv: CausalConv, metadata: "AttentionMetadata", state: Tensor, gates: ConvGates | None = None
    ) -> Tensor:
        (channels, width, _), ring_size = conv.shape, conv.shape.ring_size
        x = x * gates.input if gates else x
        out = x.new_zeros(x.shape)
        for batch_slot, tokens, start in _sequences(metadata):
            ring = state[batch_slot, : ring_size * channels].view(ring_size, channels)
            if start == 0:
                ring.zero_()
            for position, token in enumerate(tokens, start):
                ring[position % ring_size] = x[token]
                window = [earlier % ring_size for earlier in range(position + 1 - width, position + 1)]
                out[token] = torch.sum(ring[window] * conv.weight, 0)
        if conv.bias is not None:
            out += conv.bias
        out = functional.silu(out) if conv.silu else out
        return out * gates.output if gates else out

    def gated_delta_rule(
        self, qkv: Tensor, a: Tensor, b: Tensor, rule: GatedDeltaRule, metadata: "AttentionMetadata", state: Tensor
    ) -> Tensor:
        shape = rule.shape
        queries, keys, values = rule.split(qkv)
        queries, keys = _l2_norm(queries, shape.key_size) * shape.key_size**-0.5, _l2_norm(keys, shape.key_size)
        decays = torch.exp(-rule.a_log.exp() * functional.softplus(a + rule.dt_bias))
        return _scan(queries, [keys, values, decays, b.sigmoid()], shape, metadata, state, is_delta_rule=True)

    def mamba2_scan(
        self, xbc: Tensor, dt: Tensor, scan: Mamba2Scan, metadata: "AttentionMetadata", state: Tensor
    ) -> Tensor:
        shape = scan.shape
        queries, keys, x = scan.split(xbc)
        steps = functional.softplus(dt + scan.dt_bias).clamp(*scan.dt_limit)
        decays = torch.exp(-scan.a_log.exp() * steps)
        out = _scan(queries, [keys, x, decays, steps], shape, metadata, state, is_delta_rule=False)
        return out + x * scan.d.repeat_interleave(shape.value_size)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weights: Tensor, eps: float, norm_before_gate: bool) -> Tensor:
        def norm(values: Tensor) -> Tensor:
            groups = values.unflatten(1, weights.shape)
            return (functional.rms_norm(groups, weights.shape[1:], eps=eps) * weights).flatten(1)

        return norm(x) * functional.silu(gate) if norm_before_gate else norm(x * functional.silu(gate))


def _sequences(metadata: "AttentionMetadata") -> Iterator[tuple[int, range, int]]:
    """Yields the batch slot, token indices and first position of each sequence that has tokens."""
    positions, bounds = metadata.positions.tolist(), pairwise(metadata.query_starts.tolist())
    for batch_slot, (first, end) in zip(metadata.batch_slots.tolist(), bounds, strict=True):
        if first < end:
            yield batch_slot, range(first, end), positions[first]


def _l2_norm(x: Tensor, size: int) -> Tensor:
    heads = x.reshape(len(x), x.shape[1] // size, size)
    return (heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + L2_NORM_EPS)).flatten(1)


def _scan(
    queries: Tensor,
    parts: list[Tensor],
    shape: ScanShape,
    metadata: "AttentionMetadata",
    state: Tensor,
    is_delta_rule: bool,
) -> Tensor:
    """`parts` are the tokens' keys, values, decays and rates."""
    key_heads, heads, key_size, value_size, max_rewind = shape
    records, sizes = torch.cat(parts, dim=1), [part.shape[1] for part in parts]
    out = records.new_zeros(len(records), heads, value_size)

    def by_value_head(keys: Tensor) -> Tensor:
        return keys.view(key_heads, key_size, 1).repeat_interleave(heads // key_heads, dim=0)

    def advance(matrices: Tensor, record: Tensor) -> Tensor:
        keys, values, decays, rates = torch.split(record, sizes)
        keys, values = by_value_head(keys), values.view(heads, 1, value_size)
        matrices = matrices * decays[:, None, None]
        if is_delta_rule:
            values = values - torch.sum(keys * matrices, 1, keepdim=True)
        return matrices + keys * (values * rates[:, None, None])

    for batch_slot, tokens, start in _sequences(metadata):
        row = state[batch_slot]
        stored = row[: heads * key_size * value_size].view(heads, key_size, value_size)
        ring = row[shape.ring_start : shape.marker].view(max_rewind, shape.record.queries)[:, : sum(sizes)]
        committed = max(start - (start - int(row[shape.marker])) % (max_rewind + 1), 0) if start else 0
        next_committed = max(committed, start + len(tokens) - max_rewind)
        matrices = stored.clone() if committed else torch.zeros_like(stored)
        for position in range(committed, start + len(tokens)):
            if position < start:
                matrices = advance(matrices, ring[position % max_rewind])
            else:
                token = tokens[position - start]
                matrices = advance(matrices, records[token])
                out[token] = torch.sum(by_value_head(queries[token]) * matrices, 1)
                if position >= next_committed:
                    ring[position % max_rewind] = records[token]
            if position + 1 == next_committed:
                stored.copy_(matrices)
        row[shape.marker] = next_committed % (max_rewind + 1)
    return out.flatten(1)
