"""Benchmarks and load generators. `python -m perf` lists them. They use only loopback, and are not installed."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from perf.catalog import BENCHMARKS


class _AliasFinder:
    """Keeps `python -m perf.ALIAS` working for the benchmarks whose modules have moved."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for benchmark in BENCHMARKS:
            if benchmark.alias and name == f"perf.{benchmark.alias}":
                return importlib.util.spec_from_file_location(name, Path(__file__).parent / benchmark.file)
        return None


sys.meta_path.append(_AliasFinder())
