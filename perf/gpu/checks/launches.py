"""Looks at what Triton has compiled and launched. In the interpreter it finds nothing."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton


def compiled_variants() -> Counter[str]:
    """Counts the variants that this process has of each of steadylm's kernels."""
    variants: Counter[str] = Counter()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("steadylm.kernels.cuda."):
            for name, kernel in vars(module).items():
                if isinstance(kernel, triton.JITFunction):
                    variants[f"{module_name}.{name}"] = sum(len(caches[0]) for caches in kernel.device_caches.values())
    return variants


@contextlib.contextmanager
def recording_launches() -> Iterator[Counter[str]]:
    """Counts the launches within, by kernel, grid and constants. A graph's are counted when it is captured."""
    launches: Counter[str] = Counter()
    launch = triton.JITFunction.run

    def record(kernel: Any, *arguments: Any, grid: Any, **keywords: Any) -> Any:
        constants = {name: value for name, value in keywords.items() if isinstance(value, int)}
        launches[f"{kernel.__name__} {grid if isinstance(grid, tuple) else ''} {constants}"] += 1
        return launch(kernel, *arguments, grid=grid, **keywords)

    with mock.patch.object(triton.JITFunction, "run", record):
        yield launches
