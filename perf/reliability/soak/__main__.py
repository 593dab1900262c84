"""`python -m perf.reliability.soak MODEL`"""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click
import psutil

from perf.load.raw_stream import Outcome
from perf.reliability.checks import Check, print_checks
from perf.reliability.hang_ups.crowd import Crowd, Route
from perf.reliability.soak.faults import fault_option, inflict_faults
from perf.reliability.soak.traffic import MAX_SEQ_LEN, running_traffic
from perf.reliability.soak.verdict import Reading, compare_speed, judge, plot
from tests.support.server import Server, cpu_time_s, memory_bytes, running_server

_REQUESTS_PER_TURN = 200
_KILLS_AT = (0.25, 0.33, 0.41)
"""Shares of the run. A new engine would hide the old one's leak, so the last one serves most of the requests."""
_HANG_UPS_AT = (0.02, 0.5, 0.7)
"""Shares of the run. A crowd raises the peak of memory use, so the first comes before memory is first compared."""
_REQUESTS_PER_CROWD_MEMBER, _CROWD_HOLD_S = 20, 2


def _read(server: Server, began_at_s: float) -> Reading:
    cpu_s = 0.0
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # a killed engine
            cpu_s += cpu_time_s(process)
    return Reading(time.monotonic() - began_at_s, memory_bytes(server), cpu_s, server.metrics())


async def _hang_up_together(server: Server, size: int) -> int:
    """Returns how many of the streams were refused or failed before the hang-up."""
    async with Crowd(server, Route.GATEWAY, size) as crowd:
        await asyncio.sleep(_CROWD_HOLD_S)
    return crowd.ended_early[Outcome.REFUSED] + crowd.ended_early[Outcome.FAILED]


def soak(server: Server, requests: int, out: Path) -> list[Check]:
    """Sends the requests, with three mass hang-ups and three engine kills. Writes the plot, and returns the checks."""
    crowds, crowd_size, crowd_losses = 0, max(requests // _REQUESTS_PER_CROWD_MEMBER, 1), 0
    readings, kills, began_at_s = [], 0, time.monotonic()
    with running_traffic(server, requests, out / "tally.json") as traffic:
        while traffic.is_running:
            time.sleep(1)
            readings.append(_read(server, began_at_s))
            progress = (readings[-1].accepted - crowds * crowd_size) / requests
            if crowds < len(_HANG_UPS_AT) and progress >= _HANG_UPS_AT[crowds]:
                crowd_losses += asyncio.run(_hang_up_together(server, crowd_size))
                crowds += 1
            elif kills < len(_KILLS_AT) and progress >= _KILLS_AT[kills]:
                server.find_process("steadylm.engine.process").kill()
                kills += 1
        tally = traffic.wait()
    for _ in range(30):  # for the last hang-ups to be noticed
        time.sleep(1)
        if not server.metrics()["steadylm_requests_live"] + server.metrics()["steadylm_sequences{running}"]:
            break
    readings.append(_read(server, began_at_s))
    plot(readings, out / "soak.png")
    text = f"{crowds} mass hang-ups of {crowd_size:,} streams, {crowd_losses} refused or failed before that"
    return [*judge(readings, tally, requests, kills), Check(crowds > 0 and not crowd_losses, text)]


def run_side_by_side(soaked: Server, fresh: Server, requests: int, out: Path) -> list[Check]:
    """Compares the speed of the soaked server with that of a newly started one.

    `requests` is the number that warm the fresh server up, and also the number that each server is then timed on. The
    load alternates between the servers, so they do not compete for cores, and a slow spell of the machine affects both.
    """

    def send(server: Server, count: int) -> int:
        """Returns how many of the requests were lost."""
        with running_traffic(server, count, out / "turn-tally.json") as traffic:
            return traffic.wait()["lost"]

    lost, began_at_s = send(fresh, requests), time.monotonic()
    soaked_before, fresh_before = _read(soaked, began_at_s), _read(fresh, began_at_s)
    for _ in range(math.ceil(requests / _REQUESTS_PER_TURN)):
        lost += send(soaked, _REQUESTS_PER_TURN) + send(fresh, _REQUESTS_PER_TURN)
    return compare_speed((soaked_before, _read(soaked, began_at_s)), (fresh_before, _read(fresh, began_at_s)), lost)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--requests", default=20_000)
@click.option("--out", type=click.Path(path_type=Path), default="build/soak", help="Where the plot and the logs go.")
@fault_option
def main(model: str, requests: int, out: Path, faults: Sequence[str]) -> None:
    """Soak a real server of MODEL, and compare its speed with a fresh server's. Then kill and freeze each process."""
    out.mkdir(parents=True, exist_ok=True)
    arguments = (model, f"--max_seq_len={MAX_SEQ_LEN}", "--max_batch_size=16", "--kv_cache_max_tokens=4096")
    # Fill the kernel cache first. An engine that compiles the kernels keeps the compiler's memory, and the engines
    # that replace it do not. That would inflate the early readings, and could hide a leak.
    with running_server(*arguments):
        pass
    with running_server(*arguments) as server:
        try:
            checks = soak(server, requests, out)
            with running_server(*arguments) as fresh:
                try:
                    checks += run_side_by_side(server, fresh, max(requests // 10, 1), out)
                finally:
                    (out / "fresh-server.log").write_text(fresh.log())
        finally:
            (out / "server.log").write_text(server.log())
    passed = print_checks(checks + inflict_faults(model, faults))
    click.echo(f"The soak {'passed' if passed else 'FAILED'}. The plot is {out / 'soak.png'}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
