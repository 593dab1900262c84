"""`steadylm top`. All text from the server is escaped, and is never interpreted as rich markup."""

import contextlib
import json
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread

import click
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from steadylm.cli.admin import AdminClient, AdminError, admin_client, admin_options, printable
from steadylm.metrics.findings import Finding
from steadylm.metrics.stats import MemoryTrend, format_duration
from steadylm.metrics.status import LatencyPercentiles, RequestStatus, ServerStatus

_COLUMNS = (("STATE", 9), ("AGE", 6), ("IN", 6), ("OUT", 6), ("TOK/S", 5), ("BLOCKS", 6), ("WAITS FOR", 12))
_STYLES = {"decode": "green", "prefill": "cyan", "queued": "yellow", "preempted": "magenta"}
_REFRESH_S, _POLL_S = 1, 0.1
_MIN_REQUEST_ROWS = 3
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)  # an escape sequence, or one character
_MOVES = {"j": 1, "k": -1, "\x1b[B": 1, "\x1b[A": -1, "\x1bOB": 1, "\x1bOA": -1, "\x1b[6~": 10, "\x1b[5~": -10}
_HELP = "up, down: select   c: cancel   q: quit"


def parse_statuses(text: str) -> list[ServerStatus]:
    """The status of each model."""
    from pydantic import TypeAdapter, ValidationError  # slow to import, and most commands do without

    report = json.loads(text)
    try:
        return TypeAdapter(list[ServerStatus]).validate_python(report.get("models", [report]))
    except ValidationError:
        raise AdminError("The server's status cannot be read; is it steadylm, and of this release?") from None


def _render_snapshot(status: ServerStatus) -> RenderableType:
    texts = (_render_excerpt(request) for request in status.requests if request.output is not None)
    count = Text(f"{len(status.requests):,} of {status.num_requests:,} live requests", "dim")
    return Group(
        _render_summary(status), _render_findings(status.findings), _render_requests(status.requests), count, *texts
    )


def _render_summary(status: ServerStatus) -> RenderableType:
    health = Text(printable(status.trouble), "bold red") if status.trouble else Text("ready", "green")
    title = Text.assemble((printable(status.model), "bold"), f"  up {format_duration(status.uptime_s)}  ", health)
    hits = "-" if status.prefix_hit_rate is None else f"{status.prefix_hit_rate:.0%}"
    used = "none"  # an encoder has no KV cache
    if status.num_blocks:
        used = f"{status.used_blocks / status.num_blocks:.0%} of {status.num_blocks:,} blocks"
    rates = f"{status.output_tokens_per_s:,.0f} out, {status.prompt_tokens_per_s:,.0f} in"
    batch = f"{status.running:,} of {status.max_batch_size:,}, {status.queued:,} queued"
    grid = Table.grid(padding=(0, 1))
    for width, style in ((8, "bold"), (28, ""), (14, "bold")):
        grid.add_column(width=width, no_wrap=True, style=style)
    for _ in range(3):
        grid.add_column(width=7, justify="right", no_wrap=True)
    grid.add_row(
        "Requests", f"{status.requests_per_s:,.1f} a second", "", *(Text(p, "bold") for p in ("p50", "p90", "p99"))
    )
    grid.add_row("Tokens/s", rates, "First token", *_percentiles(status.first_token))
    grid.add_row("Running", batch, "Between tokens", *_percentiles(status.between_tokens))
    grid.add_row("KV cache", used, "Whole request", *_percentiles(status.whole_request))
    grid.add_row("Prefixes", f"{hits} of prompt tokens hit")
    trend = MemoryTrend(status.memory_span_s, status.memory_growth_bytes_per_hour, status.memory_risen_bytes)
    memory = Text.assemble(("Memory   ", "bold"), f"{status.memory_bytes / 1e6:,.0f} MB, and {trend}\n")
    return Group(title, grid, *_render_refusals(status), memory)


def _render_refusals(status: ServerStatus) -> list[Text]:
    """One line, with the commonest reasons first. A server that has refused nothing has none."""
    counts = +Counter(status.refused)
    if not counts:
        return []
    reasons = ", ".join(f"{count:,} {printable(reason)}" for reason, count in counts.most_common())
    text = f"{status.refused_per_s:,.1f} a second; so far {reasons}"
    return [Text.assemble(("Refused  ", "bold"), text, no_wrap=True, overflow="ellipsis")]


def _render_findings(found: Sequence[Finding]) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold yellow")
    grid.add_column(overflow="fold")
    for finding in found:
        grid.add_row("!", Text.assemble((printable(finding.evidence), "yellow"), " ", printable(finding.remedy)))
    return Group(grid if found else Text("No findings.", "green"), Text())


def _render_requests(listed: Sequence[RequestStatus], selected_id: str | None = None) -> RenderableType:
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, expand=True)
    table.add_column("ID", width=8, no_wrap=True)
    for name, width in _COLUMNS:
        table.add_column(name, width=width, no_wrap=True, justify="left" if width > 6 else "right")
    table.add_column("CLIENT ID", ratio=1, no_wrap=True, overflow="ellipsis")
    for request in listed:
        rate = request.tokens_per_s
        table.add_row(
            Text(printable(request.id)),
            Text(printable(request.state), "" if request.id == selected_id else _STYLES.get(request.state, "")),
            format_duration(request.age_s).replace(" ", ""),
            str(request.prompt_tokens),
            str(request.output_tokens),
            "" if rate is None else format(rate, ".1f" if rate < 100 else ".0f"),
            str(request.blocks),
            Text(printable(request.waiting_for or "")),
            Text(printable(request.client_id)),
            style="reverse" if request.id == selected_id else None,
        )
    return table


def _render_excerpt(request: RequestStatus) -> Text:
    return Text(printable(f"{request.id}: ...{request.prompt} => ...{request.output}"), "dim")


def _percentiles(latency: LatencyPercentiles | None) -> list[str]:
    return list(map(format_duration, (latency.p50_s, latency.p90_s, latency.p99_s))) if latency else ["-"] * 3


@dataclass
class TopScreen:
    """The interactive screen. It selects by request id, so that a shifting list cannot redirect a cancel."""

    status: ServerStatus
    selected_id: str | None = None
    confirming: bool = False
    notice: str = ""
    stale_reason: str = ""
    statuses: Sequence[ServerStatus] = ()
    """Those of all the server's models. `status` is the one that is shown."""

    def update(self, statuses: Sequence[ServerStatus]) -> None:
        self.statuses, self.stale_reason = statuses, ""
        self.status = next((each for each in statuses if each.model == self.status.model), statuses[0])

    def press(self, key: str) -> str | None:
        """Handle a key. Return the id of the request to cancel, if the key confirms a cancel."""
        ids, confirming = [request.id for request in self.status.requests], self.confirming
        self.confirming, self.notice = False, ""
        if confirming:
            return self.selected_id if key == "y" else None
        if key in _MOVES and ids:
            index = ids.index(self.selected_id) + _MOVES[key] if self.selected_id in ids else 0
            self.selected_id = ids[min(max(index, 0), len(ids) - 1)]
        elif key == "\t" and self.statuses:
            self.status = self.statuses[(self.statuses.index(self.status) + 1) % len(self.statuses)]
        elif key == "c":
            self.confirming = self.selected_id in ids
            self.notice = f"Cancel {self.selected_id}? y or n" if self.confirming else "Select a request first."
        return None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status, height, unbounded = self.status, console.height, options.update(height=None)
        index = next((index for index, each in enumerate(status.requests) if each.id == self.selected_id), None)
        texts = [_render_excerpt(status.requests[index])] if index is not None and status.requests[index].output else []
        head = console.render_lines(Group(_render_summary(status), _render_findings(status.findings)), unbounded)
        foot = console.render_lines(Group(*texts, self._last_line()), unbounded)
        head = head[: max(height - len(foot) - 1 - min(len(status.requests), _MIN_REQUEST_ROWS), 0)]
        num_rows = max(height - len(head) - len(foot) - 1, 0)
        first = max((index or 0) + 1 - num_rows, 0)
        rows = console.render_lines(
            _render_requests(status.requests[first : first + num_rows], self.selected_id),
            options.update(height=num_rows + 1),
        )
        yield SegmentLines([*head, *rows, *foot], new_lines=True)

    def _last_line(self) -> Text:
        if warning := self.notice if self.confirming else self.stale_reason:
            return Text(printable(warning), "bold red")
        switch = "tab: next model   " if len(self.statuses) > 1 else ""
        footer = f"{self.status.num_requests:,} live   {switch}{_HELP}   "
        return Text.assemble((footer, "dim"), (printable(self.notice), "bold"))


def _run_interactively(client: AdminClient, statuses: list[ServerStatus], console: Console) -> None:
    screen, fetched_at_s = TopScreen(statuses[0], statuses=statuses), time.monotonic()
    pending: Future[list[ServerStatus]] | None = None
    with _raw_keyboard() as keyboard, Live(screen, console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        while (keys := _read_keys(keyboard)) is not None:
            for key in keys:
                if request_id := screen.press(key):
                    screen.notice = _cancel(client, request_id)
            if pending is None and time.monotonic() - fetched_at_s >= _REFRESH_S:
                pending, fetched_at_s = _fetch_status(client), time.monotonic()
            if pending is not None and pending.done():
                try:
                    screen.update(pending.result())
                except AdminError as error:
                    screen.stale_reason = f"{error} This is its last status."
                pending = None
            elif pending is not None and time.monotonic() - fetched_at_s > 2 * _REFRESH_S:
                screen.stale_reason = "The server is slow to answer. This is its last status."
            elif not keys:
                continue
            live.refresh()


def _fetch_status(client: AdminClient) -> Future[list[ServerStatus]]:
    """Fetch on a daemon thread, so that the keys keep working and `q` exits while the server hangs."""
    future: Future[list[ServerStatus]] = Future()

    def fetch() -> None:
        try:
            future.set_result(parse_statuses(client.report("status")))
        except Exception as error:
            future.set_exception(error)

    Thread(target=fetch, daemon=True).start()
    return future


def _cancel(client: AdminClient, request_id: str) -> str:
    try:
        return f"Cancelled {request_id}." if client.cancel(request_id) else f"{request_id} had already ended."
    except AdminError as error:
        return str(error)


def _read_keys(keyboard: int) -> list[str] | None:
    """Return the keys pressed, or None to quit."""
    if not select.select([keyboard], [], [], _POLL_S)[0]:
        return []
    keys = _KEY.findall(os.read(keyboard, 1024).decode(errors="replace"))
    return keys if keys and "q" not in keys else None


@contextlib.contextmanager
def _raw_keyboard() -> Iterator[int]:
    """Put the terminal in cbreak mode, and restore it on any exit, SIGTERM included."""
    keyboard = sys.stdin.fileno()
    before = termios.tcgetattr(keyboard)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tty.setcbreak(keyboard)
        with contextlib.suppress(KeyboardInterrupt):
            yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSADRAIN, before)


@click.command()
@admin_options
@click.option("--model", help="Show only this model.  [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print one snapshot as JSON.")
@click.option("--once", is_flag=True, help="Print one snapshot as text, as happens without a terminal.")
def top(url: str, api_key: str | None, admin_key: str | None, model: str | None, as_json: bool, once: bool) -> None:
    """Show what a running server is doing, and why it is slow."""
    console = Console()
    with admin_client(url, admin_key or api_key, model) as client:
        statuses = parse_statuses(text := client.report("status"))
        if as_json:
            click.echo(json.dumps(json.loads(text), indent=2))
        elif once or console.is_dumb_terminal or not (sys.stdin.isatty() and sys.stdout.isatty()):
            for index, status in enumerate(statuses):
                console.line(1 if index else 0)
                console.print(_render_snapshot(status))
        else:
            _run_interactively(client, statuses, console)
