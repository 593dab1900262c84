"""Rotary position embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from steadylm.core.errors import SetupError, quoted


def rope_table(config: dict[str, Any], head_size: int, positions: int) -> Tensor:
    """[positions, cosines + sines], with the angles rounded to float32 as they were in training."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # the old and the new spelling
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), _scaled(frequencies, rope))
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _scaled(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(rope["factor"])
        case "llama3":  # slow waves are stretched, fast ones are kept, and those between are blended
            turns = frequencies * float(rope["original_max_position_embeddings"]) / (2 * math.pi)
            low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return torch.lerp(frequencies / float(rope["factor"]), frequencies, kept)
        case other:
            raise SetupError(f"The model's RoPE scaling is {quoted(other)}, and steadylm has linear and llama3.")
