"""One matrix in each integer layout, and the config that declares it. `quantized.py` makes checkpoints of them.

compressed-tensors' layouts are quantized, packed and unpacked by that library. The AWQ and GPTQ libraries are too heavy
for the suite, so those two are written here. `python -m perf quantized_checkpoints` has their libraries unpack them.
"""

from functools import partial

import torch
from torch.nn import functional

INT4_SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
"""Overrides of the tiny model's sizes. With them, every matrix has whole groups of 32 or 64 inputs."""
_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]


def _activation_order(weight, seed=None):
    """By default, matrices with equally many inputs get one order, as GPTQ gives it to those that share their input."""
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed or 0))


def _round_to_int4(weight, group_ids, symmetric):
    """Returns codes, and [out, groups] zero points and scales, and the dequantized weights."""
    groups = [weight[:, group_ids == group] for group in group_ids.unique()]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=1e-3)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / 15).half()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round()
    if not symmetric:
        zeros[0, 0], zeros[1, 0] = 0, 15  # GPTQ's first format stores -1 for the former
    codes = ((weight / scales[:, group_ids]).round() + zeros[:, group_ids]).clamp(0, 15)
    return codes, zeros, scales, (codes - zeros[:, group_ids]) * scales[:, group_ids]


def _words(nibbles, order=range(8)):
    """Packs each row into int32 words. `order` has the place in the row of each of a word's nibbles."""
    eights = functional.pad(nibbles.long(), (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[:, :, source] << 4 * place for place, source in enumerate(order)).int()


def _as_awq(weight, block, group_size):
    codes, zeros, scales, values = _round_to_int4(weight, torch.arange(weight.shape[1]) // group_size, symmetric=False)
    return {
        "qweight": _words(codes.T, _AWQ_OUTPUTS),
        "qzeros": _words(zeros.T, _AWQ_OUTPUTS),
        "scales": scales.T,
    }, values


def _as_gptq(weight, block, group_size, sym, desc_act=False, checkpoint_format="gptq", own_orders=False):
    places = torch.arange(weight.shape[1])
    if desc_act:
        places = _activation_order(weight, int(weight.abs().sum() * 1000) if own_orders else None)
    group_ids = places // (weight.shape[1] if group_size == -1 else group_size)
    codes, zeros, scales, values = _round_to_int4(weight, group_ids, sym)
    qzeros = _words(zeros.T) - (0x11111111 if checkpoint_format == "gptq" else 0)
    return {"qweight": _words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_ids.int()}, values


def _as_compressed(weight, block, format_name, weights, input_activations):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    # The library has dropped `actorder: group`. So it quantizes the sorted matrix, and we scatter the columns.
    is_reordered = weights.get("actorder") == "group"
    places = _activation_order(weight) if is_reordered else torch.arange(weight.shape[1])
    weight = weight[:, places.argsort()]
    scheme = QuantizationScheme(targets=["Linear"], weights=weights | {"actorder": None})
    groups = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    scales = scales.bfloat16().float()
    compressor = BaseCompressor.get_value_from_registry(format_name)
    stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    values = compressor.decompress(stored, scheme)["weight"][:, places]
    stored["weight_scale"] = scales.bfloat16()
    if is_reordered:
        codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, places]
        stored |= {"weight_packed": pack_to_int32(codes, 4), "weight_g_idx": (places // weights["group_size"]).int()}
    if input_activations and not input_activations["dynamic"]:
        stored |= {"input_scale": torch.tensor([0.1]), "input_zero_point": torch.tensor([3], dtype=torch.int8)}
    return stored, values


def _declaring(section):
    return lambda block, excluded: {"config.json": {"quantization_config": section}}


def _awq(group_size):
    section = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return partial(_as_awq, group_size=group_size), _declaring(section)


def _gptq(own_orders=False, **options):
    section = {"quant_method": "gptq", "bits": 4, "meta": {"quantizer": ["gptqmodel:7.0.0"]}, **options}
    return partial(_as_gptq, own_orders=own_orders, **options), _declaring(section)


def _compressed(format_name, bits, input_activations=None, **weights):
    weights |= {"type": "int", "num_bits": bits, "strategy": "group" if "group_size" in weights else "channel"}
    group = {"weights": weights, "input_activations": input_activations}
    groups = {"group_0": {"targets": ["Linear"], **group}}
    section = {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}
    return partial(_as_compressed, format_name=format_name, **group), _declaring(section)


INTEGER_SCHEMES = {
    "awq": _awq(64),
    "gptq": _gptq(group_size=128, sym=True),
    "gptq-asymmetric": _gptq(group_size=32, sym=False),
    "gptq-channel": _gptq(group_size=-1, sym=True, desc_act=True),
    "gptq-ordered": _gptq(group_size=64, sym=True, desc_act=True),
    "gptq-v2-ordered": _gptq(group_size=32, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-own-orders": _gptq(group_size=32, sym=True, desc_act=True, own_orders=True),
    "w4a16": _compressed("pack-quantized", 4, group_size=64, actorder="weight"),
    "w4a16-asymmetric": _compressed("pack-quantized", 4, group_size=32, symmetric=False),
    "w4a16-channel": _compressed("pack-quantized", 4, symmetric=False),
    "w4a16-ordered": _compressed("pack-quantized", 4, group_size=32, actorder="group"),
    "w8a16": _compressed("pack-quantized", 8),
    "w8a8-dynamic": _compressed("int-quantized", 8, {"num_bits": 8, "strategy": "token", "dynamic": True}),
    "w8a8-static": _compressed("int-quantized", 8, {"num_bits": 8, "symmetric": False, "dynamic": False}),
}
"""As `quantized.SCHEMES`. In `gptq-own-orders`, no two matrices have the same activation order."""
