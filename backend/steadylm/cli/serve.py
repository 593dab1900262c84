"""`steadylm serve`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from steadylm.cli.launcher import serve_repository
from steadylm.cli.options import given_settings, setting_options
from steadylm.cli.ports import OPENAI_PORT, choose_ports
from steadylm.cli.tritonserver import find_tritonserver, warn_if_exposed
from steadylm.core.hub import open_checkpoint
from steadylm.core.settings import Settings
from steadylm.serving.parameters import read_parameters

_PORT = click.IntRange(1, 65535)


@click.command()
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
