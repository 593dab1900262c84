"""The real step loop, scheduler and runner, with a model and kernels that take no time."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from steadylm.config.settings import Settings
from steadylm.engine.engine import Engine
from steadylm.kernels.reference import ReferenceKernels
from steadylm.runner.cuda_graphs import GraphConfig
from steadylm.runner.device import Device
from steadylm.runner.model_runner import ModelRunner
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.kv_cache.spec import FullAttentionSpec
from steadylm.scheduler.scheduler import Scheduler

_VOCAB_SIZE = 64


class _IdleKernels(ReferenceKernels):
    """The runner's own small torch operations still run, on the CPU. They stand for the cost of launching them."""

    def adjust(self, *_: Any) -> None:
        pass

    def uniforms(self, seeds: Tensor, *_: Any) -> Tensor:
        return seeds

    def sample(self, logits: Tensor, *_: Any) -> Tensor:
        return torch.randint(_VOCAB_SIZE, (len(logits),))


class _IdleDevice(Device):
    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        result = run()
        return lambda: result


def idle_engine(capacity: Capacity, vocab_size: int) -> Engine:
    """With overlap and graphs, as on a GPU."""
    model: Any = SimpleNamespace(
        kv_cache_specs=(FullAttentionSpec(1, 1, 2),),
        vocab_size=vocab_size,
        hidden_size=1,
        bind_kv_cache=lambda places: lambda inputs: inputs.logits_indices[:, None],
        compute_logits=lambda states: torch.zeros(len(states), _VOCAB_SIZE),
    )
    kernels, graphs = _IdleKernels(torch.device("cpu")), GraphConfig.of(Settings(), capacity, None)
    runner = ModelRunner(model, kernels, _IdleDevice(), capacity, torch.float32, graphs)
    return Engine(Scheduler(capacity), runner, overlap=True)
