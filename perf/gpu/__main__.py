"""Runs the parts in a worker process, which is replaced after a failure: a CUDA fault spoils its process for good."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import click

from perf.gpu.job import Job, finds_gpu, run_part

PARTS = {  # each with its function, and its most seconds
    "machine": ("speed:describe_machine", 60),
    "logits": ("checks:logits_equal_transformers", 90),
    "invariance": ("checks:answer_is_a_function_of_the_request", 90),
    "graphs": ("checks:graphs_change_nothing", 45),
    "overlap": ("checks:overlap_changes_nothing", 45),
    "speed": ("speed:measure_speed", 200),
    "profile": ("speed:profile_kernels", 60),
    "transformers": ("speed:measure_transformers", 60),
    "kernels": ("checks:kernels_equal_the_reference", 200),
}
_TOTAL_S = 465


class _Worker:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.setsid)
        self._pid = self._pool.submit(os.getpid).result()

    def finds_gpu(self) -> bool:
        return self._pool.submit(finds_gpu).result()

    def run(self, function: str, job: Job, limit_s: float) -> str:
        """What went wrong, if anything did."""
        try:
            self._pool.submit(run_part, function, dataclasses.replace(job, limit_s=limit_s)).result(limit_s)
        except TimeoutError:
            return f"It was stopped after {limit_s:.0f} s."
        except BrokenProcessPool:
            return "Its process died."
        except Exception as error:
            return f"```\n{str(error.__cause__ or traceback.format_exc())[-3000:]}\n```"
        return ""

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._pool.shutdown()


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--part", "names", type=click.Choice(PARTS), multiple=True, help="Repeatable.  [default: all]")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A model's config.json.  [default: Llama-3.1-8B's shape]",
)
@click.option(
    "--toy", is_flag=True, help="A few tokens of a tiny model, interpreted on the CPU. Its figures mean nothing."
)
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), default="gpu-check.md", help="Where to write."
)
def main(names: tuple[str, ...], config: Path | None, toy: bool, report: Path) -> None:
    """Check and measure the GPU path. The exit status is 1 if any part fails, or is not reached in time."""
    if toy:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    job, deadline_s, outcomes = Job.of(config, toy, report.absolute()), time.monotonic() + _TOTAL_S, {}
    worker: _Worker | None = None
    try:
        worker = _Worker()
        if not toy and not worker.finds_gpu():
            raise click.ClickException("This Python's torch finds no GPU; set PYTHON to one that does, or pass --toy.")
        report.write_text("# GPU check\n")
        for name in names or PARTS:
            (function, limit_s), began_at_s = PARTS[name], time.monotonic()
            job.say(f"\n## {name}\n")
            failure = "There was no time left for it; run it with --part."
            if deadline_s - began_at_s > 5:
                worker = worker or _Worker()
                failure = worker.run(function, job, min(limit_s, deadline_s - time.monotonic()))
            if failure:
                job.say(failure)
                if worker:
                    worker.close()
                worker = None
            outcomes[name] = f"{'FAILED' if failure else 'passed'} in {time.monotonic() - began_at_s:.0f} s"
    finally:
        if worker:
            worker.close()
    job.say("\n## Summary\n\n" + "\n".join(f"- {name}: {outcome}" for name, outcome in outcomes.items()))
    raise SystemExit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
