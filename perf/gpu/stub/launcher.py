"""Triton's real launcher with no GPU behind it, to run the CUDA path's host code on any machine.

Tensors live on torch's meta device, so they have shapes, strides and offsets but no values. Triton binds each launch's
arguments and chooses its variant as it would in service. The stub then checks and records the launch, and runs nothing.

    stub = install(capability=90)  # once, in a process without TRITON_INTERPRET
    engine = stub.load(config).start()
    with stub.counting() as launches:
        engine.step()
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import normalize_config
from steadylm.config.settings import Settings
from steadylm.engine import builder
from steadylm.engine.devices import gpu_dtype
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.models.architectures import load_model
from steadylm.models.loader import WeightLoader
from steadylm.runner.device import Device, Download

META = torch.device("meta")
Result = TypeVar("Result")


class CardSpec(NamedTuple):
    name: str
    processors: int
    shared_bytes: int
    """Shared memory that one program may use."""
    memory_bytes: int


CARDS = {
    80: CardSpec("NVIDIA A100-SXM4-80GB", 108, 163 * 1024, 80 * 10**9),
    90: CardSpec("NVIDIA H100 80GB HBM3", 132, 227 * 1024, 80 * 10**9),
    100: CardSpec("NVIDIA B200", 148, 227 * 1024, 180 * 10**9),
}
"""By compute capability."""

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_MAX_THREADS = 1024
_WARP_SIZE = 32
_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy}
_LAUNCH_NOTHING = {
    *(_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided),
    *(_aten._unsafe_view, _aten.resize_, _aten.set_),
}


class LaunchError(Exception):
    """The work would fail on a GPU, or would read the wrong memory there."""


@dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel, which Triton compiles at its first launch."""

    name: str
    signature: dict[str, Any]
    """Each parameter's Triton type."""
    constants: dict[str, Any]
    """The value of each parameter that is compiled in."""
    options: Any
    """Triton's `CUDAOptions`, such as `num_warps` and `num_stages`."""
    kernel: Any
    """Triton's `CompiledKernel`, or None if the stub does not compile."""


@dataclass
class Launches:
    """What some work queued on the GPU, by kind and by name. A graph's contents are not counted when it is replayed."""

    graphs: Counter[str] = field(default_factory=Counter)
    triton: Counter[str] = field(default_factory=Counter)
    torch: Counter[str] = field(default_factory=Counter)
    """Each operation counts once, although a few, such as a sort, launch several kernels."""
    uploads: Counter[str] = field(default_factory=Counter)
    downloads: Counter[str] = field(default_factory=Counter)

    def totals(self) -> dict[str, int]:
        return {kind: names.total() for kind, names in vars(self).items()}

    @property
    def total(self) -> int:
        return sum(self.totals().values())


class Stub:
    """The pretended GPU. `install` makes it."""

    def __init__(self, capability: int, compiles: bool) -> None:
        self.capability, self.compiles, self.card = capability, compiles, CARDS[capability]
        self.free_bytes = self.card.memory_bytes * 3 // 4
        """What the engine is told is free for its KV cache."""
        self.variants: list[Variant] = []
        """In the order in which they were first launched."""
        self.launched: Counter[str] = Counter()
        """Every Triton launch so far, by kernel, including those that were captured."""
        self.graphs: list[Launches] = []
        """The contents of each graph that was captured."""
        self.device = StubDevice(self)
        self._counts: list[Launches] = []
        self.is_capturing = False

    def kernels(self, dtype: torch.dtype = torch.bfloat16, **options: Any) -> CudaKernels:
        return CudaKernels(META, dtype, KernelOptions(**options))

    def load(
        self, config: dict[str, Any], draft_config: dict[str, Any] | None = None, **given: Any
    ) -> builder.EngineBuilder:
        """A model of the shape in `config` (a config.json), with the settings `given` and weights without values."""
        settings = Settings(device="cuda", **given)
        checkpoint = Checkpoint(Path(), normalize_config(config))
        kernels = CudaKernels(META, gpu_dtype(checkpoint, settings), KernelOptions.of(settings))
        load_mtp = settings.speculative_decoding_type == "MTP"
        model = load_model(checkpoint, kernels, MetaWeights(), settings.max_seq_len, load_mtp=load_mtp)
        draft_model = None
        if draft_config:
            draft_model = load_model(Checkpoint(Path(), normalize_config(draft_config)), kernels, MetaWeights())
        return builder.EngineBuilder(model, kernels, settings, draft_model)

    @contextlib.contextmanager
    def counting(self) -> Iterator[Launches]:
        """Count the launches within. This slows every torch operation, so measure host time outside it."""
        launches, outermost = Launches(), not self._counts
        self._counts.append(launches)
        try:
            with _TorchLaunches(self) if outermost else contextlib.nullcontext():
                yield launches
        finally:
            self._counts.pop()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Launches]:
        """Launches within go into a graph. As on a GPU, copies to or from the host and compiling are refused."""
        if self.is_capturing:
            raise LaunchError("A graph cannot be captured while another one is.")
        with self.counting() as contents:
            self.is_capturing = True
            try:
                yield contents
            finally:
                self.is_capturing = False
        self.graphs.append(contents)

    def record(self, kind: str, name: str) -> None:
        """`kind` is a field of `Launches`."""
        if self.is_capturing and kind not in ("triton", "torch"):
            raise LaunchError(f"A graph may hold only kernels, but {name} ({kind}) ran while one was captured.")
        for launches in self._counts[-1:] if self.is_capturing else self._counts:
            getattr(launches, kind)[name] += 1

    def _add_variant(self, variant: Variant) -> None:
        if self.is_capturing:
            raise LaunchError(f"{variant.name} was compiled while a graph was captured; launch it once before.")
        if variant.options.num_warps * _WARP_SIZE > _MAX_THREADS:
            raise LaunchError(f"{variant.name} asks for {variant.options.num_warps} warps, and 32 is the limit.")
        self.variants.append(variant)


class StubDevice(Device):
    """Stands in for `CudaDevice`. Uploads go to the meta device, and downloads give placeholders."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self.placeholder: int | Callable[[Tensor], Tensor] = 7
        """The value of every downloaded element, or a function from the meta tensor to its values on the host."""

    def upload(self, values: NDArray[Any]) -> Tensor:
        self._stub.record("uploads", "upload")
        host = super().upload(values)
        return torch.empty(host.shape, dtype=host.dtype, device=META)

    def upload_into(self, target: Tensor, values: NDArray[Any]) -> None:
        self._stub.record("uploads", "upload_into")
        host = super().upload(values)
        if not target.is_meta or target.shape != host.shape:
            raise LaunchError(f"Values of shape {values.shape} were uploaded into {target.shape} on {target.device}.")

    def download(self, tensor: Tensor) -> Download:
        self._stub.record("downloads", "download")
        if callable(self.placeholder):
            return super().download(self.placeholder(tensor))
        return super().download(torch.full(tensor.shape, self.placeholder, dtype=tensor.dtype))

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """Runs the function twice, as `CudaDevice` does. A replay runs none of it."""
        run()
        with self._stub.capturing():
            result = run()
        function = run.func if isinstance(run, functools.partial) else run
        name = getattr(function, "__name__", type(function).__name__)

        def replay() -> Result:
            self._stub.record("graphs", name)
            return result

        return replay


class MetaWeights(WeightLoader):
    """Has every tensor that an architecture asks for, in bfloat16 and without values."""

    def __init__(self) -> None:
        super().__init__({})

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


def install(capability: int = 90, compiles: bool = False) -> Stub:
    """Put a stub behind Triton and behind the engine's start-up, for the rest of this process.

    With `compiles`, each variant is really compiled for that capability, which takes seconds unless it is cached.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("The stub needs Triton's real launcher; run it in a process without TRITON_INTERPRET.")
    if isinstance(triton.runtime.driver._active, _Driver):
        raise RuntimeError("Triton keeps its variants for the life of a process, so the stub is installed only once.")
    stub = Stub(capability, compiles)
    triton.runtime.driver.set_active(_Driver(stub))
    _record_variants(stub)
    _stand_in_at_start_up(stub)
    return stub


class _Driver:
    """What Triton asks of its CUDA driver."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        properties = {"multiprocessor_count": stub.card.processors, "max_shared_mem": stub.card.shared_bytes}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *arguments: ("module", "function", 0, 0, _MAX_THREADS),  # registers and spills are 0
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._stub.capability, _WARP_SIZE)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> "_Launcher":
        return _Launcher(self._stub, source.fn)


class _Launcher:
    """Takes the place of the C function that hands one variant's launches to CUDA."""

    _HANDLES = 6
    """The stream, the function, two of metadata and two hooks come between the grid and the kernel's arguments."""

    def __init__(self, stub: Stub, function: Any) -> None:
        self._stub, self._name, self._parameters = stub, function.__name__, function.arg_names

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        grid, arguments = (x, y, z), rest[self._HANDLES :]
        if not all(0 <= operator.index(size) <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise LaunchError(f"{self._name} has the grid {grid}, and CUDA's limits are {_GRID_LIMITS}.")
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            for value in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(value, Tensor):
                    self._check(parameter, value, arguments)
        if x * y * z:  # Triton skips an empty grid
            self._stub.launched[self._name] += 1
            self._stub.record("triton", self._name)

    def _check(self, parameter: str, tensor: Tensor, arguments: Sequence[Any]) -> None:
        """A kernel gets only a pointer. So each stride that the shape does not imply must be among its arguments."""
        if not tensor.is_meta:
            raise LaunchError(f"{self._name} was given a tensor on {tensor.device} as `{parameter}`.")
        if tensor.is_contiguous():
            return
        named = zip(self._parameters, arguments, strict=True)
        told = tree_leaves([argument for name, argument in named if "stride" in name.lower()])
        implied = 1
        for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
            if size == 1:
                continue
            if stride != implied and stride not in told:
                raise LaunchError(
                    f"{self._name} was given `{parameter}` of shape {tuple(tensor.shape)} and strides"
                    f" {tensor.stride()}, but no parameter with `stride` in its name is {stride}."
                )
            implied = stride * size


class _Uncompiled:
    """The part of Triton's `CompiledKernel` that a launch uses."""

    function = packed_metadata = None

    def __init__(self, launcher: _Launcher) -> None:
        self.run = launcher

    def launch_metadata(self, *arguments: Any) -> None:
        return None


def _record_variants(stub: Stub) -> None:
    do_compile = triton.JITFunction._do_compile

    def record(
        function: Any, key: str, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> Any:
        constants = {".".join([function.arg_names[at[0]], *map(str, at[1:])]): each for at, each in constexprs.items()}
        compiled = None
        if stub.compiles:
            compiled = do_compile(function, key, signature, device, constexprs, options, attrs, warmup)
        stub._add_variant(Variant(function.__name__, signature, constants, options, compiled))
        return function.device_caches[device][0].setdefault(key, _Uncompiled(_Launcher(stub, function)))

    triton.JITFunction._do_compile = record


def _stand_in_at_start_up(stub: Stub) -> None:
    """Gives `EngineBuilder` the stub's device, and `CudaPlatform` the stub's memory and name."""
    vars(builder)["open_device"] = lambda device, *rest: stub.device
    vars(torch.cuda).update(
        mem_get_info=lambda device=None: (stub.free_bytes, stub.card.memory_bytes),
        get_device_name=lambda device=None: stub.card.name,
        get_device_capability=lambda device=None: divmod(stub.capability, 10),
    )


class _TorchLaunches(TorchDispatchMode):
    """Tells the stub of each torch operation that would launch a kernel or a copy."""

    def __init__(self, stub: Stub) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stub = stub

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in _LAUNCH_NOTHING:
            return result
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        outputs = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if not any(each.is_meta for each in inputs + outputs) or not any(each.numel() for each in outputs):
            return result
        name, copies = func.overloadpacket.__name__, func.overloadpacket in _COPIES
        if not all(each.is_meta for each in outputs):
            self._stub.record("downloads", name)
        elif any(not each.is_meta and (each.dim() or copies) for each in inputs):  # a scalar travels as an argument
            self._stub.record("uploads", name)
        else:
            self._stub.record("torch", name)
        return result
