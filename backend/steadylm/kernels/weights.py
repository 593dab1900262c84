"""Weight matrices as the loader hands them to the kernels, before those pack them into a layout of their own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class QuantizedWeight(NamedTuple):
    """Element (o, i) is the value of its code, times `group_scales[o, i // group_size] * row_scales[o]`.

    Each of `tensors` has one row for each output feature, so outputs are sliced and fused the same way in every format.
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
    input_order: Tensor | None = None
    """int64, [in]. With activation order, column i multiplies the input `input_order[i]`.

    The matmul kernels do not read it. A layer takes it off with `split_input_order`, and gathers its activations.
    """
    input_scales: Tensor | None = None
    """float32, [in]: a further factor of each column. The kernels multiply the activations by it instead.

    Only `quantize_on_load.py` makes these, just before a matrix is packed. So such a weight is never sliced or fused.
    """

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.format.codes_per_byte

    @property
    def tensors(self) -> list[Tensor]:
        fields = self.codes, self.group_scales, self.row_scales, self.zero_points
        return [field for field in fields if field is not None]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "QuantizedWeight":
        """Returns a weight of the same format, given replacements for `self.tensors`."""
        codes, group_scales, *others = tensors
        weight = QuantizedWeight(self.format, codes, group_scales, self.group_size, *others)
        return weight._replace(input_order=self.input_order)

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return self.with_tensors([function(tensor) for tensor in self.tensors])


Weight = Tensor | QuantizedWeight
"""An [out, in] matrix. A plain tensor is bfloat16, float16 or float32."""


class QuantFormat(ABC):
    """How a format encodes weights. `models/quantization/__init__.py` says how to add one.

    Kernels choose their decoding by `code_type` and `scale_type`. All other code calls the methods.
    """

    name: ClassVar[str]
    code_type: ClassVar[str]
    """The number type of a code, such as "e4m3" or "e2m1"."""
    scale_type: ClassVar[str]
    """The number type of a group's scale: "float32", "float" for float16 or float32, "e4m3" or "e8m0".

    E4M3 is held as uint8 and E8M0 as int8, so that a kernel can tell them apart by their dtype.
    """
    codes_per_byte: ClassVar[int] = 1
    group_unit: ClassVar[int] = 32
    """`input_alignment` of a matrix with several groups in a row. A cut there may split a group into smaller ones."""

    @abstractmethod
    def decode(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        """Returns the codes' values, less any zero points, and the group scales. Both are float32."""

    def input_alignment(self, weight: QuantizedWeight) -> int:
        """`slice_inputs` can cut only at multiples of this."""
        return self.codes_per_byte if weight.group_size >= weight.shape[1] else self.group_unit

    def can_slice(self, weight: QuantizedWeight, start: int, stop: int) -> bool:
        return not any(edge % self.input_alignment(weight) for edge in {start, stop} - {weight.shape[1]})

    def slice_inputs(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        """Returns the inputs from `start` up to `stop`, without copying any code.

        A cut inside a group makes smaller groups. For example, groups of 128 cut at 192 become groups of 64.
        """
        size, width = weight.group_size, stop - start
        if width == weight.shape[1]:
            return weight
        assert weight.input_order is None
        assert self.can_slice(weight, start, stop)
        first, last = start // size, -(-stop // size)
        is_one_group = last - first == 1
        new_size = max(width, 1) if is_one_group else math.gcd(size, start)

        def cut(by_group: Tensor) -> Tensor:
            by_group = by_group[:, first:last]
            if is_one_group or new_size == size:
                return by_group
            repeated = by_group[:, :, None].expand(-1, -1, size // new_size).contiguous().flatten(1)
            return repeated[:, start % size // new_size :][:, : -(-width // new_size)]

        return weight._replace(
            codes=weight.codes[:, start // self.codes_per_byte : stop // self.codes_per_byte],
            group_scales=cut(weight.group_scales),
            group_size=new_size,
            zero_points=None if weight.zero_points is None else cut(weight.zero_points),
        )

    def transpose(self, stack: QuantizedWeight) -> QuantizedWeight | None:
        """Transposes each matrix of a [matrices, out, in] stack. Returns None if that needs dequantizing."""
        return None


def dequantize(weight: Weight) -> Tensor:
    """Returns the matrix in float32."""
    if isinstance(weight, Tensor):
        return weight.float()
    if weight.codes.is_meta:  # torch's meta kernels for the arithmetic below would import its compiler
        return torch.empty(weight.shape, device="meta")
    values, group_scales = weight.format.decode(weight)
    scales = group_scales * weight.row_scales[:, None]
    values = values * scales.repeat_interleave(weight.group_size, dim=1)[:, : values.shape[1]]
    if weight.input_scales is not None:
        values = values * weight.input_scales
    if (order := weight.input_order) is None:
        return values
    return values.new_zeros(len(values), int(order.max()) + 1).index_add_(1, order, values)  # an input may repeat


def split_input_order(weight: Weight) -> tuple[Weight, Tensor | None]:
    """Returns the matrix as the kernels take it, and the order that its inputs must be in, if they need one."""
    if isinstance(weight, Tensor):
        return weight, None
    return weight._replace(input_order=None), weight.input_order


def fuse_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenates matrices along their outputs. Matrices that are quantized differently are dequantized."""
    if len(weights) == 1:
        return weights[0]
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat(plain)
    if plain or not all(_are_quantized_alike(quantized[0], weight) for weight in quantized[1:]):
        return torch.cat([dequantize(weight) for weight in weights])
    by_field = zip(*(weight.tensors for weight in quantized), strict=True)
    return quantized[0].with_tensors([torch.cat(tensors) for tensors in by_field])


def _are_quantized_alike(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    if (first.format, first.group_size) != (second.format, second.group_size):
        return False
    if first.input_order is None or second.input_order is None:
        return first.input_order is second.input_order
    return torch.equal(first.input_order, second.input_order)


def select_outputs(weight: Weight, rows: slice | Tensor) -> Weight:
    """Returns a view for a slice, and a copy for a tensor of indices."""
    return weight[rows] if isinstance(weight, Tensor) else weight.map(lambda tensor: tensor[rows])


def slice_weight(weight: Weight, rows: slice = slice(None), columns: slice = slice(None)) -> Weight:
    """Returns a view of some outputs and inputs, so the rest of the matrix is not read. It may not be contiguous."""
    weight = select_outputs(weight, rows)
    if isinstance(weight, Tensor):
        return weight[:, columns]
    start, stop, _ = columns.indices(weight.shape[1])
    return weight.format.slice_inputs(weight, start, stop)
