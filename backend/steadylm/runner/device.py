"""The traffic between the host and the device. On a GPU each call only queues work, unless it says that it waits."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.runner.cpu_graph import CpuGraph


class Mark(Protocol):
    """A point in the work of a stream."""

    def query(self) -> bool:
        """Whether all before it is done."""

    def synchronize(self) -> None:
        """Wait for that."""


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Download:
    """The only way to the values is through the wait for them."""

    def __init__(self, tensor: Tensor, mark: Mark) -> None:
        self._tensor, self._mark = tensor, mark

    def wait(self) -> list[Any]:
        self._mark.synchronize()
        return self._tensor.tolist()


class Device:
    """The CPU, where all work is done by the time that its call returns."""

    def upload(self, values: NDArray[Any]) -> Tensor:
        """The caller may change `values` at once."""
        return torch.from_numpy(np.array(values, order="C"))

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        """For the tensors that graphs read, whose addresses must stay the same."""
        target.copy_(self.upload(values))

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor, self.mark())

    def host_memory(self, size: int) -> Tensor:
        """Bytes that the device can copy to and from by itself."""
        return torch.empty(size, dtype=torch.uint8)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that repeats the work that `run` launches. Its result holds until any captured one runs again.

        `run` is called twice, and never afterwards. Its work must do no harm if it is done then.
        """
        run()
        return CpuGraph(run).replay

    def mark(self) -> Mark:
        return _Passed()

    def after(self, mark: Mark) -> None:
        """Hold back all later work until the mark is passed."""

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Work queued within follows all that is queued so far, and holds up only other work that is set aside."""
        yield


class CudaDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self._device, self._copy_stream = device, torch.cuda.Stream(device)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # In torch 2.13, destroying a graph frees the cuBLAS workspace of every graph that was captured on its stream
        # (pytorch/pytorch#193402). The graphs of one device object go together, so each object has its own stream.
        self._capture_stream = torch.cuda.Stream(device)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Each upload has a pinned buffer of its own, which torch gives out again only once the copy has run."""
        return super().upload(values).pin_memory().to(self._device, non_blocking=True)

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        target.copy_(super().upload(values).pin_memory(), non_blocking=True)

    def download(self, tensor: Tensor) -> Download:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return super().download(pinned.copy_(tensor, non_blocking=True))

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # kernels are compiled and loaded at their first launch, which a capture cannot include
        graph = torch.cuda.CUDAGraph()
        with _without_garbage_collection(), torch.cuda.graph(graph, pool=self._graph_pool, stream=self._capture_stream):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def mark(self) -> Mark:
        event: Mark = torch.cuda.current_stream().record_event()
        return event

    def after(self, mark: Mark) -> None:
        assert isinstance(mark, torch.cuda.Event)
        torch.cuda.current_stream().wait_event(mark)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        self._copy_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copy_stream):
            yield


def open_device(device: torch.device) -> Device:
    return CudaDevice(device) if device.type == "cuda" else Device()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could destroy a dead engine's graphs, and that invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
