"""Keeps compiled kernels on disk, in place of numba's own cache.

numba trusts its files: a damaged one raises an error or runs as machine code, and a full disk fails the compilation.
It also notices edits to a function's own file only. Here each compiled signature is one file, which holds a SHA-256 and
then numba's pickle. A file that does not match its checksum is a miss, so the kernel is compiled and saved again.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from steadylm.protocol.outputs import NO_TOKEN
from steadylm.system.host import cache_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PACKAGE = Path(__file__).parent
_SOURCE = b"".join(
    path.read_bytes() for path in [*sorted(_PACKAGE.glob("*.py")), _PACKAGE.parent / "quantize_on_load.py"]
)
_OTHER_INPUTS = repr([sys.version, numba.__version__, llvmlite.__version__, np.__version__, NO_TOKEN]).encode()
"""All that the machine code depends on outside those files, apart from the processor."""
_FOLDER = cache_folder("kernels", hashlib.sha256(_SOURCE + _OTHER_INPUTS).hexdigest()[:16])


class KernelCache(caching.NullCache):
    """The cache of one function, with the methods that numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any], folder: Path = _FOLDER) -> None:
        self._function, self._folder = function, folder

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if (pickled := self.read(sig, target_context.codegen())) is None:
            return None
        saved_signature, reduced = pickle.loads(pickled)
        if saved_signature != sig:  # two types may print alike
            return None
        return compiler.CompileResult._rebuild(target_context, *reduced)

    def read(self, signature: Any, codegen: Any) -> bytes | None:
        """Returns numba's pickle of one compiled signature, unless its file is missing or damaged."""
        path = self._path(signature, codegen)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickled if checksum == _checksum(path, pickled) else None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # the code holds addresses in this process
            return
        path, pickled = self._path(sig, cres.codegen), serialize.dumps((sig, cres._reduce()))
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(path, pickled) + pickled)
            os.replace(partial, path)  # other processes see all of it or none
        except OSError:  # the kernel works all the same, and the next start compiles it again
            with contextlib.suppress(OSError):
                partial.unlink()

    def _path(self, signature: Any, codegen: Any) -> Path:
        function, code = self._function, self._function.__code__
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        key = function.__module__, code.co_firstlineno, code.co_code, closure, signature, codegen.magic_tuple()
        return self._folder / f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.kernel"


def _checksum(path: Path, pickled: bytes) -> bytes:
    """Covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + pickled).digest()
