"""`steadylm top`, `steadylm cancel` and `steadylm trace`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TextIO

import click
from rich.console import Console

from steadylm.cli.remote import Remote, RemoteError
from steadylm.cli.server_options import API_KEY_VARIABLE, Command, checked_key
from steadylm.cli.top_live import watch
from steadylm.cli.top_view import printable, read_status, snapshot
from steadylm.core.errors import SetupError, quoted


def _remote_options(command: Command) -> Command:
    url = click.option(
        "--url",
        default="http://127.0.0.1:9000",
        show_default=True,
        envvar="STEADYLM_URL",
        help="The gateway, or Triton's HTTP or gRPC port.",
    )
    key = click.option(
        "--api-key", "--api_key", envvar=API_KEY_VARIABLE, show_envvar=True, callback=checked_key, help="The gateway's."
    )
    return url(key(command))


@contextlib.contextmanager
def _asking(url: str, api_key: str | None) -> Iterator[Remote]:
    try:
        yield Remote(url, api_key)
    except RemoteError as error:
        raise SetupError(printable(str(error))) from None


@click.command()
@_remote_options
@click.option("--json", "as_json", is_flag=True, help="Print one snapshot as JSON.")
@click.option("--once", is_flag=True, help="Print one snapshot as text, as happens without a terminal.")
def top(url: str, api_key: str | None, as_json: bool, once: bool) -> None:
    """Show what a running server is doing, and why it is slow."""
    console = Console()
    with _asking(url, api_key) as remote:
        status = read_status(text := remote.report("status"))
        if as_json:
            click.echo(json.dumps(json.loads(text), indent=2))
        elif once or console.is_dumb_terminal or not (sys.stdin.isatty() and sys.stdout.isatty()):
            console.print(snapshot(status))
        else:
            watch(remote, status, console)


@click.command()
@click.argument("request_id", metavar="ID")
@_remote_options
def cancel(request_id: str, url: str, api_key: str | None) -> None:
    """End the request that `steadylm top` shows with this ID."""
    with _asking(url, api_key) as remote:
        if not (request_id.isascii() and request_id.isalnum() and remote.cancel(request_id)):
            raise SetupError(f"No live request has the id {quoted(request_id)}; `steadylm top` lists them.")
    click.echo(f"Cancelled {request_id}.")


@click.command()
@click.argument("file", type=click.File("w", lazy=True), default="steadylm-trace.json")
@_remote_options
def trace(file: TextIO, url: str, api_key: str | None) -> None:
    """Write a running server's latest steps and requests to FILE, as a timeline that Perfetto opens."""
    with _asking(url, api_key) as remote:
        timeline = remote.report("trace")
    file.write(timeline)
    click.echo(f"Wrote {file.name}; open it at https://ui.perfetto.dev.", err=True)
