"""Weight matrices as the loader hands them to the kernels, before those pack them into a layout of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class QuantizedWeight(NamedTuple):
    """Element (o, i) is the value of its code, times `group_scales[o, i // group_size] * row_scales[o]`.

    Every tensor has one row for each output feature, so outputs are sliced and fused the same way in every format.
    """

    format: "QuantFormat"
    codes: Tensor
    """uint8, [out, in / codes_per_byte]. Of two codes in a byte, the even input's is in the low four bits."""
    group_scales: Tensor
    """[out, ceil(in / group_size)], of the format's `scale_type`."""
    group_size: int
    """How many neighboring inputs share a scale. With per-tensor or per-channel scales, this is all of them."""
    row_scales: Tensor
    """float32, [out]."""
    zero_points: Tensor | None = None
    """Shaped like `group_scales`. Only an asymmetric format has them."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.format.codes_per_byte

    @property
    def tensors(self) -> list[Tensor]:
        return [field for field in self if isinstance(field, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "QuantizedWeight":
        """Returns a weight of the same format, given replacements for `self.tensors`."""
        codes, group_scales, *others = tensors
        return QuantizedWeight(self.format, codes, group_scales, self.group_size, *others)

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return self.with_tensors([function(tensor) for tensor in self.tensors])


Weight = Tensor | QuantizedWeight
"""An [out, in] matrix. A plain tensor is bfloat16, float16 or float32."""


class QuantFormat(ABC):
    """How a format encodes weights. The formats are in `models/quantization.py`, which says how to add one.

    Kernels choose their decoding by `code_type` and `scale_type`. All other code calls the methods.
    """

    name: ClassVar[str]
    code_type: ClassVar[str]
    """The number type of a code, such as "e4m3" or "e2m1"."""
    scale_type: ClassVar[str]
    """The number type of a group's scale: "float32", or an 8-bit type such as "e4m3", which is held as uint8."""
    codes_per_byte: ClassVar[int] = 1

    @abstractmethod
    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        """Returns the codes' values, less any zero points, and the group scales. Both are float32."""

    def input_alignment(self, weight: QuantizedWeight) -> int:
        """`slice_inputs` can cut only at multiples of this."""
        return weight.group_size

    def slice_inputs(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        """Returns the inputs from `start` up to `stop`, without copying any code."""
        size = weight.group_size
        assert not any(edge % size for edge in {start, stop} - {weight.shape[1]}), "the cut is inside a group"
        groups = slice(start // size, -(-stop // size))
        return weight._replace(
            codes=weight.codes[:, start // self.codes_per_byte : stop // self.codes_per_byte],
            group_scales=weight.group_scales[:, groups],
            zero_points=None if weight.zero_points is None else weight.zero_points[:, groups],
        )

    def transpose(self, stack: QuantizedWeight) -> QuantizedWeight | None:
        """Transposes each matrix of a [matrices, out, in] stack. Returns None if that needs dequantizing."""
        return None


def dequantize(weight: Weight) -> Tensor:
    """Returns the matrix in float32."""
    if isinstance(weight, Tensor):
        return weight.float()
    values, group_scales = weight.format.decode(weight)
    scales = group_scales * weight.row_scales[:, None]
    return values * scales.repeat_interleave(weight.group_size, dim=1)[:, : values.shape[1]]


def fuse_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenates matrices along their outputs. Matrices that are quantized differently are dequantized."""
    if len(weights) == 1:
        return weights[0]
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat(plain)
    if plain or len({(weight.format, weight.group_size) for weight in quantized}) > 1:
        return torch.cat([dequantize(weight) for weight in weights])
    by_field = zip(*(weight.tensors for weight in quantized), strict=True)
    return quantized[0].with_tensors([torch.cat(tensors) for tensors in by_field])


def slice_weight(weight: Weight, rows: slice = slice(None), columns: slice = slice(None)) -> Weight:
    """Returns a view of some outputs and inputs, so the rest of the matrix is not read. It may not be contiguous."""
    if isinstance(weight, Tensor):
        return weight[rows, columns]
    start, stop, _ = columns.indices(weight.shape[1])
    return weight.format.slice_inputs(weight.map(lambda tensor: tensor[rows]), start, stop)
