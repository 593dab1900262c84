"""`python -m perf perplexity`: what lower precisions cost in accuracy, in steadylm and in llama.cpp."""

import gc
import hashlib

import click

from perf.accuracy import libllama
from perf.benchmark.contenders.llama_cpp import LlamaCpp, llama_cpp_option
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.system.errors import SetupError
from tests.support.perplexity import VARIANTS, passages, perplexity

_PASSAGE_TOKENS = 512
_OUR_MODES = {flags.split()[-1]: flags for flags in VARIANTS}
"""From a mode's short name to its key in `VARIANTS`, as from `int8` to `--quantization int8`."""
_GGUF_TYPES = ("F16", "Q8_0", "Q4_0")


def _score(mode: str, checkpoint: Checkpoint, llama: LlamaCpp, texts: list[list[int]]) -> tuple[str, float]:
    """Returns the mode's full name and its perplexity."""
    if mode in _GGUF_TYPES:
        library = llama.file("build/bin/libllama.so")
        return f"llama.cpp {mode}", libllama.perplexity(library, llama.gguf(checkpoint, mode), texts)
    return _OUR_MODES[mode], perplexity(checkpoint, VARIANTS[_OUR_MODES[mode]], texts)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--passages", "count", type=click.IntRange(1), default=8, help=f"Of {_PASSAGE_TOKENS} tokens each.")
@click.option(
    "--mode",
    "-m",
    "chosen",
    type=click.Choice([*_OUR_MODES, *_GGUF_TYPES]),
    multiple=True,
    help="Repeatable. Those in capitals are llama.cpp's.  [default: all of steadylm's, and Q4_0 with --llama-cpp]",
)
@llama_cpp_option
def main(model: str, count: int, chosen: tuple[str, ...], llama: LlamaCpp) -> None:
    """Score a fixed text on the CPU in each precision. Every mode scores the same token ids at the same positions."""
    modes = chosen or (*_OUR_MODES, *(["Q4_0"] if llama.checkout else []))
    try:
        checkpoint = open_checkpoint(model, weights=True)
        texts = passages(checkpoint, count, _PASSAGE_TOKENS)
        click.echo(f"{len(texts)} passages, with the digest {hashlib.sha256(repr(texts).encode()).hexdigest()[:8]}")
        baseline = None
        for mode in sorted(modes, key=lambda mode: mode != "default"):
            name, value = _score(mode, checkpoint, llama, texts)
            if mode == "default":
                baseline = value
            click.echo(f"{name}: {value:.3f}" + (f" ({value / baseline - 1:+.2%})" if baseline else ""))
            gc.collect()  # frees this mode's weights before the next are loaded
    except SetupError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
