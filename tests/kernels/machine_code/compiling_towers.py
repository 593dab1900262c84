"""Compiles what the vision towers launch at their published shapes, for an H100 that is not there.

python -m tests.kernels.machine_code.compiling_towers --json FILE
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import triton

from perf.gpu.random_weights import RandomWeights
from perf.gpu.stub import launcher
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import normalize_config
from steadylm.kernels.platform import KernelOptions
from steadylm.models.context import BuildContext
from steadylm.models.vision.towers import TOWERS
from tests.kernels.machine_code.compiling import Recorder, describe

_LARGE = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 1}
_SMALL = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 1}
_QWEN = {"num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 64}

MODELS = {
    "SmolVLM-256M": (
        {"model_type": "idefics3", "hidden_size": 576, "scale_factor": 4},
        _SMALL | {"image_size": 512, "patch_size": 16},
        [(3, 512, 512)],
    ),
    "Qwen3-VL-8B": (
        _QWEN | {"model_type": "qwen3_vl", "hidden_size": 4096},
        {"depth": 1, "deepstack_visual_indexes": [0]},
        [(6, 10, 1536), (130, 170, 1536)],
    ),
    "Qwen3.5-0.8B": (
        _QWEN | {"model_type": "qwen3_5", "hidden_size": 1024},
        _SMALL | {"depth": 1, "num_heads": 12},
        [(32, 32, 1536)],
    ),
    "gemma-3-27b": (
        {"model_type": "gemma3", "hidden_size": 5376},
        _LARGE | {"image_size": 896, "patch_size": 14},
        [(3, 896, 896)],
    ),
    "gemma-4-31B": (
        {"model_type": "gemma4", "hidden_size": 5376},
        _LARGE | {"head_dim": 72, "num_key_value_heads": 16, "standardize": True},
        [(42, 57, 768)],
    ),
}
"""Each model's config, its `vision_config` with one block, and the shapes of some tiles."""


def report():
    recorder, late = Recorder(capability=90), []
    from steadylm.kernels.cuda.backend import CudaKernels  # it must find the stub in place of Triton's driver

    for name, (config, vision_config, tile_shapes) in MODELS.items():
        checkpoint = Checkpoint(Path(), normalize_config(config | {"vision_config": vision_config}))
        kernels = CudaKernels(launcher.META, torch.bfloat16, KernelOptions(deterministic=True))
        recorder.requested = set()
        tower = TOWERS[config["model_type"]].build(BuildContext(checkpoint, kernels, RandomWeights(launcher.META)))
        list(tower.warm_up())
        warmed = set(recorder.requested)
        for shape in tile_shapes:
            list(tower.encode(np.zeros(shape, np.float32)))
        late += [f"{name}: {recorder.variants[handle].name}" for handle in recorder.requested - warmed]
    launched = (recorder.variants[handle] for handle in recorder.launched)
    variants = [
        {"name": each.name, "constants": str(each.constants), "fuses": each.options.enable_fp_fusion}
        | describe(each.kernel())
        for each in launched
    ]
    return {"triton": triton.__version__, "variants": variants, "late": late}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", type=Path, required=True)
    parser.parse_args().json.write_text(json.dumps(report()))
