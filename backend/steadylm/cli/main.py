"""The commands."""

import difflib
import itertools
import os
import sys

import click

from steadylm.cli.check import check
from steadylm.cli.init import init, upgrade
from steadylm.cli.operating import cancel, top, trace
from steadylm.cli.replicas import deploy
from steadylm.cli.serve import gateway, serve
from steadylm.cli.talk import chat, generate
from steadylm.cli.triton_gpu_flags import cpu_tensor_flags, has_only_our_models
from steadylm.cli.tritonserver import enlarge_stacks, find_tritonserver, is_plain, warn_if_exposed
from steadylm.core.errors import SetupError, quoted


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As with trtllm-serve, what is not a command is for `serve`. A misspelt command is not taken for a model."""
        first = args[0] if args else "--help"
        if first not in (*self.commands, "-h", "--help", "--version"):
            if not os.path.isdir(first) and (meant := difflib.get_close_matches(first, self.commands, 1, 0.75)):
                raise click.UsageError(f"There is no command {quoted(first)} (did you mean {meant[0]}?)", ctx)
            args = ["serve", *args]
        return super().parse_args(ctx, args)


@click.group(
    cls=_Commands,
    commands=[serve, gateway, deploy, check, init, upgrade, chat, generate, top, cancel, trace],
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
    repositories = [path for flag, path in itertools.pairwise(words) if flag in ("--model-repository", "--model-store")]
    may_load_more = values.get("--model-control-mode", "none").lower() != "none"
    if not may_load_more and has_only_our_models(repositories):
        args = (*cpu_tensor_flags(server), *args)
    enlarge_stacks()
    os.execve(server.binary, server.command(args), server.environment)


def main() -> None:
    try:
        commands(prog_name="steadylm")
    except SetupError as error:
        sys.exit(f"steadylm: {error}")
