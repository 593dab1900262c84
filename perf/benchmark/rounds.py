"""The contenders take turns on the same prompts, because a machine's speed drifts."""

import random
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import click
import psutil

from perf.benchmark.contenders.interface import Contender
from perf.benchmark.results import Run
from perf.load.closed_loop import RunFailed
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint

_Entry = TypeVar("_Entry")
_IDLE_S = 1.5
"""Every timed run starts on an idle contender. steadylm uses such a pause to make more of its KV cache resident."""


def take_turn(
    contender: Contender, checkpoint: Checkpoint, workloads: Sequence[Workload], round_number: int, model_name: str
) -> tuple[str, list[Run]]:
    """Its description, and its runs. It lives for this turn alone, so it takes nothing from the next one."""
    vocab_size, runs, began_at_s = checkpoint.size("vocab_size"), [], time.monotonic()
    heading = f"Round {round_number}, {model_name}, {contender.name}"
    try:
        with contender.start(checkpoint) as running:
            click.echo(f"{heading}: ready in {time.monotonic() - began_at_s:.0f} s", err=True)
            for workload in workloads:
                if contender.streams or workload.measures_rate:
                    rng = random.Random(f"{workload.name} {round_number}")
                    running.fit(workload)
                    # Each workload has its own, since OpenVINO prepares kernels and grows its cache shape by shape.
                    running.run(workload.warm_up().load(rng, vocab_size))
                    time.sleep(_IDLE_S)
                    psutil.cpu_times_percent()
                    traces = running.run(workload.load(rng, vocab_size))
                    runs.append(
                        Run(round_number, contender.name, workload, traces, psutil.cpu_times_percent().steal / 100)
                    )
                    figures = "; ".join(f"{name} {value:,.1f}" for name, value in runs[-1].figures().items())
                    click.echo(f"{heading}, {workload.name}: {figures}; {runs[-1].stolen:.0%} stolen", err=True)
    except RunFailed as error:
        raise RunFailed(f"{heading}: {error}") from None
    return running.description, runs


def turns(entries: Sequence[_Entry], rounds: int) -> Iterator[tuple[int, _Entry]]:
    """Every other round is backwards, so that a steady drift favours nobody."""
    for round_number in range(1, rounds + 1):
        for entry in entries[:: 1 if round_number % 2 else -1]:
            yield round_number, entry
