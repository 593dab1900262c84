"""Rotary position embeddings (RoPE): the cos/sin table, its scalings, partial RoPE, and Qwen's multimodal M-RoPE.

The table has the same bits on every processor. It uses `portable_math`, and NumPy's `+ - * /`, each of which rounds
once. Numbers from the config become float32 before they meet an array, because NumPy's versions promote differently.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.system import portable_math
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.portable_math import Float32s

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
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
    } | given


def rotary_dim(rope: RopeParameters, head_size: int) -> int:
    """Returns the width of the RoPE table, for an architecture that follows `partial_rotary_factor`.

    Proportional RoPE spans the whole head, and gives the pairs that it does not rotate a frequency of 0.
    """
    factor = _number(rope, "partial_rotary_factor")
    features = head_size if rope["rope_type"] == "proportional" else int(head_size * factor)
    if factor > 1 or features % 2 or not features:
        raise SetupError(
            f"The model's partial_rotary_factor of {factor} would rotate {int(head_size * factor)} of a head's"
            f" {head_size} features; RoPE needs an even number from 2 to {head_size}."
        )
    return features


def context_length(config: dict[str, Any], stated: int) -> int:
    """YaRN may extend the stated length, because Qwen's users add it without raising `max_position_embeddings`."""
    rope = rope_parameters(config)
    if rope["rope_type"] != "yarn":
        return stated
    return max(stated, int(_number(rope, "factor") * _number(rope, "original_max_position_embeddings")))


def rope_table(rope: RopeParameters, width: int, positions: int, device: torch.device | None = None) -> Tensor:
    """Returns [positions, cosines + sines]. The angles are rounded to float32, as they were in training."""
    if device and device.type == "meta":  # a dry run checks the parameters on the largest angles, and needs no values
        return torch.empty(positions, _rope_rows(rope, width, np.array([positions - 1])).shape[1], device=device)
    return torch.from_numpy(_rope_rows(rope, width, np.arange(positions))).to(device)


def identity_rope_table(width: int, positions: int) -> Tensor:
    """Returns a table that rotates nothing, for a model that encodes positions in another way."""
    return torch.cat([torch.ones(positions, width // 2), torch.zeros(positions, width // 2)], dim=1)


def mrope_axes(rope: RopeParameters, width: int) -> Tensor:
    """Returns which of a token's three positions (time, height, width) each column of the table follows in M-RoPE.

    The frequencies take the axes in turn, as in Qwen3-VL. Once height or width has had its share of `mrope_section`,
    time takes its turns.
    """
    sections = rope.get("mrope_section")
    if not isinstance(sections, list | tuple) or len(sections) != 3 or not all(type(each) is int for each in sections):
        raise SetupError(f"The model's mrope_section must be a list of three integers, not {short_repr(sections)}.")
    axes = [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(width // 2)]
    return torch.tensor(axes * 2)


def mrope_rows(table: Tensor, axes: Tensor, positions: Tensor) -> Tensor:
    """Returns `AttentionMetadata.rope_rows` for `positions`, which is [tokens, 3]. `axes` is from `mrope_axes`."""
    return table.gather(0, positions.index_select(1, axes))


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    """YaRN's magnitude correction, which sharpens attention that is spread over `factor` times the positions."""
    return 1 + 0.1 * mscale * portable_math.log(max(factor, 1))


def _rope_rows(rope: RopeParameters, width: int, positions: NDArray[np.integer[Any]]) -> Float32s:
    exponents = np.arange(0, width, 2).astype(np.float32) / np.float32(width)
    with np.errstate(all="ignore"):  # llama3's two factors may be equal; `cos_sin` refuses angles that are not finite
        inv_freq = np.float32(1) / portable_math.power_float32(float(_float32(rope, "rope_theta")), exponents)
        angles = np.outer(positions.astype(np.float32), _scale_frequencies(inv_freq, rope))
    try:
        rows: Float32s = np.concatenate(portable_math.cos_sin(angles), axis=1)
    except ValueError as error:
        raise SetupError(f"The model's RoPE parameters do not suit its context length. {error}") from error
    rows *= np.float32(_attention_factor(rope))
    return rows


def _scale_frequencies(inv_freq: Float32s, rope: RopeParameters) -> Float32s:
    """Divides low frequencies by `factor`, keeps high ones, and blends those in between."""
    match rope["rope_type"]:
        case "default" | "dynamic":  # dynamic scaling starts past the context length, which no sequence reaches
            return inv_freq
        case "proportional":
            rotated = int(_number(rope, "partial_rotary_factor") * len(inv_freq))
            return inv_freq * (np.arange(len(inv_freq)) < rotated) / _float32({"factor": 1} | rope, "factor")
        case "linear":
            kept = np.zeros_like(inv_freq)
        case "llama3":
            rotations = inv_freq * _float32(rope, "original_max_position_embeddings") / np.float32(2 * math.pi)
            low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
            kept = (rotations - np.float32(low)) / np.float32(high - low)
        case "yarn":
            first = _yarn_correction_dim(rope.get("beta_fast", 32), len(inv_freq), rope)
            last = _yarn_correction_dim(rope.get("beta_slow", 1), len(inv_freq), rope)
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * len(inv_freq) - 1)
            steps = np.arange(len(inv_freq)).astype(np.float32) - np.float32(first)
            kept = np.float32(1) - steps / np.float32(last - first or 0.001)
        case other:
            raise SetupError(
                f"The model's RoPE scaling is {short_repr(other)};"
                " steadylm supports proportional, linear, dynamic, llama3 and yarn."
            )
    return _lerp(inv_freq / _float32(rope, "factor"), inv_freq, kept.clip(0, 1))


def _lerp(start: Float32s, end: Float32s, weight: Float32s) -> Float32s:
    """Measures from the nearer end, so weights of 0 and 1 are exact. The product and the sum are in float64."""
    is_near_start = weight < 0.5
    origin, signed_weight = np.where(is_near_start, start, end), np.where(is_near_start, weight, weight - np.float32(1))
    blended: Float32s = (origin + signed_weight.astype(np.float64) * (end - start)).astype(np.float32)
    return blended


def _yarn_correction_dim(rotations: float, num_frequencies: int, rope: RopeParameters) -> float:
    """Returns the index of the frequency that makes this many rotations over the original context."""
    positions_per_radian = _number(rope, "original_max_position_embeddings") / (2 * math.pi * rotations)
    return num_frequencies * (portable_math.log(positions_per_radian) / portable_math.log(_number(rope, "rope_theta")))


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


def _float32(rope: RopeParameters, key: str) -> np.float32:
    return np.float32(_number(rope, key))
