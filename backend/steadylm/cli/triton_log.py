"""Triton's log, less what an operator has no use for."""

import re
import sys
from collections.abc import Iterable

_RECORD = re.compile(r"([IWEF])\d{4} [\d:.]+ +\d+ [\w.-]+:\d+\] ?(.*)", re.DOTALL)
_NO_GPU = re.compile(r"cuda|nvml|dcgm|pinned (system )?memory|libnvidia|gpu metrics", re.IGNORECASE)


def worth_showing(lines: Iterable[str]) -> Iterable[str]:
    """Warnings, errors and anything that is not Triton's own, such as a traceback from the engine."""
    hiding = False
    for line in lines:
        if record := _RECORD.match(line):
            level, text = record.groups()
            hiding = level == "I" or ("model.py:" not in line and bool(_NO_GPU.search(text)))
            if not hiding:
                yield text
        elif not (hiding and (not line.strip() or line.startswith(("+-", "| ")))) and not _is_chatter(line):
            yield line


def _is_chatter(line: str) -> bool:
    return line.startswith(("Signal (", "Error: Failed to initialize NVML", "Cleaning up"))


def relay(stream: Iterable[str], verbose: bool) -> None:
    for line in stream if verbose else worth_showing(stream):
        sys.stderr.write(line)
