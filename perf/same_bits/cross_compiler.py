"""Compiles the kernels of a Python under qemu on the host, where LLVM is about ten times faster.

numba and LLVM get the same source and the same target as they would on Arm. For each kernel that it needs, the emulated
process asks a child process, `python -m perf.same_bits.cross_compiler`. qemu runs that child natively. The child keeps
the AArch64 code in the usual kernel cache, and answers with the cache's entry.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from functools import cache
from typing import Any

from llvmlite import binding

from steadylm.kernels.cpu import kernel_cache

_TRIPLE = "aarch64-unknown-linux-gnu"


def compile_on_host(host_python: str) -> None:
    """The emulated process calls this before it imports any kernel."""

    @cache
    def compiler(_pid: int) -> subprocess.Popen[bytes]:
        """Each forked rank starts its own."""
        return subprocess.Popen([host_python, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    class HostKernelCache(kernel_cache.KernelCache):
        def read(self, signature: Any, codegen: Any) -> bytes:
            child = compiler(os.getpid())
            assert child.stdin
            assert child.stdout
            pickle.dump((self._function.__module__, self._function.__name__, signature), child.stdin)
            child.stdin.flush()
            entry: bytes = pickle.load(child.stdout)
            return entry

    kernel_cache.KernelCache = HostKernelCache  # type: ignore[misc]


def target_arm() -> None:
    """Makes numba in this process emit AArch64 code, which must then never be called."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: _TRIPLE


def main() -> None:
    target_arm()
    with contextlib.suppress(EOFError):
        while True:
            module, name, signature = pickle.load(sys.stdin.buffer)
            dispatcher = getattr(importlib.import_module(module), name)
            codegen = dispatcher.targetctx.codegen()
            if (entry := dispatcher._cache.read(signature, codegen)) is None:
                dispatcher.compile(signature)
                entry = dispatcher._cache.read(signature, codegen)
            if entry is None:
                sys.exit(f"The kernel {module}.{name} could not be saved in the kernel cache. Is the disk full?")
            pickle.dump(entry, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
