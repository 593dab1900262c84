"""Rotary position embeddings (RoPE): the cos/sin table, with linear, Llama 3 and YaRN scaling."""

import math
from typing import Any

import torch
from torch import Tensor

from steadylm.system.errors import SetupError, short_repr

RopeParameters = dict[str, Any]


def rope_parameters(config: dict[str, Any], layer_type: str = "full_attention") -> RopeParameters:
    """Reads the old `rope_scaling` or the new `rope_parameters`, which may have an entry for each layer type."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise SetupError(f"The model's rope_scaling or rope_parameters must be an object, not {short_repr(given)}.")
    given = {key: value for key, value in (given.get(layer_type) or given).items() if value is not None}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    } | given


def context_length(config: dict[str, Any], stated: int) -> int:
    """YaRN may extend the stated length, because Qwen's users add it without raising `max_position_embeddings`."""
    rope = rope_parameters(config)
    if rope["rope_type"] != "yarn":
        return stated
    return max(stated, int(_number(rope, "factor") * _number(rope, "original_max_position_embeddings")))


def rope_table(rope: RopeParameters, rotary_dim: int, positions: int) -> Tensor:
    """Returns [positions, cosines + sines]. The angles are rounded to float32, as they were in training."""
    inv_freq = 1.0 / _number(rope, "rope_theta") ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), _scale_frequencies(inv_freq, rope))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(_attention_factor(rope))


def identity_rope_table(rotary_dim: int, positions: int) -> Tensor:
    """Returns a table that rotates nothing, for a model that encodes positions in another way."""
    return torch.cat([torch.ones(positions, rotary_dim // 2), torch.zeros(positions, rotary_dim // 2)], dim=1)


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    """YaRN's magnitude correction, which sharpens attention that is spread over `factor` times the positions."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _scale_frequencies(inv_freq: Tensor, rope: RopeParameters) -> Tensor:
    """Divides low frequencies by `factor`, keeps high ones, and blends those in between."""
    match rope["rope_type"]:
        case "default" | "dynamic":  # dynamic scaling starts past the context length, which no sequence reaches
            return inv_freq
        case "linear":
            kept = torch.zeros_like(inv_freq)
        case "llama3":
            rotations = inv_freq * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
            low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
            kept = (rotations - low) / (high - low)
        case "yarn":
            first = _yarn_correction_dim(rope.get("beta_fast", 32), len(inv_freq), rope)
            last = _yarn_correction_dim(rope.get("beta_slow", 1), len(inv_freq), rope)
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * len(inv_freq) - 1)
            kept = 1 - (torch.arange(len(inv_freq)) - first) / (last - first or 0.001)
        case other:
            raise SetupError(
                f"The model's RoPE scaling is {short_repr(other)}; steadylm supports linear, dynamic, llama3 and yarn."
            )
    return torch.lerp(inv_freq / _number(rope, "factor"), inv_freq, kept.clamp(0, 1))


def _yarn_correction_dim(rotations: float, num_frequencies: int, rope: RopeParameters) -> float:
    """Returns the index of the frequency that makes this many rotations over the original context."""
    positions_per_radian = _number(rope, "original_max_position_embeddings") / (2 * math.pi * rotations)
    return num_frequencies * math.log(positions_per_radian, _number(rope, "rope_theta"))


def _attention_factor(rope: RopeParameters) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    if "attention_factor" in rope:
        return _number(rope, "attention_factor")
    factor = _number(rope, "factor")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
    return yarn_mscale(factor)


def _number(rope: RopeParameters, key: str) -> float:
    value = rope.get(key)
    if not isinstance(value, int | float) or value <= 0:
        raise SetupError(f"The model's RoPE needs a positive {key} in config.json, not {short_repr(value)}.")
    return value
