"""`python -m perf.cpu.kernels`: where a CPU step's time goes, and how near each kernel is to the machine's ceilings."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import click
import torch
from torch import Tensor

from perf.cpu.roofline import Ceilings, measure_ceilings
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.kernels.cpu.backend import CpuKernels, MatmulPrecision
from steadylm.kernels.cpu.simd import Ints
from steadylm.kernels.cpu.thread_pool import record_jobs, replay, start_thread_pool
from steadylm.kernels.interface import (
    INT16,
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    ForwardBatch,
    Heads,
    KVCache,
    PackedMatrix,
    kv_plane_elements,
)
from steadylm.models.architectures import load_model
from steadylm.models.interface import LayerKVCache, Model
from steadylm.system.host import allowed_cores

_BLOCK_SIZE, _SECONDS_EACH = 32, 1.0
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
    multiply_adds: int = 0


class Profiled(CpuKernels):
    """Keeps each call's jobs, to time them as a replayed graph runs them: in order, and with no dispatch."""

    def __init__(self, threads: int, precision: MatmulPrecision) -> None:
        super().__init__(threads, precision)
        self.calls: list[Call] = []
        for name in _OTHERS:
            setattr(self, name, self._noting("the rest", getattr(self, name)))
        self.with_graph_replay = lambda forward: forward  # its recording would free the inputs that ours refer to

    def _noting(self, kernel: str, function: Callable[..., Any], size_bytes: int = 0, multiply_adds: int = 0) -> Any:
        def call(*arguments: Any) -> Any:
            with self._scratch.persistent(), record_jobs(self._pool) as jobs:
                result = function(*arguments)
                self.calls.append(Call(kernel, jobs(), size_bytes, multiply_adds))
            return result

        return call

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Any:
        size_bytes = sum(each.nbytes for each in matrix if isinstance(each, Tensor))
        multiply_adds = len(x) * matrix.in_features * matrix.out_features
        return self._noting("matmuls", super().linear, size_bytes, multiply_adds)(x, matrix)

    logits = linear

    def attend(
        self,
        qkv: Tensor,
        batch: AttentionMetadata,
        cache: KVCache,
        heads: Heads,
        scale: float,
        window: int = 0,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Any:
        size_bytes = len(batch.batch_slots) * batch.max_seq_len * 2 * heads.kv * heads.size * self.kv_dtype.itemsize
        multiply_adds = 2 * int((batch.positions + 1).sum()) * heads.query * heads.size
        return self._noting("attention", super().attend, size_bytes, multiply_adds)(
            qkv, batch, cache, heads, scale, window, options
        )


def profile(model: Model, kernels: Profiled, shape: Shape, threads: int) -> dict[str, float]:
    """Each kernel's seconds a step, from its calls' medians. Leaves the step's calls in `kernels`."""
    blocks = -(-shape.length // _BLOCK_SIZE)
    tables = torch.arange(shape.sequences * blocks).view(-1, blocks)
    specs, dtype = model.kv_cache_specs, kernels.kv_dtype
    elements = kv_plane_elements(specs[0].token_shape, _BLOCK_SIZE, dtype)
    storage = kernels.allocate((len(specs), 2, tables.numel(), elements), dtype)
    storage.view(torch.float32).uniform_(1e-5, 2e-5)  # any integers will do, and these are plausible scales
    places = [LayerKVCache(kernels.kv_cache(layer, _BLOCK_SIZE, Heads(*specs[0].heads))) for layer in storage]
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


def _share(calls: list[Call], spent_s: float, ceilings: Ceilings, number_type: str) -> str:
    memory = sum(call.size_bytes for call in calls) / ceilings.bytes_per_s / spent_s
    compute = sum(call.multiply_adds for call in calls) / ceilings.multiply_adds_per_s[number_type] / spent_s
    return f", {max(memory, compute):.0%} of {'bandwidth' if memory > compute else 'compute'}" if memory else ""


def kernel_table(checkpoint: Checkpoint, precisions: Sequence[MatmulPrecision] = get_args(MatmulPrecision)) -> str:
    threads = allowed_cores()
    torch.set_num_threads(1)
    ceilings = measure_ceilings(threads)
    rates = ", ".join(f"{rate / 1e9:.0f} in {name}" for name, rate in ceilings.multiply_adds_per_s.items())
    lines = [
        f"Ceilings on {threads} cores: {ceilings.bytes_per_s / 1e9:.0f} GB/s.",
        f"Billions of multiply-adds a second: {rates}.\n",
        "| Matmuls in | Step | Attention | Matmuls | The rest |\n|---|---|---|---|--:|",
    ]
    for precision in precisions:
        kernels = Profiled(threads, precision)
        model = load_model(checkpoint, kernels)
        number_types = {"attention": "int16" if kernels.kv_dtype is INT16 else "float32"}
        for shape in SHAPES:
            cells = [precision, shape.name]
            for kernel, spent_s in profile(model, kernels, shape, threads).items():
                calls = [call for call in kernels.calls if call.kernel == kernel]
                share = _share(calls, spent_s, ceilings, number_types.get(kernel, precision))
                cells.append(f"{spent_s * 1e3:.1f} ms{share}")
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option(
    "--precision",
    "-p",
    "precisions",
    type=click.Choice(get_args(MatmulPrecision)),
    multiple=True,
    default=get_args(MatmulPrecision),
    help="Repeatable.",
)
def main(model: str, precisions: tuple[MatmulPrecision, ...]) -> None:
    """Time each CPU kernel within whole steps. Keep the machine otherwise idle."""
    click.echo(kernel_table(open_checkpoint(model, weights=True), precisions))


if __name__ == "__main__":
    main()
