"""GPTQ's layout, as AutoGPTQ, GPTQModel and optimum write it.

    qweight   int32   [in / 8, out]       eight neighboring inputs in a word, the first in the lowest bits
    qzeros    int32   [groups, out / 8]   eight neighboring outputs in a word
    scales    float   [groups, out]
    g_idx     int32   [in]                each input's group; see `activation_order.py`

The checkpoint format `gptq` stores each zero point less 1, and `gptq_v2` stores it as it is.
"""

from torch import Tensor

from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.activation_order import sort_by_group
from steadylm.models.quantization.int4 import as_bytes, as_nibbles, int4_weight, num_words, read_groups
from steadylm.models.quantization.reader import TensorReader

_V1_OFFSET = 0x11111111
"""GPTQModel subtracts this from whole words, so a zero point of 0 borrows from the next. Adding it undoes both."""


def read_gptq(tensors: TensorReader, name: str, rows: int, columns: int, config: QuantConfig) -> QuantizedWeight | None:
    if not (schemes := config.schemes_of("gptq", "gptq_v2")) or f"{name}.qweight" not in tensors:
        return None
    words = tensors.read_as(f"{name}.qweight", ["I32"], [(num_words(columns), rows)])
    groups = read_groups(tensors, f"{name}.scales", rows, columns, schemes, transposed=True)
    zero_words = tensors.read_as(f"{name}.qzeros", ["I32"], [(groups.per_row, num_words(rows))])
    offset = _V1_OFFSET if config.schemes_of("gptq") else 0

    def unpack() -> tuple[Tensor, Tensor]:
        return as_bytes(words.T)[:, : columns // 2], as_nibbles(zero_words + offset).T[:rows]

    return sort_by_group(int4_weight(groups, columns, unpack), tensors, f"{name}.g_idx", groups.needs_group_indices)
