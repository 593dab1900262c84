"""A forward pass with no Python between its kernels.

A pass makes some 300 kernel calls, whose dispatch would take as long as a small model's arithmetic. So the jobs that
it posts are recorded for each shape of its inputs, and the next pass of that shape replays them on the same memory.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.core.cache import Cache
from steadylm.kernels.cpu.compiler import Floats, Ints
from steadylm.kernels.cpu.scratch import Scratch
from steadylm.kernels.cpu.team import Team, recording, replay
from steadylm.kernels.interface import Batch, ForwardPass

_MAX_TAPES = 128  # of about 3 KB a layer


class _Tape(NamedTuple):
    inputs: Ints
    """End to end."""
    block_tables: Tensor
    """Held so that no other tensor gets its address."""
    jobs: Ints
    result: Floats


class Taped:
    def __init__(self, forward: ForwardPass, team: Team, scratch: Scratch) -> None:
        self._forward, self._team, self._scratch = forward, team, scratch
        self._tapes = Cache[_Tape](_MAX_TAPES)

    def __call__(self, token_ids: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        tensors = token_ids, wanted, batch.positions, batch.slots, batch.query_starts, batch.rows
        inputs = [tensor.numpy() for tensor in tensors]
        key = (*map(len, inputs), batch.block_tables.data_ptr())
        if tape := self._tapes.get(key):
            np.concatenate(inputs, out=tape.inputs)
            replay(self._team, tape.jobs)
        else:
            tape = self._tapes.put(key, self._record(inputs, batch))
        return torch.from_numpy(tape.result.copy())

    def _record(self, inputs: list[Ints], batch: Batch) -> _Tape:
        joined = np.concatenate(inputs)
        token_ids, wanted, positions, slots, query_starts, rows = torch.from_numpy(joined).split([*map(len, inputs)])
        own_batch = Batch(positions, slots, query_starts, rows, batch.block_tables, batch.max_length)
        with self._scratch.lasting(), recording(self._team) as jobs:
            result = self._forward(token_ids, own_batch, wanted)
            return _Tape(joined, batch.block_tables, jobs(), self._scratch.released(result.numpy()))
