"""`python -m perf hang_ups`"""

import contextlib
import sys
import tempfile

import click

from perf.load.raw_stream import Outcome
from perf.reliability.checks import Check, print_checks
from perf.reliability.hang_ups.crowd import MAX_TOKENS, Route
from perf.reliability.hang_ups.measure import Recovery, measure
from perf.reliability.hang_ups.throttle import on_one_core, stopped_half_the_time
from perf.reliability.tiny_model import write_tiny_model
from tests.support.server import running_server

_CONTEXT = 2 * MAX_TOKENS
_STREAMS, _TARGET_S = 5000, 5
_HALF_CORE_STREAMS, _HALF_CORE_TARGET_S = 1000, 15
_MAX_STARTED = 0.05
"""Some requests start after the hang-up has begun, because closing thousands of connections takes the client time."""


def judge(recovery: Recovery, target_s: float) -> list[Check]:
    """The server must accept the whole crowd, or the run is too easy."""
    refused, failed = recovery.ended_early[Outcome.REFUSED], recovery.ended_early[Outcome.FAILED]
    is_valid, started = not failed and not refused, recovery.started_afterwards
    return [
        Check(is_valid, f"{recovery.live_at_hang_up:,} live at the hang-up, {refused:,} refused, {failed:,} failed"),
        Check(recovery.free_s <= target_s, f"everything was free after {recovery.free_s:.2f} s ({target_s} s)"),
        Check(recovery.served_s <= target_s, f"a new request was served in {recovery.served_s:.2f} s ({target_s} s)"),
        Check(
            started <= _MAX_STARTED * recovery.live_at_hang_up, f"{started:,} started afterwards ({_MAX_STARTED:.0%})"
        ),
        *(probes.check() for probes in recovery.probes),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--streams", type=click.IntRange(1), help="Default: 5,000, or 1,000 with --half-core.")
@click.option(
    "--route",
    type=click.Choice(Route, case_sensitive=False),
    default="gateway",
    help="grpc opens a tritonclient stream for each request. flood sends all on one stream, and also probes /status.",
)
@click.option("--hold", "hold_s", type=float, help="Hang up after these seconds. Default: once all have arrived.")
@click.option("--half-core", is_flag=True, help="Hold the server to half a core.")
def main(model: str | None, streams: int | None, route: Route, hold_s: float | None, half_core: bool) -> None:
    """Open many long streams to a server of MODEL, hang up all at once, and time the recovery.

    The default model is a two-layer Llama with random weights.
    """
    default_streams, target_s = (_HALF_CORE_STREAMS, _HALF_CORE_TARGET_S) if half_core else (_STREAMS, _TARGET_S)
    streams = streams or default_streams
    with contextlib.ExitStack() as stack:
        folder = model or write_tiny_model(stack.enter_context(tempfile.TemporaryDirectory()), _CONTEXT)
        with on_one_core() if half_core else contextlib.nullcontext():
            flags = ("--kv_cache_max_tokens=16384", f"--max_queued_requests={streams}")
            server = stack.enter_context(running_server(folder, *flags))
        if half_core:
            stack.enter_context(stopped_half_the_time(server))
        recovery = measure(server, route, streams, hold_s)
    click.echo(
        f"{streams:,} streams hung up after {recovery.open_s:.1f} s. Afterwards {recovery.accepted_afterwards:,} of"
        f" them were accepted, and {recovery.started_afterwards:,} had a first step."
        f" The server used {recovery.cores:.2f} cores to recover."
    )
    sys.exit(not print_checks(judge(recovery, target_s)))


if __name__ == "__main__":
    main()
