"""NVIDIA's and torch's kernels on the shapes of a recorded call, to time beside ours.

Each gets random operands in the layout that it likes best. So `_scaled_mm` is not charged for quantizing activations,
`_grouped_mm` for gathering rows, nor cuDNN for a paged cache.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from perf.gpu.sweep.recording import RecordedCall, StepShape
from perf.gpu.sweep.timing import Work
from steadylm.kernels.interface import Grouping, Heads, PackedMatrix


def library_kernels(call: RecordedCall) -> dict[str, Callable[[], Work]]:
    """By name, a function that makes the operands and returns the work. Either may fail on a GPU or a shape."""
    match call.method, call.arguments:
        case "linear" | "logits", (Tensor() as x, PackedMatrix() as matrix):
            if matrix.group_size:
                return {"cuBLAS": partial(_cublas, x, matrix), "_scaled_mm": partial(_scaled_mm, x, matrix)}
            return {"cuBLAS": partial(_cublas, x, matrix)}
        case "grouped_linear", (Tensor() as x, PackedMatrix() as group, Grouping() as grouping):
            return {"_grouped_mm": partial(_grouped_mm, x, group, grouping)}
        case "attend", (Tensor() as qkv, _, _, Heads() as heads, _, 0, _):  # cuDNN has no window
            if call.step.new_tokens == 1 or not call.step.cached_tokens:  # torch's causal mask starts at position 0
                return {"cuDNN": partial(_cudnn_attention, qkv, heads, call.step)}
    return {}


def _random(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def _cublas(x: Tensor, matrix: PackedMatrix) -> Work:
    """Unquantized, whatever the matrix is."""
    return partial(functional.linear, x, _random(x, matrix.out_features, matrix.in_features))


def _scaled_mm(x: Tensor, matrix: PackedMatrix) -> Work:
    """FP8 on both sides, with a scale for each token and each output channel."""
    weights = _random(x, matrix.out_features, matrix.in_features).to(torch.float8_e4m3fn)
    scales = torch.ones(len(x), 1, device=x.device), torch.ones(1, matrix.out_features, device=x.device)
    return partial(torch._scaled_mm, x.to(torch.float8_e4m3fn), weights.T, *scales, out_dtype=x.dtype)


def _grouped_mm(x: Tensor, group: PackedMatrix, grouping: Grouping) -> Work:
    """Unquantized, with as many rows for each expert as the call has."""
    experts, choices = len(group.data), grouping.choices.flatten()
    counts = (choices[:, None] == torch.arange(experts, device=x.device)).sum(0)
    rows, weights = _random(x, len(choices), group.in_features), _random(x, experts, group.out_features, x.shape[1])
    return partial(torch._grouped_mm, rows, weights.transpose(1, 2), offs=counts.cumsum(0, dtype=torch.int32))


def _cudnn_attention(qkv: Tensor, heads: Heads, step: StepShape) -> Work:
    queries = _random(qkv, step.sequences, heads.query, step.new_tokens, heads.size)
    keys, values = _random(qkv, 2, step.sequences, heads.kv, step.length, heads.size)

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=step.new_tokens > 1, enable_gqa=True
            )

    return attend
