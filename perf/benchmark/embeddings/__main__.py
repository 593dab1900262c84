"""`python -m perf embeddings`: texts a second with all-MiniLM-L6-v2, beside sentence-transformers and ONNX Runtime.

steadylm is timed end to end, by an HTTP client on the same cores. The peers run in process and get all texts at once,
which lets them batch texts of similar lengths. All take turns on the same texts, because a machine's speed drifts.
"""

import asyncio
import base64
import contextlib
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
import numpy as np
from numpy.typing import NDArray

from perf.benchmark.contenders.environment import Environment
from perf.benchmark.rounds import turns
from steadylm.checkpoint.hub import open_checkpoint
from tests.support.server import Server, running_server

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TARGET = 1.5
"""steadylm's throughput, as a multiple of sentence-transformers' best."""
_MIN_TOKENS, _MAX_TOKENS, _NUM_SPECIAL_TOKENS = 8, 256, 2
_PEER_BATCH_SIZES = (8, 32)
_REQUEST_SHAPES = ((32, 4), (1, 32))  # texts in a request, and requests in flight. The first is held to the target.
_IDLE_S = 0.5  # for the threads of the contender before to stop spinning
_ONNX_ENVIRONMENT = Environment("onnxruntime", ("install onnxruntime==1.32.0 tokenizers==0.23.3 huggingface_hub",))


class Run(NamedTuple):
    elapsed_s: float
    embeddings: NDArray[np.float32]


class Contender(NamedTuple):
    name: str
    setup: str
    embed: Callable[[list[str]], Run]


def mixed_texts(rng: random.Random, words: list[str], count: int) -> list[str]:
    """Lengths are spaced evenly on a log scale, from a short query to the model's limit. Each word is one token."""
    ratio = _MAX_TOKENS / _MIN_TOKENS
    lengths = [round(_MIN_TOKENS * ratio ** (index / max(count - 1, 1))) for index in range(count)]
    rng.shuffle(lengths)
    return [" ".join(rng.choices(words, k=length - _NUM_SPECIAL_TOKENS)) for length in lengths]


async def _embed_over_http(server: Server, texts: list[str], batch_size: int, concurrency: int) -> Run:
    """Asks for base64, as OpenAI's client does."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=concurrency)) as session:

        async def post(start: int) -> bytes:
            body = {"input": texts[start : start + batch_size], "encoding_format": "base64"}
            async with session.post(f"{server.openai_url}/embeddings", json=body, raise_for_status=True) as response:
                return b"".join(base64.b64decode(item["embedding"]) for item in (await response.json())["data"])

        began_at_s = time.perf_counter()
        parts = await asyncio.gather(*map(post, range(0, len(texts), batch_size)))
        embeddings = np.frombuffer(b"".join(parts), np.float32).reshape(len(texts), -1)
        return Run(time.perf_counter() - began_at_s, embeddings)


@contextlib.contextmanager
def _steadylm(flags: tuple[str, ...]) -> Iterator[list[Contender]]:
    with running_server(MODEL, *flags) as server:

        def embed(shape: tuple[int, int], texts: list[str]) -> Run:
            return asyncio.run(_embed_over_http(server, texts, *shape))

        yield [
            Contender("steadylm", f"{shape[1]} requests of {shape[0]} at a time", partial(embed, shape))
            for shape in _REQUEST_SHAPES
        ]


@contextlib.contextmanager
def _peer(python: Path | str, name: str, model: str) -> Iterator[list[Contender]]:
    command = [python, Path(__file__).with_name("worker.py"), name, model, str(len(os.sched_getaffinity(0)))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def read_line() -> str:
            if not (line := worker.stdout.readline() if worker.stdout else ""):
                raise click.ClickException(f"{name} has failed; its error is above.")
            return line

        def embed(batch_size: int, texts: list[str]) -> Run:
            print(json.dumps([texts, batch_size]), file=worker.stdin, flush=True)
            elapsed_s, embeddings = json.loads(read_line())
            return Run(elapsed_s, np.array(embeddings, np.float32))

        version = json.loads(read_line())
        yield [Contender(name, f"{version}, batches of {size}", partial(embed, size)) for size in _PEER_BATCH_SIZES]


def _print_report(runs: dict[Contender, list[Run]], num_texts: int) -> None:
    """Each ratio is the median of the rounds' own ratios."""
    rates = {contender: [num_texts / run.elapsed_s for run in each] for contender, each in runs.items()}
    references = (contender for contender in runs if contender.name == "sentence-transformers")
    best = max(references, key=lambda contender: statistics.median(rates[contender]))
    ratios = {contender: float(np.median(np.divide(each, rates[best]))) for contender, each in rates.items()}
    click.echo("| Contender | Texts a second (range) | Against sentence-transformers | Largest difference |")
    click.echo("|---|---|---|---|")
    for contender, each in rates.items():
        pairs = zip(runs[contender], runs[best], strict=True)
        difference = max(np.abs(run.embeddings - reference.embeddings).max() for run, reference in pairs)
        rate = f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})"
        click.echo(f"| {contender.name}, {contender.setup} | {rate} | {ratios[contender]:.2f} | {difference:.1e} |")
    ratio = next(iter(ratios.values()))
    click.echo(f"\nThe target of {TARGET} is {'met' if ratio >= TARGET else 'missed'}, with {ratio:.2f}.")


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--texts", "num_texts", default=384, type=click.IntRange(1), show_default=True, help="In each round.")
@click.option("--rounds", default=6, type=click.IntRange(1), show_default=True)
@click.option("--onnx/--no-onnx", default=True, help="ONNX Runtime is installed in an environment of its own, once.")
@click.argument("server_flags", nargs=-1, type=click.UNPROCESSED)
def main(num_texts: int, rounds: int, onnx: bool, server_flags: tuple[str, ...]) -> None:
    vocabulary = json.loads((open_checkpoint(MODEL, weights=False).folder / "tokenizer.json").read_bytes())
    words = [token for token in vocabulary["model"]["vocab"] if token.isascii() and token.isalpha()]
    # Each round has new texts, so that no cache can answer. The first set is for warming up.
    texts = [mixed_texts(random.Random(number), words, num_texts) for number in range(rounds + 1)]
    num_tokens = sum(len(text.split()) + _NUM_SPECIAL_TOKENS for text in texts[0])
    click.echo(f"{num_texts} texts of {_MIN_TOKENS} to {_MAX_TOKENS} tokens, {num_tokens:,} in all, in each round\n")
    with contextlib.ExitStack() as stack:
        contenders = stack.enter_context(_steadylm(server_flags))
        contenders += stack.enter_context(_peer(sys.executable, "sentence-transformers", MODEL))
        if onnx:
            _ONNX_ENVIRONMENT.install()
            contenders += stack.enter_context(_peer(_ONNX_ENVIRONMENT.python, "onnxruntime", ONNX_MODEL))
        for contender in contenders:
            contender.embed(texts[0][: math.ceil(num_texts / 4)])
        runs: dict[Contender, list[Run]] = {contender: [] for contender in contenders}
        for round_number, contender in turns(contenders, rounds):
            time.sleep(_IDLE_S)
            runs[contender].append(run := contender.embed(texts[round_number]))
            heading = f"Round {round_number}, {contender.name}, {contender.setup}"
            click.echo(f"{heading}: {num_texts / run.elapsed_s:,.0f} texts a second", err=True)
    _print_report(runs, num_texts)


if __name__ == "__main__":
    main()
