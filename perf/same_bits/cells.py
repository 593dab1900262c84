"""Computes a column's cells in worker processes, and keeps them on disk until the code changes."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from perf.same_bits.columns import COLUMNS
from perf.same_bits.rows import MODELS_FOLDER, REPOSITORY, Row
from steadylm.system.host import cache_folder

FAILED = "failed"
"""Stands in for the digest of a cell whose engine raised an error or died."""


def compute_cells(column: str, rows: Sequence[Row], checkpoints: Path) -> Iterator[tuple[Row, str]]:
    """Yields each row's digest. After a failure, whose cause goes to stderr, a new worker takes the other rows."""
    python, variables = COLUMNS[column].python()
    environment = os.environ | variables | {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY / 'backend'}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # under qemu, compiling torch's Python source takes a minute
    waiting = list(rows)
    while waiting:
        command = [*python, "-m", "perf.same_bits.worker", column, str(checkpoints), *map(str, waiting)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as worker:
            try:
                for line in worker.stdout or ():
                    name, digest = line.split()
                    assert name == str(waiting[0])
                    yield waiting.pop(0), digest
            finally:
                worker.kill()
        if waiting:
            print(f"{waiting[0]} failed in the column {column}.", file=sys.stderr)
            yield waiting.pop(0), FAILED


def saved_cell(column: str, row: Row) -> Path:
    """Returns the file for a finished cell. Its name covers all that the cell depends on."""
    key = _code_digest() + str(COLUMNS[column]).encode() + (MODELS_FOLDER / f"{row.model}.json").read_bytes()
    return cache_folder("same-bits", "cells") / f"{row.model}-{row.precision}-{hashlib.sha256(key).hexdigest()[:16]}"


@cache
def _code_digest() -> bytes:
    sources = sorted([*(REPOSITORY / "backend/steadylm").rglob("*.py"), *Path(__file__).parent.glob("*.py")])
    versions = [metadata.version(name) for name in ("llvmlite", "numba", "numpy", "pillow", "torch", "transformers")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(versions).encode()).digest()
