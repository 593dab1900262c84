"""Redirects a transformers model's torch calls to our kernels, which hold its large weights in their packed layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from steadylm.kernels.interface import Kernels, PackedMatrix
from steadylm.models.transformers_backend.batch_invariant import ALREADY_INVARIANT, Function


class PackedParameter(nn.Parameter):
    """Replaces a parameter that our kernels hold. It reads as NaN, so a use that bypasses the kernels is noticed."""

    matrix: PackedMatrix


def pack_parameter(
    kernels: Kernels, module: nn.Module, name: str, weight: Tensor, is_lm_head: bool
) -> PackedParameter | None:
    """Returns None for a parameter that torch keeps."""
    if name == "weight" and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        pack = kernels.pack_embedding if is_lm_head or isinstance(module, nn.Embedding) else kernels.pack
        matrix = pack(weight.T.contiguous() if isinstance(module, Conv1D) else weight.contiguous())
    elif is_experts_module(module) and name in ("gate_up_proj", "up_proj", "down_proj"):
        experts = (expert.T if module.is_transposed else expert for expert in weight)
        matrix = kernels.pack_group((expert.contiguous() for expert in experts), len(weight))
    else:
        return None
    nan = torch.full((), torch.nan, dtype=kernels.dtype, device=kernels.device)
    parameter = PackedParameter(nan.expand(weight.shape), requires_grad=False)
    parameter.matrix = matrix
    return parameter


class KernelMode(TorchFunctionMode):
    """Sends each torch call to our kernels, or else to one of `invariant_ops`, or else to torch.

    A replacement returns `NotImplemented` to pass the call on. The torch calls that it makes are not intercepted.
    """

    def __init__(self, kernels: Kernels, invariant_ops: Mapping[str, Function], attention: Function | None = None):
        super().__init__()
        self._kernels, self._invariant_ops, self._attention = kernels, invariant_ops, attention
        self.batch_variant_ops: set[str] = set()
        """The calls that were left to torch, and whose result for one token may depend on the others."""

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _KERNEL_OPS and (result := _KERNEL_OPS[name](self, *args, **kwargs)) is not NotImplemented:
            return result
        if name in ALREADY_INVARIANT and "alpha" not in kwargs:  # add(alpha=) rounds once or twice, by element index
            if name in ("float", "to", "type") and isinstance(args[0], PackedParameter):
                return args[0]  # the kernels take a packed weight as it is, whatever the activations' dtype
            return func(*args, **kwargs)
        if (op := self._invariant_ops.get(name)) and (result := op(func, *args, **kwargs)) is not NotImplemented:
            return result
        self.batch_variant_ops.add(name)
        return func(*args, **kwargs)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if not isinstance(weight, PackedParameter):
            return NotImplemented
        matmul = self._kernels.logits if input.dtype is torch.float32 else self._kernels.linear
        out = matmul(input.reshape(-1, input.shape[-1]).to(self._kernels.dtype).contiguous(), weight.matrix)
        return (out if bias is None else out.add_(bias)).view(*input.shape[:-1], out.shape[1])

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Any:
        """This is the call that `Conv1D` makes."""
        return self.linear(x, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Any:
        if not isinstance(weight, PackedParameter):
            return NotImplemented
        return self._kernels.embed(weight.matrix, ids.flatten().long().contiguous()).view(*ids.shape, weight.shape[1])

    def paged_attention(self, *args: Any, **options: Any) -> Any:
        assert self._attention
        return self._attention(*args, **options)


_KERNEL_OPS = {name: getattr(KernelMode, name) for name in ("linear", "addmm", "embedding", "paged_attention")}


def is_experts_module(module: nn.Module) -> bool:
    """Whether this is an MoE module whose `forward` transformers allows a backend to replace."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))


class GroupedExperts:
    """Replaces an experts module's `forward` with grouped matmuls. The activation is still the module's own."""

    def __init__(self, kernels: Kernels, experts: Any) -> None:
        self._kernels, self._experts = kernels, experts

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        kernels, experts, topk_ids = self._kernels, self._experts, top_k_index.long().contiguous()
        with DisableTorchFunction():
            grouping = kernels.group_rows(topk_ids, len(experts.down_proj))

        def project(x: Tensor, name: str) -> Tensor:
            with DisableTorchFunction():
                out = kernels.grouped_linear(x.to(kernels.dtype).contiguous(), getattr(experts, name).matrix, grouping)
            return out + getattr(experts, f"{name}_bias")[topk_ids.flatten()] if experts.has_bias else out

        if experts.has_gate:
            out = project(experts._apply_gate(project(hidden_states, "gate_up_proj")), "down_proj")
        else:
            out = project(experts.act_fn(project(hidden_states, "up_proj")), "down_proj")
        if getattr(experts, "has_post_expert_norm", False):
            out = experts._apply_post_expert_norm(out, topk_ids.flatten())
        with DisableTorchFunction():
            return kernels.moe_combine(out.contiguous(), top_k_weights.float().contiguous()).to(hidden_states.dtype)
