"""Checks what a recorded call gives with a candidate tile: against the reference kernels, and bit for bit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from perf.gpu.sweep.recording import Decompression, RecordedCall, Recording, Tiles, tensors_in
from steadylm.kernels.cuda import matmul_fp8
from steadylm.kernels.interface import FP8, AttentionMetadata, KVCache, MLAVectors, PackedMatrix
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import dequantize

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""By the activations' type. An error is relative to the element's size plus its row's root mean square."""
_FP8_TOLERANCE = 0.3
"""Activations that are rounded to FP8 move the worst of a matmul's millions of results by about half of this."""
_TIES = 0.01
"""The share of rows whose chosen token or experts may differ, since rounding decides a near tie."""


class Trial:
    """One call, with what the reference kernels and the fallback tile give for it."""

    def __init__(self, recording: Recording, call: RecordedCall, tiles: Tiles, reference: "Reference") -> None:
        """`tiles` has what the other keys use."""
        self._recording, self.call = recording, call
        self._expected, self._written = reference.run(call)
        self._fallback_outputs = self._outputs(tiles)
        self._tolerance = _TOLERANCES[recording.kernels.dtype]
        has_fp8 = any(isinstance(each, PackedMatrix) and matmul_fp8.qualifies(each) for each in call.arguments)
        rounds_to_fp8 = has_fp8 and not recording.kernels.options.deterministic
        stores_fp8 = any(output.dtype == FP8 for output in self._fallback_outputs)
        # The reference rounds nothing on the way, so it is further from a tile than another tile is.
        self._reference_tolerance = _FP8_TOLERANCE if rounds_to_fp8 or stores_fp8 else 2 * self._tolerance

    def fallback_fault(self) -> str:
        """What is wrong with the fallback tile's result, if anything is."""
        return self._difference(self._fallback_outputs, self._expected, self._reference_tolerance, "the reference")

    def fault(self, tiles: Tiles, same_bits: bool) -> str:
        """What is wrong with the result under these tiles, if anything is."""
        outputs = self._outputs(tiles)
        if fault := self._difference(outputs, self._expected, self._reference_tolerance, "the reference"):
            return fault
        if same_bits and not all(map(_same_bits, outputs, self._fallback_outputs)):
            return f"changes bits in deterministic mode at {self.call.step}"
        return self._difference(outputs, self._fallback_outputs, self._tolerance, "the default tile")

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

    def _difference(self, outputs: Sequence[Tensor], others: Sequence[Tensor], tolerance: float, whose: str) -> str:
        if (error := worst_error(outputs, others)) <= tolerance:
            return ""
        return f"differs from {whose} at {self.call.step}, by {error:.2g} where {tolerance:.2g} is allowed"


class Reference:
    """Makes a recording's calls on the reference kernels, in float32 and with dequantized weights."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._kernels = _ReferenceKernels(recording.kernels.device, recording.kernels.options.quantization == "int4")
        self._matrices: dict[int, PackedMatrix] = {}

    def run(self, call: RecordedCall) -> tuple[list[Tensor], set[int]]:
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
        if not isinstance(value, PackedMatrix):
            return value
        if id(value.data) not in self._matrices:
            weights, kernels, exact = self._recording.weights_of(value), self._kernels, value.exact
            is_group = value.data.ndim == 3
            matrix = kernels.pack_group(weights, len(weights), exact) if is_group else kernels.pack(weights[0], exact)
            self._matrices[id(value.data)] = matrix
        return self._matrices[id(value.data)]


class _ReferenceKernels(ReferenceKernels):
    def attend_decompressed(
        self, layer: Decompression, queries: MLAVectors, batch: AttentionMetadata, cache: KVCache, scale: float
    ) -> Tensor:
        """By MLA's absorbed form, which is the same function."""
        keys, values = dequantize(layer.kv_b_proj).unflatten(0, (layer.heads, -1)).tensor_split([layer.key_size], dim=1)
        absorbed = torch.einsum("thk,hkr->thr", queries.nope.unflatten(0, (-1, layer.heads)), keys).flatten(0, 1)
        sums = self.attend_mla(MLAVectors(absorbed, queries.rope), batch, cache, scale)
        return torch.einsum("thr,hvr->thv", sums.unflatten(0, (-1, layer.heads)), values).flatten(0, 1)


class _PoisonedAllocations(TorchFunctionMode):
    """torch reuses the memory of the last tile's result. A tile that leaves some of it unwritten must not pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies the function to each leaf of nested tuples. A packed matrix is a leaf."""
    if not isinstance(value, tuple) or isinstance(value, PackedMatrix):
        return function(value)
    items = [_mapped(each, function) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def worst_error(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst element's relative error. It is infinite for a stray NaN, and for too many different choices."""
    if [each.shape for each in outputs] != [each.shape for each in expected]:
        return torch.inf
    pairs = [pair for pair in zip(outputs, expected, strict=True) if pair[0].numel()]
    if not pairs or pairs[0][0].is_meta:  # against the stub launcher, there are no values
        return 0.0
    if pairs[0][0].dtype == torch.int64:  # tokens, or experts and then their weights, which a tie changes too
        chosen, wanted = pairs.pop(0)
        agrees = (chosen == wanted).view(len(chosen), -1).all(1)
        if (~agrees).sum().item() > _TIES * len(agrees):
            return torch.inf
        pairs = [(actual[agrees], other[agrees]) for actual, other in pairs]
    return max((_relative_error(*map(_as_float32, pair)) for pair in pairs), default=0.0)


def _as_float32(tensor: Tensor) -> Tensor:
    return (tensor.view(torch.float8_e4m3fn) if tensor.dtype == FP8 else tensor).float()


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    row_sizes = expected.nan_to_num(0, 0, 0).square_().mean(-1, keepdim=True).sqrt_()
    errors = (actual - expected).abs_().div_(expected.abs().add_(row_sizes))
    return errors.masked_fill_(actual == expected, 0).nan_to_num_(torch.inf, torch.inf).max().item()


def _same_bits(actual: Tensor, expected: Tensor) -> bool:
    return actual.is_meta or torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
