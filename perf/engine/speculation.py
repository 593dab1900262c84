"""`python -m perf.engine.speculation`: the engine in this process, with and without drafts in turn."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import click
import torch

from perf.load.prompts import TokenIds
from perf.load.workloads import WORKLOADS
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.protocol.outputs import SchedulerStats
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.text.tokenizer import ModelTokenizer

_LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_CODE = '''\
def summarise(orders, tax_rate):
    """Return the totals of a list of orders."""
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        total += amount
        if largest is None or amount > largest:
            largest = amount
    tax = round(total * tax_rate, 2)
    return {"total": total, "tax": tax, "largest": largest}
'''
_PASSAGE = (
    "The keeper climbed the ninety steps of the lighthouse every evening to trim the wick and wind the clock. In winter"
    " the supply boat came only once a month, and he learnt to make his flour, oil and tea last. He wrote the weather"
    " in a green book, with the names of the ships that passed, and sent a copy to the harbour office each spring."
    " When the lamp was made electric he stayed on the island, and kept bees behind the old engine house."
)
_CHATS = {
    "edit": f"Rename the function to `report`, and give the whole code again.\n\n```python\n{_CODE}```",
    "quote": f"Repeat this text exactly, word for word:\n\n{_PASSAGE}",
    "prose": "Why is the sky blue?",
}
_COLUMNS = ("Case", "Drafts", "Speed-up by wall time", "CPU time a token", "Accepted", "Tokens a step")


@dataclass(frozen=True)
class Case:
    name: str
    prompts: Callable[[], list[TokenIds]]
    concurrency: int
    sampling: SamplingParams


class Run(NamedTuple):
    outputs: dict[int, list[int]]
    wall_s: float
    cpu_s: float
    stats: SchedulerStats


def _run(engine: Engine, case: Case, prompts: list[TokenIds]) -> Run:
    requests = (SequenceRequest(index, index, 0, prompt, case.sampling) for index, prompt in enumerate(prompts))
    outputs: dict[int, list[int]] = {}
    wall_s, cpu_s, stats = time.perf_counter(), time.process_time(), SchedulerStats()
    while True:
        for request in itertools.islice(requests, case.concurrency - len(engine.scheduler.sequences)):
            engine.scheduler.add(request)
        if not engine.has_work:
            return Run(outputs, time.perf_counter() - wall_s, time.process_time() - cpu_s, stats)
        report = engine.step()
        stats = report.stats
        for output in report.outputs:
            outputs.setdefault(output.sequence_id, []).append(output.token)


def _compare(drafting: EngineBuilder, cases: Iterable[Case], runs: int) -> None:
    """Each run has a new engine, and so no cached prefix. The order within a pair alternates."""
    plain = EngineBuilder(drafting.model, drafting.kernels, replace(drafting.settings, speculative_decoding_type=None))
    capacity = drafting.start().scheduler.capacity
    for case in cases:
        pairs = []
        for index in range(runs):
            prompts, order = case.prompts(), -1 if index % 2 else 1
            pairs.append([_run(each.build(capacity), case, prompts) for each in (plain, drafting)[::order]][::order])
        if any(without.outputs != drafted.outputs for without, drafted in pairs):
            raise click.ClickException(f"Drafts changed the output of {case.name}.")
        stats = [drafted.stats for _, drafted in pairs]
        tokens = sum(len(output) for _, drafted in pairs for output in drafted.outputs.values())
        _row(
            case.name,
            str(drafting.settings.speculative_decoding_type),
            _spread([without.wall_s / drafted.wall_s for without, drafted in pairs]),
            _spread([drafted.cpu_s / without.cpu_s for without, drafted in pairs]),
            f"{sum(s.total_accepted_tokens for s in stats):,} of {sum(s.total_draft_tokens for s in stats):,}",
            f"{tokens / sum(s.iteration for s in stats):.2f}",
        )


def _chats(settings: Settings, names: Iterable[str], max_tokens: int) -> Iterable[Case]:
    model_tokenizer = ModelTokenizer.load(settings)
    sampling = SamplingParams(max_tokens=max_tokens, seed=0, stop_token_ids=tuple(model_tokenizer.eos_token_ids))
    for name in names:
        messages = [{"role": "user", "content": _CHATS[name]}]
        text = model_tokenizer.hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        yield Case(
            name, [tuple(model_tokenizer.hf_tokenizer.encode(str(text), add_special_tokens=False))].copy, 1, sampling
        )


def _workload(name: str, vocab_size: int, max_tokens: int) -> Case:
    workload, rng = WORKLOADS[name], random.Random(0)
    sampling = SamplingParams(max_tokens=min(workload.output_tokens, max_tokens), seed=0, detect_loops=False)
    return Case(name, lambda: workload.prompts(rng, vocab_size), workload.concurrency, sampling)


def _load(settings: Settings) -> EngineBuilder:
    return EngineBuilder.load(open_checkpoint(settings.model, weights=True), settings)


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def _row(*cells: str) -> None:
    click.echo(f"| {' | '.join(cells)} |")


_PARTS = ("chats", "W1", "W2", "draft")


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="The model that NGram serves, and that drafts for --target.")
@click.option("--target", default=_LARGER_MODEL)
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--runs", type=click.IntRange(1), default=3, help="Pairs of runs for each case.")
@click.option("--max-tokens", type=click.IntRange(2), default=128)
def main(model: str, target: str, parts: tuple[str, ...], runs: int, max_tokens: int) -> None:
    """Ratios of runs with drafts to runs without, prefill included: median (range). Keep the machine otherwise idle."""
    torch.set_grad_enabled(False)
    settings = Settings(model=model, max_batch_size=16, kv_cache_max_tokens=8192, speculative_decoding_type="NGram")
    _row(*_COLUMNS)
    _row(*["---"] * len(_COLUMNS))
    if set(parts) - {"draft"}:
        loaded = _load(settings)
        workloads = [_workload(name, loaded.model.vocab_size, max_tokens) for name in parts if name in WORKLOADS]
        _compare(loaded, [*_chats(settings, _CHATS if "chats" in parts else (), max_tokens), *workloads], runs)
    if "draft" in parts:
        settings = replace(settings, model=target, speculative_decoding_type="DraftTarget", speculative_model=model)
        _compare(_load(settings), _chats(settings, ("edit", "prose"), max_tokens // 2), runs)


if __name__ == "__main__":
    main()
