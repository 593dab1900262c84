"""`EncoderRunner`: runs the vision tower for a part of each step, and keeps its outputs. Only rank 0 has one."""

import time
import traceback
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

import torch
from torch import Tensor

from steadylm.models.vision.interface import Pixels, Stages, VisionEncoder
from steadylm.runner.device import Device
from steadylm.scheduler.output import EncoderPlan, EncoderResult, EncoderTask
from steadylm.system.errors import short_repr

Preprocess = Callable[[bytes], list[Pixels]]
"""From an image file to its tiles. It runs on a thread, so it should release the GIL for most of its time."""

_MAX_STEP_S = 0.25
"""No stage starts later than this. It binds on a CPU, where the tower may be slower than its cost in tokens says."""
_IDLE_WAIT_S = 0.02
"""How long a step that has no other work waits for an image's pixels. New requests wait that long too."""


@dataclass
class _Job:
    task: EncoderTask
    tiles: "futures.Future[list[Pixels]]"
    stages: Stages[Tensor] | None = None


class EncoderRunner:
    def __init__(self, encoder: VisionEncoder, preprocess: Preprocess, device: Device, token_cost: int) -> None:
        """`token_cost` is the multiply-adds of one token in the language model, the unit of a plan's budget."""
        self._encoder, self._preprocess, self._device, self._token_cost = encoder, preprocess, device, token_cost
        self.outputs: dict[bytes, Tensor] = {}
        """By the image's key: the rows of all its tiles. The scheduler's `EncoderCache` says when to drop one."""
        self._jobs: dict[int, _Job | None] = {}  # by task id; None once it has ended, until the scheduler knows that
        self._thread = futures.ThreadPoolExecutor(1, "preprocess")
        self._last_stage = device.record_event()

    def run(self, plan: EncoderPlan, is_idle: bool) -> tuple[EncoderResult, ...]:
        """Works on the tasks in order until the budget is spent, but for at least one stage. Returns those that end."""
        self._update(plan)
        self._last_stage.synchronize()  # or a new request would wait behind all the stages that idle steps have queued
        budget, deadline_s = plan.num_tokens * self._token_cost, time.monotonic() + _MAX_STEP_S
        results: list[EncoderResult] = []
        for job in [job for job in self._jobs.values() if job]:
            if not futures.wait([job.tiles], _IDLE_WAIT_S if is_idle and not results else 0).done:
                break
            try:
                job.stages = job.stages or self._encode(job.task, job.tiles.result())
                budget -= next(job.stages)
                while budget > 0 and time.monotonic() < deadline_s:
                    budget -= next(job.stages)
                break
            except StopIteration as stop:
                self.outputs[job.task.key], error = stop.value, ""
            except Exception as failure:  # such as a lack of memory; a broken device also fails the next forward pass
                traceback.print_exc()
                error = short_repr(failure, 300)
            self._jobs[job.task.id] = None
            results.append(EncoderResult(job.task.id, job.task.key, error))
        self._last_stage = self._device.record_event()
        return tuple(results)

    def _update(self, plan: EncoderPlan) -> None:
        for key in plan.evicted:
            self.outputs.pop(key, None)
        for task_id in self._jobs.keys() - {task.id for task in plan.tasks}:
            if job := self._jobs.pop(task_id):
                job.tiles.cancel()
        for task in plan.tasks:
            if task.id not in self._jobs:
                self._jobs[task.id] = _Job(task, self._thread.submit(self._preprocess, task.image.data))

    def _encode(self, task: EncoderTask, tiles: list[Pixels]) -> Stages[Tensor]:
        outputs = []
        for tile in tiles:
            outputs.append((yield from self._encoder.encode(tile)))
        made, expected = list(map(len, outputs)), [span.stop - span.start for span in task.image.spans]
        if made != expected:
            raise ValueError(f"its tiles have {made} tokens, and the prompt has room for {expected}")
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
