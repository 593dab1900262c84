"""`python -m perf.engine.tensor_parallel`: what ranks cost the host, what each holds, and whether they give one rank's
tokens.
"""

import contextlib
import os
import socket
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import click
import psutil
import torch

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.engine.distributed import WORKER_CODEC, WorkerProcesses, WorkerStep, join_tp_group
from steadylm.engine.messages import AddSequences
from steadylm.frontend.engine_client import EngineClient
from steadylm.kernels.collectives import all_reduce_in_rank_order
from steadylm.protocol.outputs import EngineOutputs
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.output import SchedulerOutputBuilder
from steadylm.system.ipc import Channel

_REPEATS, _RECEIVERS, _WIDTH, _TOKENS = 300, 7, 576, 32


class _Run(NamedTuple):
    tokens: list[int]
    ready_s: float
    step_ms: float
    own_megabytes: list[int]


def _cost(call: Callable[[], object]) -> str:
    times_us, began_s = [], time.process_time()
    for _ in range(_REPEATS):
        start_s = time.perf_counter()
        call()
        times_us.append((time.perf_counter() - start_s) * 1e6)
    used_us = (time.process_time() - began_s) / _REPEATS * 1e6
    return f"{statistics.median(times_us):,.0f} us (median), {used_us:,.0f} us of processor time (mean)"


def _plans(rows: int) -> None:
    plan = SchedulerOutputBuilder(entries=[(10**6 + row, row, 700, 1, True) for row in range(rows)]).build()
    pairs, line = [socket.socketpair() for _ in range(_RECEIVERS)], WORKER_CODEC.encode(WorkerStep.of(plan))
    channels = [Channel(ours, WORKER_CODEC) for ours, _ in pairs]

    def send() -> None:
        Channel.send_to_all(channels, WorkerStep.of(plan))
        for _, theirs in pairs:
            theirs.recv(1 << 18)

    print(f"A decode plan of {rows} rows, {len(line):,} bytes, to {_RECEIVERS} sockets and out again: {_cost(send)}")
    print(f"  decoded by a rank: {_cost(lambda: cast(WorkerStep, WORKER_CODEC.decode(line)).plan())}")


def _sums(meeting: str, index: int, _connection: object = None) -> None:
    join_tp_group(Settings(tp_size=2, device="cpu"), meeting, index)
    for rows in (1, 256):
        cost = _cost(partial(all_reduce_in_rank_order, torch.ones(rows, _WIDTH)))
        if not index:
            print(f"A sum of {rows} x {_WIDTH} floats over 2 ranks, with gloo: {cost}")


def _generate(settings: Settings) -> _Run:
    folder, began_s = open_checkpoint(settings.model, weights=True).folder, time.monotonic()
    with contextlib.closing(EngineClient(folder, settings)) as engine:
        engine.wait_until_ready(lambda text: None)
        ready_s, reports = time.monotonic() - began_s, list[EngineOutputs]()
        engine.send(
            AddSequences.of(
                [SequenceRequest(0, 0, 0, tuple(range(100, 116)), SamplingParams(seed=0, max_tokens=_TOKENS))]
            )
        )
        while len(reports) < _TOKENS:
            reports += [each for each in engine.receive(None) if isinstance(each, EngineOutputs) and each.outputs]
        ranks = [each for each in psutil.Process().children(True) if each.status() != psutil.STATUS_ZOMBIE]
        return _Run(
            [report.outputs[0].token for report in reports],
            ready_s,
            statistics.median(report.ended_at_s - report.began_at_s for report in reports) * 1000,
            [rank.memory_full_info().uss // 10**6 for rank in ranks],
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--tp_size", default=3)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
def main(model: str, tp_size: int, device: str) -> None:
    torch.set_num_threads(1)
    runs = {size: _generate(Settings(model=model, tp_size=size, device=device)) for size in (1, tp_size)}
    for size, run in runs.items():
        print(
            f"tp_size {size}: ready in {run.ready_s:.1f} s, {run.step_ms:.1f} ms a step (median),"
            f" MB of unshared host memory {run.own_megabytes}"
        )
    for rows in (1, 256):
        _plans(rows)
    meeting = f"/proc/self/fd/{os.memfd_create('ranks')}"
    WorkerProcesses(2, partial(_sums, meeting))
    _sums(meeting, 0)
    if runs[1].tokens != runs[tp_size].tokens:
        raise click.ClickException(f"The greedy tokens differ: {runs[1].tokens} and {runs[tp_size].tokens}.")
    print(f"The {_TOKENS} greedy tokens are the same.")


if __name__ == "__main__":
    main()
