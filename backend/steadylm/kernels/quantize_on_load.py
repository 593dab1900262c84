"""`--quantization int4` for the Triton and the reference kernels, which quantize with torch on their own device."""

import torch
from torch import Tensor

from steadylm.kernels.integer_formats import INT4_GROUP_SIZE, quantize_int4
from steadylm.kernels.weights import Weight, fuse_weights

INT4_ITEMSIZE = 0.5 + 3 / INT4_GROUP_SIZE
"""The bytes of one weight: its code, and its share of a float16 scale and of a zero point."""
_CHUNK_ELEMENTS = 2**23
"""The quantizer holds a few float32 copies of what it is given. Each copy of a chunk takes 32 MiB."""


def to_int4(weight: Weight, device: torch.device) -> Weight:
    """Quantizes a few rows at a time. A weight that is quantized, is empty or has an odd number of inputs stays."""
    if not isinstance(weight, Tensor) or not weight.numel() or weight.shape[1] % 2:
        return weight
    chunks = weight.split(max(_CHUNK_ELEMENTS // weight.shape[1], 1))
    return fuse_weights([quantize_int4(chunk.to(device)) for chunk in chunks])
