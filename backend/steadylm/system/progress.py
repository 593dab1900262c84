"""A progress bar that is reported as whole lines, so that it suits a log as well as a terminal."""

import re
from collections.abc import Callable

from tqdm import tqdm

_WIDTH = 20
_UNFINISHED_BAR = re.compile(r"\[#*-+\] +\d+% of ")


class ProgressBar:
    """Calls `show` whenever the bar grows, with a line like `Loading [#####---------------]  25% of 328 MB`."""

    def __init__(self, label: str, total_bytes: int, show: Callable[[str], None]) -> None:
        self._label, self._total_bytes, self._show = label, max(total_bytes, 1), show
        self._format = f" [{{bar:{_WIDTH}}}] {{n:3}}% of {total_bytes / 1e6:,.0f} MB"
        self._done_bytes, self._next_percent = 0, 0
        self.advance(0)

    def advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        percent = min(self._done_bytes * 100 // self._total_bytes, 100)
        if percent >= self._next_percent:
            step = 100 // _WIDTH
            self._next_percent = (percent // step + 1) * step
            self._show(self._label + tqdm.format_meter(percent, 100, 0, ascii="-#", bar_format=self._format))


def is_unfinished_bar(line: str) -> bool:
    """Whether the line is a bar below 100%, which a terminal should overwrite with the next line."""
    return bool(_UNFINISHED_BAR.search(line))
