"""CUDA graph capture, imitated on a CPU, so that a mistake in a captured step shows without a GPU.

A capture records each torch operation and each launch of an interpreted Triton kernel, with its arguments. A replay
runs those again on the same memory, and none of the Python between them. As on a GPU:

- a Python number or a branch is frozen at what it was during the capture;
- reading a tensor's value on the host, or copying one from the host, fails the capture;
- the graph does not keep its inputs alive. Here a replay then fails, where a GPU would read freed memory.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

Result = TypeVar("Result")


class CaptureError(RuntimeError):
    """The captured function did something that a CUDA graph cannot hold."""


class _Operand:
    """A tensor as a graph knows it: by its memory and its layout during the capture."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self) -> Tensor:
        if (storage := self._storage()) is None:
            raise CaptureError(f"A graph reads a {self._dtype} tensor of {self._layout[1]} that has been freed.")
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout)


class _Node(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: list[Tensor]

    def run(self) -> None:
        args, kwargs = tree_map_only(_Operand, _Operand.tensor, self.arguments)
        for output, value in zip(self.outputs, _tensors(self.function(*args, **kwargs)), strict=True):
            output.copy_(value)


class GraphRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[_Node] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _involves_the_host(func, args):
            raise _host_transfer_error(str(func))
        result = func(*args, **kwargs)
        if func.namespace == "c10d":
            self.add(partial(_run_collective, func), args, kwargs)
        elif not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.add(func, args, kwargs, result)
        return result

    def add(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any = None) -> None:
        """Record one call. A replay copies what the call returns into the tensors of `result`."""
        with _disable_current_modes():
            outputs = [tensor.detach() for tensor in _tensors(result)]
        self.nodes.append(_Node(function, tree_map_only(Tensor, _Operand, (args, kwargs)), outputs))


class _RefuseHostReads(TorchFunctionMode):
    """`tolist` reads a CPU tensor's memory without going through the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist:
            raise _host_transfer_error(func.__name__)
        return func(*args, **kwargs or {})


class CpuGraph(Generic[Result]):
    def __init__(self, run: Callable[[], Result]) -> None:
        with GraphRecorder() as recorder, _RefuseHostReads(), _recording_triton_launches(recorder):
            self._result = run()
        self._nodes = recorder.nodes

    def replay(self) -> Result:
        for node in self._nodes:
            node.run()
        return self._result


@contextlib.contextmanager
def _recording_triton_launches(recorder: GraphRecorder) -> Iterator[None]:
    """The kernels do not run during the capture, as they would not on a GPU. The interpreter has no hook for this."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None:
        yield
        return
    launch = interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.run = lambda kernel, *args, **kwargs: recorder.add(launch, (kernel, *args), kwargs)
    try:
        yield
    finally:
        interpreter.InterpretedFunction.run = launch


def _host_transfer_error(name: str) -> CaptureError:
    return CaptureError(f"{name} moves values between the host and the device, so it cannot be captured.")


def _involves_the_host(operation: Any, args: Any) -> bool:
    aten = torch.ops.aten
    if operation in (aten.index.Tensor, aten.index_put_.default):  # a mask's size is known only from its values
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return operation is aten.lift_fresh.default or not needs_values.isdisjoint(operation.tags)


def _run_collective(operation: Any, *args: Any, **kwargs: Any) -> None:
    *_, work = operation(*args, **kwargs)
    work.wait()


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
