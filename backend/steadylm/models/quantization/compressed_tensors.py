"""compressed-tensors' integer layouts, as llm-compressor writes them. Its FP8 and NVFP4 are in `floats.py`.

`pack-quantized` holds W4A16 and W8A16. Codes and zero points are signed, and are packed plus 8, or plus 128.

    weight_packed       int32   [out, in * bits / 32]   neighboring inputs in a word, the first in the lowest bits
    weight_scale        float   [out, groups]
    weight_zero_point   int32   [out / 8, groups]       if asymmetric; early releases have int8, [out, groups]
    weight_g_idx        int32   [in]                    with `actorder: group`; see `activation_order.py`
    weight_shape        int64   [2]

`int-quantized` holds W8A8. Its codes are int8, in `weight`.
"""

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import IntegerScheme, QuantConfig
from steadylm.kernels.integer_formats import INT8
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.activation_order import sort_by_group
from steadylm.models.quantization.int4 import as_bytes, as_nibbles, int4_weight, num_words, read_groups
from steadylm.models.quantization.reader import SCALAR_SHAPES, SCALE_DTYPES, TensorReader, row_scales, unit_scales
from steadylm.system.errors import SetupError

_INT4_OFFSET, _INT8_OFFSET = 8, 128


def read_pack_quantized(
    tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
) -> QuantizedWeight | None:
    schemes, is_nvfp4 = config.schemes_of("compressed-tensors"), f"{name}.weight_global_scale" in tensors
    if not schemes or is_nvfp4 or f"{name}.weight_packed" not in tensors:
        return None
    bits_by_width = {-(-columns * scheme.bits // 32): scheme.bits for scheme in schemes}
    words = tensors.read_as(f"{name}.weight_packed", ["I32"], [(rows, width) for width in bits_by_width])
    shape = tensors.read_as(f"{name}.weight_shape", ["I64", "I32"], [(2,)])
    if not shape.is_meta and shape.tolist() != [rows, columns]:
        raise SetupError(f"The matrix {name} is {shape.tolist()}, but config.json makes it {[rows, columns]}.")
    if bits_by_width[words.shape[1]] == 4:
        return _read_int4(tensors, name, words, columns, [scheme for scheme in schemes if scheme.bits == 4])
    codes = as_bytes(words)[:, :columns]
    return _read_int8(tensors, name, codes if codes.is_meta else codes ^ _INT8_OFFSET)


def read_int_quantized(
    tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
) -> QuantizedWeight | None:
    has_int8 = any(scheme.bits == 8 for scheme in config.schemes_of("compressed-tensors"))
    if not has_int8 or f"{name}.weight_scale" not in tensors or f"{name}.weight" not in tensors:
        return None
    codes = tensors.read_as(f"{name}.weight", ["I8", "F8_E4M3"], [(rows, columns)])  # a checkpoint may mix the two
    return _read_int8(tensors, name, codes.view(torch.uint8)) if codes.dtype is torch.int8 else None


def _read_int4(
    tensors: TensorReader, name: str, words: Tensor, columns: int, schemes: list[IntegerScheme]
) -> QuantizedWeight:
    rows, zeros_name, zeros = len(words), f"{name}.weight_zero_point", None
    groups = read_groups(tensors, f"{name}.weight_scale", rows, columns, schemes, transposed=False)
    if groups.needs_zero_points or zeros_name in tensors:
        zeros = tensors.read_as(zeros_name, ["I32", "I8"], [(num_words(rows), groups.per_row), (rows, groups.per_row)])
        if len(zeros) != (rows if zeros.dtype is torch.int8 else num_words(rows)):
            raise SetupError(f"The tensor {zeros_name} must have eight outputs in each int32, or one in each int8.")

    def unpack() -> tuple[Tensor, Tensor]:
        if zeros is None:
            zero_points = words.new_full((rows, groups.per_row), _INT4_OFFSET)
        elif zeros.dtype is torch.int8:
            zero_points = zeros + _INT4_OFFSET
        else:
            zero_points = as_nibbles(zeros.T).T[:rows]
        return as_bytes(words)[:, : columns // 2], zero_points.to(torch.uint8)

    weight = int4_weight(groups, columns, unpack)
    return sort_by_group(weight, tensors, f"{name}.weight_g_idx", groups.needs_group_indices)


def _read_int8(tensors: TensorReader, name: str, codes: Tensor) -> QuantizedWeight:
    rows, columns = codes.shape
    scales = tensors.read_as(f"{name}.weight_scale", SCALE_DTYPES, [(rows, 1), *SCALAR_SHAPES])
    if (zeros_name := f"{name}.weight_zero_point") in tensors:  # early releases store a symmetric matrix's too
        zeros = tensors.read_as(zeros_name, ["I8", "I32", "I64"], [(rows, 1), *SCALAR_SHAPES])
        if not zeros.is_meta and zeros.any():
            raise SetupError(f"The tensor {zeros_name} is not all zeros; use a checkpoint whose int8 is symmetric.")
    return QuantizedWeight(INT8, codes, unit_scales(rows, codes.device)[:, None], columns, row_scales(scales, rows))
