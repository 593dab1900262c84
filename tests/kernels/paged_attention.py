"""Runs attention step by step over a paged KV cache, as an engine would."""

import torch

from steadylm.kernels.interface import FP8, INT16, AttentionMetadata, kv_plane_elements
from steadylm.scheduler.kv_cache.spec import TokenShape


def cache_of_nans(kernels, blocks, block_size, heads, dtype):
    storage = kernels.allocate(
        (2, blocks, kv_plane_elements(TokenShape(2, heads.kv, heads.size), block_size, dtype)), dtype
    )
    return kernels.kv_cache(storage.fill_({FP8: 0xFF, INT16: -1}.get(dtype, torch.nan)), block_size, heads)


def attention_in_steps(kernels, sequences, heads, block_size, chunk, rope, dtype=torch.float32, window=0):
    """Each sequence's outputs, with `chunk` of its tokens a step, in shuffled blocks that start out as NaN."""
    per_sequence = -(-max(map(len, sequences)) // block_size)
    tables = torch.randperm(len(sequences) * per_sequence).view(len(sequences), -1)
    cache = cache_of_nans(kernels, tables.numel(), block_size, heads, dtype)
    outputs = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk):
        live = [index for index, sequence in enumerate(sequences) if len(sequence) > start]
        parts = [sequences[index][start : start + chunk] for index in live]
        positions = [torch.arange(start, start + len(part)) for part in parts]
        slots = [tables[i, p // block_size] * block_size + p % block_size for i, p in zip(live, positions, strict=True)]
        starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
        batch = AttentionMetadata(
            torch.cat(positions), torch.cat(slots), starts, torch.tensor(live), tables, start + chunk
        )
        qkv = torch.cat(parts)
        kernels.rope_and_store(qkv, rope, batch, cache, heads)
        out = kernels.attend(qkv, batch, cache, heads, heads.size**-0.5, window)
        for index, part in zip(live, out.split(list(map(len, parts))), strict=True):
            outputs[index].append(part)
    return torch.cat([part for parts in outputs for part in parts])
