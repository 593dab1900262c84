"""`Platform`: what the engine needs to know about the hardware and about the kernels that run on it.

Every `Kernels` object has one, as `kernels.platform`. The subclass holds the facts of the hardware: its memory and its
default limits. The fields hold the facts of the kernels. The two vary independently, because the reference kernels also
run on a GPU, and the Triton kernels also run on a CPU, in Triton's interpreter.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from steadylm.config.settings import Settings
from steadylm.kernels.cuda.tile_table import TileTable, load_table
from steadylm.system.host import available_memory_bytes


@dataclass(frozen=True)
class Platform(ABC):
    device: torch.device
    batch_invariant: bool = False
    """Whether a token's result has the same bits whatever else is in the batch."""
    supports_cuda_graphs: bool = False
    """Whether each kernel call only queues launches that depend on shapes alone, so that a step can be captured."""
    overlap_by_default: bool = False
    """Whether the scheduler plans the next step while this one runs, unless `disable_overlap_scheduler` is set."""
    profiles_memory: bool = False
    """Whether the KV cache is sized by running the largest steps and measuring the memory that is left."""
    avoids_host_sync: bool = False
    """Whether a decode step must pad to fixed shapes instead of reading a tensor's values on the host."""
    weight_itemsize: float | None = None
    """The bytes that an unquantized weight takes once it is packed. None if it keeps the checkpoint's dtype."""
    embedding_itemsize: float | None = None
    """The same for `Kernels.pack_embedding`, and for a matrix with an odd number of inputs."""
    exact_itemsize: float | None = None
    """The same for a matrix that is packed as `exact`."""
    tile_table: TileTable | None = None
    """The tuned tiles for this GPU. None if the kernels have no tiles to tune."""
    fingerprint_parts: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    """The hardware and software that the kernels' bits depend on, by name. The CPU's own kernels depend on none."""

    is_gpu: ClassVar[bool]
    """A GPU has its own memory. On a CPU, all ranks and engines share the host's memory and cores."""
    default_max_num_tokens: ClassVar[int]
    default_kv_cache_fraction: ClassVar[float]
    """The default of `kv_cache_free_gpu_memory_fraction`."""
    default_speculative_max_concurrency: ClassVar[int]

    @abstractmethod
    def device_name(self) -> str: ...

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that are free for weights and the KV cache."""

    @abstractmethod
    def reserved_gpu_memory(self) -> int:
        """The bytes of GPU memory that torch's allocator holds in this process."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Returns the memory that torch's allocator has cached to the driver."""


class CpuPlatform(Platform):
    is_gpu = False
    default_max_num_tokens = 512
    default_kv_cache_fraction = 0.5  # the rest of the machine needs memory too
    default_speculative_max_concurrency = 4

    def device_name(self) -> str:
        return "CPU"

    def free_memory(self) -> int:
        return available_memory_bytes()

    def reserved_gpu_memory(self) -> int:
        return 0

    def empty_cache(self) -> None:
        pass


class CudaPlatform(Platform):
    is_gpu = True
    default_max_num_tokens = 8192
    default_kv_cache_fraction = 0.9
    default_speculative_max_concurrency = 32

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def reserved_gpu_memory(self) -> int:
        return torch.cuda.memory_reserved()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


def platform_class(device: torch.device) -> type[Platform]:
    """The meta device counts as a GPU, because it stands in for one where the GPU code runs without hardware."""
    return CpuPlatform if device.type == "cpu" else CudaPlatform


@dataclass(frozen=True)
class KernelOptions:
    """The settings that choose among the Triton kernels' paths. `config/settings.py` describes each."""

    deterministic: bool = Settings.deterministic
    enable_fp8_matmul: bool = Settings.enable_fp8_matmul
    enable_split_k: bool = Settings.enable_split_k
    enable_split_kv_spans: bool = Settings.enable_split_kv_spans
    enable_mla_decompression: bool = Settings.enable_mla_decompression
    enable_attention_plan_reuse: bool = Settings.enable_attention_plan_reuse
    tile_table: str = Settings.tile_table
    quantization: str = Settings.quantization

    @classmethod
    def of(cls, settings: Settings) -> "KernelOptions":
        return cls(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(cls)})


class GpuInfo(NamedTuple):
    """What the Triton kernels choose their tiles from."""

    processors: int
    """The number of streaming multiprocessors (SMs)."""
    shared_bytes: int
    """The shared memory that one program may use."""
    capability: int
    """90 stands for compute capability 9.0."""
    tiles: TileTable
    name: str = ""
    """The driver's name for the GPU. A tile table file lists each GPU's entries under this name."""

    @property
    def converts_fp8(self) -> bool:
        """Whether the GPU has FP8 conversion instructions and FP8 tensor cores."""
        return self.capability >= 89

    @classmethod
    def of(cls, device: torch.device, tile_table: str = "none") -> "GpuInfo":
        """Asks the driver about `device`, and loads its tiles. `tile_table` is the setting of that name."""
        import triton

        from steadylm.kernels.cuda.language import INTERPRETED

        if INTERPRETED:  # an H100's figures, so that the interpreter runs the tiles that a real GPU would
            return cls(132, 227 * 1024, 90, load_table(tile_table, "interpreter"), "interpreter")
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(device.index or driver.get_current_device())
        capability = driver.get_current_target().arch
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"sm_{capability}"
        tiles = load_table(tile_table, name)
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"], capability, tiles, name)
