"""The CPU's counterpart of CUDA graphs: a forward pass is replayed with no Python between its kernels.

A pass makes about 300 kernel calls, whose dispatch would take as long as a small model's arithmetic. So the thread
pool's jobs are recorded once for each shape of the inputs. The next pass of that shape replays them on the same memory.
`call_torch`, as for an all-reduce, breaks the recording into segments, and its call is repeated between them.
"""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.kernels.cpu.memory import ScratchPool
from steadylm.kernels.cpu.simd import Floats, Ints
from steadylm.kernels.cpu.thread_pool import ThreadPool, record_jobs, replay
from steadylm.kernels.interface import AttentionMetadata, ForwardBatch, ForwardPass

_MAX_RECORDINGS = 128  # each takes about 3 KB per layer
_Batch = TypeVar("_Batch", ForwardBatch, AttentionMetadata)


class _TensorAddress(NamedTuple):
    """Where a tensor is. It owns nothing, as a reference would keep other recordings from reusing a scratch buffer."""

    address: int
    num_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, tensor: Tensor) -> "_TensorAddress":
        assert tensor.is_contiguous()
        return cls(tensor.data_ptr(), tensor.nbytes, tuple(tensor.shape), tensor.numpy().dtype)

    def alias(self) -> Tensor:
        memory = memoryview((ctypes.c_char * self.num_bytes).from_address(self.address))
        return torch.from_numpy(np.ndarray(self.shape, self.dtype, memory))


class _TorchCall(NamedTuple):
    """A `call_torch` of the pass that is being recorded.

    It holds no tensor. torch would put a tensor's small header into the heap between the calls' large temporaries, and
    glibc could then reuse none of those. So the heap would grow by the temporaries of all layers.
    """

    function: Callable[..., Tensor]
    inputs: list[_TensorAddress]
    out: _TensorAddress

    def bind(self) -> Callable[[], object]:
        function, inputs, out = self.function, [each.alias() for each in self.inputs], self.out.alias()
        return lambda: out.copy_(function(*inputs))


class _Recording(NamedTuple):
    inputs: list[NDArray[Any]]
    """The static input buffers, which the jobs read."""
    block_tables: list[Tensor]
    """Held so that no other tensor gets their addresses."""
    segments: list[tuple[Ints, Callable[[], object]]]
    """Each run of jobs, with the torch call that follows it."""
    last_jobs: Ints
    result: Floats


class GraphReplayer:
    def __init__(self, pool: ThreadPool, scratch: ScratchPool) -> None:
        self._pool, self._scratch = pool, scratch
        self._add_break: Callable[[_TorchCall], None] | None = None

    def with_graph_replay(self, forward: ForwardPass) -> ForwardPass:
        # Compile `replay` now. The warm-up runs each shape once, so it only records.
        replay(self._pool, np.empty(0, np.int64))
        # Each key gets a list, which is empty until its pass has been recorded.
        return partial(self._run, forward, lru_cache(_MAX_RECORDINGS)(lambda key: []))

    def call_torch(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        result = function(*inputs)
        if self._add_break is None:
            return result
        out = torch.from_numpy(self._scratch.empty(result.shape, result.numpy().dtype)).copy_(result)
        self._add_break(_TorchCall(function, list(map(_TensorAddress.of, inputs)), _TensorAddress.of(out)))
        return out

    def _run(
        self, forward: ForwardPass, recordings: Callable[[object], list[_Recording]], inputs: ForwardBatch
    ) -> Tensor:
        tensors, tables = _all_step_tensors(inputs), [batch.block_tables for batch in inputs.attention_metadata]
        key = (*((name, tensor.shape) for name, tensor in tensors), *map(Tensor.data_ptr, tables))
        if recorded := recordings(key):
            (recording,) = recorded
            for copy, (_, tensor) in zip(recording.inputs, tensors, strict=True):
                copy[...] = tensor.numpy()
            for jobs, call in recording.segments:
                replay(self._pool, jobs)
                call()
            replay(self._pool, recording.last_jobs)
        else:
            recording = self._record(forward, inputs, tables)
            recorded.append(recording)
        return torch.from_numpy(recording.result.copy())

    def _record(self, forward: ForwardPass, inputs: ForwardBatch, tables: list[Tensor]) -> _Recording:
        static_inputs = replace(_cloned(inputs), attention_metadata=tuple(map(_cloned, inputs.attention_metadata)))
        breaks: list[tuple[int, _TorchCall]] = []
        with self._scratch.persistent(), record_jobs(self._pool) as jobs:
            self._add_break = lambda call: breaks.append((len(jobs()), call))
            try:
                result = self._scratch.untracked_view(forward(static_inputs).numpy())
            finally:
                self._add_break = None
            *earlier, last_jobs = np.split(jobs(), [offset for offset, _ in breaks])
        segments = [(each, call.bind()) for each, (_, call) in zip(earlier, breaks, strict=True)]
        return _Recording(
            [tensor.numpy() for _, tensor in _all_step_tensors(static_inputs)], tables, segments, last_jobs, result
        )


def _step_tensors(batch: ForwardBatch | AttentionMetadata) -> dict[str, Tensor]:
    """Returns the tensors that are new in each step. The block tables keep their address, so they need no copy."""
    return {name: each for name, each in vars(batch).items() if isinstance(each, Tensor) and name != "block_tables"}


def _all_step_tensors(inputs: ForwardBatch) -> list[tuple[str, Tensor]]:
    batches = (each for batch in inputs.attention_metadata for each in (batch, batch.local) if each)
    parts: list[ForwardBatch | AttentionMetadata] = [inputs, *batches]
    return [item for part in parts for item in _step_tensors(part).items()]


def _cloned(batch: _Batch) -> _Batch:
    copies: dict[str, Any] = {name: tensor.clone() for name, tensor in _step_tensors(batch).items()}
    if isinstance(batch, AttentionMetadata) and batch.local:
        copies["local"] = _cloned(batch.local)
    return replace(batch, **copies)
