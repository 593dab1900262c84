"""Repeats quantized matmuls while other kernels load the card, and requires the same bits every time.

Our kernel dequantizes weights into registers that an asynchronous matrix instruction (`wgmma`) then reads. If they were
overwritten too early, results would be wrong only now and then, and a single test would be likely to pass.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from perf.gpu.job import Job
from perf.gpu.random_weights import FP8_FORMATS, RandomWeights, WeightFormat
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.runner.device import open_device

Case = tuple[str, Callable[[], Tensor], Tensor]
"""A description, a function that launches the matmul, and its result in float32."""

_RELATIVE_ERROR = 0.01
_FP8_RELATIVE_ERROR = 0.06
"""Rounding the activations to FP8 loses about 0.03."""
_INT4_RELATIVE_ERROR = 0.1
"""Rounding normally distributed weights to int4 loses about 0.08."""
_OPTIONS = {
    "deterministic": KernelOptions(deterministic=True),
    "default mode": KernelOptions(),
    "without split-K or FP8 tensor cores": KernelOptions(enable_split_k=False, enable_fp8_matmul=False),
}


def repeat_under_load(job: Job, weight_format: WeightFormat) -> None:
    device, dtype = torch.device(job.device), job.size(torch.bfloat16, torch.float32)
    weights, streams, repeats = RandomWeights(device, weight_format), open_device(device), job.steps(300, 1)
    ballast = torch.randn(job.size((2048, 2048), (4, 4)), device=device).to(dtype)
    for mode, options in _OPTIONS.items():
        kernels = CudaKernels(device, dtype, options)
        rounds_to_fp8 = weight_format in FP8_FORMATS and options.enable_fp8_matmul and not options.deterministic
        limit = _FP8_RELATIVE_ERROR if rounds_to_fp8 else _RELATIVE_ERROR
        for description, launch, expected in chain(_dense(job, kernels, weights), _grouped(job, kernels, weights)):
            first = launch()
            error = float((first.float() - expected).norm() / expected.norm())
            differing = torch.zeros((), dtype=torch.int64, device=device)
            for repeat in range(repeats):
                if repeat % 4 == 0:  # so that the launches meet the load at varying moments
                    with streams.copy_stream():
                        (ballast @ ballast).sum()
                differing += (launch() != first).any()
            job.expect(
                error <= limit and not differing,
                f"{description}, {mode}: relative error {error:.1e} (limit {limit});"
                f" {int(differing)} of {repeats} repeats differ",
            )


def check_quantization(job: Job) -> None:
    """Quantizes Llama 3.1 8B's widest matrix on the card, as `--quantization int4` does, and multiplies by it."""
    device, dtype = torch.device(job.device), job.size(torch.bfloat16, torch.float32)
    rows, columns = job.size((28672, 4096), (16, 64))
    kernels = CudaKernels(device, dtype, KernelOptions(quantization="int4"))
    weight = RandomWeights(device).read("dense.weight", rows, columns)
    matrix, again = kernels.pack(weight), kernels.pack(weight)
    x = torch.randn(job.size(256, 64), columns, device=device).to(dtype)
    out, expected = kernels.linear(x, matrix), x.float() @ weight.float().T
    error = float((out.float() - expected).norm() / expected.norm())
    job.expect(error <= _INT4_RELATIVE_ERROR, f"Relative error {error:.3f} (limit {_INT4_RELATIVE_ERROR})")
    job.expect(torch.equal(kernels.linear(x, again), out), "Quantizing again gives the same bits")


def _dense(job: Job, kernels: CudaKernels, weights: RandomWeights) -> Iterator[Case]:
    """Yields Llama 3.1 8B's longest and widest matmuls, at token counts that choose each kind of tile."""
    for rows, columns in job.size([(4096, 14336), (28672, 4096)], [(16, 32)]):
        matrix = kernels.pack(weights.read_matrix("dense", rows, columns))
        values = weights.dequantized("dense.weight", rows, columns)
        for tokens in job.size((1, 48, 256, 2048), (3,)):
            x = torch.randn(tokens, columns, device=job.device).to(kernels.dtype)
            yield f"{rows}x{columns} by {tokens} tokens", partial(kernels.linear, x, matrix), x.float() @ values.T


def _grouped(job: Job, kernels: CudaKernels, weights: RandomWeights) -> Iterator[Case]:
    """Yields experts of Qwen3-30B-A3B's shape, with few tokens for each and with many."""
    experts, rows, columns = job.size((16, 1536, 2048), (2, 16, 32))
    names = [f"experts.{index}" for index in range(experts)]
    group = kernels.pack_group((weights.read_matrix(name, rows, columns) for name in names), experts)
    values = torch.stack([weights.dequantized(f"{name}.weight", rows, columns) for name in names])
    for tokens in job.size((8, 2048), (3,)):
        x = torch.randn(tokens, columns, device=job.device).to(kernels.dtype)
        choices = torch.randint(experts, (tokens, 1), device=job.device)
        expected = (x.float() @ values.mT)[choices[:, 0], torch.arange(tokens, device=job.device)]
        launch = partial(kernels.grouped_linear, x, group, kernels.group_rows(choices, experts))
        yield f"{experts} experts of {rows}x{columns} by {tokens} tokens", launch, expected
