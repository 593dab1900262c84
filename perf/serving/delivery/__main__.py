"""`python -m perf.serving.delivery`."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import click

from perf.serving.delivery.clients import Stream, StreamLoad, stream_through_gateway, stream_through_grpc
from perf.serving.delivery.stand_in import stand_in_server
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, cpu_time_s

_OUTPUT_TOKENS = 512
_TARGET_GAP_S = 0.5
_PROCESSES = {"gateway": "steadylm.gateway", "engine": "steadylm.engine", "llm": "/llm/", "tokenizer": "/tokenizer/"}


class _Route(NamedTuple):
    drive: Callable[[Server, StreamLoad], list[Stream]]
    num_streams: int
    step_s: float
    target_rate: int


_ROUTES = {
    "gateway": _Route(stream_through_gateway, num_streams=1024, step_s=0.024, target_rate=40_000),
    "grpc": _Route(stream_through_grpc, num_streams=256, step_s=0.02, target_rate=12_000),
}


def _cpu_times_ms(server: Server) -> Counter[str]:
    times_ms: Counter[str] = Counter()
    for process in server.processes():
        command = " ".join(process.cmdline())
        name = next((name for name, text in _PROCESSES.items() if text in command), "Triton and the rest")
        times_ms[name] += round(1000 * cpu_time_s(process))
    return times_ms


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder, for its tokenizer.")
@click.option("--route", "route_name", type=click.Choice(list(_ROUTES)), default="gateway")
@click.option("--seconds", type=click.IntRange(1, 600), default=30, help="How long to measure, once all have joined.")
def main(model: str, route_name: str, seconds: int) -> None:
    """Stream from a stand-in engine. Keep the machine otherwise idle.

    The engine offers 42,667 tokens a second to 1,024 chats through the gateway, or 12,800 to 256 streams through gRPC.
    """
    route = _ROUTES[route_name]
    ramp_s = _OUTPUT_TOKENS * route.step_s
    with stand_in_server(model, route.num_streams, route.step_s) as server:
        before_ms = _cpu_times_ms(server)
        streams = route.drive(server, StreamLoad(route.num_streams, _OUTPUT_TOKENS, ramp_s, ramp_s + 1 + seconds))
        used_ms = _cpu_times_ms(server) - before_ms
    if any(sum(tokens for _, tokens in stream.chunks) != _OUTPUT_TOKENS for stream in streams):
        raise click.ClickException("a stream got the wrong number of tokens")

    start_s = streams[0].sent_at_s + ramp_s + 1
    window = [tokens for stream in streams for at_s, tokens in stream.chunks if start_s <= at_s < start_s + seconds]
    firsts_ms = [1000 * (stream.chunks[0][0] - stream.sent_at_s) for stream in streams]
    gap_s = max(b[0] - a[0] for stream in streams for a, b in itertools.pairwise(stream.chunks))
    merged = sum(stream.chunks[0][1] != 1 for stream in streams)
    rate = sum(window) / seconds
    costs = (f"{name} {1000 * ms / (len(streams) * _OUTPUT_TOKENS):.1f}" for name, ms in used_ms.most_common())
    click.echo(f"{rate:,.0f} tokens/s in {len(window) / seconds:,.0f} chunks/s, over {route.num_streams:,} streams")
    click.echo(f"First token: median {statistics.median(firsts_ms):.0f} ms, longest {max(firsts_ms):.0f} ms")
    click.echo(f"First tokens that waited for another: {merged} of {len(streams)}")
    click.echo(f"Longest gap: {gap_s:.3f} s")
    click.echo(f"Microseconds of CPU for each token: {', '.join(costs)}")
    raise SystemExit(rate < route.target_rate or gap_s > _TARGET_GAP_S or merged > 0)


if __name__ == "__main__":
    main()
