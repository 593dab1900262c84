"""Batch-invariant replacements for torch's CPU operations: a token's result depends on no other token.

An operation that rounds once, or only moves data, is batch-invariant already. The others are not, for two reasons.
torch computes a function one way for whole SIMD vectors and another way for the remainder, so we pad the input to
whole vectors. It also orders a reduction by the tensor's shape, so we sum each row from first to last, and multiply one
row at a time. torch must have one thread, or it would leave a remainder wherever it divides the work.

Each replacement takes torch's own function and its arguments. It returns `NotImplemented` for a call that it lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]

_PAD_ELEMENTS = 64  # a multiple of every torch loop's stride, which is two vectors of up to 16 elements

_METADATA = "__get__ __len__ _set_grad_enabled dim numel size stride is_contiguous is_floating_point"
_CREATING = """arange empty empty_like full full_like new_empty new_full new_ones new_zeros ones ones_like tensor zeros
zeros_like"""
_CONVERTING = "bool clone contiguous detach double dropout float int long to type type_as"
_MOVING = """__getitem__ __setitem__ cat chunk concat concatenate copy_ embedding expand expand_as flatten gather
index_select masked_fill masked_fill_ narrow pad permute repeat repeat_interleave reshape scatter scatter_ split
split_with_sizes squeeze stack transpose unbind unflatten unsqueeze view view_as where"""
_COMPARING = """__and__ __eq__ __invert__ __or__ abs clamp clamp_ clamp_max clamp_min clip eq ge gt le lt maximum
minimum logical_and logical_not logical_or ne relu sign"""
_ROUNDING_ONCE = "__floordiv__ __rsub__ add add_ div div_ floor mul mul_ multiply neg square sub sub_"
ALREADY_INVARIANT = frozenset(f"{_METADATA} {_CREATING} {_CONVERTING} {_MOVING} {_COMPARING} {_ROUNDING_ONCE}".split())


def _elementwise(function: Function, x: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(x, Tensor) or any(isinstance(each, Tensor) for each in (*args, *options.values())):
        return NotImplemented
    if not (padding := -x.numel() % _PAD_ELEMENTS):
        return function(x.contiguous(), *args, **options)
    return function(functional.pad(x.reshape(-1), (0, padding)), *args, **options)[:-padding].view(x.shape)


def _is_feature_dim(x: Tensor, dim: Any) -> bool:
    """Whether `dim` is the last dimension, so that the tokens lie along an earlier one."""
    return x.dim() > 1 and dim in (-1, x.dim() - 1, (-1,), [-1])


def _row_sums(x: Tensor) -> Tensor:
    return x.cumsum(-1)[..., -1:]


def _row_means(x: Tensor) -> Tensor:
    return _row_sums(x) / x.shape[-1]


def _reduction(by_row: Callable[[Tensor], Tensor]) -> Function:
    def reduce(_: Function, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        if options or not _is_feature_dim(x, dim):
            return NotImplemented
        return by_row(x) if keepdim else by_row(x).squeeze(-1)

    return reduce


def _softmax(_: Function, x: Tensor, dim: Any = None, *, dtype: torch.dtype | None = None, **rest: Any) -> Any:
    if not _is_feature_dim(x, dim):
        return NotImplemented
    x = x.to(dtype or x.dtype)
    weights = _elementwise(torch.exp, x - x.amax(-1, keepdim=True))
    return weights / _row_sums(weights)


def _rms_norm(_: Function, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    if len(shape) > 1:
        return NotImplemented
    x = x * _elementwise(torch.rsqrt, _row_means(x * x) + (torch.finfo(x.dtype).eps if eps is None else eps))
    return x if weight is None else x * weight


def _layer_norm(
    function: Function, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    x = _rms_norm(function, x - _row_means(x), shape, weight, eps)
    return x if bias is None or x is NotImplemented else x + bias


def _selection(function: Function, x: Tensor, *args: Any, **options: Any) -> Any:
    """max, sort and topk are batch-invariant along the features: they round nothing, and break ties within a row."""
    rest = args[1:] if function.__name__ == "topk" else args
    if rest and isinstance(rest[0], Tensor):  # the elementwise max or min of two tensors
        return function(x, *args, **options)
    dim = options.get("dim", rest[0] if rest else -1 if function.__name__ in ("topk", "sort") else None)
    return function(x, *args, **options) if isinstance(dim, int) and _is_feature_dim(x, dim) else NotImplemented


def _linear(function: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For the few small matrices that are not packed, such as MoE routers. Cloning gives every row one alignment."""
    if not input.numel():
        return function(input, weight, bias)
    rows = [function(row.clone(), weight, bias) for row in input.reshape(-1, input.shape[-1])]
    return torch.stack(rows).view(*input.shape[:-1], len(weight))


def _matmul(_: Function, left: Tensor, right: Tensor) -> Any:
    """Covers only an outer product, which some RoPE modules use to multiply frequencies by positions."""
    return left * right if min(left.dim(), right.dim()) > 1 and left.shape[-1] == 1 else NotImplemented


_ELEMENTWISE = "__rdiv__ cos erf exp expm1 gelu log log1p pow reciprocal rsqrt sigmoid silu sin softplus sqrt tanh"
BATCH_INVARIANT_OPS: dict[str, Function] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("amax", "argmax", "max", "min", "sort", "topk"), _selection),
    "sum": _reduction(_row_sums),
    "mean": _reduction(_row_means),
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "matmul": _matmul,
}
