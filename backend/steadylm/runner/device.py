"""Copies between host and device, events, and graph capture. On a GPU a call only queues work, unless it says that it
waits.

Each transfer costs the host about as much as a kernel launch, so `upload_together` sends several arrays as one.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylm.runner.cpu_graph import CpuGraph


class Event(Protocol):
    """A point in a stream's work. It has the methods of `torch.cuda.Event`."""

    def query(self) -> bool:
        """Whether all work before the event has completed."""

    def synchronize(self) -> None:
        """Waits until all work before the event has completed."""


class _CompletedEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Download:
    """A copy to the host that may still be running. Its values can be read only by waiting for it."""

    def __init__(self, tensor: Tensor, event: Event) -> None:
        self._tensor, self._event = tensor, event

    def wait(self) -> list[Any]:
        self._event.synchronize()
        return self._tensor.tolist()

    def wait_for_array(self) -> NDArray[Any]:
        self._event.synchronize()
        return self._tensor.numpy()


class Device:
    """The base class is the CPU, where all work has completed by the time its call returns."""

    def upload(self, values: NDArray[Any]) -> Tensor:
        """The caller may change `values` at once."""
        return torch.from_numpy(np.array(values, order="C"))

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        """Copies in place. Use it for tensors that CUDA graphs read, whose addresses must not change."""
        target.copy_(self.upload(values))

    def download(self, tensor: Tensor) -> Download:
        return Download(tensor, self.record_event())

    def allocate_host_memory(self, size: int) -> Tensor:
        """Allocates bytes that the device can copy to and from asynchronously."""
        return torch.empty(size, dtype=torch.uint8)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures the work that `run` launches, and returns a function that replays it.

        `run` is called twice here and never again, and its work must be harmless now. A replay's result is valid until
        the next replay of any graph.
        """
        run()
        return CpuGraph(run).replay

    def record_event(self) -> Event:
        return _CompletedEvent()

    def wait_event(self, event: Event) -> None:
        """Makes all later work on the device wait for the event."""

    @contextlib.contextmanager
    def copy_stream(self) -> Iterator[None]:
        """Queues the enclosed work on a second stream. It starts after all earlier work, and does not delay later
        steps.
        """
        yield


class CudaDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self._device, self._copy_stream = device, torch.cuda.Stream(device)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # In torch 2.13, destroying a graph frees the cuBLAS workspace of every graph that was captured on its stream
        # (pytorch/pytorch#193402). The graphs of one device object go together, so each object has its own stream.
        self._capture_stream = torch.cuda.Stream(device)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Each upload gets its own pinned buffer, which torch reuses only after the copy has run."""
        return super().upload(values).pin_memory().to(self._device, non_blocking=True)

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        target.copy_(super().upload(values).pin_memory(), non_blocking=True)

    def download(self, tensor: Tensor) -> Download:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return super().download(pinned.copy_(tensor, non_blocking=True))

    def allocate_host_memory(self, size: int) -> Tensor:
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

    def record_event(self) -> Event:
        event: Event = torch.cuda.current_stream().record_event()
        return event

    def wait_event(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        torch.cuda.current_stream().wait_event(event)

    @contextlib.contextmanager
    def copy_stream(self) -> Iterator[None]:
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


_ALIGNMENT = 16
"""Triton compiles another variant of a kernel for a pointer that is not a multiple of this."""
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32")}


def pack(arrays: Sequence[NDArray[Any]]) -> bytes:
    """Concatenates the arrays, padding each to the alignment."""
    return b"".join(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT) for array in arrays)


def unpack(buffer: Tensor, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """Flat views of a byte tensor that holds `pack(arrays)`, one for each array."""
    typed = {dtype: buffer.view(_DTYPES[dtype]) for dtype in {array.dtype for array in arrays}}
    views, start = [], 0
    for array in arrays:
        views.append(typed[array.dtype].narrow(0, start // array.itemsize, array.size))
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return views


def upload_together(device: Device, *arrays: NDArray[Any]) -> list[Tensor]:
    return unpack(device.upload(np.frombuffer(pack(arrays), np.uint8)), arrays)


class CachedUpload:
    """Arrays that are often the same from one step to the next, and are uploaded only when they have changed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._contents: list[bytes] = []
        self._tensors: list[Tensor] = []

    def of(self, *arrays: NDArray[Any]) -> list[Tensor]:
        if (contents := [array.tobytes() for array in arrays]) != self._contents:
            self._contents, self._tensors = contents, upload_together(self._device, *arrays)
        return self._tensors
