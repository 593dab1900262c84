"""A scheduler and a runner, joined."""

import dataclasses
from collections.abc import Callable

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.host import allowed_cores
from steadylm.core.request import Sampling, SequenceRequest
from steadylm.core.results import StepReport
from steadylm.core.settings import Settings
from steadylm.kernels.interface import Kernels
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.llama import Llama
from steadylm.runner.runner import Runner
from steadylm.runner.sizing import check_weights_fit, free_bytes, plan_capacity
from steadylm.scheduling.plan import StepPlan, StepResult
from steadylm.scheduling.scheduler import Capacity, Scheduler


class Engine:
    def __init__(self, model: Llama, kernels: Kernels, capacity: Capacity, settings: Settings) -> None:
        self.model = model
        never_evict = settings.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        self.scheduler = Scheduler(capacity, settings.kv_cache_enable_block_reuse, never_evict)
        self._runner = Runner(model, kernels, capacity)

    def step(self) -> StepReport:
        return self.run(self.scheduler.schedule())

    def run(self, plan: StepPlan) -> StepReport:
        if not len(plan):
            return self.scheduler.complete(plan, StepResult([], []))
        logits, prompt_scores = self._runner.forward(plan)
        report = self.scheduler.complete(plan, self._runner.sample(plan, logits))
        return dataclasses.replace(report, prompt_scores=prompt_scores)


def load_engine(
    checkpoint: Checkpoint, settings: Settings, progress: Callable[[str], None], capacity: Capacity | None = None
) -> Engine:
    """`capacity` is that of an earlier engine, whose requests this one must be able to take over."""
    kernels = _choose_kernels(settings)
    check_weights_fit(checkpoint, free_bytes(kernels.device))
    progress("Loading the weights")
    model = Llama(checkpoint, kernels)
    progress("Compiling the kernels (cached after the first start)")
    _warm_up(model, kernels, settings)
    return Engine(
        model, kernels, capacity or plan_capacity(settings, model, free_bytes(kernels.device), progress), settings
    )


def _choose_kernels(settings: Settings) -> Kernels:
    threads = settings.threads or allowed_cores()
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "device is cuda, but this torch build finds no GPU; use cpu, or install a CUDA build of torch."
        )
    if settings.device == "cuda" or settings.kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceKernels(torch.device(settings.device))
    from steadylm.kernels.cpu.backend import CpuKernels  # a GPU machine may lack numba

    kernels = CpuKernels(threads)
    torch.set_num_threads(1)  # what is left to torch is small, and a second pool would fight ours for the cores
    return kernels


def _warm_up(model: Llama, kernels: Kernels, settings: Settings) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    engine = Engine(model, kernels, Capacity(1, 1, 2, 2, 1), settings)
    engine.scheduler.add(SequenceRequest(0, 0, 0, (0,), Sampling(seed=0, return_log_probs=True)))
    engine.step()
