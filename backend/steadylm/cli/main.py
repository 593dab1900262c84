"""The `steadylm` entry point, and the `tritonserver` command."""

import difflib
import itertools
import os
import sys

import click

from steadylm.cli.admin import cancel, trace
from steadylm.cli.audit import audit
from steadylm.cli.batch import batch
from steadylm.cli.chat import chat, generate
from steadylm.cli.repository import init, upgrade
from steadylm.cli.serve import check, deploy, gateway, serve
from steadylm.cli.top import top
from steadylm.cli.verify import verify
from steadylm.launcher.tritonserver import (
    cpu_tensor_flags,
    find_tritonserver,
    has_only_our_models,
    is_shell_safe,
    raise_limits,
    warn_if_exposed,
)
from steadylm.system.errors import SetupError, short_repr

_COMMAND_FOR = {
    **dict.fromkeys(("status", "stats", "health", "info", "ps", "monitor"), "top"),
    **dict.fromkeys(("start", "run", "up", "launch"), "serve"),
    "complete": "generate",
    "run-batch": "batch",
    "help": "--help",
    "version": "--version",
}


class _ServeByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`steadylm MODEL` means `steadylm serve MODEL`, as in trtllm-serve, unless MODEL was meant as a command.

        A word of letters alone is taken for one. A model's hub name has an owner or, like gpt2, a digit.
        """
        first = args[0] if args else "--help"
        if first not in (*self.commands, "-h", "--help", "--version"):
            close = difflib.get_close_matches(first, self.commands, 1, 0.75)
            meant = _COMMAND_FOR.get(first.lower(), close[0] if close else None)
            if not os.path.exists(first) and (meant or first.isalpha()):
                advice = f" (did you mean {meant}?)" if meant else f"; for a model, run `steadylm serve {first}`."
                raise click.UsageError(f"There is no command {short_repr(first)}{advice}", ctx)
            args = ["serve", *args]
        return super().parse_args(ctx, args)


@click.group(
    cls=_ServeByDefault,
    commands=[serve, gateway, deploy, check, init, upgrade, batch, chat, generate, top, cancel, trace, audit, verify],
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
    values = dict(itertools.pairwise(words))  # each flag's last value
    if server.embedded and not is_shell_safe(repository := values.get("--model-repository", "")):
        raise SetupError(f"Triton 2.51 cannot load {repository}; link to it from a path without spaces or quotes.")
    if "--model-repository" in values:
        warn_if_exposed(server, [values.get(f"--{service}-address", "0.0.0.0") for service in ("http", "grpc")])
    repositories = [path for flag, path in itertools.pairwise(words) if flag in ("--model-repository", "--model-store")]
    can_load_other_models = values.get("--model-control-mode", "none").lower() != "none"
    if not can_load_other_models and has_only_our_models(repositories):
        args = (*cpu_tensor_flags(server), *args)
    raise_limits()
    os.execve(server.binary, server.command(args), server.environment)


def main() -> None:
    try:
        commands(prog_name="steadylm")
    except SetupError as error:
        sys.exit(f"steadylm: {error}")
