"""Stand-ins for `torch.cuda`, so that code written for a GPU runs against the stub without a change.

    with pretend_cuda(install()):
        x = torch.randn(8, 64, device="cuda")

Each call of a stand-in is first bound to the signature of the real function, so a call that torch would refuse fails.
`tensors.py` describes the tensors.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar
from unittest import mock

import torch
from torch.utils._device import DeviceContext

from perf.gpu.stub.launcher import LaunchError, Stub
from perf.gpu.stub.tensors import CudaCalls, CudaOperations, Generator, Memory, as_meta

ELAPSED_MS = 1.0
"""Between any two events."""
_L2_BYTES = 50 * 2**20
Class = TypeVar("Class", bound=type)


def _checked(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(real)

    @functools.wraps(stand_in)
    def call(*args: Any, **kwargs: Any) -> Any:
        signature.bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    return call


def _stands_for(real: type) -> Callable[[Class], Class]:
    """The class may have only public methods that the real one has, and its calls must fit the real signatures."""

    def check_methods(cls: Class) -> Class:
        for name, method in list(vars(cls).items()):
            if name == "__init__":
                setattr(cls, name, _checked(vars(real).get("__init__") or real.__new__, method))
            elif inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _checked(getattr(real, name), method))
        return cls

    return check_methods


@_stands_for(torch.cuda.Stream)
class Stream:
    """Keeps the order of events, as a GPU does: `passed` has those that all later work on the stream must follow."""

    current: ClassVar["Stream"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.passed: set[object] = set()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        self.passed |= event.passed

    def wait_stream(self, stream: "Stream") -> None:
        self.passed |= stream.passed

    def synchronize(self) -> None:
        pass


@_stands_for(torch.cuda.Event)
class Event:
    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing
        self.passed: set[object] = set()
        """The recordings that this one comes after, and itself."""
        self.awaited = False

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or Stream.current
        stream.passed.add(object())
        self.passed = set(stream.passed)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or Stream.current).wait_event(self)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        self.awaited = True

    def elapsed_time(self, end_event: "Event") -> float:
        if not all(event._timed and event.passed for event in (self, end_event)):
            raise LaunchError("Both events must be made with enable_timing=True, and recorded, to have a time between.")
        return ELAPSED_MS


@_stands_for(torch.cuda.CUDAGraph)
class CUDAGraph:
    stub: ClassVar[Stub]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.captured_on: tuple[Stream, Any] | None = None
        """The stream and the memory pool."""

    def replay(self) -> None:
        if self.captured_on is None:
            raise LaunchError("A graph was replayed before it was captured.")
        self.stub.record("graphs", "CUDAGraph")


@contextlib.contextmanager
def pretend_cuda(stub: Stub) -> Iterator[Memory]:
    """Within, torch finds one GPU. Enter `stub.counting` inside this, and not the other way round."""
    __import__("torch._dynamo")  # meta operations import it at their first use, and it must not find a GPU
    memory, default_capture_stream = Memory(stub), Stream()
    Stream.current, CUDAGraph.stub = Stream(), stub

    @contextlib.contextmanager
    def on_stream(stream: Stream | None) -> Iterator[None]:
        with mock.patch.object(Stream, "current", stream or Stream.current):
            yield

    @contextlib.contextmanager
    def capture(cuda_graph: CUDAGraph, pool: Any = None, stream: Stream | None = None, **kwargs: Any) -> Iterator[None]:
        with on_stream(stream or default_capture_stream), stub.capturing():
            yield
            cuda_graph.captured_on = Stream.current, pool

    def set_sync_debug_mode(debug_mode: int | str) -> None:
        memory.may_synchronise = debug_mode not in (2, "error")

    def synchronize(device: Any = None) -> None:
        if stub.is_capturing:
            memory.synchronise("torch.cuda.synchronize")

    major, minor = divmod(stub.capability, 10)
    properties = SimpleNamespace(
        name=stub.card.name,
        major=major,
        minor=minor,
        multi_processor_count=stub.card.processors,
        total_memory=stub.card.memory_bytes,
        L2_cache_size=_L2_BYTES,
    )
    constants = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_properties": properties}
    constants |= dict.fromkeys(("init", "set_device", "empty_cache", "reset_peak_memory_stats"))
    constants |= dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0)
    constants["memory_reserved"] = 2**21  # an engine that reserves nothing is taken to be on the CPU
    functions: dict[str, Callable[..., Any]] = {name: _returning(value) for name, value in constants.items()}
    functions |= {
        "current_stream": lambda device=None: Stream.current,
        "stream": on_stream,
        "graph": capture,
        "graph_pool_handle": lambda: object(),
        "is_current_stream_capturing": lambda: stub.is_capturing,
        "synchronize": synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
    }
    stand_ins: dict[str, Any] = {name: _checked(getattr(torch.cuda, name), each) for name, each in functions.items()}
    default_device = DeviceContext.__init__  # behind `with torch.device("cuda")`
    with (
        mock.patch.multiple(torch.cuda, Stream=Stream, Event=Event, CUDAGraph=CUDAGraph, **stand_ins),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(DeviceContext, "__init__", lambda self, device: default_device(self, as_meta(device))),
        CudaCalls(memory),
        CudaOperations(memory),
    ):
        yield memory


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
