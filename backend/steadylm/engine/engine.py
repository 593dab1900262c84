"""`Engine`: one step of scheduling and execution. It needs no torch, so that the scheduler simulation can run it."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from steadylm.protocol.outputs import EngineOutputs
from steadylm.scheduler.dp_attention import DPAttentionScheduler
from steadylm.scheduler.output import ModelRunnerOutput, SchedulerOutput, SchedulerOutputBuilder
from steadylm.scheduler.scheduler import Scheduler

_IDLE_AFTER_S = 0.02
"""A client that sends one request after another is back sooner, and so never waits for `prefault`."""


class StepRunner(Protocol):
    def forward(self, plan: SchedulerOutput) -> Any: ...

    def sample(self, plan: SchedulerOutput, forward: Any) -> Callable[[], ModelRunnerOutput]: ...

    def ended_copies(self, wait: bool) -> Iterable[int]:
        """The ids of the CPU offload copies that have finished. With `wait`, it first waits for the oldest, if any."""

    def prefault(self) -> bool:
        """Makes a few more of the KV cache's pages resident. Returns False if there was nothing to do."""

    def num_prefaulted_blocks(self) -> int:
        """The blocks that are resident although they have never been used."""


class Engine:
    """With `overlap`, each step is planned and launched while the previous one runs, and outputs come one step late."""

    def __init__(self, scheduler: Scheduler | DPAttentionScheduler, runner: StepRunner, overlap: bool) -> None:
        self.scheduler, self.runner, self._overlap = scheduler, runner, overlap
        self.in_flight: tuple[SchedulerOutput, Callable[[], ModelRunnerOutput]] = (
            SchedulerOutputBuilder().build(),
            lambda: ModelRunnerOutput([], []),
        )
        """The running step's plan, and a function that waits for its output. With no step, the plan is empty."""
        self._idled = False

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self.scheduler.cpu_cache.in_flight)

    def prefault_while_idle(self, has_message: Callable[[float], bool]) -> bool:
        """Prefaults until that is done or a message arrives, and returns whether there was anything to do.

        `has_message` waits for up to the given number of seconds.
        """
        has_worked = False
        while not has_message(0 if has_worked else _IDLE_AFTER_S) and self.runner.prefault():
            has_worked = True
        return has_worked

    def step(self) -> EngineOutputs:
        return self.execute(self.schedule())

    def schedule(self) -> SchedulerOutput:
        # If the last step had nothing to run, block on an offload copy instead of spinning.
        for copy_id in self.runner.ended_copies(wait=self._idled):
            self.scheduler.cpu_cache.copy_ended(copy_id)
        plan = self.scheduler.schedule()
        self._idled = not plan.has_work and not self.in_flight[0].has_work
        return plan

    def execute(self, plan: SchedulerOutput) -> EngineOutputs:
        return self.scheduler.complete(*self.launch(plan))

    def launch(self, plan: SchedulerOutput) -> tuple[SchedulerOutput, ModelRunnerOutput]:
        """Launches `plan`, waits for the oldest step in flight, and returns that step's plan and output."""
        forward = self.runner.forward(plan)
        previous, wait = self.in_flight
        # Nothing can be planned until drafts are verified. So wait for this step now, unless an earlier one is running.
        if not self._overlap or (plan.verifies and not previous.has_work):
            return plan, self.runner.sample(plan, forward)()
        # The device runs this forward pass while we wait for the previous tokens, which token masks need.
        result = wait()
        self.in_flight = plan, self.runner.sample(plan, forward)
        return previous, result
