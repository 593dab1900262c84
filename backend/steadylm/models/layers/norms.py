"""RMSNorm and LayerNorm. `offset` is added to the weights: Gemma stores each weight minus 1."""

from torch import Tensor

from steadylm.models.context import BuildContext
from steadylm.models.layers.linear import to_device


def _read_weight(ctx: BuildContext, name: str, size: int, offset: float = 0) -> Tensor:
    return to_device(ctx, [ctx.weights.read(f"{name}.weight", size)]) + offset


class AddRMSNorm:
    def __init__(self, ctx: BuildContext, name: str, offset: float = 0) -> None:
        self._kernels, self._eps = ctx.kernels, ctx.number("rms_norm_eps")
        self._weight = _read_weight(ctx, name, ctx.hidden_size, offset)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class AddLayerNorm:
    def __init__(self, ctx: BuildContext, name: str, eps: float) -> None:
        self._kernels, self._eps = ctx.kernels, eps
        # The original BERT checkpoints still have TensorFlow's names.
        parameters = ("gamma", "beta") if f"{name}.gamma" in ctx.weights else ("weight", "bias")
        self._weight, self._bias = (
            to_device(ctx, [ctx.weights.read(f"{name}.{each}", ctx.hidden_size)]) for each in parameters
        )

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_layer_norm(x, residual, self._weight, self._bias, self._eps)


class RMSNorm:
    """Normalizes the first segments of each row in place, `size` features at a time.

    `segments` says how many each norm covers. {"q_norm": 8, "k_norm": 2} covers 10 heads of QKV, and leaves V alone.
    Then `unweighted` further segments are normalized with no weights, as Gemma 4's values are.
    """

    def __init__(
        self,
        ctx: BuildContext,
        size: int,
        segments: dict[str, int],
        offset: float = 0,
        eps: float = 0,
        unweighted: int = 0,
    ) -> None:
        self._kernels, self._eps = ctx.kernels, eps or ctx.number("rms_norm_eps")
        weights = [_read_weight(ctx, name, size, offset).expand(count, size) for name, count in segments.items()]
        if unweighted:
            weights.append(weights[0].new_ones(unweighted, size))
        self._weights = to_device(ctx, weights)

    def __call__(self, x: Tensor) -> None:
        self._kernels.rms_norm(x, self._weights, self._eps)
