"""The start-up lines that say what a CPU makes of `dtype`, and which setting would make it much faster."""

from collections.abc import Collection, Iterator

import torch

from steadylm.config.settings import Settings
from steadylm.kernels.integer_formats import INT4, INT8


def cpu_precision_notices(settings: Settings, weight_formats: Collection[torch.dtype | str]) -> Iterator[str]:
    """`weight_formats` has the dtypes of the checkpoint's plain matrices, and the names of its quantized formats."""
    if settings.kernels != "auto":
        if settings.dtype == "bfloat16":
            yield "Ignoring dtype bfloat16: on a CPU it needs the CPU's own kernels"
        return
    if settings.quantization != "none":
        if settings.dtype == "bfloat16":
            yield f"Ignoring dtype bfloat16: on a CPU, quantization {settings.quantization} sets the precision"
        return
    from steadylm.kernels.cpu.backend import HAS_BFLOAT16_UNIT  # a GPU machine may lack numba

    if settings.dtype == "bfloat16" and not HAS_BFLOAT16_UNIT:
        yield (
            "This CPU has no bfloat16 unit: dtype bfloat16 gives the same answers as elsewhere, but its matmuls are no"
            " faster than the default's"
        )
    quantized = [each for each in weight_formats if isinstance(each, str)]
    if name := next((each.name for each in (INT4, INT8) if each.name in quantized), None):
        yield (
            f"The {name} weights are multiplied in float32: --quantization {name} would multiply them in integers,"
            " which is much faster and changes answers slightly"
        )
    elif settings.dtype == "auto" and HAS_BFLOAT16_UNIT and not quantized:
        yield (
            "This CPU has a bfloat16 unit: --dtype bfloat16 would make prompts and batches much faster, and change"
            " answers slightly"
        )
