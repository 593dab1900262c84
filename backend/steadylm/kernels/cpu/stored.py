"""Keys and values as the cache holds them: float32, float16 (typed int16) or 8-bit floats (typed uint8)."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from steadylm.kernels.cpu import fp8

Stored = NDArray[np.float32 | np.int16 | np.uint8]
"""numba compiles a kernel for each type when it first meets it."""

_LARGEST_FLOAT16 = 65504.0


@intrinsic
def _as_float16(_typing: Any, value: Any) -> Any:
    """Rounded to nearest even, and saturating. NaN stays NaN."""

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        (value,) = args
        for beyond, limit in ((">", _LARGEST_FLOAT16), ("<", -_LARGEST_FLOAT16)):
            value = b.select(b.fcmp_ordered(beyond, value, value.type(limit)), value.type(limit), value)
        return b.bitcast(b.fptrunc(value, ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), emit


def as_stored(value: np.float32, cache: Stored) -> Any:
    """In compiled code: the value as an element of the cache."""


@overload(as_stored)
def _as_stored(value: Any, cache: Any) -> Any:
    narrow = {types.uint8: fp8.narrowed, types.int16: _as_float16, types.float32: np.float32}[cache.dtype]

    def store(value: Any, cache: Any) -> Any:
        return narrow(value)

    return store
