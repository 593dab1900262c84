"""`steadylm top` in a terminal: the keys, and what fits on the screen."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from steadylm.cli import top_view
from steadylm.cli.remote import Remote, RemoteError
from steadylm.serving.observation.status import Status

_REFRESH_S, _POLL_S = 1, 0.1
_MIN_ROWS = 3
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
_MOVES = {"j": 1, "k": -1, "\x1b[B": 1, "\x1b[A": -1, "\x1bOB": 1, "\x1bOA": -1, "\x1b[6~": 10, "\x1b[5~": -10}
_HELP = "up, down: select   c: cancel   q: quit"


@dataclass
class Screen:
    """The selection is an id and not a place, so that a list that shifts cannot turn a cancel on another request."""

    status: Status
    selected_id: str | None = None
    confirming: bool = False
    notice: str = ""
    lost: str = ""
    """Why the status is stale."""

    def press(self, key: str) -> str | None:
        """Returns the id of a request to cancel."""
        ids, confirming = [request.id for request in self.status.requests], self.confirming
        self.confirming, self.notice = False, ""
        if confirming:
            return self.selected_id if key == "y" else None
        if key in _MOVES and ids:
            index = ids.index(self.selected_id) + _MOVES[key] if self.selected_id in ids else 0
            self.selected_id = ids[min(max(index, 0), len(ids) - 1)]
        elif key == "c":
            self.confirming = self.selected_id in ids
            self.notice = f"Cancel {self.selected_id}? y or n" if self.confirming else "Select a request first."
        return None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status, height, unbounded = self.status, console.height, options.update(height=None)
        index = next((index for index, each in enumerate(status.requests) if each.id == self.selected_id), None)
        texts = (
            [top_view.excerpt(status.requests[index])] if index is not None and status.requests[index].output else []
        )
        head = console.render_lines(Group(top_view.summary(status), top_view.findings(status.findings)), unbounded)
        foot = console.render_lines(Group(*texts, self._last_line()), unbounded)
        head = head[: max(height - len(foot) - 1 - min(len(status.requests), _MIN_ROWS), 0)]
        room = max(height - len(head) - len(foot) - 1, 0)
        first = max((index or 0) + 1 - room, 0)
        rows = console.render_lines(
            top_view.requests(status.requests[first : first + room], self.selected_id), options.update(height=room + 1)
        )
        yield SegmentLines([*head, *rows, *foot], new_lines=True)

    def _last_line(self) -> Text:
        if alarm := self.notice if self.confirming else self.lost:
            return Text(top_view.printable(alarm), "bold red")
        usual = f"{self.status.num_requests:,} live   {_HELP}   "
        return Text.assemble((usual, "dim"), (top_view.printable(self.notice), "bold"))


def watch(remote: Remote, status: Status, console: Console) -> None:
    screen, asked_at_s = Screen(status), time.monotonic()
    asking: Future[Status] | None = None
    with _keyboard() as keyboard, Live(screen, console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        while (keys := _read_keys(keyboard)) is not None:
            for key in keys:
                if request_id := screen.press(key):
                    screen.notice = _cancel(remote, request_id)
            if asking is None and time.monotonic() - asked_at_s >= _REFRESH_S:
                asking, asked_at_s = _ask(remote), time.monotonic()
            if asking is not None and asking.done():
                try:
                    screen.status, screen.lost = asking.result(), ""
                except RemoteError as error:
                    screen.lost = f"{error} This is its last status."
                asking = None
            elif asking is not None and time.monotonic() - asked_at_s > 2 * _REFRESH_S:
                screen.lost = "The server is slow to answer. This is its last status."
            elif not keys:
                continue
            live.refresh()


def _ask(remote: Remote) -> Future[Status]:
    """On a daemon thread, so that the keys work, and `q` exits, while a server hangs."""
    future: Future[Status] = Future()

    def ask() -> None:
        try:
            future.set_result(top_view.read_status(remote.report("status")))
        except Exception as error:
            future.set_exception(error)

    Thread(target=ask, daemon=True).start()
    return future


def _cancel(remote: Remote, request_id: str) -> str:
    try:
        return f"Cancelled {request_id}." if remote.cancel(request_id) else f"{request_id} had already ended."
    except RemoteError as error:
        return str(error)


def _read_keys(keyboard: int) -> list[str] | None:
    """None when it is time to go."""
    if not select.select([keyboard], [], [], _POLL_S)[0]:
        return []
    keys = _KEY.findall(os.read(keyboard, 1024).decode(errors="replace"))
    return keys if keys and "q" not in keys else None


@contextlib.contextmanager
def _keyboard() -> Iterator[int]:
    """Keys come at once and unechoed, and the terminal is put back however we end."""
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tty.setcbreak(keyboard)
        with contextlib.suppress(KeyboardInterrupt):
            yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSADRAIN, before)
