"""The transformers backend, which serves causal models that have no native architecture.

It runs transformers' own modules, and redirects their matmuls and attention to our kernels. Start at `model.py`. That
module is imported only when needed, because importing transformers' models takes seconds.
"""

from typing import Protocol, runtime_checkable

from steadylm.checkpoint.model_types import unsupported_model_error
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model


class UnsupportedModel(Exception):
    """The message is a clause that gives the reason, such as "its attention is not causal"."""


@runtime_checkable
class FallbackModel(Protocol):
    """Identifies a `TransformersModel` without importing it. It runs torch between kernels, so it cannot use graphs."""

    def is_batch_invariant(self) -> bool:
        """Whether its own modules are, as far as the steps so far have shown. The kernels must be too."""

    def notice(self, batch_invariant_kernels: bool) -> str:
        """Returns a line for the log, which says whether the model's answers are batch-invariant."""


def build_fallback_model(ctx: BuildContext) -> Model:
    model_type = ctx.config["model_type"]
    if ctx.lora_manager:
        raise unsupported_model_error(model_type, "only steadylm's own architectures take lora; merge the adapter")
    if ctx.tp_group.size > 1:
        raise unsupported_model_error(model_type, "only steadylm's own architectures take tp_size; use dp_size")
    from steadylm.models.transformers_backend.model import TransformersModel

    return TransformersModel(ctx)
