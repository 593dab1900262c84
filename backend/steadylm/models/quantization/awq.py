"""AWQ's GEMM layout, as AutoAWQ writes it.

    qweight   int32   [in, out / 8]
    qzeros    int32   [groups, out / 8]
    scales    float   [groups, out]

A word holds eight neighboring outputs. From its lowest bits up, they are the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
AWQ's activation scales are already folded into the weights and the norms.
"""

import torch
from torch import Tensor

from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.int4 import as_bytes, as_nibbles, int4_weight, num_words, read_groups
from steadylm.models.quantization.reader import TensorReader

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_NIBBLE_OF_OUTPUT = [_OUTPUT_OF_NIBBLE.index(output) for output in range(8)]
_LOW_NIBBLES = 0x0F0F0F0F
_INPUTS_AT_ONCE = 1024  # so that the temporaries stay in the cache


def read_awq(tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig) -> QuantizedWeight | None:
    if not (schemes := config.schemes_of("awq")) or f"{name}.qweight" not in tensors:
        return None
    words = tensors.read_as(f"{name}.qweight", ["I32"], [(columns, num_words(rows))])
    groups = read_groups(tensors, f"{name}.scales", rows, columns, schemes, transposed=True)
    zero_words = tensors.read_as(f"{name}.qzeros", ["I32"], [(groups.per_row, num_words(rows))])

    def unpack() -> tuple[Tensor, Tensor]:
        zero_points = as_nibbles(zero_words).unflatten(1, (-1, 8))[:, :, _NIBBLE_OF_OUTPUT].flatten(1)
        codes = torch.cat([_transpose_codes(part) for part in words.split(_INPUTS_AT_ONCE)], dim=1)
        return codes[:rows], zero_points.T[:rows]

    return int4_weight(groups, columns, unpack)


def _transpose_codes(words: Tensor) -> Tensor:
    """Turns [in, out / 8] words into [out, in / 2] bytes, each with the codes of two neighboring inputs.

    The inputs are paired and transposed in whole words, which moves far less memory than unpacking every code would.
    """
    even, odd = words[::2], words[1::2]
    codes = words.new_empty(words.shape[1], 8, len(even), dtype=torch.uint8)
    for half in range(2):  # the low nibble of each byte, and then the high one
        pairs = (even >> 4 * half & _LOW_NIBBLES) | (odd >> 4 * half & _LOW_NIBBLES) << 4
        by_byte = as_bytes(pairs.T).unflatten(1, (-1, 4))
        for byte in range(4):
            codes[:, _OUTPUT_OF_NIBBLE[2 * byte + half]] = by_byte[:, :, byte]
    return codes.flatten(0, 1)
