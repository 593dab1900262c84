"""Activation order: GPTQ's `desc_act`, and compressed-tensors' `actorder: group`.

Such a matrix was quantized in the order of its inputs' importance, so a group's inputs are scattered along the row. The
checkpoint gives each input's group. The kernels need a group's inputs side by side. So we sort the columns by group as
they load, and record that in `QuantizedWeight.input_order`. `layers/matmul.py` gathers the activations to match.
"""

import torch
from torch import Tensor

from steadylm.kernels.integer_formats import INT4_GROUP_UNIT
from steadylm.kernels.weights import QuantizedWeight
from steadylm.models.quantization.reader import TensorReader
from steadylm.system.errors import SetupError

_OUTPUTS_AT_ONCE = 256  # so that the temporaries stay in the cache
_UNSET = -1
"""compressed-tensors fills the group indices with this, and leaves them so if it never reorders the matrix."""


def sort_by_group(weight: QuantizedWeight, tensors: TensorReader, name: str, is_required: bool) -> QuantizedWeight:
    """Applies the group indices in the tensor `name` to an int4 matrix. A dry run assumes that they are in order."""
    if not is_required and name not in tensors:
        return weight
    group_ids = tensors.read_as(name, ["I32", "I64"], [(weight.shape[1],)])
    if group_ids.is_meta or (group_ids == _UNSET).all():
        return weight
    sorted_ids, order = group_ids.long().sort(stable=True)
    in_place = torch.arange(len(order), device=order.device)
    if not torch.equal(sorted_ids, in_place // weight.group_size):
        raise SetupError(
            f"The tensor {name} does not put {weight.group_size} inputs in each group, as the quantization config"
            " says; check that the files belong together."
        )
    if torch.equal(order, in_place):
        return weight
    return weight._replace(codes=_gather_codes(weight.codes, order), input_order=order)


def slice_reordered(weight: QuantizedWeight, inputs: range) -> QuantizedWeight:
    """Returns the part of a reordered int4 matrix that multiplies `inputs`, for a row-parallel shard.

    The shard has a different number of inputs from each group. Each group's are padded to a multiple of 32, and become
    groups of 32. A padding column repeats the input before it, and its code is the zero point, so it adds nothing.
    For example, 70 of a group's 128 inputs become three groups of 32, which share that group's scale and zero point.
    """
    order, zero_points = weight.input_order, weight.zero_points
    assert order is not None
    assert zero_points is not None
    kept = ((order >= inputs.start) & (order < inputs.stop)).nonzero().flatten()
    counts = (kept // weight.group_size).bincount()
    padded_counts = counts + -counts % INT4_GROUP_UNIT
    group = torch.repeat_interleave(padded_counts)  # this and the next three have an entry for each new column
    place_in_group = torch.arange(len(group), device=group.device) - _starts(padded_counts)[group]
    is_padding = place_in_group >= counts[group]
    source = kept[_starts(counts)[group] + place_in_group.clamp(max=counts[group] - 1)]

    codes_and_zeros = torch.cat([weight.codes, zero_points], dim=1)  # a zero point is the low nibble of its byte
    return weight._replace(
        codes=_gather_codes(codes_and_zeros, torch.where(is_padding, weight.shape[1] + 2 * group, source)),
        group_scales=weight.group_scales[:, group[::INT4_GROUP_UNIT]],
        group_size=INT4_GROUP_UNIT,
        zero_points=zero_points[:, group[::INT4_GROUP_UNIT]],
        input_order=order[source] - inputs.start,
    )


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _gather_codes(codes: Tensor, indices: Tensor) -> Tensor:
    """Returns the columns `indices` of packed 4-bit codes, packed."""
    byte_indices, shifts = indices // 2, (indices % 2 * 4).to(torch.uint8)[:, None]

    def gather(rows: Tensor) -> Tensor:
        columns = rows.T.contiguous().index_select(0, byte_indices)  # torch gathers whole rows much faster
        columns.bitwise_right_shift_(shifts).bitwise_and_(15)
        return (columns[1::2] << 4).bitwise_or_(columns[::2]).T.contiguous()

    return torch.cat([gather(rows) for rows in codes.split(_OUTPUTS_AT_ONCE)])
