"""`python -m perf receipts`: the time to verify a receipt, against the time that generating its tokens took."""

import json
import statistics
import time
import uuid
from typing import Any

import click

from perf.serving.fairness import call
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import Server, running_server

_TARGET = 0.25
_MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def timed(server: Server, path: str, body: dict[str, Any]) -> tuple[float, Any]:
    """Each request has a salt of its own, so that it finds nothing in the prefix cache."""
    started_at_s = time.monotonic()
    response = call(server, path, body | {"cache_salt": uuid.uuid4().hex})
    return time.monotonic() - started_at_s, response


@click.command(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "ignore_unknown_options": True}
)
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--max-tokens", type=click.IntRange(1), default=512, help="The length of each answer.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.argument("serve_flags", nargs=-1, type=click.UNPROCESSED)
def main(model: str, max_tokens: int, rounds: int, serve_flags: tuple[str, ...]) -> None:
    """Generate an answer alone, and verify its receipt on the same server. It fails if that takes over a quarter."""
    ratios = {}
    with running_server(model, "--kv_cache_max_tokens=16384", *serve_flags) as server:
        body = {"messages": _MESSAGES, "ignore_eos": True, "return_receipt": True, "max_tokens": max_tokens}
        warm_up = timed(server, "/v1/chat/completions", body | {"max_tokens": 8})[1]
        timed(server, "/v1/verify", {"receipt": warm_up["receipt"]})
        for label, sampling in (("greedy", {"temperature": 0}), ("sampled", {"temperature": 0.8, "top_p": 0.95})):
            generating, verifying = [], []
            for seed in range(rounds):
                generate_s, response = timed(server, "/v1/chat/completions", body | sampling | {"seed": seed})
                verify_s, verdict = timed(server, "/v1/verify", {"receipt": response["receipt"]})
                if not verdict["verified"]:
                    raise click.ClickException(f"a receipt has failed: {verdict['differences']}")
                generating.append(generate_s)
                verifying.append(verify_s)
            generate_s, verify_s = statistics.median(generating), statistics.median(verifying)
            ratios[label] = verify_s / generate_s
            click.echo(
                f"{max_tokens} {label} tokens: generated in {generate_s:.2f} s, verified in {verify_s:.2f} s,"
                f" which is {ratios[label]:.1%}. The receipt has {len(json.dumps(response['receipt'])):,} bytes."
            )
    if max(ratios.values()) >= _TARGET:
        raise click.ClickException(f"the target is under {_TARGET:.0%}")


if __name__ == "__main__":
    main()
