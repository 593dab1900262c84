"""`python -m perf.perplexity`: what narrower products cost in accuracy."""

import hashlib
import math
from pydoc_data.topics import topics

import click
from tokenizers import Tokenizer

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.hub import open_checkpoint
from steadylm.core.request import Sampling, SequenceRequest
from steadylm.core.settings import DEFAULT_MODEL, Settings
from steadylm.engine.loading import Loaded

VARIANTS = {
    "default": Settings(device="cpu"),
    "--dtype bfloat16": Settings(device="cpu", dtype="bfloat16"),
    "--quantization int8": Settings(device="cpu", quantization="int8"),
}


def passages(checkpoint: Checkpoint, count: int, length: int) -> list[list[int]]:
    """From the language reference that comes with Python: the start of each topic that is long enough."""
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return [ids[:length] for ids in encoded if len(ids) >= length][:count]


def perplexity(checkpoint: Checkpoint, settings: Settings, texts: list[list[int]]) -> float:
    engine = Loaded.load(checkpoint, settings).start()
    sampling, log_probs = Sampling(seed=0, max_tokens=1, return_prompt_scores=True), list[float]()
    for number, ids in enumerate(texts):
        engine.scheduler.add(SequenceRequest(number, 0, 0, tuple(ids), sampling, ()))
    while engine.has_work:
        log_probs += (score.log_prob for piece in engine.step().prompt_scores for score in piece.scores)
    assert len(log_probs) == sum(len(ids) - 1 for ids in texts)
    return math.exp(-sum(log_probs) / len(log_probs))


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--passages", "count", type=click.IntRange(1), default=16, help="Of 512 tokens each.")
def main(model: str, count: int) -> None:
    """Score a fixed text on the CPU in each precision."""
    checkpoint = open_checkpoint(model, weights=True)
    texts = passages(checkpoint, count, 512)
    click.echo(f"{len(texts)} passages, with the digest {hashlib.sha256(repr(texts).encode()).hexdigest()[:8]}")
    results = {name: perplexity(checkpoint, settings, texts) for name, settings in VARIANTS.items()}
    for name, value in results.items():
        click.echo(f"{name}: {value:.3f} ({value / results['default'] - 1:+.2%})")


if __name__ == "__main__":
    main()
