"""`python -m perf.accuracy.perplexity`: what lower precisions cost in accuracy."""

import hashlib

import click

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.perplexity import VARIANTS, passages, perplexity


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
