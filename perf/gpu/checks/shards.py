"""Checks on one GPU that each kernel gives a rank's shard the bits that it gives the whole, in deterministic mode.

Each case calls a kernel on all heads or output features, and then on each rank's. `ranks.py` runs real ranks.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from perf.gpu.job import Job
from perf.gpu.random_weights import RandomWeights, WeightFormat
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.interface import AttentionMetadata, Heads, KVCache, MLAVectors
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.recurrent import GatedDeltaRule, Mamba2Scan, ScanShape
from steadylm.kernels.weights import Weight
from steadylm.models.layers.linear import shard_weight
from steadylm.models.tensor_parallel import SINGLE_RANK, Shard, TPGroup

Compute = Callable[[TPGroup], Tensor]
"""Returns one rank's columns of a result."""
Case = tuple[str, int, Compute]
"""A description, a number that `tp_size` must divide or else 0, and the computation."""

_BLOCK_SIZE = 16


def check_shards(job: Job, kernels: str) -> None:
    """`kernels` is a key of `CASES`."""
    for description, divisible, compute in CASES[kernels](_Inputs(job)):
        whole = compute(SINGLE_RANK)
        sizes = [size for size in job.size((2, 3, 4, 7, 8), (3,)) if divisible % size == 0]
        assert sizes
        for size in sizes:
            joined = torch.cat([compute(TPGroup(rank, size)) for rank in range(size)], 1)
            is_same = torch.equal(joined.view(torch.uint8), whole.view(torch.uint8)) and bool(whole.isfinite().all())
            job.expect(is_same, f"{description}: {size} shards have the whole's bits")


class _Inputs:
    """Holds the kernels under test, and makes random inputs for them."""

    def __init__(self, job: Job) -> None:
        self.size, self.device = job.size, torch.device(job.device)
        self.kernels = CudaKernels(self.device, job.size(torch.bfloat16, torch.float32), KernelOptions(True))
        self._generator = torch.Generator(self.device).manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def activations(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self.kernels.dtype)

    def step(self, chunks: Sequence[range]) -> AttentionMetadata:
        """Each sequence computes the positions in its chunk. All of them read the same blocks."""
        integers, length = partial(torch.tensor, device=self.device), max(chunk.stop for chunk in chunks)
        positions = integers([position for chunk in chunks for position in chunk])
        starts = integers(list(itertools.accumulate(map(len, chunks), initial=0)))
        tables = integers([list(range(-(-length // _BLOCK_SIZE)))] * len(chunks))
        return AttentionMetadata(positions, positions, starts, integers(list(range(len(chunks)))), tables, length)

    def attention_step(self) -> AttentionMetadata:
        """A decode and a draft whose contexts span several splits, and a prefill."""
        return self.step(self.size([range(5000, 5001), range(3000, 3005), range(300)], [range(257, 258), range(3)]))


def _matmuls(inputs: _Inputs) -> Iterator[Case]:
    """Llama 3.1 8B's output, down and widest projections. Few tokens take parallel splits, and many do not."""
    shapes = inputs.size([(4096, 4096), (4096, 14336), (28672, 4096)], [(20, 1024)])
    formats: list[WeightFormat | None] = inputs.size([None, "fp8-block", "nvfp4", "int4"], [None])
    for weight_format, (rows, columns) in itertools.product(formats, shapes):
        weight = RandomWeights(inputs.device, weight_format).read_matrix("dense", rows, columns)
        batches = [inputs.activations(tokens, columns) for tokens in inputs.size((1, 2048), (2,))]
        yield f"{weight_format or 'Plain'} {rows}x{columns} matmul", 0, partial(_matmul, inputs, weight, batches)


def _matmul(inputs: _Inputs, weight: Weight, batches: list[Tensor], rank: TPGroup) -> Tensor:
    """The result is float32, in which another order of the sums is sure to show."""
    matrix = inputs.kernels.pack(shard_weight(weight, rank.shard(weight.shape[0]), Shard.of(weight.shape[1])))
    return torch.cat([inputs.kernels.logits(x, matrix) for x in batches])


def _experts(inputs: _Inputs) -> Iterator[Case]:
    """Experts of Qwen3-30B-A3B's shape."""
    kernels, (count, rows, columns) = inputs.kernels, inputs.size((24, 1536, 2048), (3, 9, 1024))
    weights, x = inputs.activations(count, rows, columns), inputs.activations(inputs.size(20, 1) * count, columns)
    choices = torch.arange(len(x), device=inputs.device)[:, None] % count

    def multiply(experts: Shard, features: Shard) -> Tensor:
        group = kernels.pack_group(features.select(experts.select(weights), 1), experts.size)
        return kernels.grouped_linear(x, group, kernels.group_rows(choices - experts.start, experts.size))

    def own_experts(rank: TPGroup) -> Tensor:
        """The result has each expert's features side by side."""
        experts = rank.shard(count)
        return experts.select(multiply(experts, Shard.of(rows)).view(-1, count, rows), 1).flatten(1)

    yield "Experts divided by features", 0, lambda rank: multiply(Shard.of(count), rank.shard(rows))
    yield "Experts divided among ranks", 0, own_experts


def _attention(inputs: _Inputs) -> Iterator[Case]:
    """Uses the head shapes of Llama 3.1 8B, Qwen2.5 7B and gpt-oss, and one whose GQA group overflows a tile."""
    real = [(Heads(32, 8, 128), 0), (Heads(28, 4, 128), 0), (Heads(64, 8, 64), 128), (Heads(24, 1, 512), 0)]
    step = inputs.attention_step()
    for heads, window in inputs.size(real, [(Heads(6, 2, 16), 0), (Heads(36, 1, 16), 4)]):
        queries = inputs.activations(len(step.positions), heads.query, heads.size)
        planes = inputs.activations(2, step.block_tables.shape[1], _BLOCK_SIZE, heads.kv, heads.size)
        compute = partial(_attend, inputs, step, queries, planes, heads, window)
        yield f"Attention, {heads.query}/{heads.kv} heads of {heads.size}", heads.query, compute


def _attend(
    inputs: _Inputs, step: AttentionMetadata, queries: Tensor, planes: Tensor, heads: Heads, window: int, rank: TPGroup
) -> Tensor:
    query_heads, kv_heads = rank.shard_heads(heads)
    own, cache = Heads(query_heads.size, kv_heads.size, heads.size), KVCache(*kv_heads.select(planes, 3))
    return inputs.kernels.attend(query_heads.select(queries, 1).flatten(1), step, cache, own, heads.size**-0.5, window)


def _mla(inputs: _Inputs) -> Iterator[Case]:
    """DeepSeek-V3's."""
    step, (heads, *sizes) = inputs.attention_step(), inputs.size((128, 512, 64), (6, 16, 16))
    parts = [inputs.activations(len(step.positions), heads, size) for size in sizes]
    latent = inputs.activations(step.block_tables.shape[1], _BLOCK_SIZE, 1, sum(sizes))

    def attend(rank: TPGroup) -> Tensor:
        queries = MLAVectors(*(rank.shard(heads).select(part, 1).flatten(0, 1) for part in parts))
        out = inputs.kernels.attend_mla(queries, step, KVCache(latent, latent), sum(sizes) ** -0.5)
        return out.view(len(step.positions), -1)

    yield f"MLA, {heads} heads", heads, attend


def _norms(inputs: _Inputs) -> Iterator[Case]:
    """A gate is a slice of a projection whose width depends on the rank count, and need not be aligned."""
    kernels, (tokens, heads, size) = inputs.kernels, inputs.size((512, 24, 128), (2, 6, 24))
    x, gates = (inputs.activations(tokens, heads * size) for _ in range(2))
    weights = inputs.floats(heads, size)

    def qk_norm(rank: TPGroup) -> Tensor:
        own = rank.shard(heads).scaled(size).select(x, 1).clone()
        kernels.rms_norm(own, rank.shard(heads).select(weights), 1e-6)
        return own

    def gated_norm(rank: TPGroup) -> Tensor:
        own = rank.shard(heads)
        features = own.scaled(size)
        projected = torch.cat([features.select(gates, 1), gates[:, : own.size]], 1)
        gate = projected[:, : features.size]
        return kernels.gated_rms_norm(features.select(x, 1), gate, own.select(weights), 1e-6, norm_before_gate=False)

    yield "QK-norm", heads, qk_norm
    yield "Gated norm", heads, gated_norm


def _scans(inputs: _Inputs) -> Iterator[Case]:
    """Qwen3-Next's gated delta rule, and Granite 4's Mamba 2, whose one group every rank has."""
    step = inputs.step(inputs.size([range(300), range(1)], [range(2)]))
    delta, mamba = inputs.size(
        (ScanShape(16, 32, 128, 128), ScanShape(1, 48, 128, 64)), (ScanShape(1, 3, 8, 4), ScanShape(1, 3, 8, 4))
    )
    yield "Gated delta rule", delta.value_heads, _scan(inputs, step, delta, is_mamba=False)
    yield "Mamba 2", mamba.value_heads, _scan(inputs, step, mamba, is_mamba=True)


def _scan(inputs: _Inputs, step: AttentionMetadata, whole: ScanShape, is_mamba: bool) -> Compute:
    kernels, tokens, parameters = inputs.kernels, len(step.positions), inputs.floats(3, whole.value_heads)
    x = inputs.activations(tokens, 2 * whole.key_features + whole.value_features)
    rates = inputs.activations(2, tokens, whole.value_heads)

    def scan(rank: TPGroup) -> Tensor:
        heads, key_heads = rank.shard_heads(Heads(whole.value_heads, whole.key_heads, 1))
        shape = whole._replace(key_heads=key_heads.size, value_heads=heads.size)
        keys, values = key_heads.scaled(shape.key_size), heads.scaled(shape.value_size)
        (a, b), (a_log, dt_bias, d) = heads.select(rates, 2), heads.select(parameters, 1)
        state = kernels.allocate((len(step.batch_slots), shape.state_elements), torch.float32)
        if is_mamba:
            xbc = Shard.concat([values, keys, keys]).select(x, 1)
            return kernels.mamba2_scan(xbc, a, Mamba2Scan(shape, a_log, dt_bias, d), step, state)
        qkv = Shard.concat([keys, keys, values]).select(x, 1)
        return kernels.gated_delta_rule(qkv, a, b, GatedDeltaRule(shape, a_log, dt_bias), step, state)

    return scan


CASES: dict[str, Callable[[_Inputs], Iterator[Case]]] = {
    "matmuls": _matmuls,
    "experts": _experts,
    "attention": _attention,
    "mla": _mla,
    "norms": _norms,
    "scans": _scans,
}
