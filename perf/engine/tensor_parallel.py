"""`python -m perf tensor_parallel`: what ranks cost in collectives, traffic, time and memory.

It runs one rank, ranks that gather (a CPU, or GPUs with `deterministic`), and ranks that all-reduce (the GPU's default
mode), all on the same kernels. It fails unless the ranks that gather give one rank's logprobs, bit for bit.
"""

import contextlib
import itertools
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, cast
from unittest import mock

import click
import psutil
import torch
from torch import Tensor

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.distributed import WORKER_CODEC, WorkerStep, start_tp_group
from steadylm.engine.engine import Engine
from steadylm.engine.messages import LoadEngine
from steadylm.kernels import collectives
from steadylm.protocol.outputs import TokenOutput
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.output import SchedulerOutputBuilder
from steadylm.system.ipc import Channel

_REPEATS, _RECEIVERS = 300, 7
_BATCH, _PREFILL_TOKENS, _PREFILLS = 16, 256, 5


@dataclass
class _Traffic:
    """Counts rank 0's collectives, and the bytes that it would receive in them from a ring algorithm."""

    calls: int = 0
    received_bytes: float = 0

    @contextlib.contextmanager
    def counting(self, ranks: int) -> Iterator[None]:
        def counted(collective: Callable[[Tensor], Tensor], copies: float) -> Callable[[Tensor], Tensor]:
            def call(x: Tensor) -> Tensor:
                self.calls += 1
                self.received_bytes += copies * x.nbytes
                return collective(x)

            return call

        with mock.patch.multiple(
            collectives,
            all_gather=counted(collectives.all_gather, ranks - 1),
            all_reduce=counted(collectives.all_reduce, 2 * (ranks - 1) / ranks),
            broadcast=counted(collectives.broadcast, 1),
        ):
            yield


class _Step(NamedTuple):
    ms: float
    collectives: float
    received_bytes: float


class _Run(NamedTuple):
    steps: dict[str, _Step]
    """The medians of each kind of step."""
    outputs: list[tuple[int, float]]
    ready_s: float
    own_megabytes: list[int]
    is_gpu: bool


class _Workload:
    def __init__(self, engine: Engine, traffic: _Traffic, vocab_size: int) -> None:
        self._engine, self._traffic, self._vocab_size, self._ids = engine, traffic, vocab_size, itertools.count()
        self.outputs: list[tuple[int, float]] = []

    def medians(self, decode_steps: int) -> dict[str, _Step]:
        """A shape's first step is left out, because it records the graph that the others replay."""
        steps = {f"Decode, batch {size}": self._generate(size, 4, decode_steps + 2)[2:] for size in (1, _BATCH)}
        prefills = [self._generate(1, _PREFILL_TOKENS, 1)[0] for _ in range(_PREFILLS + 1)]
        steps[f"Prefill, {_PREFILL_TOKENS} tokens"] = prefills[1:]
        return {name: _Step(*map(statistics.median, zip(*each, strict=True))) for name, each in steps.items()}

    def _generate(self, sequences: int, prompt_tokens: int, max_tokens: int) -> list[_Step]:
        engine, traffic, steps = self._engine, self._traffic, []
        sampling = SamplingParams(seed=0, temperature=0, max_tokens=max_tokens, return_log_probs=True)
        for each in itertools.islice(self._ids, sequences):
            prompt = tuple((100 + each + position) % self._vocab_size for position in range(prompt_tokens))
            engine.scheduler.add(SequenceRequest(each, 0, 0, prompt, sampling))
        outputs: list[TokenOutput] = []
        while engine.has_work:
            before, began_s = replace(traffic), time.perf_counter()
            outputs += engine.step().outputs
            ms = (time.perf_counter() - began_s) * 1000
            steps.append(_Step(ms, traffic.calls - before.calls, traffic.received_bytes - before.received_bytes))
        outputs.sort(key=lambda output: output.sequence_id)
        self.outputs += [(output.token, output.logprob) for output in outputs]
        return steps


def _exit(cause: str) -> NoReturn:
    print(cause, flush=True)
    os._exit(1)


def _run_as_rank_0(checkpoint: Checkpoint, settings: Settings, all_reduce: bool, decode_steps: int) -> _Run:
    torch.set_grad_enabled(False)
    traffic, began_s = _Traffic(), time.monotonic()
    with traffic.counting(settings.tp_size), contextlib.ExitStack() as lifetime:
        if settings.tp_size == 1:
            builder, engine = load_engine(checkpoint, settings, lambda text: None)
        else:
            load = LoadEngine(str(checkpoint.folder), settings, None, None)
            builder, engine = start_tp_group(checkpoint, load, lambda _: None, _exit, lifetime, all_reduce=all_reduce)
        ready_s, workload = time.monotonic() - began_s, _Workload(engine, traffic, builder.model.vocab_size)
        steps = workload.medians(decode_steps)
        memory = [rank.memory_full_info().uss // 10**6 for rank in (psutil.Process(), *psutil.Process().children())]
        return _Run(steps, workload.outputs, ready_s, memory, builder.kernels.platform.is_gpu)


def _run(checkpoint: Checkpoint, settings: Settings, all_reduce: bool, decode_steps: int) -> _Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        run = process.submit(_run_as_rank_0, checkpoint, settings, all_reduce, decode_steps).result()
    if not (run.is_gpu and settings.use_cuda_graph and settings.tp_size > 1):
        return run
    # A CUDA graph replays its collectives without Python, so they are counted in a run that has none.
    counted = _run(checkpoint, replace(settings, use_cuda_graph=False), all_reduce, decode_steps)
    return run._replace(steps={name: counted.steps[name]._replace(ms=step.ms) for name, step in run.steps.items()})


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


def _print_table(runs: dict[str, _Run]) -> None:
    print("| Step | Ranks | Collectives | kB that a rank receives | ms (median) |\n|---|---|--:|--:|--:|")
    for kind in next(iter(runs.values())).steps:
        for name, run in runs.items():
            ms, calls, received_bytes = run.steps[kind]
            print(f"| {kind} | {name} | {calls:,.0f} | {received_bytes / 1000:,.0f} | {ms:,.1f} |")
    print()
    for name, run in runs.items():
        print(f"{name}: ready in {run.ready_s:.1f} s, MB of unshared host memory {run.own_megabytes}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--tp_size", type=click.IntRange(2), default=3)
@click.option("--ep_size", default=1)
@click.option("--enable_attention_dp", is_flag=True)
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--decode_steps", type=click.IntRange(1), default=24, help="Timed steps at each batch size.")
def main(model: str, tp_size: int, ep_size: int, enable_attention_dp: bool, device: str, decode_steps: int) -> None:
    torch.set_num_threads(1)
    checkpoint = open_checkpoint(model, weights=True)
    single = Settings(
        model=model,
        device=device,
        deterministic=True,
        disable_overlap_scheduler=True,  # so that a step's time is its own
        max_batch_size=_BATCH,
        max_seq_len=_PREFILL_TOKENS + decode_steps + 8,
    )
    sharded = replace(single, tp_size=tp_size, ep_size=ep_size, enable_attention_dp=enable_attention_dp)
    modes = {"1": (single, False), f"{tp_size}, gather": (sharded, False), f"{tp_size}, all-reduce": (sharded, True)}
    runs = {name: _run(checkpoint, *mode, decode_steps) for name, mode in modes.items()}
    _print_table(runs)
    for rows in (1, 256):
        _plans(rows)
    expected, gathered, reduced = (run.outputs for run in runs.values())
    for name, outputs in (("gathering", gathered), ("the all-reduce", reduced)):
        same = sum(ours == theirs for ours, theirs in zip(outputs, expected, strict=True))
        print(f"With {name}, {same} of {len(expected)} greedy tokens have the id and the logprob bits of one rank.")
    if gathered != expected:
        raise click.ClickException("The ranks that gather must give the bits of one rank.")


if __name__ == "__main__":
    main()
