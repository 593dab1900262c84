"""Turns a failed allocation at start-up into an error that names the cause and the setting to lower.

Only torch's caching allocator raises `torch.OutOfMemoryError`. cuBLAS, NCCL, the Triton compiler's launcher and CUDA's
own calls (a context, pinned memory, a graph) raise some `RuntimeError`, so they are recognized by their text.
"""

import contextlib
import errno
import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch

from steadylm.system.errors import SetupError

_MAX_QUOTED_CHARS = 200


class Stage(Enum):
    """A part of start-up, with the settings that decide how much memory it needs."""

    JOINING_RANKS = "connecting the ranks", "lower tp_size"
    WEIGHTS = "loading the weights", "lower max_loras if adapters are served, raise tp_size, choose a smaller model"
    WARM_UP = (
        "warming up with the largest step and its CUDA graphs",
        "lower max_num_tokens, max_batch_size or cuda_graph_max_num_tokens",
    )
    KV_POOL = (
        "allocating the KV cache and the buffers and CUDA graphs beside it",
        "lower kv_cache_config.free_gpu_memory_fraction or kv_cache_config.max_tokens",
    )
    HOST_CACHE = "allocating the host KV cache", "lower kv_cache_config.host_cache_size"

    def __init__(self, activity: str, remedy: str) -> None:
        self.activity, self.remedy = activity, remedy


class AllocationError(SetupError):
    """Start-up could not get the memory that it needs."""


class _Symptom(NamedTuple):
    pattern: str
    """A regular expression for the text of a `RuntimeError`."""
    cause: str
    remedy: str = ""
    """Replaces the stage's, where no setting helps."""


_GPU_MEMORY = "The GPU ran out of memory"
_HOST_MEMORY = "The host ran out of memory"
_PINNING = _Symptom(
    # Drivers refuse a large cudaHostAlloc with any of these.
    "CUDA error: (out of memory|invalid argument|OS call failed)",
    "CUDA could not pin host memory",
)
_SYMPTOMS = (
    _Symptom("CUBLAS_STATUS_ALLOC_FAILED", "cuBLAS could not allocate GPU memory"),
    _Symptom(
        "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublas(Lt)?Create",
        "cuBLAS could not start, most likely for lack of GPU memory,",
    ),
    _Symptom("Cuda failure (2 )?'out of memory'|Failed to CUDA calloc", "NCCL could not allocate GPU memory"),
    _Symptom(r"Triton Error \[CUDA\]: out of memory", _GPU_MEMORY),
    _Symptom("CUDA (driver )?error: out of memory", "CUDA could not allocate GPU memory or pinned host memory"),
    _Symptom(
        r"CUDA error: .*busy or unavailable",
        "CUDA could not create a context",
        "If the GPU is in exclusive compute mode, run `nvidia-smi -c DEFAULT`, since tritonserver holds a context too.",
    ),
    _Symptom("DefaultCPUAllocator: can't allocate memory|Cannot allocate memory|std::bad_alloc", _HOST_MEMORY),
)


@contextlib.contextmanager
def allocating(stage: Stage) -> Iterator[None]:
    """A block or decorator that raises `AllocationError` for a failed allocation. The innermost stage is blamed.

    It is only for start-up. In a step, a lack of memory ends the engine's process, and another takes over.
    """
    try:
        yield
    except AllocationError:
        raise
    except Exception as raised:
        for error in _chain(raised):
            if symptom := _symptom_of(error, stage):
                remedy = symptom.remedy or f"To make room, {stage.remedy}, or free what other programs hold."
                raise AllocationError(
                    f"{symptom.cause} while {stage.activity} ({_summary(error)}). {remedy}"
                ) from raised
        raise


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it. A failure during graph capture is followed by one from ending the capture."""
    while error is not None:
        yield error
        error = error.__context__


def _symptom_of(error: BaseException, stage: Stage) -> _Symptom | None:
    if isinstance(error, torch.OutOfMemoryError):
        return _Symptom("", _GPU_MEMORY)
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return _Symptom("", _HOST_MEMORY)
    if not isinstance(error, RuntimeError):
        return None
    symptoms = (_PINNING, *_SYMPTOMS) if stage is Stage.HOST_CACHE else _SYMPTOMS
    return next((symptom for symptom in symptoms if re.search(symptom.pattern, str(error))), None)


def _summary(error: BaseException) -> str:
    """The first three sentences of the first line. For torch's allocator, they give the bytes wanted and free."""
    sentences = str(error).strip().partition("\n")[0].split(". ")
    return ". ".join(sentences[:3])[:_MAX_QUOTED_CHARS].rstrip(".") or type(error).__name__
