"""`python -m perf.reliability.soak MODEL`"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import psutil

from perf.reliability.soak.verdict import Reading, StepTimes, judge, plot, step_ms
from tests.support.server import Server, running_server

_CONTEXT, _USERS, _TIME_LIMIT_S = 2048, 24, 1800
_KILLS_AT = (0.25, 0.33, 0.41)
"""Shares of the run. A new engine would hide the old one's leak, so the last one serves most of the requests."""


def _read(server: Server, began_at_s: float) -> Reading:
    memory_bytes = 0
    for process in server.processes():
        try:
            memory_bytes += process.memory_full_info().pss
        except psutil.NoSuchProcess:  # a killed engine
            continue
    return Reading(time.monotonic() - began_at_s, memory_bytes, server.metrics())


def _start_locust(server: Server, requests: int, tally_file: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py")), "--headless"]
    command += ["--only-summary", f"--host={server.grpc}", f"--users={_USERS + 1}", "--spawn-rate=100"]
    command += [
        f"--run-time={_TIME_LIMIT_S}",
        f"--requests={requests}",
        f"--context={_CONTEXT}",
        f"--tally-file={tally_file}",
    ]
    return subprocess.Popen(command)


def soak(server: Server, requests: int, tally_file: Path) -> tuple[list[Reading], int]:
    """Returns the readings, and how many engines were killed."""
    readings, kills, began_at_s = [], 0, time.monotonic()
    with _start_locust(server, requests, tally_file) as locust:
        try:
            while locust.poll() is None:
                time.sleep(1)
                readings.append(_read(server, began_at_s))
                if kills < len(_KILLS_AT) and readings[-1].accepted >= _KILLS_AT[kills] * requests:
                    server.find_process("steadylm.engine.process").kill()
                    kills += 1
        finally:
            locust.terminate()
    for _ in range(30):  # for the last hang-ups to be noticed
        time.sleep(1)
        if not server.metrics()["steadylm_requests_live"] + server.metrics()["steadylm_sequences{running}"]:
            break
    return [*readings, _read(server, began_at_s)], kills


def time_steps_side_by_side(fresh: Server, soaked: Server, requests: int) -> StepTimes:
    """Sends `requests` to each server at the same time, so that a change in the machine's speed affects both.

    The measurement ends when either server has finished, because the other then has the machine to itself.
    """
    servers = (fresh, soaked)
    before = [server.metrics() for server in servers]
    with tempfile.TemporaryDirectory() as directory:
        locusts = [_start_locust(server, requests, Path(directory, str(i))) for i, server in enumerate(servers)]
        while all(locust.poll() is None for locust in locusts):
            time.sleep(0.1)
        after = [server.metrics() for server in servers]
        for locust in locusts:
            locust.wait()
    return StepTimes(*map(step_ms, before, after))


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--requests", default=20_000)
@click.option("--out", type=click.Path(path_type=Path), default="build/soak", help="Where the plot and the log go.")
def main(model: str, requests: int, out: Path) -> None:
    """Soak a real server of MODEL. Then compare its step time with that of a fresh server."""
    out.mkdir(parents=True, exist_ok=True)
    tally_file = out / "tally.json"
    tally_file.unlink(missing_ok=True)
    arguments = (model, f"--max_seq_len={_CONTEXT}", "--max_batch_size=16", "--kv_cache_max_tokens=4096")
    # Fill the kernel cache first. An engine that compiles the kernels keeps the compiler's memory, and the engines
    # that replace it do not. The difference could hide a leak.
    with running_server(*arguments):
        pass
    with running_server(*arguments) as server:
        try:
            readings, kills = soak(server, requests, tally_file)
            with running_server(*arguments) as fresh:
                time_steps_side_by_side(fresh, server, requests // 10)  # warms the fresh server up
                step_times = time_steps_side_by_side(fresh, server, requests // 10)
        finally:
            (out / "server.log").write_text(server.log())
    plot(readings, out / "soak.png")
    checks = judge(readings, step_times, Counter(json.loads(tally_file.read_text())), requests, kills)
    for check in checks:
        click.echo(f"{'pass' if check.passed else 'FAIL'}  {check.text}")
    passed = all(check.passed for check in checks)
    click.echo(f"The soak {'passed' if passed else 'FAILED'}. The plot is {out / 'soak.png'}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
