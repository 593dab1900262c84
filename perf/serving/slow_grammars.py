"""`python -m perf slow_grammars`: what sequences with slow token masks add to each step of a plain request."""

import itertools
import statistics
import time
from typing import Any

import click

from perf.serving.fairness import call, send
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, running_server

_COMPLETIONS = "/v1/completions"
_SAMPLES = 64
_CROWD = {"prompt": "Once", "n": _SAMPLES, "max_tokens": 4000, "min_tokens": 4000, "seed": 1, "detect_loops": False}
_SLOW_GRAMMAR = 'start: piece+\npiece: /[a-z]{1,3}/ | " "'
"""Its lexemes are so short that the parser runs inside most tokens. Shorter ones would pass the limits of a mask."""


def gaps_s(server: Server, crowd: dict[str, Any], max_tokens: int) -> list[float]:
    """The times between a plain stream's tokens, beside the crowd."""
    plain = {"prompt": "The sky is", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    with send(server, _COMPLETIONS, crowd | {"stream": True}) as crowd_connection:
        if (response := crowd_connection.getresponse()).status != 200:
            raise click.ClickException(f"the crowd got {response.status}: {response.read().decode()}")
        call(server, _COMPLETIONS, plain | {"max_tokens": 5, "stream": False})  # until the whole crowd is decoding
        with send(server, _COMPLETIONS, plain) as connection:
            times_s = [time.monotonic() for line in connection.getresponse() if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in itertools.pairwise(times_s)]


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--max-tokens", type=click.IntRange(2), default=40, help="The length of the plain stream.")
def main(model: str, max_tokens: int) -> None:
    """Time a plain stream beside 64 sequences without a grammar, with a fast one, and with a slow one."""
    with running_server(model, "--kv_cache_max_tokens=16384", "--max_batch_size=128", "--stream_interval=1") as server:
        for label, guide in (("no", {}), ("a fast", {"regex": "[a-zA-Z ]+"}), ("a slow", {"ebnf": _SLOW_GRAMMAR})):
            response_format = {"response_format": {"type": next(iter(guide)), **guide}} if guide else {}
            gaps = gaps_s(server, _CROWD | response_format, max_tokens)
            median_ms, longest_ms = statistics.median(gaps) * 1000, max(gaps) * 1000
            click.echo(
                f"Beside {_SAMPLES} with {label} grammar: median {median_ms:.0f} ms, longest {longest_ms:.0f} ms"
            )


if __name__ == "__main__":
    main()
