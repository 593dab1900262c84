"""The parts of a fingerprint that only the engine knows: what it computes with, once every `auto` is resolved."""

from importlib import metadata

import torch

from steadylm.config.arithmetic import ARITHMETIC_VERSION
from steadylm.config.settings import Effect
from steadylm.engine.builder import EngineBuilder
from steadylm.kernels.interface import FP8
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.transformers_backend import FallbackModel
from steadylm.system.host import cpu_model_name


def engine_parts(builder: EngineBuilder) -> dict[str, str]:
    """For a native model on the CPU kernels, the result depends on neither the machine nor a library's version."""
    settings, kernels = builder.settings, builder.kernels
    name = _kernels_name(builder)
    rounds_to_bfloat16 = name == "cpu" and settings.dtype == "bfloat16" and settings.quantization == "none"
    parts = {
        "arithmetic": str(ARITHMETIC_VERSION),
        "device": kernels.device.type,
        "kernels": name,
        "dtype": "bfloat16" if rounds_to_bfloat16 else _dtype_name(kernels.dtype),
        "quantization": settings.quantization,
        **kernels.platform.fingerprint_parts,
    }
    if builder.kv_cache_groups:
        parts["kv_cache_dtype"] = "fp8" if builder.kv_dtype is FP8 else _dtype_name(builder.kv_dtype)
    if name == "triton":
        parts |= settings.changed_values(Effect.GPU)
        parts |= {} if settings.deterministic else settings.changed_values(Effect.FAST_GPU)
    is_fallback = isinstance(builder.model, FallbackModel)
    if is_fallback:
        parts["transformers"] = metadata.version("transformers")
    if is_fallback or name == "reference":  # torch computes, and chooses its code by the processor
        parts["torch"] = str(torch.__version__)
        if kernels.platform.is_gpu:
            parts["gpu"] = kernels.platform.device_name()
        else:
            parts["cpu"] = f"{cpu_model_name()}, {torch.backends.cpu.get_cpu_capability()}"
    return parts


def why_not_reproducible(builder: EngineBuilder) -> str:
    """A clause that says why one request may get different bits from this engine. Empty if it cannot."""
    if _kernels_name(builder) == "reference":
        return "the reference kernels' bits depend on the batch; set kernels to auto"
    if not builder.kernels.platform.batch_invariant:
        return "the GPU kernels' bits depend on the batch; set deterministic to true"
    if isinstance(builder.model, FallbackModel) and not builder.model.is_batch_invariant():
        return "the model runs on transformers' own modules, and their bits depend on the batch here"
    return ""


def _kernels_name(builder: EngineBuilder) -> str:
    if isinstance(builder.kernels, ReferenceKernels):
        return "reference"
    return "triton" if builder.kernels.platform.is_gpu or builder.settings.kernels == "triton" else "cpu"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
