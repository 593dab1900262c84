"""`python -m perf.cpu.matmul`: one CPU matmul with each kind of weight, side by side, in the CPU time of one thread."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import click
import torch
from torch import Tensor

from steadylm.checkpoint.quantization import NVFP4_GROUP_SIZE
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.weights import QuantizedWeight, Weight
from steadylm.models.quantization import QUANT_FORMATS

_ROWS = (1, 2, 4, 16, 256)


def _weights(width: int, depth: int) -> dict[str, Weight]:
    def codes(columns: int) -> Tensor:
        return torch.randint(0x7F, (width, columns), dtype=torch.uint8)

    ones = torch.ones(width)
    return {
        "bfloat16": torch.empty(width, depth, dtype=torch.bfloat16).uniform_(-1, 1),
        "FP8 by channel": QuantizedWeight(QUANT_FORMATS["fp8"], codes(depth), ones[:, None], depth, ones),
        "FP8 in blocks": QuantizedWeight(
            QUANT_FORMATS["fp8"], codes(depth), torch.ones(width, -(-depth // 128)), 128, ones
        ),
        "NVFP4": QuantizedWeight(
            QUANT_FORMATS["nvfp4"], codes(depth // 2), codes(-(-depth // NVFP4_GROUP_SIZE)), NVFP4_GROUP_SIZE, ones
        ),
    }


def _cpu_s(work: Callable[[], object]) -> float:
    began_at_s = time.thread_time()
    work()
    return time.thread_time() - began_at_s


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--out-features", default=28672, help="Keep the matrices larger than the processor's caches.")
@click.option("--in-features", default=4096)
@click.option("--rounds", default=7)
def main(out_features: int, in_features: int, rounds: int) -> None:
    """Print each matmul's median milliseconds, with the least and the most. The kinds take turns."""
    torch.set_num_threads(1)
    kernels = CpuKernels(threads=1)
    matrices = {name: kernels.pack(weight) for name, weight in _weights(out_features, in_features).items()}
    click.echo(f"| Rows | {' | '.join(matrices)} |\n|--:|{'--:|' * len(matrices)}")
    for rows in _ROWS:
        matmuls = [partial(kernels.linear, torch.randn(rows, in_features), matrix) for matrix in matrices.values()]
        _, *turns = ([_cpu_s(matmul) * 1e3 for matmul in matmuls] for _ in range(1 + rounds))
        cells = (f"{statistics.median(ms):.1f} ({min(ms):.1f} to {max(ms):.1f})" for ms in zip(*turns, strict=True))
        click.echo(f"| {rows} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
