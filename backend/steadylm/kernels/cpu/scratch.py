"""Memory for kernels' results."""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from steadylm.kernels.cpu.arena import Arena


@dataclass
class _Buffer:
    memory: NDArray[np.uint8]
    user: Callable[[], object] = lambda: None


class Scratch:
    """While `lasting`, results go to buffers that are never freed, and are reused as soon as nothing refers to them.

    So every layer and every tape works in the same few, which stay in the processor's cache. Their sizes are powers
    of two, so together they take a small multiple of what the largest pass needs at once.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena, self._lasting = arena, False
        self._buffers: defaultdict[int, list[_Buffer]] = defaultdict(list)  # by size

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if not self._lasting:
            return np.empty(shape, dtype)
        size = 1 << (math.prod(shape) * np.dtype(dtype).itemsize - 1).bit_length()
        buffer = next((each for each in self._buffers[size] if each.user() is None), None)
        if buffer is None:
            self._buffers[size].append(buffer := _Buffer(self._arena.allocate((size,), torch.uint8).numpy()))
        array: NDArray[Any] = np.ndarray(shape, dtype, buffer.memory)
        buffer.user = weakref.ref(array)
        return array

    def released(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of a lasting result that leaves its buffer free for others."""
        buffers = (each.memory for sized in self._buffers.values() for each in sized)
        memory = next(each for each in buffers if each.ctypes.data == array.ctypes.data or not array.size)
        return np.ndarray(array.shape, array.dtype, memory)

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        self._lasting = True
        try:
            yield
        finally:
            self._lasting = False
