"""The command line of `scripts/gpu-check`. `stages` lists the work, and `workers` runs it."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path

import click

from perf.gpu.job import Job
from perf.gpu.report import Report
from perf.gpu.stages import PARTS, STAGE_LIMIT_S, STAGES, estimated_duration_s, tasks_of
from perf.gpu.workers import Workers
from steadylm.system.host import allowed_cores


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option(
    "--stage",
    "stages",
    type=click.IntRange(min(STAGES), max(STAGES)),
    multiple=True,
    help="1: kernels and logits. 2: families and features. 3: the tile sweep. 4: speed. 5: several GPUs."
    " Repeatable.  [default: all, in turn]",
)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, help="Run only this part. Repeatable.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A model's config.json.  [default: Llama-3.1-8B's shape]",
)
@click.option(
    "--toy", is_flag=True, help="A few tokens of a tiny model, interpreted on the CPU. Its figures mean nothing."
)
@click.option(
    "--dry-run", is_flag=True, help="The real sizes against a stub of the GPU. No value is computed or compared."
)
@click.option(
    "--jobs",
    type=click.IntRange(1),
    help="Most tasks at once.  [default: one for each core on a card; 1 with --config, --toy or --dry-run]",
)
@click.option("--time-limit", type=click.IntRange(60), default=STAGE_LIMIT_S, metavar="SECONDS", help="For each stage.")
@click.option(
    "--tile-table",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The table that stage 3 writes and stage 4 reads.  [default: tile-table.json, beside the report]",
)
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), default="gpu-check.md", help="Where to write."
)
def main(
    stages: tuple[int, ...],
    parts: tuple[str, ...],
    config: Path | None,
    toy: bool,
    dry_run: bool,
    jobs: int | None,
    time_limit: int,
    tile_table: Path | None,
    report: Path,
) -> None:
    """Check and measure the GPU path. The exit status is 1 if any part fails, or is not reached in time."""
    if stages and parts:
        raise click.UsageError("Give --stage or --part, but not both.")
    if toy and dry_run:
        raise click.UsageError("Give --toy or --dry-run, but not both.")
    try:
        job = Job.of(config, toy, report.absolute())
    except ValueError as error:
        raise click.BadParameter(f"{config} is not JSON: {error}", param_hint="--config") from None
    os.environ.pop("TRITON_INTERPRET", None)
    if toy:
        os.environ["TRITON_INTERPRET"] = "1"
    if toy or dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    runs = [tasks_of(parts)] if parts else [STAGES[stage] for stage in stages or STAGES]
    most_tasks = jobs or (1 if toy or dry_run or config else allowed_cores())  # claims of memory are for our shapes

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder, contextlib.closing(Workers(most_tasks)) as workers:
        if not toy and not dry_run:
            if not workers.finds_gpu():
                raise click.ClickException(
                    "This Python's torch finds no GPU; set PYTHON to one that does, or pass --toy."
                )
            print(f"The estimate is {sum(estimated_duration_s(tasks, most_tasks) for tasks in runs)} s.")
        job = dataclasses.replace(
            job, dry_run=dry_run, scratch=Path(folder), table_file=tile_table and tile_table.absolute()
        )
        job.report.parent.mkdir(parents=True, exist_ok=True)
        results = Report(job.report, job.scratch)
        for tasks in runs:
            workers.run(tasks, job, results, time_limit)
    print(f"\n{results.summary()}")
    raise SystemExit(results.has_failures)


if __name__ == "__main__":
    main(prog_name="scripts/gpu-check")
