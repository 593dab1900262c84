"""`steadylm init`."""

import shlex
from pathlib import Path
from typing import Any

import click

from steadylm.cli.options import given_settings, setting_options
from steadylm.core.errors import SetupError
from steadylm.core.hub import open_checkpoint
from steadylm.core.settings import DEFAULT_MODEL
from steadylm.serving.repository import write_repository


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--model", help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]")
@setting_options
def init(directory: Path, model_argument: str | None, **options: Any) -> None:
    """Write a Triton model repository for MODEL into DIRECTORY, with the settings given."""
    settings = {"model": DEFAULT_MODEL} | given_settings(options | {"model": options["model"] or model_argument})
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SetupError(f"{directory} exists and is not an empty folder; name a new one.")
    checkpoint = open_checkpoint(settings["model"], weights=False)
    if Path(settings["model"]).expanduser().is_dir():
        settings["model"] = str(checkpoint.folder)  # so that the repository works from any directory
    try:
        write_repository(directory, {name: str(value) for name, value in settings.items()})
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be written: {error.strerror}.") from None
    click.echo(f"Wrote {directory}. Serve it with:\n  steadylm serve --model-repository {shlex.quote(str(directory))}")
