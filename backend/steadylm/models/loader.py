"""Loads a checkpoint's tensors, one at a time, as the layers ask for them.

Every model is built twice. A `DryRun` first builds it on the meta device from the safetensors headers alone. That finds
missing, misshapen and unused tensors at once, and measures the weights. `DryRun.load` then builds it for real.
"""

import mmap
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import translate
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from steadylm.checkpoint.checkpoint import FLOAT_DTYPES, Checkpoint, TensorInfo, read_headers
from steadylm.checkpoint.quantization import QuantConfig
from steadylm.kernels.interface import Kernels, PackedMatrix
from steadylm.kernels.platform import Platform
from steadylm.kernels.reference import ReferenceKernels
from steadylm.kernels.weights import Weight
from steadylm.models.quantization import IGNORED_TENSORS, has_matrix, read_quantized
from steadylm.models.quantization.reader import Shape
from steadylm.models.quantization.stacked import Stack, read_stacked
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.host import release_freed_memory
from steadylm.system.progress import ProgressBar

NAME_ONLY = TensorInfo(Path(), "", (), 0, 0)
"""Stands for a tensor that is known only from an index. A dry run assumes that it is what the model asks for."""

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float, "F8_E4M3": torch.uint8, "U8": torch.uint8}
_DTYPES |= {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_MIN_MAPPED_BYTES = 2**18
_MIN_TRIM_BYTES = 2**20
_MAX_OPEN_FILES = 8
_MAX_NAMES_SHOWN = 3
Built = TypeVar("Built")
_Role = Literal["matrix", "embedding", "exact"]
"""What an unquantized matrix is packed as. The kernels may keep each at a different precision."""


class WeightLoader:
    """Maps each large tensor only while it is in use. So no weight is held twice, and a rank reads only its shard."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        quant_config: QuantConfig | None = None,
        on_read: Callable[[int], None] = lambda size_bytes: None,
    ) -> None:
        """`on_read` is called the first time that each tensor is read."""
        self._tensors, self._quant_config, self._on_read = tensors, quant_config, on_read
        self._read_names: set[str] = set()
        self._skip_patterns = set(IGNORED_TENSORS if quant_config else ())
        self._open = lru_cache(_MAX_OPEN_FILES)(_File)

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint) -> "WeightLoader":
        return WeightLoader(read_headers(checkpoint.weight_files()), checkpoint.quant_config)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> Shape:
        return self._tensors[name].shape

    def skip(self, *patterns: str) -> None:
        """Allows the tensors that match these globs to stay unread. They can still be read."""
        self._skip_patterns.update(patterns)

    def unread(self) -> dict[str, str | None]:
        """Maps each unread tensor to the `skip` pattern that allows that, or to None."""
        patterns = sorted(self._skip_patterns)
        any_pattern = re.compile("|".join(f"({translate(pattern)})" for pattern in patterns))
        matches = {name: any_pattern.match(name) for name in sorted(self._tensors.keys() - self._read_names)}
        return {name: patterns[hit.lastindex - 1] if hit and hit.lastindex else None for name, hit in matches.items()}

    def read_matrix(self, name: str, out_features: int, in_features: int) -> Weight:
        """Reads the weight of the linear module `name`, which may be quantized."""
        if self._quant_config and (weight := read_quantized(self, name, out_features, in_features, self._quant_config)):
            return weight
        return self.read(f"{name}.weight", out_features, in_features)

    def read_stacked(self, stack: Stack, index: int) -> Weight:
        """Reads one expert's matrix, which may be quantized, from a tensor that holds all experts."""
        return read_stacked(self, stack, index, self._quant_config)

    def read(self, name: str, *shape: int) -> Tensor:
        return self.read_as(name, FLOAT_DTYPES, [shape])

    def read_as(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> Tensor:
        """Reads a tensor that may have any of these dtypes and shapes, the usual first. FP8 is returned as uint8."""
        info = self._find(name, dtypes, shapes)
        if info.dtype not in dtypes:
            hint = "" if self._quant_config or info.dtype in FLOAT_DTYPES else ", as no quantization is declared"
            raise SetupError(f"The tensor {name} is {short_repr(info.dtype)}, but must be {' or '.join(dtypes)}{hint}.")
        if info.shape not in shapes:
            raise SetupError(f"The tensor {name} is {list(info.shape)}, but config.json makes it {list(shapes[0])}.")
        if name not in self._read_names:
            self._read_names.add(name)
            self._on_read(info.size_bytes)
        return self._load(info)

    def _find(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> TensorInfo:
        if name in self._tensors:
            return self._tensors[name]
        module, _, parameter = name.rpartition(".")
        if parameter == "weight" and has_matrix(self, module):
            raise SetupError(
                f"The checkpoint has {module} only in a quantized form; embeddings and GPT-2 must be unquantized, and"
                " any other matrix needs its scheme in config.json's quantization_config."
            )
        raise SetupError(f"The checkpoint lacks the tensor {name}.")

    def _load(self, info: TensorInfo) -> Tensor:
        dtype = _DTYPES[info.dtype]
        can_map = info.size_bytes >= _MIN_MAPPED_BYTES and info.offset % dtype.itemsize == 0
        try:
            file = self._open(info.path)
            data = file.map(info.offset, info.size_bytes) if can_map else file.copy(info.offset, info.size_bytes)
        except (OSError, ValueError) as error:
            raise SetupError(f"{info.path} could not be read to its end: {error}.") from None
        return data.view(dtype).view(info.shape)


class _File:
    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)

    def map(self, offset: int, size: int) -> Tensor:
        in_page = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._fd, in_page + size, access=mmap.ACCESS_COPY, offset=offset - in_page)
        return torch.frombuffer(pages, dtype=torch.uint8, offset=in_page)

    def copy(self, offset: int, size: int) -> Tensor:
        data, done = torch.empty(size, dtype=torch.uint8, device="cpu"), 0
        while done < size:  # Linux reads less than 2 GB in one call
            if not (count := os.preadv(self._fd, [data.numpy()[done:].data], offset + done)):
                raise ValueError("it has shrunk")
            done += count
        return data


class DryRun(Generic[Built]):
    def __init__(
        self,
        build: Callable[[Kernels, WeightLoader], Built],
        tensors: Mapping[str, TensorInfo] | None,
        quant_config: QuantConfig | None,
    ) -> None:
        """`build` must make everything that uses the checkpoint. Without `tensors`, it gets whatever it asks for."""
        sizes: list[int] = []
        kernels = _CountingKernels()
        weights = _ConfigOnlyLoader({}) if tensors is None else _MetaLoader(tensors, quant_config, sizes.append)
        with _FastMetaOps():
            self.built = build(kernels, weights)
            """What `build` has made on the meta device."""
        unread = weights.unread()
        _refuse_unused([name for name, pattern in unread.items() if not pattern])
        self._build, self._tensors, self._quant_config = build, tensors or {}, quant_config
        self._read_bytes = sum(sizes)
        self._plain_counts, self._quantized_bytes = kernels.plain_counts, kernels.quantized_bytes
        self.weight_counts = kernels.weight_counts
        """The number of matrix elements, by dtype or by the name of their quantized format."""
        self.skipped = {name: pattern for name, pattern in unread.items() if pattern}

    def held_bytes(self, platform: Platform) -> int:
        """Returns the memory that the matrices take once the platform's kernels have packed them."""
        itemsizes = {
            "matrix": platform.weight_itemsize,
            "embedding": platform.embedding_itemsize,
            "exact": platform.exact_itemsize,
        }
        plain = sum(count * (itemsizes[role] or dtype.itemsize) for (role, dtype), count in self._plain_counts.items())
        return round(plain) + self._quantized_bytes

    def load(self, kernels: Kernels, label: str, show: Callable[[str], None]) -> Built:
        bar = ProgressBar(label, self._read_bytes, show)

        def on_read(size_bytes: int) -> None:
            bar.advance(size_bytes)
            if size_bytes >= _MIN_TRIM_BYTES:  # or the copies made in fusing and packing would pile up in the heap
                release_freed_memory()

        return self._build(kernels, WeightLoader(self._tensors, self._quant_config, on_read))


def _refuse_unused(names: list[str]) -> None:
    """A tensor that is neither read nor skipped would have affected the model's answers."""
    if names:
        shown = ", ".join(short_repr(name, 200) for name in names[:_MAX_NAMES_SHOWN])
        more = f" and {len(names) - _MAX_NAMES_SHOWN:,} more" if len(names) > _MAX_NAMES_SHOWN else ""
        raise SetupError(
            f"The checkpoint holds {shown}{more}, for which the architecture in its config.json has no use;"
            " check that the files belong together."
        )


class _MetaLoader(WeightLoader):
    def _find(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> TensorInfo:
        info = super()._find(name, dtypes, shapes)
        return _as_requested(dtypes, shapes) if info is NAME_ONLY else info

    def _load(self, info: TensorInfo) -> Tensor:
        return torch.empty(info.shape, dtype=_DTYPES[info.dtype], device="meta")


class _ConfigOnlyLoader(_MetaLoader):
    def _find(self, name: str, dtypes: Collection[str], shapes: list[Shape]) -> TensorInfo:
        return _as_requested(dtypes, shapes)


def _as_requested(dtypes: Collection[str], shapes: list[Shape]) -> TensorInfo:
    return NAME_ONLY._replace(dtype=next(iter(dtypes)), shape=shapes[0])


class _CountingKernels(ReferenceKernels):
    """Counts the weights that it is asked to pack."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"))
        self.weight_counts: Counter[torch.dtype | str] = Counter()
        self.plain_counts: Counter[tuple[_Role, torch.dtype]] = Counter()
        self.quantized_bytes = 0

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        """A matrix that does not fit int4 takes as many bits as an embedding does."""
        if exact:
            return self._count(weight, "exact")
        return self._count(weight, "embedding" if weight.shape[1] % 2 else "matrix")

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        return self._count(weight, "embedding")

    def _count(self, weight: Weight, role: _Role) -> PackedMatrix:
        rows, columns = weight.shape
        if isinstance(weight, Tensor):
            self.weight_counts[weight.dtype] += rows * columns
            self.plain_counts[role, weight.dtype] += rows * columns
            return PackedMatrix(weight, rows, columns)
        self.weight_counts[weight.format.name] += rows * columns
        self.quantized_bytes += sum(tensor.nbytes for tensor in weight.tensors)
        return PackedMatrix(weight.codes, rows, columns)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        kinds = set()
        for each in weights:
            matrix = self.pack(each, exact)
            kinds.add(_describe_storage(each))
        if len(kinds) > 1:
            raise SetupError(f"The experts of a layer must be stored alike, and not as {' and '.join(sorted(kinds))}.")
        return matrix

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        pass


def _describe_storage(weight: Weight) -> str:
    if isinstance(weight, Tensor):
        return str(weight.dtype)
    scales = " with float16 scales" if weight.group_scales.dtype == torch.float16 else ""
    return f"{weight.format.name} by {weight.group_size}{scales}"


def _meta_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    return torch.empty(shape, device="meta", dtype=reduce(torch.promote_types, (tensor.dtype for tensor in tensors)))


def _meta_elementwise(first: Tensor, second: Tensor | float = 1.0) -> Tensor:
    shape = torch.broadcast_tensors(first, second)[0].shape if isinstance(second, Tensor) else first.shape
    return torch.empty(shape, device="meta", dtype=torch.result_type(first, second))


_META_OPS: dict[Any, Callable[..., Tensor]] = {
    torch.cat: _meta_cat,
    Tensor.contiguous: lambda tensor: torch.empty(tensor.shape, device="meta", dtype=tensor.dtype),
    **dict.fromkeys((Tensor.add, Tensor.mul, Tensor.reciprocal), _meta_elementwise),
}


class _FastMetaOps(TorchFunctionMode):
    """Computes the result shapes of the few operations that layers apply to their weights.

    torch's own meta kernels for these import its compiler, which would cost every start two seconds and every engine
    200 MB. Any other operation still works, at that price.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _META_OPS and args and set(kwargs or ()) <= {"dim"}:
            first = args[0] if isinstance(args[0], Tensor) else args[0][0]
            func = _META_OPS[func] if first.is_meta else func
        return func(*args, **(kwargs or {}))
