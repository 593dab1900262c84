"""The kernels in plain torch, on any device: the definition that faster ones are tested against.

torch chooses its reduction order by shape, so these are not batch-invariant.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.core.results import NO_TOKEN
from steadylm.kernels.interface import Batch, Draws, Heads, KVCache, Matrix

_MAX_GATHERED_TOKENS = 2**16


class ReferenceKernels:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight.to(self.device, copy=True), len(weight))

    def new_kv_cache(self, num_blocks: int, block_size: int, heads: Heads) -> KVCache:
        keys, values = torch.empty(2, num_blocks, block_size, heads.kv, heads.size, device=self.device)
        return KVCache(keys, values)

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        return matrix.data[token_ids].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data.float())

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        rotated, values = qkv.view(len(qkv), -1, heads.size).split([heads.query + heads.kv, heads.kv], dim=1)
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
        cache.keys.flatten(0, 1)[batch.slots] = rotated[:, heads.query :]
        cache.values.flatten(0, 1)[batch.slots] = values

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float) -> Tensor:
        queries = qkv.view(len(qkv), -1, heads.size)[:, : heads.query].unflatten(1, (heads.kv, -1))
        out = torch.empty(queries.shape, device=self.device)
        for sequences, count, length in _groups(batch):
            chosen = torch.tensor(sequences, device=self.device)
            tokens = batch.query_starts[chosen, None] + torch.arange(count, device=self.device)
            tables = batch.block_tables[chosen, : -(-length // cache.keys.shape[1])]
            keys, values = (stored[tables].flatten(1, 2) for stored in cache)
            hidden = torch.arange(keys.shape[1], device=self.device) > batch.positions[tokens, None]
            values.masked_fill_(hidden[:, -1, :, None, None], 0)  # unwritten slots can hold anything, NaN too
            # Sequence, token, KV head, query head within it, position, feature.
            scores = torch.einsum("sthgf,sphf->sthgp", queries[tokens], keys).mul_(scale)
            weights = scores.masked_fill_(hidden[:, :, None, None], -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("sthgp,sphf->sthgf", weights, values)
        return out.flatten(1)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        settings = zip(*(column.tolist() for column in draws), strict=True)
        tokens = [_sample_row(row, *setting) for row, setting in zip(logits, settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int64, device=self.device)

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        return logits.log_softmax(dim=1).gather(1, token_ids)


def _groups(batch: Batch) -> Iterator[tuple[list[int], int, int]]:
    """Sequences with as many queries and about as long a context: their indices, that count and the longest length.

    One by one, a GPU would spend a decode step on launches.
    """
    counts, lengths = batch.query_starts.diff().tolist(), (batch.positions[batch.query_starts[1:] - 1] + 1).tolist()
    alike = defaultdict(list)
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        alike[count, length.bit_length()].append(sequence)
    for (count, bits), sequences in alike.items():
        most = max(_MAX_GATHERED_TOKENS >> bits, 1)
        for start in range(0, len(sequences), most):
            group = sequences[start : start + most]
            yield group, count, max(lengths[sequence] for sequence in group)


def _sample_row(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / temperature).exp()
    ordered, order = logits.sort(descending=True)
    if 0 < top_k < len(logits):
        weights[logits < ordered[top_k - 1]] = 0
    if 0 < top_p < 1:
        mass = weights[order].cumsum(0)
        weights[logits < ordered[torch.searchsorted(mass, top_p * mass[-1])]] = 0
    weights[weights < min_p] = 0
    cumulative = weights.cumsum(0)
    return int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
