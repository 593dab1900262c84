"""Checks what a recorded call gives with a candidate tile: against the reference kernels, and bit for bit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perf.gpu.sweep_calls import Call, Recording, Tiles, tensors_in
from steadylm.kernels.interface import FP8, Matrix
from steadylm.kernels.reference import ReferenceKernels

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""By the activations' type. An error is relative to the element's size plus its row's root mean square."""
_FP8_TOLERANCE = 0.3
"""Activations that are rounded to FP8 move the worst of a matmul's millions of results by about half of this."""
_TIES = 0.01
"""The share of chosen tokens or experts that may differ from the reference's, since rounding decides a near tie."""


class Trial:
    """One call, with what the reference kernels and the fallback tile give for it."""

    def __init__(self, recording: Recording, call: Call, tiles: Tiles, reference: "Reference") -> None:
        """`tiles` has what the other keys use."""
        self._recording, self.call = recording, call
        self._expected, self._written = reference.run(call)
        self._fallback_outputs = self._outputs(tiles)
        self._fallback_error = self._error(self._fallback_outputs)
        self._tolerance = _TOLERANCES[recording.kernels.dtype]

    def fallback_fault(self) -> str:
        """What is wrong with the fallback tile's result, if anything is."""
        quantized = any(isinstance(each, Matrix) and each.group_size for each in self.call.arguments)
        may_round = quantized and not self._recording.kernels.options.deterministic
        fp8_cache = any(tensor.dtype == FP8 for tensor in self._fallback_outputs)
        return self._fault(self._fallback_error, _FP8_TOLERANCE if may_round or fp8_cache else self._tolerance)

    def fault(self, tiles: Tiles, same_bits: bool) -> str:
        """What is wrong with the result under these tiles, if anything is."""
        outputs = self._outputs(tiles)
        fault = self._fault(self._error(outputs), max(self._tolerance, 2 * self._fallback_error))
        if not fault and self._fallback_error > self._tolerance:  # the fallback rounds to FP8 alike, so it is nearer
            fault = self._fault(max(map(_error, outputs, self._fallback_outputs)), self._tolerance, "the default tile")
        if not fault and same_bits and not all(map(_same_bits, outputs, self._fallback_outputs)):
            fault = f"changes bits in deterministic mode at {self.call.step}"
        return fault

    def own_arguments(self) -> tuple[Any, ...]:
        """The call's arguments, with a copy of each tensor that the call overwrites."""

        def copied(value: Any) -> Any:
            return value.clone() if id(value) in self._written else value

        arguments: tuple[Any, ...] = _mapped(self.call.arguments, copied)
        return arguments

    def _outputs(self, tiles: Tiles) -> list[Tensor]:
        arguments = self.own_arguments()
        with _PoisonedAllocations():
            result = self._recording.replay(self.call.method, arguments, tiles)
        pairs = zip(tensors_in(self.call.arguments), tensors_in(arguments), strict=True)
        return [*tensors_in(result), *(own for given, own in pairs if id(given) in self._written)]

    def _error(self, outputs: Sequence[Tensor]) -> float:
        return max(_error(actual, expected) for actual, expected in zip(outputs, self._expected, strict=True))

    def _fault(self, error: float, tolerance: float, other: str = "the reference") -> str:
        if error <= tolerance:
            return ""
        return f"differs from {other} at {self.call.step}, by {error:.2g} where {tolerance:.2g} is allowed"


class Reference:
    """Makes a recording's calls on the reference kernels, in float32 and with dequantized weights."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._kernels = recording, ReferenceKernels(recording.kernels.device)
        self._matrices: dict[int, Matrix] = {}

    def run(self, call: Call) -> tuple[list[Tensor], set[int]]:
        """Returns the call's results and the arguments that it overwrote, and the ids of those among the call's own."""
        arguments = _mapped(call.arguments, self._converted)
        copies = list(tensors_in(arguments))
        versions = [copy._version for copy in copies]  # torch counts the in-place operations on each tensor
        result = getattr(self._kernels, call.method)(*arguments)
        written = [
            (given, copy)
            for given, copy, version in zip(tensors_in(call.arguments), copies, versions, strict=True)
            if copy._version != version
        ]
        return [*tensors_in(result), *(copy for _, copy in written)], {id(given) for given, _ in written}

    def _converted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
        if not isinstance(value, Matrix):
            return value
        if id(value.data) not in self._matrices:
            weights, kernels = self._recording.weights_of(value), self._kernels
            is_group = value.data.ndim == 3
            matrix = kernels.pack_group(weights, len(weights)) if is_group else kernels.pack(weights[0])
            self._matrices[id(value.data)] = matrix
        return self._matrices[id(value.data)]


class _PoisonedAllocations(TorchFunctionMode):
    """torch reuses the memory of the last tile's result. A tile that leaves some of it unwritten must not pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies the function to each leaf of nested tuples. A packed matrix is a leaf."""
    if not isinstance(value, tuple) or isinstance(value, Matrix):
        return function(value)
    items = [_mapped(each, function) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _error(actual: Tensor, expected: Tensor) -> float:
    """The worst element's relative error. It is infinite for a stray NaN, and for too many different indices."""
    if actual.shape != expected.shape:
        return torch.inf
    if actual.is_meta or not actual.numel():  # against the stub launcher, there are no values
        return 0.0
    if actual.dtype == FP8:
        actual, expected = (each.view(torch.float8_e4m3fn).float() for each in (actual, expected))
    if not actual.is_floating_point():
        return 0.0 if (actual != expected).sum().item() <= _TIES * actual.numel() else torch.inf
    expected = expected.float()
    row_sizes = expected.nan_to_num(0, 0, 0).square_().mean(-1, keepdim=True).sqrt_()
    errors = (actual - expected).abs_().div_(expected.abs().add_(row_sizes))
    return errors.masked_fill_(actual == expected, 0).nan_to_num_(torch.inf, torch.inf).max().item()


def _same_bits(actual: Tensor, expected: Tensor) -> bool:
    return actual.is_meta or torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
