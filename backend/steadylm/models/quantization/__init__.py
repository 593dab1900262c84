"""Reads quantized matrices from a checkpoint's tensors.

A *layout* is how an exporter stores a matrix. A *format* is how the kernels take it. Several layouts lead to one
format: AWQ, GPTQ and W4A16 all become `INT4`. The formats are in `kernels/float_formats.py` and
`kernels/integer_formats.py`. `stacked.py` has the layouts in which one tensor holds all of a layer's experts.

To add a layout, write its `LayoutReader`, list it in `_READERS`, and accept its config in `checkpoint/quantization.py`.
To add a format, also subclass `QuantFormat`, and decode its `code_type` and `scale_type` in the matmul kernels.
"""

from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.float_formats import E4M3, MXFP4, NVFP4
from steadylm.kernels.integer_formats import INT4, INT8
from steadylm.kernels.weights import QuantFormat, QuantizedWeight
from steadylm.models.quantization.awq import read_awq
from steadylm.models.quantization.compressed_tensors import read_int_quantized, read_pack_quantized
from steadylm.models.quantization.floats import read_fp8, read_nvfp4
from steadylm.models.quantization.gptq import read_gptq
from steadylm.models.quantization.reader import LayoutReader, TensorReader

QUANT_FORMATS: dict[str, QuantFormat] = {each.name: each for each in (E4M3, NVFP4, MXFP4, INT4, INT8)}

IGNORED_TENSORS = (
    *(f"*.{kind}_scale" for kind in ("input", "input_global", "activation", "output", "q", "k", "v", "kv", "prob")),
    *(f"*.{kind}_zero_point" for kind in ("input", "output", "weight", "q", "k", "v")),
    "*.k_proj.k_bias",
    "*.v_proj.v_bias",
)
"""The exporter's calibration of activations and the KV cache, and the zero points of FP8 and NVFP4, which are 0.

The readers of integer weights always read `weight_zero_point`.
"""

_READERS: tuple[LayoutReader, ...] = (
    read_awq,
    read_gptq,
    read_pack_quantized,
    read_int_quantized,
    read_nvfp4,
    read_fp8,  # last, because it takes any matrix that has a `weight_scale`
)


def read_quantized(
    tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig
) -> QuantizedWeight | None:
    """Reads the matrix of the module `name`. Returns None if the checkpoint leaves it unquantized."""
    return next(filter(None, (read(tensors, name, rows, columns, config) for read in _READERS)), None)


def has_matrix(tensors: TensorReader, name: str) -> bool:
    """Whether the checkpoint has the matrix of the module `name`, in any layout."""
    return any(f"{name}.{codes}" in tensors for codes in ("weight", "weight_packed", "qweight"))
