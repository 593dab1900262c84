"""Model configs at the shapes of published models. They hold figures only, and this module needs no torch."""

import json
from pathlib import Path
from typing import Any

from steadylm.core.families import text_config

Config = dict[str, Any]
"""The contents of a config.json."""

REAL_MODELS = ("llama-3.1-8b", "gemma-3-27b", "qwen3-30b-a3b", "deepseek-v3")


def real_config(name: str) -> Config:
    """Returns the config of one of `REAL_MODELS`."""
    config: Config = json.loads((Path(__file__).with_name("configs") / f"{name}.json").read_bytes())
    return config


def with_layers(config: Config, layers: int) -> Config:
    """Returns the config with at most that many layers. Two layers are enough to keep one of each kind."""
    config = text_config(config)
    config.pop("text_config", None)
    if layers >= config["num_hidden_layers"]:
        return config
    config["num_hidden_layers"] = layers
    if "n_layer" in config:
        config["n_layer"] = layers
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = min(config["first_k_dense_replace"], layers - 1)
    if "sliding_window_pattern" in config:
        config["sliding_window_pattern"] = min(config["sliding_window_pattern"], max(layers, 2))
    if kinds := config.get("layer_types"):
        kept = kinds[: layers - 1]
        config["layer_types"] = [*kept, next((kind for kind in kinds if kind not in kept), kinds[layers - 1])]
    return config
