"""The commands."""

import dataclasses
import itertools
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from steadylm.cli.launcher import serve_repository
from steadylm.cli.options import given_settings, setting_options
from steadylm.cli.ports import OPENAI_PORT, choose_ports
from steadylm.cli.talk import chat, generate
from steadylm.cli.tritonserver import enlarge_stacks, find_tritonserver, is_plain, warn_if_exposed
from steadylm.core.errors import SetupError
from steadylm.core.hub import open_checkpoint
from steadylm.core.settings import DEFAULT_MODEL, Settings
from steadylm.serving.repository import read_parameters, write_repository

_PORT = click.IntRange(1, 65535)


@click.group(
    commands=[chat, generate], context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(package_name="steadylm")
def commands() -> None:
    """An LLM server on Triton Inference Server."""


@commands.command()
@click.argument("model", required=False)
@click.option("--http-port", "--http_port", type=_PORT, help="Triton's HTTP port.  [default: 8000]")
@click.option("--grpc-port", "--grpc_port", type=_PORT, help="Triton's gRPC port.  [default: 8001]")
@click.option("--metrics-port", "--metrics_port", type=_PORT, help="Triton's metrics port.  [default: 8002]")
@click.option(
    "--triton-host", "--triton_host", default="127.0.0.1", show_default=True, help="Where those three listen."
)
@click.option("--port", type=_PORT, help=f"A port to keep Triton off, for an OpenAI gateway.  [default: {OPENAI_PORT}]")
@click.option("--host", help="That gateway's address. It does not open Triton's ports.")
@click.option(
    "--model-repository",
    "--model_repository",
    type=click.Path(path_type=Path),
    envvar="STEADYLM_MODEL_REPOSITORY",
    help="A repository from `steadylm init`.  [default: a temporary one]",
)
@click.option("--verbose", is_flag=True, help="Show all of Triton's log.")
@setting_options
def serve(
    http_port: int | None,
    grpc_port: int | None,
    metrics_port: int | None,
    triton_host: str,
    port: int | None,
    host: str | None,
    model_repository: Path | None,
    verbose: bool,
    **options: Any,
) -> None:
    """Serve MODEL, a Hugging Face hub name or a folder."""
    stored = read_parameters(model_repository) if model_repository else {}
    settings = Settings(**stored | given_settings(options))
    ports = choose_ports(triton_host, http_port, grpc_port, metrics_port, port or OPENAI_PORT)
    if port or host:
        click.echo("steadylm has no OpenAI gateway, so nothing will listen on --host and --port.", err=True)
    server = find_tritonserver()
    warn_if_exposed(server, [triton_host])
    click.echo(f"Opening {settings.model}", err=True)
    checkpoint = open_checkpoint(settings.model, weights=True)
    serve_repository(
        server, model_repository, dataclasses.replace(settings, model=str(checkpoint.folder)), ports, verbose
    )


@commands.command()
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


@commands.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def tritonserver(args: tuple[str, ...]) -> None:
    """Run tritonserver itself with ARGS, in an environment that can load steadylm's models."""
    server = find_tritonserver()
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
    values = dict(itertools.pairwise(words))
    if server.embedded and not is_plain(repository := values.get("--model-repository", "")):
        raise SetupError(f"Triton 2.51 cannot load {repository}; link to it from a path without spaces or quotes.")
    if "--model-repository" in values:
        warn_if_exposed(server, [values.get(f"--{service}-address", "0.0.0.0") for service in ("http", "grpc")])
    enlarge_stacks()
    os.execve(server.binary, server.command(args), server.environment)


def main() -> None:
    try:
        commands(prog_name="steadylm")
    except SetupError as error:
        sys.exit(f"steadylm: {error}")
