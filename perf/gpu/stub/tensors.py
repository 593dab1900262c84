"""Tensors that claim to be on a GPU, for `torch_cuda.pretend_cuda`. They are meta tensors underneath.

CUDA's rules on devices are enforced: an operation may not mix host and GPU tensors, nor use the other side's generator.

Whatever is read from the GPU is a placeholder, and so is whatever the host computes from one. Placeholders are zeros,
except that small integer tensors remember what torch operations put into them. So code can still loop over the lengths
or indices that it uploaded. The host also skips operations on large tensors, whose results are then placeholders too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from perf.gpu.stub.launcher import META, LaunchError, Stub

CUDA = torch.device("cuda", 0)
_HOST = torch.device("cpu")
_LARGE = 2**19
"""In elements."""
_LARGE_PLACEHOLDER = 2**12
_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_UNINITIALISED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_FROM_DATA = {torch.tensor, torch.as_tensor}
_READS = {Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
_COMPARISONS = {torch.equal, torch.allclose, Tensor.equal, Tensor.allclose}
_DEVICE, _IS_CUDA = (vars(torch._C.TensorBase)[name].__get__ for name in ("device", "is_cuda"))
_Generator = torch.Generator


class Generator(_Generator):
    """A host generator that remembers which device it was asked for."""

    on_gpu: bool

    def __new__(cls, device: Any = "cpu") -> "Generator":
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type != "cpu"
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        pass


class Memory:
    """What is known of tensors beyond their shapes. It is kept by storage, so that views share it."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self.placeholders_read = 0
        """How many times Python has been handed a value that a GPU would have computed."""
        self.may_synchronise = True
        self._integers = WeakIdKeyDictionary()  # from a GPU storage to its values on the host
        self._placeholders = WeakIdKeyDictionary()  # host storages
        self._pinned = WeakIdKeyDictionary()

    def is_placeholder(self, tensor: Tensor) -> bool:
        return tensor.is_meta or tensor.untyped_storage() in self._placeholders

    def mark_placeholder(self, tensor: Tensor) -> None:
        self._placeholders[tensor.untyped_storage()] = True

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def pin(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise LaunchError("Only a host tensor can be pinned.")
        self._pinned[tensor.untyped_storage()] = True
        return tensor

    def values(self, tensor: Tensor) -> Tensor | None:
        """A host view of a small tensor's values, if they are known."""
        if tensor.numel() > _LARGE:
            return None
        if not tensor.is_meta:
            return tensor
        storage = self._integers.get(tensor.untyped_storage())
        if storage is None or tensor.is_floating_point():
            return None
        return _view_like(tensor, storage)

    def remember(self, tensor: Tensor, values: Tensor) -> None:
        """`tensor` is a new one on the GPU."""
        storage = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8).untyped_storage()
        _view_like(tensor, storage).copy_(values)
        self._integers[tensor.untyped_storage()] = storage

    def forget(self, tensor: Tensor) -> None:
        if tensor.is_meta:
            self._integers.pop(tensor.untyped_storage(), None)
        else:
            self.mark_placeholder(tensor)

    def synchronise(self, cause: str) -> None:
        """The host would wait for the GPU here."""
        if self._stub.is_capturing:
            raise LaunchError(f"{cause} waits for the GPU, which is not allowed while a graph is captured.")
        if not self.may_synchronise:
            raise LaunchError(f"{cause} waits for the GPU, and the sync debug mode is `error`.")


class CudaCalls(TorchFunctionMode):
    """Translates between `cuda` and `meta` in Python's calls to torch, and answers reads of values."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        memory, kwargs = self._memory, dict(kwargs or {})
        if func == _DEVICE:
            return CUDA if args[0].is_meta else func(*args)
        if func == _IS_CUDA:
            return args[0].is_meta
        if func in _READS or (func is Tensor.numpy and not args[0].is_meta):
            memory.placeholders_read += memory.is_placeholder(args[0])
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func in _COMPARISONS and any(map(memory.is_placeholder, args[:2])):
            return self._compare(func, *args[:2])
        if func is Tensor.pin_memory:
            return memory.pin(args[0].clone())
        if func is Tensor.is_pinned:
            return memory.is_pinned(args[0])
        if func is Tensor.cuda:
            return args[0].to(META)
        if func is Tensor.to:
            args = (args[0], *map(as_meta, args[1:]))
        if "device" in kwargs:
            kwargs["device"] = as_meta(kwargs["device"])
            if func in _FROM_DATA and kwargs["device"] == META and not isinstance(args[0], Tensor):
                return func(*args, **kwargs | {"device": _HOST}).to(META)  # or torch would not look at the values
        pinned, generator = kwargs.pop("pin_memory", False), kwargs.get("generator")
        result = func(*args, **kwargs)
        if generator is not None and getattr(generator, "on_gpu", False) != result.is_meta:
            raise LaunchError(f"{func.__name__} was given a generator and a tensor on different devices.")
        return memory.pin(result) if pinned else result

    def _compare(self, func: Callable[..., bool], first: Tensor, second: Tensor) -> bool:
        if first.is_meta != second.is_meta:
            raise LaunchError(f"{func.__name__} was given one tensor on the host and one on the GPU.")
        if func.__name__ == "allclose":
            torch.isclose(first, second)  # for its checks of shapes and types
        elif first.shape != second.shape:
            return False
        self._memory.placeholders_read += 1
        return True


class CudaOperations(TorchDispatchMode):
    """Checks each operation's devices, and computes it only if it is small and its values are known."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = memory
        self._meta_results: dict[tuple[Any, str], Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in _UNINITIALISED:
            return func(*args, **kwargs)
        if func.overloadpacket in _COPIES:
            return self._copy(func, args, kwargs)
        if func is _aten._local_scalar_dense.default and args[0].is_meta:  # a read from within torch's C++
            self._memory.placeholders_read += 1
            return self._copy(_aten._to_copy.default, args, {"device": _HOST}).item()
        inputs = _tensors((args, kwargs))
        if kwargs.get("device") == META or any(each.is_meta for each in inputs):
            return self._on_gpu(func, args, kwargs, inputs)
        return self._on_host(func, args, kwargs, inputs)

    def _on_gpu(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        memory = self._memory
        indices = _tensors(args[1]) if func.overloadpacket in _INDEXING and args[0].is_meta else []
        for tensor in inputs:
            if tensor.is_meta or not tensor.dim() or "device" in kwargs:  # as in `zeros_like(host, device="cuda")`
                continue
            if not any(tensor is index for index in indices):
                raise LaunchError(f"{func} was given tensors on both the host and the GPU.")
            memory.synchronise(f"An index on the host, in {func},")

        computed = None
        known = all(not each.is_floating_point() and memory.values(each) is not None for each in inputs)
        shaped_by_values = torch.Tag.dynamic_output_shape in func.tags and (
            not indices or any(index.dtype == torch.bool for index in indices)
        )
        if shaped_by_values and kwargs.get("output_size") is None:
            memory.synchronise(f"{func}, whose shape depends on values,")
            memory.placeholders_read += 1
            computed = func(*_map_tensors(self._values_or_zeros, args), **kwargs)
            result = _map_tensors(lambda each: torch.empty_like(each, device=META), computed)
        else:
            result = self._shapes(func, args, kwargs)
        outputs = _tensors(result)

        if not known or any(each.is_floating_point() or each.numel() > _LARGE for each in outputs):
            for tensor in outputs if func._schema.is_mutable else ():
                memory.forget(tensor)
            return result
        if computed is None:
            host_args, host_kwargs = _map_tensors(memory.values, (args, kwargs))
            computed = func(*host_args, **host_kwargs | ({"device": _HOST} if "device" in kwargs else {}))
        if not func._schema.is_mutable:
            for tensor, values in zip(outputs, _tensors(computed), strict=True):
                memory.remember(tensor, values)
        return result

    def _on_host(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        memory = self._memory
        of_placeholders = any(map(memory.is_placeholder, inputs))
        limit, skipped = _LARGE_PLACEHOLDER if of_placeholders else _LARGE, False
        if "device" in kwargs or any(each.numel() > limit for each in inputs):
            meta_args, meta_kwargs = _map_tensors(_on_meta, (args, kwargs))
            if torch.Tag.data_dependent_output not in func.tags and not _is_masked_read(func, args):
                result = self._shapes(func, meta_args, meta_kwargs | ({"device": META} if "device" in kwargs else {}))
                skipped = any(each.numel() > limit for each in inputs + _tensors(result))
        if not skipped:
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            result = _map_tensors(_host_zeros, result)
        if skipped or of_placeholders:
            for tensor in _tensors(result):
                memory.mark_placeholder(tensor)
        return result

    def _copy(self, func: Any, args: Any, kwargs: Any) -> Any:
        memory = self._memory
        if func.overloadpacket is _aten.copy_:
            target, source, non_blocking = args[0], args[1], args[2:] == (True,)
            if target.is_meta == source.is_meta:
                return (self._on_gpu if target.is_meta else self._on_host)(func, args, kwargs, [target, source])
            _on_meta(target).copy_(_on_meta(source))  # for its check of the shapes
        else:
            source, non_blocking = args[0], kwargs.get("non_blocking", False)
            if (kwargs.get("device", source.device) == META) == source.is_meta:
                return (self._on_gpu if source.is_meta else self._on_host)(func, args, kwargs, [source])
            target = func(_on_meta(source), **kwargs | {"device": META})
            target = _host_zeros(target) if source.is_meta else target

        if not (non_blocking and memory.is_pinned(target if source.is_meta else source)):
            memory.synchronise("A blocking or pageable copy between the host and the GPU")
        values = memory.values(source)
        if not target.is_meta:
            memory.mark_placeholder(target)
            if target.numel() <= _LARGE:
                target.copy_(torch.zeros(()) if values is None else values)
        elif values is None or target.is_floating_point() or target.numel() > _LARGE:
            memory.forget(target)
        elif (held := memory.values(target)) is not None:
            held.copy_(values)
        elif target.untyped_storage().nbytes() == target.nbytes:
            memory.remember(target, values)
        return target

    def _shapes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation on the meta device. torch does that in Python, so each distinct call is made only once."""
        if any(argument.is_out for argument in func._schema.arguments):  # it may be resized
            return func(*args, **kwargs)
        key = func, repr(_map_tensors(_layout, (args, kwargs | {"generator": None})))
        if key not in self._meta_results:
            self._meta_results[key] = _map_tensors(_on_meta, func(*args, **kwargs))
        return args[0] if func._schema.is_mutable else _map_tensors(_on_meta, self._meta_results[key])

    def _values_or_zeros(self, tensor: Tensor) -> Tensor:
        values = self._memory.values(tensor)
        return _host_zeros(tensor) if values is None else values


def as_meta(device: Any) -> Any:
    """Other devices, and arguments that are no devices, come back as they are."""
    if isinstance(device, str | torch.device) and str(device).startswith(("cuda", "meta")):
        return META
    return device


def _tensors(tree: Any) -> list[Tensor]:
    """Those among an operation's arguments or results. torch's pytree functions take longer than most operations."""
    if isinstance(tree, tuple | list | dict):
        return [tensor for each in (tree.values() if isinstance(tree, dict) else tree) for tensor in _tensors(each)]
    return [tree] if isinstance(tree, Tensor) else []


def _map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _map_tensors(function, each) for name, each in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(_map_tensors(function, each) for each in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_meta


def _is_masked_read(func: Any, args: Any) -> bool:
    """Whether the result's shape depends on values, so that the meta device cannot work it out."""
    if func.overloadpacket is _aten.index:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in func.tags


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _view_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _host_zeros(like: Tensor) -> Tensor:
    """NumPy's zeros become resident only when they are written."""
    like = torch.empty_like(like, device=META)
    return _view_like(like, torch.from_numpy(np.zeros(like.nbytes, np.uint8)).untyped_storage())
