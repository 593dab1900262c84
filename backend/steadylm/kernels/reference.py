"""The kernels in plain torch, on any device: the definition that faster ones are tested against.

torch chooses its reduction order by shape, so these are not batch-invariant.
"""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadylm.core.results import NO_TOKEN
from steadylm.kernels.interface import (
    FP8,
    Activation,
    Adjustments,
    Batch,
    Draws,
    ForwardPass,
    Grouping,
    Heads,
    KVCache,
    Matrix,
    MLADecompressor,
    Parts,
    Routing,
)
from steadylm.kernels.weights import Weight, widened

_MAX_GATHERED_TOKENS = 2**16


class TorchPlumbing:
    """What involves no reduction, and so is left to torch wherever its dispatch costs little."""

    def replaying(self, forward: ForwardPass) -> ForwardPass:
        return forward

    def through_torch(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    def sharing_attention_plans(self) -> AbstractContextManager[None]:
        return nullcontext()

    def new_residual(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.float32)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        x.add_(bias)

    def add(self, x: Tensor, other: Tensor) -> None:
        x.add_(other)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)


class ReferenceKernels(TorchPlumbing):
    def __init__(self, device: torch.device) -> None:
        self.device, self.never_waits = device, False
        self.dtype = self.kv_dtype = torch.float32

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":  # NumPy's zeros become resident only when they are written
            return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)
        return torch.zeros(*shape, dtype=dtype, device=self.device)

    def pack(self, weight: Weight, exact: bool = False) -> Matrix:
        plain = weight if isinstance(weight, Tensor) else widened(weight)
        return Matrix(plain.to(self.device, copy=True), *plain.shape)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> Matrix:
        data = torch.stack([self.pack(weight).data for weight in weights])
        return Matrix(data, *data.shape[1:])

    def repack(self, group: Matrix, index: int, weight: Weight) -> None:
        group.data[index] = self.pack(weight).data

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.unflatten(2, (block_size, heads.kv, heads.size))
        return KVCache(planes[0], planes[-1])

    def embed(self, matrix: Matrix, token_ids: Tensor) -> Tensor:
        return matrix.data[token_ids].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.data.float())

    logits = linear

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        residual += x
        return functional.layer_norm(residual, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        runs = x[:, : weights.numel()].unflatten(1, weights.shape)
        runs.copy_(functional.rms_norm(runs, weights.shape[1:], eps=eps) * weights)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.chunk(2, dim=1) if gated else (x, 1)
        return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up

    def route(self, logits: Tensor, preferences: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        merits = (scores if preferences is None else scores + preferences).unflatten(1, (routing.groups, -1))
        group_merits = merits.sort(descending=True).values[:, :, :2].sum(2)
        closed = group_merits.argsort(descending=True, stable=True)[:, routing.open_groups :, None]
        merits = merits.scatter(1, closed.expand(-1, -1, merits.shape[2]), -torch.inf).flatten(1)
        chosen = merits.argsort(descending=True, stable=True)[:, : routing.per_token].contiguous()
        shares = scores.gather(1, chosen)
        return chosen, shares / (shares.sum(1, keepdim=True) + 1e-20 if routing.normalise else 1) * routing.scale

    def group(self, choices: Tensor, count: int) -> Grouping:
        return Grouping(choices)

    def grouped_linear(self, x: Tensor, group: Matrix, grouping: Grouping) -> Tensor:
        choices = grouping.choices.flatten()
        x = x.repeat_interleave(len(choices) // max(len(x), 1), dim=0)
        out = x.new_zeros(len(choices), group.out_features)
        for index in set(choices.tolist()) & set(range(len(group.data))):
            out[choices == index] = functional.linear(x[choices == index], group.data[index].float())
        return out

    def mix(self, x: Tensor, shares: Tensor) -> Tensor:
        return torch.sum(x.unflatten(0, shares.shape) * shares[:, :, None], 1)

    def rope_and_store(self, qkv: Tensor, rope: Tensor, batch: Batch, cache: KVCache, heads: Heads) -> None:
        rotated, values = qkv.view(len(qkv), -1, heads.size).split([heads.query + heads.kv, heads.kv], dim=1)
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        first, second = rotated.chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))
        cache.keys.flatten(0, 1)[batch.slots] = _narrowed(rotated[:, heads.query :], cache.keys.dtype)
        cache.values.flatten(0, 1)[batch.slots] = _narrowed(values, cache.values.dtype)

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float, window: int = 0) -> Tensor:
        queries = qkv.view(len(qkv), -1, heads.size)[:, : heads.query].unflatten(1, (heads.kv, -1))
        out = torch.empty(queries.shape, device=self.device)
        for sequences, count, length in _groups(batch):
            chosen = torch.tensor(sequences, device=self.device)
            tokens = batch.query_starts[chosen, None] + torch.arange(count, device=self.device)
            tables = batch.block_tables[batch.rows[chosen], : -(-length // cache.keys.shape[1])]
            keys, values = (_widened(stored[tables]).flatten(1, 2) for stored in cache)
            distances = batch.positions[tokens, None] - torch.arange(keys.shape[1], device=self.device)
            hidden = (distances < 0) | (distances >= (window or length))
            # A weight of 0 would not keep NaN or infinity from the tokens that do not see it, so it moves to the score.
            spoilt = ~values.isfinite().all(3)
            values.nan_to_num_(0, 0, 0)
            # Sequence, token, KV head, query head within it, position, feature.
            scores = torch.einsum("sthgf,sphf->sthgp", queries[tokens], keys).mul_(scale)
            scores.masked_fill_(spoilt.transpose(1, 2)[:, None, :, None], torch.nan)
            weights = scores.masked_fill_(hidden[:, :, None, None], -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("sthgp,sphf->sthgf", weights, values)
        return out.flatten(1)

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> Parts:
        plain, pairs = x.tensor_split([-rope.shape[1]], dim=1)
        cos, sin = rope[positions].repeat_interleave(len(x) // max(len(positions), 1), dim=0).chunk(2, dim=1)
        first, second = (pairs[:, 0::2], pairs[:, 1::2]) if interleaved else pairs.chunk(2, dim=1)
        return Parts(plain.contiguous(), torch.cat([first * cos - second * sin, second * cos + first * sin], dim=1))

    def store_latent(self, latent: Parts, batch: Batch, cache: KVCache) -> None:
        cache.values.flatten(0, 2)[batch.slots] = _narrowed(torch.cat(latent, dim=1), cache.values.dtype)

    def attend_latent(self, queries: Parts, batch: Batch, cache: KVCache, scale: float) -> Tensor:
        whole, size = torch.cat(queries, dim=1), cache.values.shape[3]
        if len(whole):
            heads = Heads(len(whole) // len(batch.positions), 1, size)
            whole = self.attend(whole.view(len(batch.positions), -1), batch, cache, heads, scale).view(-1, size)
        return whole[:, : queries.plain.shape[1]].contiguous()

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        return None

    def adjust(self, logits: Tensor, entries: Tensor, rows: Tensor, adjustments: Adjustments) -> None:
        """Each operation is elementwise, so this one is batch-invariant."""
        bias, counts, penalties, masks = (table[rows] for table in adjustments)
        repetition, presence, frequency = penalties.split(1, dim=1)
        values, largest = logits[entries] + bias, torch.finfo(torch.float32).max
        penalised = torch.where(values > 0, values / repetition, values * repetition).clamp(-largest, largest)
        values = torch.where((counts > 0) & values.isfinite(), penalised, values)
        values = torch.where(counts > 1, values - ((counts >> 1) * frequency + presence), values)
        allowed = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[entries] = values.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def uniforms(self, seeds: Tensor, samples: Tensor, positions: Tensor) -> Tensor:
        keys = (struct.pack("<qII", *key) for key in zip(*map(Tensor.tolist, (seeds, samples, positions)), strict=True))
        digests = (hashlib.blake2b(key, digest_size=3).digest() for key in keys)
        return torch.tensor([int.from_bytes(digest, "little") / 2**24 for digest in digests], device=self.device)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        settings = zip(*(column.tolist() for column in draws), strict=True)
        tokens = [_sample_row(row, *setting) for row, setting in zip(logits, settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int64, device=self.device)

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        return logits.log_softmax(dim=1).gather(1, token_ids)


def _narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    return values.clamp(-largest, largest).to(torch.float8_e4m3fn).view(FP8) if dtype == FP8 else values


def _widened(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float() if stored.dtype == FP8 else stored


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
