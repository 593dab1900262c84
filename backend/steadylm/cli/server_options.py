"""The flags that say where a server listens and what it loads. They are not settings: no model sees them."""

from collections.abc import Callable
from pathlib import Path

import click

from steadylm.cli.ports import OPENAI_PORT
from steadylm.core.errors import SetupError

Command = Callable[..., None]
API_KEY_VARIABLE = "STEADYLM_API_KEY"
_PORT = click.IntRange(1, 65535)


def checked_key(context: click.Context, parameter: click.Parameter, key: str | None) -> str | None:
    """A key from a secret's file often ends in a newline, and one from an unset shell variable is empty."""
    if key is not None and not key.strip():
        raise SetupError("--api-key is empty; give a key, or leave the flag out to serve without one.")
    return key and key.strip()


_GATEWAY = (
    click.option("--host", default="127.0.0.1", show_default=True, help="Where the OpenAI API listens."),
    click.option("--port", type=_PORT, help=f"The OpenAI API's port.  [default: {OPENAI_PORT}]"),
    click.option(
        "--api-key",
        "--api_key",
        envvar=API_KEY_VARIABLE,
        show_envvar=True,
        callback=checked_key,
        help="A key that OpenAI clients must send.",
    ),
)
_TRITON = (
    click.option("--http-port", "--http_port", type=_PORT, help="Triton's HTTP port.  [default: 8000]"),
    click.option("--grpc-port", "--grpc_port", type=_PORT, help="Triton's gRPC port.  [default: 8001]"),
    click.option("--metrics-port", "--metrics_port", type=_PORT, help="Triton's metrics port.  [default: 8002]"),
    click.option(
        "--triton-host", "--triton_host", default="127.0.0.1", show_default=True, help="Where those three listen."
    ),
    click.option(
        "--model-repository",
        "--model_repository",
        type=click.Path(path_type=Path),
        envvar="STEADYLM_MODEL_REPOSITORY",
        help="A repository from `steadylm init`.  [default: a temporary one]",
    ),
    click.option("--verbose", is_flag=True, help="Show all of Triton's log."),
)


def gateway_options(command: Command) -> Command:
    for option in reversed(_GATEWAY):
        command = option(command)
    return command


def server_options(command: Command) -> Command:
    for option in reversed(_TRITON):
        command = option(command)
    return gateway_options(command)
