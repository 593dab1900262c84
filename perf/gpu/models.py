"""Models of any shape on random weights: steadylm's, and the same model in transformers."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perf.gpu.random_weights import RandomWeights, WeightFormat
from perf.gpu.shapes import Config, with_layers
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import is_encoder, normalize_config
from steadylm.checkpoint.pooling import pooling_config_of
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.devices import choose_kernels, gpu_dtype
from steadylm.kernels.interface import Kernels
from steadylm.kernels.platform import KernelOptions
from steadylm.models.architectures import load_model
from steadylm.models.lora import open_lora_manager
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.spec_decode import max_rewind

_STORED_BUFFERS = ("correction_bias", "layer_scalar")
_STORED_NAMES = {
    "mixtral": {".mlp.": ".block_sparse_moe."},
    "nemotron_h": {"model.": "backbone."},
    "granitemoehybrid": {
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
        ".router.": ".router.layer.",
    },
}
"""The parts of transformers' names that differ in published checkpoints."""


class LoneRank(TPGroup):
    """One tensor-parallel rank with no process group. Its shard and its launches are real, and its answers are not."""

    def all_reduce(self, kernels: Kernels, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)

    def broadcast(self, values: Tensor) -> Tensor:
        return values

    def all_reduce_min(self, kernels: Kernels, number: int) -> int:
        return number


def load_random(
    config: Config,
    device: str | torch.device,
    *,
    layers: int | None = None,
    weight_format: WeightFormat | None = None,
    draft_config: Config | None = None,
    gpu_kernels: Kernels | None = None,
    **settings: Any,
) -> EngineBuilder:
    """Loads a model on the GPU kernels. `settings` are fields of `Settings`.

    On `cpu` the kernels are interpreted, in float32. On `meta` they need a stub in place of Triton's driver.
    `tp_size` gives the first rank's shard, and `draft_config` a draft model for DraftTarget.
    `gpu_kernels` replaces the kernels that the settings would choose.
    """
    device = torch.device(device)
    if draft_config:
        settings = {"speculative_decoding_type": "DraftTarget", "speculative_model": "random"} | settings
    settings = {"device": "cpu" if device.type == "cpu" else "cuda", "kernels": "triton"} | settings
    chosen = Settings(**settings)
    checkpoint = Checkpoint(Path(), with_layers(config, layers) if layers else normalize_config(config))
    kernels = gpu_kernels or _kernels_on(device, checkpoint, chosen)
    ranks = SINGLE_RANK
    if chosen.tp_size > 1:
        ranks = LoneRank(
            0, chosen.tp_size, chosen.deterministic, chosen.expert_parallel_size, chosen.enable_attention_dp
        )

    weights, load_mtp = RandomWeights(device, weight_format), chosen.speculative_decoding_type == "MTP"
    pooling = pooling_config_of(checkpoint, chosen) if is_encoder(checkpoint.config) else None
    rewind = max_rewind(chosen)
    with open_lora_manager(kernels, chosen) as adapters:
        model = load_model(checkpoint, kernels, weights, chosen.max_seq_len, adapters, load_mtp, ranks, pooling, rewind)
    loaded = EngineBuilder(model, kernels, chosen, lora_manager=adapters, tp_group=ranks)
    if not draft_config:
        return loaded
    draft = Checkpoint(Path(), normalize_config(draft_config))
    draft_model = load_model(
        draft, kernels, RandomWeights(device), chosen.max_seq_len, tp_group=ranks, max_rewind=rewind
    )
    return dataclasses.replace(loaded, draft_model=draft_model)


def _kernels_on(device: torch.device, checkpoint: Checkpoint, settings: Settings) -> Kernels:
    if device.type != "meta":
        return choose_kernels(checkpoint, settings)
    from steadylm.kernels.cuda.backend import CudaKernels  # importing it fixes whether Triton interprets

    return CudaKernels(device, gpu_dtype(checkpoint, settings), KernelOptions.of(settings))


def load_transformers(
    config: Config, device: str | torch.device, dtype: torch.dtype, weight_format: WeightFormat | None = None
) -> Any:
    """Returns transformers' model with the weights that `load_random` gives, dequantized."""
    import transformers

    library: Any = transformers
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "text_config")}
    if config["model_type"] == "gemma3":  # only the text part of the multimodal model is served
        config["model_type"] = "gemma3_text"
    weights = RandomWeights(torch.device(device), weight_format)
    with torch.device(device), torch.no_grad():
        model = library.AutoModelForCausalLM.from_config(
            library.AutoConfig.for_model(**config),
            dtype=dtype,
            experts_implementation="eager",  # it takes any type
        )
        for name, tensor in _stored_tensors(model):
            tensor.copy_(weights.dequantized(name, *tensor.shape))
    model.generation_config = library.GenerationConfig(do_sample=False)
    return model.eval()


def _stored_tensors(model: Any) -> list[tuple[str, Tensor]]:
    """Returns views of the model's weights under their names in a checkpoint.

    transformers stacks the experts. Of these checkpoints, only gpt-oss's and Granite's have them stacked too.
    """
    model_type = model.config.model_type
    gate, up, down = ("w1", "w3", "w2") if model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(_STORED_BUFFERS)]
    tensors = []
    for name, tensor in (*model.named_parameters(), *buffers):
        for theirs, stored in _STORED_NAMES.get(model_type, {}).items():
            name = name.replace(theirs, stored)
        experts, _, projection = name.rpartition(".")
        if not experts.endswith(".experts") or model_type == "gpt_oss":
            tensors.append((name, tensor))
            continue
        parts = {"gate_up_proj": (gate, up), "down_proj": (down,)}[projection]
        for index, matrix in enumerate(tensor):
            names = (f"{experts}.{index}.{x}.weight" for x in parts)
            tensors += zip(names, matrix.chunk(len(parts)), strict=True)
    return tensors
