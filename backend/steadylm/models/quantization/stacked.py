"""Reads one matrix of a stack: a 3-D tensor that holds the same projection of all of a layer's experts.

    unquantized   NAME             float   [experts, out, in], or transposed
    FP8           NAME             E4M3    likewise
                  NAME_scale_inv   float   [experts, blocks down, blocks across], in the same orientation
    MXFP4         NAME_blocks      uint8   [experts, out, in / 32, 16], never transposed
                  NAME_scales      uint8   [experts, out, in / 32]

A large tensor is mapped and not copied. So only the pages of the one matrix are read, and only while it is in use.
"""

from typing import NamedTuple

import torch

from steadylm.checkpoint.checkpoint import FLOAT_DTYPES
from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.float_formats import MXFP4, MXFP4_GROUP_SIZE
from steadylm.kernels.weights import QuantizedWeight, Weight
from steadylm.models.quantization.floats import fp8_in_blocks
from steadylm.models.quantization.reader import SCALE_DTYPES, Shape, TensorReader, unit_scales
from steadylm.system.errors import SetupError


class Stack(NamedTuple):
    name: str
    num_matrices: int
    out_features: int
    in_features: int
    transposed: bool = False
    """Whether an unquantized or FP8 matrix is stored as [in, out]."""

    @property
    def stored_shape(self) -> Shape:
        return self.oriented(self.out_features, self.in_features)

    def oriented(self, outputs: int, inputs: int) -> Shape:
        return (self.num_matrices, inputs, outputs) if self.transposed else (self.num_matrices, outputs, inputs)


def read_stacked(tensors: TensorReader, stack: Stack, index: int, config: QuantConfig | None) -> Weight:
    """Returns the matrix `index` as [out, in]."""
    if f"{stack.name}_blocks" in tensors:
        return _read_mxfp4(tensors, stack, index, config)
    if config and f"{stack.name}_scale_inv" in tensors:
        return _read_fp8(tensors, stack, index, config)
    matrix = tensors.read_as(stack.name, FLOAT_DTYPES, [stack.stored_shape])[index]
    return matrix.T.contiguous() if stack.transposed else matrix


def _read_mxfp4(tensors: TensorReader, stack: Stack, index: int, config: QuantConfig | None) -> Weight:
    name, count, rows, columns, _ = stack
    if not config:
        raise SetupError(f"The tensor {name}_blocks is MXFP4, which config.json's quantization_config must declare.")
    groups, remainder = divmod(columns, MXFP4_GROUP_SIZE)
    if remainder:
        raise SetupError(f"The MXFP4 matrix {name} has {columns} inputs, and needs a multiple of {MXFP4_GROUP_SIZE}.")
    codes = tensors.read_as(f"{name}_blocks", ["U8"], [(count, rows, groups, MXFP4_GROUP_SIZE // 2)])[index]
    scales = tensors.read_as(f"{name}_scales", ["U8"], [(count, rows, groups)])[index].view(torch.int8)
    return QuantizedWeight(MXFP4, codes.flatten(1), scales, MXFP4_GROUP_SIZE, unit_scales(rows, codes.device))


def _read_fp8(tensors: TensorReader, stack: Stack, index: int, config: QuantConfig) -> Weight:
    rows, columns = stack.out_features, stack.in_features
    blocks = (*config.fp8_block_sizes, (rows, columns))  # the last is one scale for the whole matrix
    block_by_shape = {stack.oriented(-(-rows // block[0]), -(-columns // block[1])): block for block in blocks}
    codes = tensors.read_as(stack.name, ["F8_E4M3"], [stack.stored_shape])[index]
    scales = tensors.read_as(f"{stack.name}_scale_inv", SCALE_DTYPES, list(block_by_shape))
    block = block_by_shape[scales.shape]
    if stack.transposed:
        return fp8_in_blocks(codes.T.contiguous(), scales[index].T.contiguous(), block)
    return fp8_in_blocks(codes, scales[index], block)
