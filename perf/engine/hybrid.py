"""`python -m perf hybrid`: a model with recurrent layers, on random weights, beside `transformers.generate`.

Both load the same bfloat16 checkpoint, compute in float32 on every core, and take turns on the same prompts. The memory
of one sequence is then measured at one and at ten times the context.
"""

import dataclasses
import gc
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from safetensors.torch import save_file

from perf.benchmark.contenders.engine_worker import EngineStepper
from perf.benchmark.contenders.process import running_worker
from perf.benchmark.rounds import turns
from perf.gpu.random_weights import RandomWeights
from perf.gpu.shapes import Config, real_config
from perf.load.closed_loop import Load, Trace, drive
from perf.load.prompts import random_token_ids
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.recurrent_state import state_bytes
from steadylm.system.host import resident_bytes

_MODEL = "qwen3.5-0.8b"
_BATCH, _SHORT_PROMPT, _CONTEXT_FACTOR = 8, 8, 10
_IDLE_S = 0.3  # for the threads of the contender before to stop spinning

RunLoad = Callable[[Load], list[Trace]]


class Figure(NamedTuple):
    name: str
    target: float | None
    """steadylm's rate, as a multiple of transformers'."""
    workload: Workload

    def rate(self, run: RunLoad, seed: int, vocab_size: int) -> float:
        """Returns tokens a second. `generate` does not stream, so a run that stops after the prompts is subtracted."""

        def elapsed_s(workload: Workload) -> float:
            load = workload.load(random.Random(f"{workload} {seed}"), vocab_size)
            return max(trace.outputs_at_s[-1] for trace in run(load))

        workload = self.workload
        prefill_s = elapsed_s(dataclasses.replace(workload, output_tokens=1))
        if workload.output_tokens == 1:
            return workload.requests * workload.prompt_tokens / prefill_s
        return workload.requests * (workload.output_tokens - 1) / (elapsed_s(workload) - prefill_s)


def write_random_checkpoint(config: Config, folder: Path) -> Checkpoint:
    import transformers

    library: Any = transformers
    with torch.device("meta"):
        model = library.AutoModelForCausalLM.from_config(library.AutoConfig.for_model(**config))
    weights = RandomWeights(torch.device("cpu"))
    tensors = {name: weights.dequantized(name, *tensor.shape) for name, tensor in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    return Checkpoint.open(folder)


def _compare_speed(builder: EngineBuilder, folder: Path, figures: list[Figure], rounds: int) -> None:
    """Each ratio is the median of the rounds' own ratios."""
    stepper, vocab_size = EngineStepper(builder.start(), itertools.count()), builder.model.vocab_size
    rates: defaultdict[tuple[Figure, str], list[float]] = defaultdict(list)
    with running_worker(sys.executable, "transformers_worker", folder) as peer:
        click.echo(f"The peer is {peer.description}.\n")
        contenders: dict[str, RunLoad] = {"steadylm": lambda load: drive(stepper, load), "transformers": peer.run}
        for run, figure in itertools.product(contenders.values(), figures):
            warm_up = dataclasses.replace(figure.workload, output_tokens=2)
            run(warm_up.load(random.Random(figure.name), vocab_size))
        for figure in figures:
            for round_number, name in turns(list(contenders), rounds):
                time.sleep(_IDLE_S)
                rates[figure, name].append(rate := figure.rate(contenders[name], round_number, vocab_size))
                click.echo(f"Round {round_number}, {figure.name}, {name}: {rate:,.1f} tokens a second", err=True)
    click.echo("| Tokens a second | steadylm | transformers | Ratio | Target |\n|---|--:|--:|--:|---|")
    for figure in figures:
        ours, theirs = (rates[figure, name] for name in contenders)
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        verdict = ""
        if figure.target:
            verdict = f"{figure.target}, {'met' if statistics.median(ratios) >= figure.target else 'missed'}"
        click.echo(f"| {figure.name} | {_spread(ours, 1)} | {_spread(theirs, 1)} | {_spread(ratios, 2)} | {verdict} |")


def _spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _measure_memory(builder: EngineBuilder, contexts: list[int]) -> None:
    """Prefix reuse is off, so the pool holds only what the running sequence needs, and no snapshots."""
    gc.collect()  # or an earlier engine might be freed between the measurements
    settings = dataclasses.replace(builder.settings, kv_cache_enable_block_reuse=False)
    engine = dataclasses.replace(builder, settings=settings).start()
    click.echo("\n| Context | KV blocks, MB | Recurrent state, MB | The process's resident memory, MB |")
    click.echo("|--:|--:|--:|--:|")
    for number, context in enumerate(contexts):
        prompt = random_token_ids(random.Random(number), builder.model.vocab_size, context - 2)
        engine.scheduler.add(SequenceRequest(number, number, 0, prompt, SamplingParams(seed=0, max_tokens=2)))
        blocks = 0
        while engine.has_work:
            blocks = max(blocks, engine.step().stats.used_blocks)
        sizes = blocks * builder.block_bytes, state_bytes(builder.model.kv_cache_specs), resident_bytes(os.getpid())
        click.echo(f"| {context:,} | {' | '.join(f'{size / 1e6:,.1f}' for size in sizes)} |")


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--config", "config_file", type=click.Path(exists=True, path_type=Path), help=f"Default: {_MODEL}'s.")
@click.option("--context", default=512, type=click.IntRange(3), help="The prompt, and the shorter context.")
@click.option("--steps", default=24, type=click.IntRange(2), help="Decode steps of one request. A batch gets half.")
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(config_file: Path | None, context: int, steps: int, rounds: int) -> None:
    torch.set_grad_enabled(False)
    config = json.loads(config_file.read_bytes()) if config_file else real_config(_MODEL)
    figures = [
        Figure("Decode, 1 request", 2.0, Workload("decode", 1, 1, _SHORT_PROMPT, 1 + steps)),
        Figure(f"Decode, {_BATCH} requests", 2.0, Workload("batch", _BATCH, _BATCH, _SHORT_PROMPT, 1 + steps // 2)),
        Figure(f"Prefill, {context:,} tokens", 1.5, Workload("prefill", 1, 1, context, 1)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = write_random_checkpoint(config, Path(folder))
        builder = EngineBuilder.load(checkpoint, Settings(device="cpu", max_batch_size=_BATCH))
        _compare_speed(builder, checkpoint.folder, figures, rounds)
    _measure_memory(builder, [context, _CONTEXT_FACTOR * context])


if __name__ == "__main__":
    main()
