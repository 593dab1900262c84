"""The kernels in plain torch, on any device. They are the definition that the faster kernels are tested against.

torch chooses its reduction order by shape, so these kernels are not batch-invariant.
"""

import hashlib
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.interface import (
    FP8,
    PLAIN_ATTENTION,
    Activation,
    AttentionMetadata,
    AttentionOptions,
    ClampedSwiGLU,
    ForwardPass,
    Grouping,
    Heads,
    KVCache,
    LogitsAdjustments,
    MLADecompressor,
    MLAVectors,
    MoERouting,
    PackedMatrix,
    SamplingMetadata,
)
from steadylm.kernels.platform import platform_class
from steadylm.kernels.quantize_on_load import to_int4
from steadylm.kernels.recurrent_reference import ReferenceRecurrentKernels
from steadylm.kernels.weights import Weight, dequantize
from steadylm.protocol.outputs import NO_TOKEN

_MAX_GATHERED_TOKENS = 2**16
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class TorchOps:
    """The operations without a reduction. The reference and the Triton kernels both leave them to torch."""

    def with_graph_replay(self, forward: ForwardPass) -> ForwardPass:
        return forward

    def call_torch(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    def share_attention_plans(self) -> AbstractContextManager[None]:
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

    def multiply(self, x: Tensor, other: Tensor) -> None:
        x.mul_(other)


class ReferenceKernels(ReferenceRecurrentKernels, TorchOps):
    def __init__(self, device: torch.device, int4: bool = False) -> None:
        """With `int4`, matrices are rounded to that format. Like all quantized weights, they are held in float32."""
        self.device, self._int4 = device, int4
        self.platform = platform_class(device)(device, weight_itemsize=torch.float32.itemsize if int4 else None)
        self.dtype = self.kv_dtype = torch.float32

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":  # NumPy's zeros become resident only when they are written
            return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)
        return torch.zeros(*shape, dtype=dtype, device=self.device)

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        if self._int4 and not exact:
            weight = to_int4(weight, self.device)
        plain = weight if isinstance(weight, Tensor) else dequantize(weight)
        return PackedMatrix(plain.to(self.device, copy=True), *plain.shape)._replace(exact=exact)

    def quantize_shard(self, shard: Weight, whole: Iterable[Weight]) -> Weight:
        return to_int4(shard, self.device, whole) if self._int4 else shard

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        return self.pack(weight, exact=True)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        data = torch.stack([self.pack(weight, exact).data for weight in weights])
        return PackedMatrix(data, *data.shape[1:])._replace(exact=exact)

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        group.data[index] = self.pack(weight, group.exact).data

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.unflatten(2, (block_size, heads.kv, heads.size))
        return KVCache(planes[0], planes[-1])

    def embed(self, matrix: PackedMatrix, token_ids: Tensor) -> Tensor:
        return matrix.data[token_ids].float()

    def permute_inputs(self, x: Tensor, orders: Tensor, choices: Tensor | None = None) -> Tensor:
        if choices is None:
            return x.index_select(1, orders[0])
        x = x.repeat_interleave(choices.numel() // max(len(x), 1), dim=0)
        return x.gather(1, orders[choices.flatten().clamp(0, len(orders) - 1)])

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return functional.linear(x, matrix.data.float())

    logits = linear

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        residual += x
        return functional.layer_norm(residual, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, weights: Tensor, eps: float) -> None:
        heads = x[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(functional.rms_norm(heads, weights.shape[1:], eps=eps) * weights)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if isinstance(activation, ClampedSwiGLU):
            alpha, limit = activation
            clamped = x.clamp(max=limit).chunk(2, dim=1)
            return (clamped[1].clamp(min=-limit) + 1) * clamped[0] * torch.sigmoid(alpha * clamped[0])
        gate, up = x.chunk(2, dim=1) if gated else (x, 1)
        return _ACTIVATIONS[activation](gate) * up

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def moe_route(self, logits: Tensor, correction_bias: Tensor | None, routing: MoERouting) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        choice_scores = scores if correction_bias is None else scores + correction_bias
        choice_scores = choice_scores.unflatten(1, (routing.num_groups, -1))
        group_scores = choice_scores.sort(descending=True).values[:, :, :2].sum(2)
        dropped_groups = group_scores.argsort(descending=True, stable=True)[:, routing.top_k_groups :, None]
        choice_scores = choice_scores.scatter(
            1, dropped_groups.expand(-1, -1, choice_scores.shape[2]), -torch.inf
        ).flatten(1)
        expert_ids = choice_scores.argsort(descending=True, stable=True)[:, : routing.top_k].contiguous()
        expert_weights = scores.gather(1, expert_ids)
        if routing.renormalize:
            expert_weights = expert_weights / (expert_weights.sum(1, keepdim=True) + 1e-20)
        return expert_ids, expert_weights * routing.scale

    def group_rows(self, choices: Tensor, count: int) -> Grouping:
        return Grouping(choices)

    def grouped_linear(self, x: Tensor, group: PackedMatrix, grouping: Grouping) -> Tensor:
        choices = grouping.choices.flatten()
        x = x.repeat_interleave(len(choices) // max(len(x), 1), dim=0)
        out = x.new_zeros(len(choices), group.out_features)
        for index in set(choices.tolist()) & set(range(len(group.data))):
            out[choices == index] = functional.linear(x[choices == index], group.data[index].float())
        return out

    def moe_combine(self, x: Tensor, expert_weights: Tensor) -> Tensor:
        return torch.sum(x.unflatten(0, expert_weights.shape) * expert_weights[:, :, None], 1)

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor | None, metadata: AttentionMetadata, cache: KVCache, heads: Heads
    ) -> None:
        rotated, values = qkv.view(len(qkv), -1, heads.size).split([heads.query + heads.kv, heads.kv], dim=1)
        if rope is not None:
            _rotate(rotated, rope, metadata)
        cache.keys.flatten(0, 1)[metadata.slot_mapping] = _to_cache_dtype(rotated[:, heads.query :], cache.keys.dtype)
        cache.values.flatten(0, 1)[metadata.slot_mapping] = _to_cache_dtype(values, cache.values.dtype)

    def rope_queries(self, queries: Tensor, rope: Tensor, metadata: AttentionMetadata, heads: Heads) -> None:
        _rotate(queries.view(len(queries), heads.query, heads.size), rope, metadata)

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
        queries = qkv.view(len(qkv), -1, heads.size)[:, : heads.query].unflatten(1, (heads.kv, -1))
        out = torch.empty(queries.shape, device=self.device)
        for sequences, count, length in _similar_sequences(metadata):
            chosen = torch.tensor(sequences, device=self.device)
            tokens = metadata.query_starts[chosen, None] + torch.arange(count, device=self.device)
            tables = metadata.block_tables[metadata.batch_slots[chosen], : -(-length // cache.keys.shape[1])]
            keys, values = (_from_cache_dtype(stored[tables]).flatten(1, 2) for stored in cache)
            positions = torch.arange(keys.shape[1], device=self.device)
            masked = positions > options.last_visible(metadata)[tokens, None].clamp(max=length - 1)
            masked |= positions <= metadata.positions[tokens, None] - (window or length)
            # 0 * NaN is NaN, so masking cannot hide a non-finite value. Zero it and make its score NaN instead.
            non_finite = ~values.isfinite().all(3)
            values.nan_to_num_(0, 0, 0)
            # s: sequence, t: token, h: KV head, g: query head in its group, p: position, f: feature
            scores = torch.einsum("sthgf,sphf->sthgp", queries[tokens], keys).mul_(scale)
            if options.soft_cap:
                self.soft_cap(scores, options.soft_cap)
            scores.masked_fill_(non_finite.transpose(1, 2)[:, None, :, None], torch.nan)
            scores.masked_fill_(masked[:, :, None, None], -torch.inf)
            if options.sinks is not None:
                scores = torch.cat([scores, options.sinks.view(heads.kv, -1, 1).expand(*scores.shape[:-1], 1)], -1)
            weights = scores.softmax(-1)[..., : len(positions)]
            out[tokens] = torch.einsum("sthgp,sphf->sthgf", weights, values)
        return out.flatten(1)

    def attend_bidirectional(self, qkv: Tensor, metadata: AttentionMetadata, heads: Heads, scale: float) -> Tensor:
        sequences = qkv.split(metadata.query_starts.diff().tolist())
        return torch.cat([self.attend_patches(each, range(len(each)), heads, scale) for each in sequences])

    def attend_patches(self, qkv: Tensor, rows: range, heads: Heads, scale: float) -> Tensor:
        queries, keys, values = qkv.view(len(qkv), 3, heads.query, heads.size).unbind(1)
        # t: token, p: position, h: head, f: feature
        weights = torch.einsum("thf,phf->htp", queries[rows.start : rows.stop], keys).mul_(scale).softmax(-1)
        return torch.einsum("htp,phf->thf", weights, values).flatten(1)

    def pool_rows(self, x: Tensor, row_starts: Tensor, batch_slots: Tensor, totals: Tensor, maximum: bool) -> None:
        for batch_slot, (start, end) in zip(batch_slots.tolist(), pairwise(row_starts.tolist()), strict=True):
            rows = torch.cat([totals[batch_slot, None], x[start:end]])
            totals[batch_slot] = rows.amax(0) if maximum else rows.sum(0)

    def split_and_rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> MLAVectors:
        nope, pairs = x.tensor_split([-rope.shape[1]], dim=1)
        cos, sin = rope[positions].repeat_interleave(len(x) // max(len(positions), 1), dim=0).chunk(2, dim=1)
        first, second = (pairs[:, 0::2], pairs[:, 1::2]) if interleaved else pairs.chunk(2, dim=1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=1)
        return MLAVectors(nope.contiguous(), rotated)

    def store_latent(self, latent: MLAVectors, metadata: AttentionMetadata, cache: KVCache) -> None:
        cache.values.flatten(0, 2)[metadata.slot_mapping] = _to_cache_dtype(
            torch.cat(latent, dim=1), cache.values.dtype
        )

    def attend_mla(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        whole, size = torch.cat(queries, dim=1), cache.values.shape[3]
        if len(whole):
            heads = Heads(len(whole) // len(metadata.positions), 1, size)
            whole = self.attend(whole.view(len(metadata.positions), -1), metadata, cache, heads, scale).view(-1, size)
        return whole[:, : queries.nope.shape[1]].contiguous()

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        return None

    def adjust_logits(
        self, logits: Tensor, logit_rows: Tensor, batch_slots: Tensor, adjustments: LogitsAdjustments
    ) -> None:
        """Every operation is elementwise, so this kernel is batch-invariant."""
        bias, counts, penalties, masks = (table[batch_slots] for table in adjustments)
        repetition, presence, frequency = penalties.split(1, dim=1)
        values, largest = logits[logit_rows] + bias, torch.finfo(torch.float32).max
        penalized = torch.where(values > 0, values / repetition, values * repetition).clamp(-largest, largest)
        values = torch.where((counts > 0) & values.isfinite(), penalized, values)
        values = torch.where(counts > 1, values - ((counts >> 1) * frequency + presence), values)
        allowed = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1
        logits[logit_rows] = values.masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def uniforms(self, seeds: Tensor, samples: Tensor, positions: Tensor) -> Tensor:
        keys = (struct.pack("<qII", *key) for key in zip(*map(Tensor.tolist, (seeds, samples, positions)), strict=True))
        digests = (hashlib.blake2b(key, digest_size=3).digest() for key in keys)
        return torch.tensor([int.from_bytes(digest, "little") / 2**24 for digest in digests], device=self.device)

    def sample(self, logits: Tensor, params: SamplingMetadata) -> Tensor:
        settings = zip(*(column.tolist() for column in params), strict=True)
        tokens = [_sample_row(row, *setting) for row, setting in zip(logits, settings, strict=True)]
        return torch.tensor(tokens, dtype=torch.int64, device=self.device)

    def logprobs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        return logits.log_softmax(dim=1).gather(1, token_ids)


def _rotate(x: Tensor, rope: Tensor, metadata: AttentionMetadata) -> None:
    """Applies RoPE in place to `x`, which is [tokens, heads, head size]."""
    rows = rope[metadata.positions] if metadata.rope_rows is None else metadata.rope_rows
    rotated, (cos, sin) = x[..., : rope.shape[1]], rows[:, None].chunk(2, dim=-1)
    first, second = rotated.chunk(2, dim=-1)
    rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def _to_cache_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    return values.clamp(-largest, largest).to(torch.float8_e4m3fn).view(FP8) if dtype == FP8 else values


def _from_cache_dtype(stored: Tensor) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float() if stored.dtype == FP8 else stored


def _similar_sequences(metadata: AttentionMetadata) -> Iterator[tuple[list[int], int, int]]:
    """Groups the sequences that have as many query tokens and similar lengths, to save a GPU's launches.

    Yields each group's sequence indices, its number of query tokens per sequence, and its longest length.
    """
    counts, lengths = (
        metadata.query_starts.diff().tolist(),
        (metadata.positions[metadata.query_starts[1:] - 1] + 1).tolist(),
    )
    buckets = defaultdict(list)
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        buckets[count, length.bit_length()].append(sequence)
    for (count, bits), sequences in buckets.items():
        group_size = max(_MAX_GATHERED_TOKENS >> bits, 1)
        for start in range(0, len(sequences), group_size):
            group = sequences[start : start + group_size]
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
