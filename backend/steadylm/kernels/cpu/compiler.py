"""How kernels are compiled, and where the code is cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from steadylm.core.host import cache_folder

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Pointer = Any
"""The address of an array's element, which indexes like C's. Array views would cost an atomic count each.

A pointer does not keep its array alive: numba frees a local array after its last use by name.
"""


# numba notices edits to a function's own file only, so the folder is named after all the kernels' source.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(cache_folder("kernels", hashlib.sha256(_SOURCE).hexdigest()[:16]))

# No fastmath: it would let LLVM reorder sums differently in a loop's body and its remainder.
compiled: Callable[[Callable[..., Any]], Any] = numba.njit(cache=True, nogil=True, error_model="numpy")


def has_feature(name: str) -> bool:
    """Of the processor that code is compiled for, by LLVM's name."""
    chosen = numba.config.CPU_FEATURES
    return f"+{name}" in (binding.get_host_cpu_features().flatten() if chosen is None else chosen).split(",")


@intrinsic
def at(_typing: Any, array: Any, index: Any) -> Any:
    """`at(array, (i, j))` is the Pointer to `array[i, j]`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        parts = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        view = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, view, indices)

    return types.CPointer(array.dtype)(array, index), emit
