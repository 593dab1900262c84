"""`python -m perf.cpu.kernels`: where a CPU step's time goes, and how near each kernel is to the machine's ceilings."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor

from perf.cpu.roofline import Ceilings, measure_ceilings
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.kernels.cpu.backend import HAS_BFLOAT16_UNIT, CpuKernels, MatmulPrecision
from steadylm.kernels.cpu.simd import Ints, has_feature
from steadylm.kernels.cpu.thread_pool import record_jobs, replay, start_thread_pool
from steadylm.kernels.interface import AttentionMetadata, ForwardBatch, ForwardPass, Heads, KVCache, PackedMatrix
from steadylm.models.architectures import load_model
from steadylm.models.interface import LayerKVCache, Model
from steadylm.system.host import allowed_cores

_BLOCK_SIZE, _SECONDS_EACH = 32, 1.0
_SPEEDS: dict[MatmulPrecision, int] = {"float32": 1, "int8": 4 if has_feature("avx512vnni") else 1}
if HAS_BFLOAT16_UNIT:
    _SPEEDS["bfloat16"] = 2
_OTHERS = ("embed", "new_residual", "take", "add_bias", "add_rms_norm", "activate", "rope_and_store")


class Shape(NamedTuple):
    name: str
    sequences: int
    tokens_each: int
    length: int


SHAPES = (
    Shape("1 row (W1)", 1, 1, 192),
    Shape("16 rows (W2)", 16, 1, 192),
    Shape("256 of a prompt (W3)", 1, 256, 640),
)


@dataclass(frozen=True)
class Call:
    kernel: str
    jobs: Ints
    size_bytes: int = 0
    flops: float = 0
    """In float32 operations, or the others that take as long."""


class Profiled(CpuKernels):
    """Keeps each call's jobs, to time them as a replayed graph runs them: in order, and with no dispatch."""

    def __init__(self, threads: int, precision: MatmulPrecision) -> None:
        super().__init__(threads, precision)
        self.calls: list[Call] = []
        for name in _OTHERS:
            setattr(self, name, self._noting("the rest", getattr(self, name)))

    def with_graph_replay(self, forward: ForwardPass) -> ForwardPass:
        return forward

    def _noting(self, kernel: str, function: Callable[..., Any], size_bytes: int = 0, flops: float = 0) -> Any:
        def call(*arguments: Any) -> Any:
            with self._scratch.persistent(), record_jobs(self._pool) as jobs:
                result = function(*arguments)
                self.calls.append(Call(kernel, jobs(), size_bytes, flops))
            return result

        return call

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Any:
        flops = 2 * len(x) * matrix.in_features * matrix.out_features / _SPEEDS[self.matmul_precision]
        return self._noting("matmuls", super().linear, matrix.data.nbytes, flops)(x, matrix)

    logits = linear

    def attend(
        self, qkv: Tensor, batch: AttentionMetadata, cache: KVCache, heads: Heads, scale: float, window: int = 0
    ) -> Any:
        size_bytes = len(batch.batch_slots) * batch.max_seq_len * 2 * heads.kv * heads.size * cache.keys.itemsize
        flops = 4 * int((batch.positions + 1).sum()) * heads.query * heads.size
        return self._noting("attention", super().attend, size_bytes, flops)(qkv, batch, cache, heads, scale, window)


def profile(model: Model, kernels: Profiled, shape: Shape, threads: int) -> dict[str, float]:
    """Each kernel's seconds a step, from its calls' medians. Leaves the step's calls in `kernels`."""
    blocks = -(-shape.length // _BLOCK_SIZE)
    tables = torch.arange(shape.sequences * blocks).view(-1, blocks)
    heads = Heads(*model.kv_cache_specs[0].heads)
    storage = kernels.allocate(
        (len(model.kv_cache_specs), 2, tables.numel(), _BLOCK_SIZE * heads.kv * heads.size), kernels.kv_dtype
    )
    places = [LayerKVCache(kernels.kv_cache(layer.normal_(), _BLOCK_SIZE, heads)) for layer in storage]
    rows, starts = torch.arange(shape.sequences), torch.arange(shape.sequences + 1) * shape.tokens_each
    positions = torch.arange(shape.length - shape.tokens_each, shape.length).repeat(shape.sequences)
    slots = rows.repeat_interleave(shape.tokens_each) * blocks * _BLOCK_SIZE + positions
    token_ids, wanted = torch.randint(model.vocab_size, positions.shape), starts[1:] - 1
    kernels.calls.clear()
    batch = AttentionMetadata(positions, slots, starts, rows, tables, shape.length)
    model.compute_logits(model.bind_kv_cache(places)(ForwardBatch(token_ids, (batch,), wanted)))

    steps: list[list[float]] = []
    team, end_s = start_thread_pool(threads), time.perf_counter() + _SECONDS_EACH
    while len(steps) < 3 or time.perf_counter() < end_s:
        steps.append([])
        for call in kernels.calls:
            began_at_s = time.perf_counter()
            replay(team, call.jobs)
            steps[-1].append(time.perf_counter() - began_at_s)
    spent_s = defaultdict[str, float](float)
    for call, times_s in zip(kernels.calls, zip(*steps, strict=True), strict=True):
        spent_s[call.kernel] += statistics.median(times_s)
    return dict(sorted(spent_s.items()))


def _share(calls: list[Call], spent_s: float, ceilings: Ceilings) -> str:
    memory = sum(call.size_bytes for call in calls) / ceilings.bytes_per_s / spent_s
    arithmetic = sum(call.flops for call in calls) / ceilings.flops / spent_s
    return f", {max(memory, arithmetic):.0%} of {'memory' if memory > arithmetic else 'arithmetic'}" if memory else ""


def kernel_table(checkpoint: Checkpoint) -> str:
    threads = allowed_cores()
    torch.set_num_threads(1)
    ceilings = measure_ceilings(start_thread_pool(threads))
    lines = [
        f"Ceilings on {threads} cores: {ceilings.bytes_per_s / 1e9:.0f} GB/s, and {ceilings.flops / 1e9:.0f} GFLOP/s in"
        " float32. bfloat16 is taken to reach twice that, and VNNI four times.\n",
        "| Matmuls in | Step | Attention | Matmuls | The rest |\n|---|---|---|---|--:|",
    ]
    for precision in _SPEEDS:
        kernels = Profiled(threads, precision)
        model = load_model(checkpoint, kernels)
        for shape in SHAPES:
            cells = [
                f"{spent_s * 1e3:.1f} ms" + _share([c for c in kernels.calls if c.kernel == kernel], spent_s, ceilings)
                for kernel, spent_s in profile(model, kernels, shape, threads).items()
            ]
            lines.append(f"| {' | '.join([precision, shape.name, *cells])} |")
    return "\n".join(lines)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
def main(model: str) -> None:
    """Time each CPU kernel within whole steps. Keep the machine otherwise idle."""
    click.echo(kernel_table(open_checkpoint(model, weights=True)))


if __name__ == "__main__":
    main()
