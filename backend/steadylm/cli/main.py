"""The commands."""

import itertools
import os
import sys

import click

from steadylm.cli.init import init
from steadylm.cli.serve import serve
from steadylm.cli.talk import chat, generate
from steadylm.cli.tritonserver import enlarge_stacks, find_tritonserver, is_plain, warn_if_exposed
from steadylm.core.errors import SetupError


@click.group(
    commands=[serve, init, chat, generate],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="steadylm")
def commands() -> None:
    """An LLM server on Triton Inference Server."""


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
