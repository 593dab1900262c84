"""`python -m perf.serving.gateway`: the gateway's share of the server's CPU time, and its health under large bodies."""

import contextlib
import http.client
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import click

from perf.load.completions_client import run_load
from perf.load.workloads import WORKLOADS
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, cpu_time_s, running_server

_LARGE_BODY_BYTES, _LARGE_BODIES = 27_000_000, 40


@contextlib.contextmanager
def _call(server: Server, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection(server.gateway, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body)
        yield connection.getresponse()


def cpu_ms(server: Server) -> Counter[str]:
    gateway = server.find_process("steadylm.gateway.process")
    used_ms: Counter[str] = Counter()
    for process in server.processes():
        used_ms["gateway" if process == gateway else "others"] += round(cpu_time_s(process) * 1000)
    return used_ms


def health_times_s(server: Server, large_bodies: int) -> list[float]:
    """While four clients send that many oversized requests between them, or for 100 probes if there are none."""
    body, times_s = json.dumps({"prompt": "x" * _LARGE_BODY_BYTES}).encode(), list[float]()

    def send() -> int:
        with _call(server, "/v1/completions", body) as response:
            return response.status

    with ThreadPoolExecutor(4) as threads:
        sending = [threads.submit(send) for _ in range(large_bodies)]
        while not all(each.done() for each in sending) or (not sending and len(times_s) < 100):
            began_at_s = time.perf_counter()
            with _call(server, "/health") as response:
                if response.status != 200:
                    raise click.ClickException(f"/health gave {response.status}")
            times_s.append(time.perf_counter() - began_at_s)
    if statuses := {each.result() for each in sending} - {413}:
        raise click.ClickException(f"a large body got {statuses}")
    return times_s


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--runs", type=click.IntRange(1), default=3, help="Runs of W2.")
def main(model: str, runs: int) -> None:
    """Measure what the gateway costs. Keep the machine otherwise idle."""
    workload, vocab_size = WORKLOADS["W2"], open_checkpoint(model, weights=True).size("vocab_size")
    with running_server(model) as server:
        run_load(server.gateway, workload.warm_up().load(random.Random(0), vocab_size))
        for run in range(1, runs + 1):
            before, began_at_s = cpu_ms(server), time.perf_counter()
            run_load(server.gateway, workload.load(random.Random(run), vocab_size))
            rate, used = workload.counted_tokens / (time.perf_counter() - began_at_s), cpu_ms(server) - before
            click.echo(
                f"W2: {rate:.0f} tokens/s; the gateway took {used['gateway'] / used.total():.1%} of the CPU time"
            )
        for label, count in (("when idle", 0), (f"during {_LARGE_BODIES} bodies of 27 MB", _LARGE_BODIES)):
            times_s = health_times_s(server, count)
            median_ms, longest_ms = statistics.median(times_s) * 1e3, max(times_s) * 1e3
            click.echo(f"/health {label}: median {median_ms:.0f} ms, longest {longest_ms:.0f} ms")


if __name__ == "__main__":
    main()
