"""The FP8 and NVFP4 layouts of DeepSeek, ModelOpt and compressed-tensors."""

from torch import Tensor

from steadylm.checkpoint.quantization import NVFP4_GROUP_SIZE, BlockSize, QuantConfig
from steadylm.kernels.float_formats import E4M3, NVFP4
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.reader import (
    SCALAR_SHAPES,
    SCALE_DTYPES,
    Shape,
    TensorReader,
    row_scales,
    unit_scales,
)
from steadylm.system.errors import SetupError


def read_fp8(tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig) -> QuantizedWeight | None:
    """E4M3 codes in `weight`, with a scale for the tensor, for each output channel, or for each block.

    The scales are in `weight_scale` or, in DeepSeek's checkpoints, `weight_scale_inv`. Both are multipliers.
    """
    scale_name = next((key for key in (f"{name}.weight_scale_inv", f"{name}.weight_scale") if key in tensors), None)
    if not scale_name:
        return None
    block_by_shape: dict[Shape, BlockSize] = {}
    for block in config.fp8_block_sizes:
        down, across = -(-rows // block[0]), -(-columns // block[1])
        block_by_shape[down, across] = block
        block_by_shape[down, 1, across, 1] = block  # as ModelOpt writes it
    codes = tensors.read_as(f"{name}.weight", ["F8_E4M3"], [(rows, columns)])
    scales = tensors.read_as(scale_name, SCALE_DTYPES, [*block_by_shape, *SCALAR_SHAPES, (rows,), (rows, 1)])
    if scales.shape in block_by_shape:
        return fp8_in_blocks(codes, scales.flatten(1), block_by_shape[scales.shape])
    return QuantizedWeight(E4M3, codes, unit_scales(rows, scales.device)[:, None], columns, row_scales(scales, rows))


def fp8_in_blocks(codes: Tensor, scales: Tensor, block: BlockSize) -> QuantizedWeight:
    """`scales` is [blocks down, blocks across]."""
    (rows, columns), (height, width) = codes.shape, block
    group_scales = scales.float().repeat_interleave(min(height, rows), dim=0)[:rows]
    return QuantizedWeight(E4M3, codes, group_scales, min(width, columns), unit_scales(rows, scales.device))


def read_nvfp4(
    tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
) -> QuantizedWeight | None:
    """E2M1 codes, an E4M3 scale for each 16 inputs in `weight_scale`, and one global scale.

                          codes           global scale
    ModelOpt              weight          weight_scale_2, a multiplier
    compressed-tensors    weight_packed   weight_global_scale, a divisor
    """
    if (codes_name := f"{name}.weight_packed") in tensors:
        divisor = tensors.read_as(f"{name}.weight_global_scale", SCALE_DTYPES, SCALAR_SHAPES)
        global_scale = divisor.float().reciprocal()
    elif f"{name}.weight_scale_2" in tensors:
        codes_name = f"{name}.weight"
        global_scale = tensors.read_as(f"{name}.weight_scale_2", SCALE_DTYPES, SCALAR_SHAPES)
    else:
        return None
    if columns % NVFP4_GROUP_SIZE:
        raise SetupError(f"The NVFP4 matrix {name} has {columns} inputs, and needs a multiple of {NVFP4_GROUP_SIZE}.")
    codes = tensors.read_as(codes_name, ["U8"], [(rows, columns // 2)])
    group_scales = tensors.read_as(f"{name}.weight_scale", ["F8_E4M3"], [(rows, columns // NVFP4_GROUP_SIZE)])
    return QuantizedWeight(NVFP4, codes, group_scales, NVFP4_GROUP_SIZE, row_scales(global_scale, rows))
