"""`Proposer`: the interface of a speculative decoding method. The implementations are in `spec_decode/`.

A proposer has two halves. Its `planner` runs inside the scheduler, without torch, and decides how many tokens to draft.
Its methods run inside the model runner, and compute those tokens on the device. A wrong draft costs time but never
changes an answer; see `verification.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ForwardPass, Kernels
from steadylm.runner.cuda_graphs import GraphConfig
from steadylm.runner.device import Device
from steadylm.runner.input_batch import DeviceLayout, InputBatch
from steadylm.runner.kv_cache import PagedKVCache
from steadylm.runner.kv_prefault import KVPrefaulter
from steadylm.runner.sampler import Sampler
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import Admission, IntArray, SchedulerOutput
from steadylm.scheduler.speculation import DraftPlanner


class RunnerResources(NamedTuple):
    """The parts of the model runner that a proposer shares."""

    kernels: Kernels
    device: Device
    capacity: Capacity
    kv_dtype: torch.dtype
    kv_cache: PagedKVCache
    kv_prefaulter: KVPrefaulter
    input_batch: InputBatch
    sampler: Sampler
    graphs: GraphConfig
    """The CUDA graphs to capture for the drafting passes."""


class Proposer:
    """The base class does nothing on the device.

    That is all that n-gram drafting needs, as its planner finds the tokens.
    """

    def __init__(self, planner: DraftPlanner, token_cost: float) -> None:
        self.planner = planner
        self.token_cost = token_cost
        """See `SpecDecodeConfig.token_cost`."""

    def initialize(self, runner: RunnerResources) -> None:
        """Allocates state and captures graphs. The runner calls this once, before any other method."""

    def admit(self, admissions: tuple[Admission, ...]) -> None:
        """Resets the state of the batch slots that new sequences have taken."""

    def propose(self, plan: SchedulerOutput) -> None:
        """Writes the tokens of `plan.drafts` into `InputBatch.tokens`, before the target model's forward pass."""

    def run_target(self, forward: ForwardPass, batch: ForwardBatch, layout: DeviceLayout) -> Tensor:
        """Runs the target model. Override it to see the hidden states. This is captured in CUDA graphs."""
        return forward(batch)

    def accept(self, batch_slots: IntArray, hidden_states: Tensor, last_accepted: IntArray) -> None:
        """Follows verification.

        `hidden_states[last_accepted[i]]` belongs to the last valid token of `batch_slots[i]`.
        """
