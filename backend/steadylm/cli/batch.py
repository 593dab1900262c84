"""The `batch` command."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from steadylm.cli.options import SettingsCommand, resolve_with_notices, setting_options

_FILE = click.Path(path_type=Path, readable=False)


class _BatchCommand(SettingsCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`SettingsCommand` knows which long flags take a value, but would count a short flag's as an argument."""
        return super().parse_args(ctx, [{"-i": "--input", "-o": "--output"}.get(word, word) for word in args])


@click.command(cls=_BatchCommand)
@click.argument("model", required=False)
@click.option(
    *("-i", "--input", "--input-file", "--input_file", "input_path"),
    type=_FILE,
    required=True,
    help="A JSONL file in OpenAI's batch format, or - for stdin.",
)
@click.option(
    *("-o", "--output", "--output-file", "--output_file", "output_path"),
    type=_FILE,
    required=True,
    help="The JSONL file for the answers. If this job has begun it, the job resumes.",
)
@setting_options
def batch(input_path: Path, output_path: Path, **options: Any) -> None:
    """Answer each request of a JSONL file with MODEL, on a private server.

    The output has a line for each request, in order. After an interruption, the same command resumes.
    """
    from steadylm.offline.batch_job import run_batch  # aiohttp and FastAPI are slow to import
    from steadylm.offline.private_server import offline_settings

    _check_paths(input_path, output_path)
    settings = offline_settings(resolve_with_notices(options))
    try:
        summary = run_batch(settings, input_path, output_path)
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command resumes.", err=True)
        sys.exit(130)
    num_new, num_answers = summary.num_lines - summary.num_resumed, summary.num_lines - summary.num_errors
    work = f"This run wrote {num_new:,} in {summary.seconds:,.1f} s." if num_new else "It was complete already."
    counts = f"{num_answers:,} answered, {summary.num_errors:,} failed"
    click.echo(f"{output_path} has all its lines: {counts}. {work}", err=True)
    if summary.num_errors:
        click.echo(f"The first error: {summary.first_error}", err=True)
    if not num_answers:
        sys.exit(1)


def _check_paths(input_path: Path, output_path: Path) -> None:
    for path in (input_path, output_path):
        if path.parts[:1] in (("http:",), ("https:",)):
            raise click.UsageError("--input and --output take local files, and not URLs.")
    if str(output_path) == "-":
        raise click.UsageError("--output must be a file, which a batch needs in order to resume.")
    if os.path.exists(input_path) and os.path.exists(output_path) and input_path.samefile(output_path):
        raise click.UsageError("--input and --output are the same file.")
