"""`python -m perf.engine.transformers_backend`: what the transformers fallback costs, on a model that also has an
architecture of our own.
"""

import random
import statistics
import time
from collections import defaultdict

import click

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.models.context import BuildContext
from steadylm.models.loader import WeightLoader
from steadylm.models.transformers_backend.model import TransformersModel
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity

_CAPACITY = Capacity(max_batch_size=16, max_num_tokens=512, max_seq_len=1024, num_blocks=128, block_size=32)
_STEPS = 16


def _step_ms(engine: Engine, requests: int, prompt_length: int, steps: int) -> float:
    """The mean of the `steps` after the prompts', or else the prompts' own."""
    for number in range(requests):
        prompt = tuple(random.choices(range(10, 300), k=prompt_length))
        engine.scheduler.add(SequenceRequest(number, number, 0, prompt, SamplingParams(seed=0, max_tokens=1 + steps)))
    if steps:
        engine.step()
    began_at_s = time.process_time()
    while engine.has_work:
        engine.step()
    return 1000 * (time.process_time() - began_at_s) / max(steps, 1)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(model: str, rounds: int) -> None:
    """Processor time on one thread, as the median of alternating rounds after one that is not counted."""
    checkpoint = open_checkpoint(model, weights=True)
    own = EngineBuilder.load(checkpoint, Settings(device="cpu", threads=1))
    general = EngineBuilder(
        TransformersModel(BuildContext(checkpoint, own.kernels, WeightLoader.from_checkpoint(checkpoint))),
        own.kernels,
        own.settings,
    )
    engines = own.build(_CAPACITY), general.build(_CAPACITY)
    loads = {"a step of 1 request": (1, 32, _STEPS), "a step of 16": (16, 8, _STEPS), "a prompt of 512": (1, 512, 0)}
    for name, load in loads.items():
        times_ms = defaultdict(list)
        for _ in range(1 + rounds):
            for engine in engines:
                times_ms[engine].append(_step_ms(engine, *load))
        ours, theirs = (statistics.median(times_ms[engine][1:]) for engine in engines)
        click.echo(f"{name}: {ours:.0f} ms, and {theirs:.0f} ms through the adapter ({theirs / ours:.2f}x)")


if __name__ == "__main__":
    main()
