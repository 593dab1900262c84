"""The share of the server's CPU time on W2 that goes to being observable: `python -m perf.serving.observability
[MODEL]`.

py-spy samples the running threads of each process that takes part. The share of a process's samples that are in that
code, times the CPU time of the process, is its cost. The engine's kernel threads are charged as its Python thread is,
and all of the launcher counts, since it relays the log. Triton's own part in a metric's update is not seen.
"""

import random
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import psutil

from perf.load.completions_client import run_load
from perf.load.workloads import WORKLOADS
from steadylm import metrics
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.frontend.request_manager import RequestManager
from steadylm.frontend.request_state import RequestState, SequenceHistory
from steadylm.gateway.backend import Backend
from steadylm.gateway.handler import request_origin
from steadylm.scheduler.output import SchedulerOutput
from steadylm.scheduler.scheduler import Scheduler
from tests.support.server import cpu_time_s, running_server

_SAMPLES_PER_S = 200
_METRICS_FOLDER = metrics.__name__.replace(".", "/") + "/"


def _frames_of(*functions: Callable[..., object]) -> str:
    """Returns a regex for py-spy's frames of these functions. They are passed as objects, so a rename fails mypy."""
    return "|".join(rf"\b{function.__name__} \(" for function in functions)


_OBSERVING = {
    "llm/1/model.py": f"{_METRICS_FOLDER}|"
    + _frames_of(RequestManager._record_progress, SequenceHistory.on_admitted, RequestState.perf_metrics),
    "steadylm.engine.process": _frames_of(Scheduler._stats, SchedulerOutput.step_started),
    "steadylm.gateway.process": _frames_of(Backend._report_stalled_readers, request_origin),
}
"""For each process, named by a part of its command line, a regex for the stack frames that count as observability."""


def count_samples(profile: str, frames: str) -> tuple[int, int]:
    """Those with one of the frames on their stack, and all."""
    stacks = [line.rpartition(" ") for line in profile.splitlines()]
    return sum(int(n) for stack, _, n in stacks if re.search(frames, stack)), sum(int(n) for *_, n in stacks)


def _profile(process: psutil.Process, path: Path) -> subprocess.Popen[bytes]:
    command = [str(Path(sys.executable).with_name("py-spy")), "record", "--format=raw", "--nonblocking"]
    command += ["--full-filenames", f"--rate={_SAMPLES_PER_S}", f"--pid={process.pid}", f"--output={path}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


@click.command(help=__doc__)
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1), help="How often W2 is run.")
def main(model: str, rounds: int) -> None:
    checkpoint, workload, rng = open_checkpoint(model, weights=True), WORKLOADS["W2"], random.Random(0)
    vocab_size = checkpoint.size("vocab_size")
    with running_server(checkpoint.folder) as server, tempfile.TemporaryDirectory() as scratch:
        run_load(server.gateway, workload.warm_up().load(rng, vocab_size))
        profiled = {name: (server.find_process(name), Path(scratch, str(n))) for n, name in enumerate(_OBSERVING)}
        profilers = [_profile(*target) for target in profiled.values()]
        before = {process: cpu_time_s(process) for process in server.processes()}
        try:
            for _ in range(rounds):
                run_load(server.gateway, workload.load(rng, vocab_size))
        finally:
            spent_s = {process: cpu_time_s(process) - start_s for process, start_s in before.items()}
            for profiler in profilers:
                profiler.send_signal(signal.SIGINT)
                profiler.wait()
        observing_s = spent_s[server.processes()[0]]
        click.echo(f"the launcher: {observing_s:.2f} s")
        for name, (process, path) in profiled.items():
            hits, samples = count_samples(path.read_text(), _OBSERVING[name]) if path.exists() else (0, 0)
            if not samples:
                raise click.ClickException(f"py-spy took no sample of {name}; it needs leave to trace processes")
            observing_s += spent_s[process] * hits / samples
            click.echo(f"{name}: {hits:,} of {samples:,} samples, of {spent_s[process]:.2f} s")
    total_s = sum(spent_s.values())
    click.echo(f"Observation took {observing_s:.2f} of {total_s:.1f} s of CPU time: {observing_s / total_s:.2%}")
    sys.exit(observing_s >= 0.02 * total_s)


if __name__ == "__main__":
    main()
