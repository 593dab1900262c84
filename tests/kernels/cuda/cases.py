"""Inputs for the kernels' tests, on a card if there is one and otherwise for the interpreter."""

from itertools import accumulate

import pytest
import torch

from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.interface import FP8, AttentionMetadata, Heads, KVCache
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.reference import ReferenceKernels

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
REFERENCE = ReferenceKernels(DEVICE)
LLAMA = Heads(32, 8, 128)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCES = {torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def on_card(*values):
    """Parameters that would take the interpreter too long."""
    return pytest.param(*values, marks=pytest.mark.on_card)


def kernels(dtype=torch.float32, deterministic=True, **options):
    return CudaKernels(DEVICE, dtype, KernelOptions(deterministic, **options))


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator(DEVICE).manual_seed(seed), device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(list(values), dtype=torch.int64, device=DEVICE)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def as_fp8(values):
    return values.float().clamp(-448, 448).to(torch.float8_e4m3fn).view(FP8)


class Pool:
    """Sequences of random queries, keys and values, in shuffled blocks. Every other slot holds NaN."""

    def __init__(self, lengths, heads, block_size, dtype, fp8=False):
        self.heads, self.block_size, self.lengths = heads, block_size, lengths
        counts = [-(-length // block_size) for length in lengths]
        blocks = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        self.tables = torch.nn.utils.rnn.pad_sequence(blocks.split(counts), batch_first=True).to(DEVICE)
        storage = torch.full((2, (1 + sum(counts)) * block_size, heads.kv, heads.size), torch.nan, device=DEVICE)
        slots = self._slots([(batch_slot, 0, length) for batch_slot, length in enumerate(lengths)])
        storage[:, slots] = normal(2, len(slots), heads.kv, heads.size, seed=1)
        storage = as_fp8(storage) if fp8 else storage.to(dtype)
        self.cache = KVCache(*storage.unflatten(1, (-1, block_size)))
        self._qkv = normal(len(slots), (heads.query + 2 * heads.kv) * heads.size, dtype=dtype).split(lengths)

    def slots(self, batch_slot, start, end):
        return self._slots([(batch_slot, start, end)])

    def _slots(self, chunks):
        batch_slots = integers(batch_slot for batch_slot, start, end in chunks for _ in range(start, end))
        positions = integers(position for _, start, end in chunks for position in range(start, end))
        return self.tables[batch_slots, positions // self.block_size] * self.block_size + positions % self.block_size

    def step(self, chunks, max_length=None):
        """Returns a step's queries and attention metadata. Each chunk is (batch slot, start, end)."""
        batch = AttentionMetadata(
            positions=integers(position for _, start, end in chunks for position in range(start, end)),
            slot_mapping=self._slots(chunks),
            query_starts=integers(accumulate((end - start for _, start, end in chunks), initial=0)),
            batch_slots=integers(batch_slot for batch_slot, _, _ in chunks),
            block_tables=self.tables,
            max_seq_len=max_length or max(end for _, _, end in chunks),
        )
        return torch.cat([self._qkv[batch_slot][start:end] for batch_slot, start, end in chunks]), batch

    def attend(self, backend, chunks, window=0, max_length=None):
        return backend.attend(*self.step(chunks, max_length), self.cache, self.heads, self.heads.size**-0.5, window)

    def expected(self, chunks, window=0):
        qkv, batch = self.step(chunks)
        cache = KVCache(*(stored if stored.dtype == FP8 else stored.float() for stored in self.cache))
        return REFERENCE.attend(qkv.float(), batch, cache, self.heads, self.heads.size**-0.5, window)
