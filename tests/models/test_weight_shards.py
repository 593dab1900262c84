"""A rank's rows of a matrix are exactly one rank's rows, however they were fused, quantized or dequantized."""

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.architectures import load_model
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.quantized import SCHEMES, write_quantized
from tests.support.quantized_integers import INT4_SIZES, INTEGER_SCHEMES


class RowRecorder(CpuKernels):
    """Keeps each row that it packs, with everything about its matrix that the row's products depend on."""

    def __init__(self, precision):
        super().__init__(1, precision)
        self.rows, self.elements = set(), 0

    def _round(self, weight, precision):
        rounded = super()._round(weight, precision)
        tensors, common = [rounded], ()
        if isinstance(rounded, QuantizedWeight):
            input_scales = None if rounded.input_scales is None else rounded.input_scales.numpy().tobytes()
            tensors, common = rounded.tensors, (rounded.format, rounded.group_size, input_scales)
        as_bytes = [each.contiguous().flatten().view(torch.uint8).view(len(each), -1) for each in tensors]
        self.rows |= {(common, row.tobytes()) for row in torch.cat(as_bytes, 1).numpy()}
        self.elements += rounded.shape[0] * rounded.shape[1]
        return rounded


def assert_ranks_divide_one_ranks_rows(folder, precision, tp_size=2, ep_size=1):
    def record(tp_group):
        load_model(Checkpoint.open(folder), kernels := RowRecorder(precision), max_seq_len=16, tp_group=tp_group)
        return kernels

    whole, ranks = record(SINGLE_RANK), [record(TPGroup(rank, tp_size, ep_size=ep_size)) for rank in range(tp_size)]
    assert not set.union(*(rank.rows for rank in ranks)) ^ whole.rows
    assert max(rank.elements for rank in ranks) < 0.7 * whole.elements


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "deepseek-v3",  # kv_b_proj becomes two matrices for each head
        "qwen3-next",  # one rank reorders in_proj_qkvz, and makes two matrices of q_proj
        "gemma4-moe",  # one rank has k_proj twice
        "granite4",
    ],
)
def test_weights_that_are_quantized_on_load(tmp_path, family):
    folder = write_checkpoint(tmp_path, **ARCHITECTURES[family])
    assert_ranks_divide_one_ranks_rows(folder, "int8")
    assert_ranks_divide_one_ranks_rows(folder, "int4", ep_size=2)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    sizes = INT4_SIZES | {"num_hidden_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("floats"), **ARCHITECTURES["mistral"] | sizes)


@pytest.mark.parametrize("scheme", SCHEMES | INTEGER_SCHEMES)
def test_quantized_checkpoints(floats, tmp_path, scheme):
    """Three ranks cut inside FP8's blocks. q, k and v are stored differently, so they end up as int4."""
    folder = write_quantized(floats, tmp_path, scheme, exclude=["*k_proj"]).folder
    assert_ranks_divide_one_ranks_rows(folder, "int4", tp_size=3)
