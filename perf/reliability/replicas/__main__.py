"""`python -m perf.reliability.replicas [PART...]`. It exits with 1 if a promise of docs/replicas.md is not kept."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil

from perf.reliability.replicas import costs, routing
from perf.reliability.replicas.streams import chat, seeded
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.replicas import ReplicatedServer, running_replicas
from tests.support.server import running_server

PARTS = ("costs", "routing", "kill", "update", "scale")
_SEEDS, _TOKENS, _USERS, _MAX_LOAD_S, _TIMEOUT_S = 16, 48, 8, 900, 400
_LEAST_HITS, _MOST_SHARE = 0.9, 0.65
_FLAGS = ("--stream_interval=1", "--kv_cache_max_tokens=32768", "--threads=1", "--log_requests=false")


def _check(holds: bool, finding: str) -> None:
    if not holds:
        raise click.ClickException(finding)
    click.echo(finding)


def _wait_until(condition: Callable[[], object]) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise click.ClickException(f"nothing came of waiting for {_TIMEOUT_S} s")
        time.sleep(0.5)


@contextlib.contextmanager
def _under_load(server: ReplicatedServer, undisturbed: list[str], label: str) -> Iterator[None]:
    """Locust's users stream throughout, and finish the streams that they have begun."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "undisturbed").write_text(json.dumps(undisturbed))
        command = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py")), "--headless"]
        command += [
            f"--users={_USERS}",
            f"--spawn-rate={_USERS}",
            f"--run-time={_MAX_LOAD_S}",
            f"--host={server.gateway}",
        ]
        command += [f"--stop-timeout={_TIMEOUT_S}", f"--undisturbed={folder}/undisturbed", f"--output-tokens={_TOKENS}"]
        command += ["--only-summary", "--loglevel=ERROR", f"--json-file={folder}/stats"]
        failovers = server.series("steadylm_failovers_total").total()
        with subprocess.Popen(command) as locust:
            try:
                _wait_until(lambda: server.status()["running"] > _USERS // 2)
                yield
            finally:
                locust.send_signal(signal.SIGTERM)
        (row,) = json.loads(Path(folder, "stats.json").read_text())
    failovers = server.series("steadylm_failovers_total").total() - failovers
    _check(
        not locust.returncode and not row["num_failures"] and bool(failovers) == (label == "kill"),
        f"{label}: {row['num_requests']} streams, {row['num_failures']} failed or differed, {failovers} failovers;"
        f" the longest pause was {row['max_response_time'] / 1e3:.1f} s",
    )


def _kill(server: ReplicatedServer) -> None:
    def busiest() -> tuple[int, str]:
        requests = [each for each in server.status()["requests"] if 0 < each["output_tokens"] < _TOKENS // 2]
        names = [each["replica"] for each in requests]
        return max(((names.count(name), name) for name in names), default=(0, ""))

    _wait_until(lambda: busiest()[0] > 1)
    actor = server.actor(name := busiest()[1] or next(iter(server.status()["replicas"])))
    family, began_at_s = actor.children(recursive=True), time.monotonic()
    actor.kill()
    _, alive = psutil.wait_procs(family, _TIMEOUT_S)
    _check(
        not alive,
        f"kill: {len(alive)} of its {len(family)} processes were left after {time.monotonic() - began_at_s:.1f} s",
    )
    _wait_until(lambda: len(server.status()["replicas"].keys() - {name}) == 2)
    click.echo(f"kill: Ray had replaced it after {time.monotonic() - began_at_s:.0f} s")


def _deploy(server: ReplicatedServer, model: str, replicas: int, kept: int, *flags: str) -> None:
    before = server.status()["replicas"].keys()
    actors = list(map(server.actor, before))
    if server.deploy(model, *_FLAGS, *flags, f"--replicas={replicas}").wait():
        raise click.ClickException("steadylm deploy failed")
    _wait_until(lambda: sum(actor.is_running() for actor in actors) == kept)
    after = server.status()["replicas"].keys()
    _check((len(after), len(after & before)) == (replicas, kept), f"replicas {sorted(before)} became {sorted(after)}")


def _show_costs(label: str, measured: dict[str, costs.Cost]) -> None:
    click.echo(f"{label:<26}ms a request   ms a further response   ms a second when idle")
    for kind, cost in measured.items():
        click.echo(f"  {kind:<24}{cost.request_ms:12.2f}{cost.response_ms:24.2f}{cost.idle_ms_per_s:24.1f}")


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
def main(parts: tuple[str, ...], model: str) -> None:
    """Run these parts, or all of them. `update` and `scale` must lose no request, and need no failover."""
    parts = parts or PARTS
    with running_server(model, *_FLAGS) as single, ThreadPoolExecutor(_USERS) as clients:
        if "costs" in parts:
            _show_costs("One server", costs.measure(single))
        single_hits = routing.hit_rate(single.gateway) if "routing" in parts else 0
        undisturbed = list(
            clients.map(lambda seed: chat(single.gateway, seeded(seed, _TOKENS)).content(), range(_SEEDS))
        )

    with running_replicas(model, *_FLAGS, "--replicas=2", "--drain_timeout_s=120") as server:
        if "costs" in parts:
            _show_costs("Two replicas", costs.measure(server))
        if "routing" in parts:
            before = server.series("steadylm_requests_accepted_total")
            hits = routing.hit_rate(server.gateway)
            served = server.series("steadylm_requests_accepted_total") - before
            _check(
                hits >= _LEAST_HITS * single_hits and max(served.values()) <= _MOST_SHARE * served.total(),
                f"routing: {hits:.1%} of prompt tokens were cached, and {single_hits:.1%} on one server"
                f" ({hits / single_hits:.1%} of that); the replicas had {sorted(served.values())} requests",
            )
        if "kill" in parts:
            with _under_load(server, undisturbed, "kill"):
                _kill(server)
        flags = ["--drain_timeout_s=120", *(["--max_batch_size=128"] if "update" in parts else [])]
        if "update" in parts:
            with _under_load(server, undisturbed, "update"):
                _deploy(server, model, 2, 0, *flags)
        if "scale" in parts:
            with _under_load(server, undisturbed, "scale"):
                _deploy(server, model, 1, 1, *flags)


if __name__ == "__main__":
    main()
