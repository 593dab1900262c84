"""A status as text. Whatever comes from the server is escaped, and is never read as markup."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from steadylm.cli.remote import RemoteError
from steadylm.serving.observation.findings import Finding
from steadylm.serving.observation.statistics import Trend, duration
from steadylm.serving.observation.status import Latency, RequestStatus, Status

_COLUMNS = (("STATE", 9), ("AGE", 6), ("IN", 6), ("OUT", 6), ("TOK/S", 5), ("BLOCKS", 6), ("WAITS FOR", 12))
_STYLES = {"decode": "green", "prefill": "cyan", "queued": "yellow", "preempted": "magenta"}


def read_status(text: str) -> Status:
    from pydantic import TypeAdapter, ValidationError  # slow to import, and most commands do without

    try:
        return TypeAdapter(Status).validate_json(text)
    except ValidationError:
        raise RemoteError("The server's status cannot be read; is it steadylm, and of this release?") from None


def printable(text: str) -> str:
    """With control characters, line breaks and marks of direction spelt out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def snapshot(status: Status) -> RenderableType:
    texts = (excerpt(request) for request in status.requests if request.output is not None)
    return Group(summary(status), findings(status.findings), requests(status.requests), unlisted(status), *texts)


def summary(status: Status) -> RenderableType:
    health = Text(printable(status.trouble), "bold red") if status.trouble else Text("ready", "green")
    title = Text.assemble((printable(status.model), "bold"), f"  up {duration(status.uptime_s)}  ", health)
    hits = "-" if status.prefix_hit_rate is None else f"{status.prefix_hit_rate:.0%}"
    used = f"{status.used_blocks / status.num_blocks:.0%} of {status.num_blocks:,} blocks"
    rates = f"{status.output_tokens_per_s:,.0f} out, {status.prompt_tokens_per_s:,.0f} in"
    batch = f"{status.running:,} of {status.max_batch_size:,}, {status.queued:,} queued"
    grid = Table.grid(padding=(0, 1))
    for width in (8, 28, 14):
        grid.add_column(width=width, no_wrap=True, style="" if width == 28 else "bold")
    for _ in range(3):
        grid.add_column(width=7, justify="right", no_wrap=True)
    grid.add_row(
        "Requests", f"{status.requests_per_s:,.1f} a second", "", *(Text(p, "bold") for p in ("p50", "p90", "p99"))
    )
    grid.add_row("Tokens/s", rates, "First token", *_percentiles(status.first_token))
    grid.add_row("Running", batch, "Between tokens", *_percentiles(status.between_tokens))
    grid.add_row("KV pool", used, "Whole request", *_percentiles(status.whole_request))
    grid.add_row("Prefixes", f"{hits} of prompt tokens hit")
    trend = Trend(status.memory_span_s, status.memory_growth_bytes_per_hour, status.memory_risen_bytes)
    memory = Text.assemble(("Memory   ", "bold"), f"{status.memory_bytes / 1e6:,.0f} MB, and {trend}\n")
    return Group(title, grid, memory)


def findings(found: Sequence[Finding]) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold yellow")
    grid.add_column(overflow="fold")
    for finding in found:
        grid.add_row("!", Text.assemble((printable(finding.evidence), "yellow"), " ", printable(finding.remedy)))
    return Group(grid if found else Text("No findings.", "green"), Text())


def requests(listed: Sequence[RequestStatus], selected_id: str | None = None) -> RenderableType:
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, expand=True)
    table.add_column("ID", width=8, no_wrap=True)
    for name, width in _COLUMNS:
        table.add_column(name, width=width, no_wrap=True, justify="left" if width > 6 else "right")
    table.add_column("CLIENT ID", ratio=1, no_wrap=True, overflow="ellipsis")
    for request in listed:
        table.add_row(
            Text(printable(request.id)),
            Text(printable(request.state), "" if request.id == selected_id else _STYLES.get(request.state, "")),
            duration(request.age_s).replace(" ", ""),
            str(request.prompt_tokens),
            str(request.output_tokens),
            "" if request.tokens_per_s is None else f"{request.tokens_per_s:.{int(request.tokens_per_s < 100)}f}",
            str(request.blocks),
            Text(printable(request.waiting_for or "")),
            Text(printable(request.client_id)),
            style="reverse" if request.id == selected_id else None,
        )
    return table


def unlisted(status: Status) -> Text:
    return Text(f"{len(status.requests):,} of {status.num_requests:,} live requests", "dim")


def excerpt(request: RequestStatus) -> Text:
    return Text(printable(f"{request.id}: ...{request.prompt} => ...{request.output}"), "dim")


def _percentiles(latency: Latency | None) -> list[str]:
    return list(map(duration, (latency.p50_s, latency.p90_s, latency.p99_s))) if latency else ["-"] * 3
