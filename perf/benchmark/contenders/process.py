"""The benchmark's end of a worker, which may run in another Python environment."""

import contextlib
import os
import pickle
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from perf.benchmark.contenders.interface import Running
from perf.load.closed_loop import Load, RunFailed, Trace

_ROOT = Path(__file__).parents[3]


@contextlib.contextmanager
def running_worker(
    python: str | Path, worker: str, *arguments: str | Path, environment: Mapping[str, str] | None = None
) -> Iterator[Running]:
    reading, writing = os.pipe()  # not standard output, which libraries print to
    command = [python, "-m", f"perf.benchmark.contenders.{worker}", *arguments, str(writing)]
    variables = {**os.environ, **(environment or {})}
    with tempfile.NamedTemporaryFile(prefix="steadylm-", suffix=".log") as log, os.fdopen(reading, "rb") as answers:
        with os.fdopen(writing):
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=_ROOT, env=variables, pass_fds=[writing]
            )
        loads = process.stdin
        assert loads

        def receive() -> Any:
            try:
                answer = pickle.load(answers)
            except EOFError:
                raise RunFailed(f"its process ended:\n{Path(log.name).read_text(errors='replace')[-4000:]}") from None
            if isinstance(answer, RunFailed):
                raise answer
            return answer

        def run(load: Load) -> list[Trace]:
            pickle.dump(load, loads)
            loads.flush()
            return list(receive())

        try:
            yield Running(receive(), run)
        finally:
            try:
                loads.close()
                process.wait(30)
            finally:
                process.kill()
