"""The parts that architectures are built from. Each loads its own weights, by their names in the checkpoint."""

import torch
from torch import Tensor

from steadylm.kernels.interface import Batch, Heads, Kernels, KVCache
from steadylm.models.weights import Weights


class Linear:
    """One or more projections of the same input, fused into one product."""

    def __init__(
        self, kernels: Kernels, weights: Weights, in_features: int, parts: dict[str, int], bias: bool = False
    ) -> None:
        self._kernels = kernels
        matrices = [weights.read(f"{name}.weight", size, in_features) for name, size in parts.items()]
        self.matrix = kernels.pack(torch.cat(matrices) if len(matrices) > 1 else matrices[0])
        self._bias = None
        if bias:
            biases = [weights.read(f"{name}.bias", size) for name, size in parts.items()]
            self._bias = torch.cat(biases).to(kernels.device, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._kernels.linear(x, self.matrix)
        if self._bias is not None:
            self._kernels.add_bias(out, self._bias)
        return out


class AddRMSNorm:
    """Adds a sublayer's output to the residual stream, and normalises the stream for the next sublayer."""

    def __init__(self, kernels: Kernels, weights: Weights, name: str, size: int, eps: float) -> None:
        self._kernels = kernels
        self._weight = weights.read(f"{name}.weight", size).to(kernels.device, torch.float32, copy=True)
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class Attention:
    def __init__(
        self, kernels: Kernels, weights: Weights, name: str, size: int, heads: Heads, rope: Tensor, bias: bool
    ) -> None:
        self._kernels, self._heads, self._rope = kernels, heads, rope
        query_size, kv_size = heads.query * heads.size, heads.kv * heads.size
        parts = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self._qkv = Linear(kernels, weights, size, parts, bias)
        self._out = Linear(kernels, weights, query_size, {f"{name}.o_proj": size}, bias)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        qkv = self._qkv(x)
        self._kernels.rope_and_store(qkv, self._rope, batch, cache, self._heads)
        return self._out(self._kernels.attend(qkv, batch, cache, self._heads, self._heads.size**-0.5))


class GatedMLP:
    def __init__(self, kernels: Kernels, weights: Weights, name: str, size: int, inner_size: int, bias: bool) -> None:
        self._kernels = kernels
        self._gate_up = Linear(
            kernels, weights, size, {f"{name}.gate_proj": inner_size, f"{name}.up_proj": inner_size}, bias
        )
        self._down = Linear(kernels, weights, inner_size, {f"{name}.down_proj": size}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.gated_silu(self._gate_up(x)))
