"""`python -m perf.engine.host_overhead`: what a step of a 32-layer model costs the host, in launches and in processor
time.

The real scheduler, runner and Triton launcher run against a stub, at Llama 3.1 8B's shape. Nothing runs on a GPU.
"""

import atexit
import contextlib
import gc
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
import torch
from torch import Tensor

from perf.gpu.shapes import real_config
from perf.gpu.stub.launcher import Stub, install
from steadylm.engine.engine import Engine
from steadylm.engine.messages import CODEC
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.verification import draft_positions
from steadylm.scheduler.output import IntArray, SchedulerOutput
from steadylm.scheduler.scheduler import Scheduler

_PROMPT_TOKENS = 128
_WARM_UP_STEPS = 64
_COUNTED_STEPS = 8
_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_DRAFTS = {"speculative_decoding_type": "NGram", "speculative_max_draft_len": 3, "speculative_max_concurrency": 256}


class Scenario(NamedTuple):
    name: str
    sequences: int
    sampling: dict[str, Any]
    arrivals: int = 0
    """Requests that take the place of old ones in each step, with prompts of 128 tokens."""
    drafting: int = 0
    """Sequences that get a draft of 3 tokens in each step, all of which are accepted."""


SCENARIOS = (
    Scenario("decode", 256, _SAMPLED),
    Scenario("decode, logprobs", 256, {"return_log_probs": True}),
    Scenario("mixed", 256, _SAMPLED, arrivals=2),
    Scenario("mixed, logprobs", 256, {"return_log_probs": True}, arrivals=2),
    Scenario("mixed, penalties", 256, _SAMPLED | {"frequency_penalty": 0.1}, arrivals=2),
    Scenario("verifying, 32 drafts", 32, _SAMPLED, drafting=32),
    Scenario("verifying, 32 drafts among 256", 256, _SAMPLED, drafting=32),
    Scenario("verifying, 256 drafts", 256, _SAMPLED, drafting=256),
)


class Cost(NamedTuple):
    graphs: int
    other_launches: int
    """Kernels, uploads and downloads, in the step that had the most."""
    compiles: int
    median_ms: float
    slow_ms: float
    """The 95th percentile."""


def _token_ids(scenario: Scenario, sequence_ids: IntArray | int, positions: IntArray) -> IntArray:
    """The made-up text. A sequence that is to get drafts goes round 100 tokens, and the others never repeat one."""
    token_ids = np.where(sequence_ids < scenario.drafting, positions % 100, positions) + 100 * (sequence_ids % 1000)
    return np.asarray(token_ids)


def _downloads(scenario: Scenario, plan: SchedulerOutput) -> list[IntArray]:
    """What a GPU would send back for the plan: any draft tokens, and then the tokens that it drew."""
    drawn = _token_ids(scenario, plan.sequence_ids[plan.sampled], plan.ends[plan.sampled])
    if not plan.verifies:
        return [drawn]
    owners, (_, positions, _) = plan.sequence_ids.repeat(plan.draft_counts), draft_positions(plan)
    return [_token_ids(scenario, owners, positions), np.append(drawn, _token_ids(scenario, owners, positions + 1))]


def _steps(stub: Stub, engine: Engine, scenario: Scenario) -> Iterator[tuple[SchedulerOutput, float]]:
    """Each step's plan and the engine process's time for it: planning, launching, taking results and encoding them."""
    ids, running, downloads = itertools.count(), list[int](), list[IntArray]()
    sampling = SamplingParams(max_tokens=10**5, seed=0, detect_loops=False, **scenario.sampling)
    stub.device.placeholder = lambda like: (
        torch.from_numpy(downloads.pop(0)) if downloads else torch.zeros(like.shape, dtype=like.dtype)
    )
    while True:
        arrivals = []
        while len(running) < scenario.sequences:
            running.append(number := next(ids))
            prompt = tuple(_token_ids(scenario, number, np.arange(_PROMPT_TOKENS)).tolist())
            arrivals.append(SequenceRequest(number, number, 0, prompt, sampling, cache_salt=f"{scenario.name}{number}"))
        began_at_s = time.process_time()
        for request in arrivals:
            engine.scheduler.add(request)
        plan = engine.schedule()
        planning_s = time.process_time() - began_at_s
        downloads[:] = _downloads(scenario, plan)
        began_at_s = time.process_time()
        CODEC.encode(engine.execute(plan))
        for _ in range(scenario.arrivals):
            engine.scheduler.cancel(running.pop(0))
        yield plan, 1000 * (planning_s + time.process_time() - began_at_s)


def _remembering(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The torch function, with its results on the meta device remembered by its operands' shapes."""
    results: dict[Any, Tensor] = {}

    def call(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not first.is_meta or (args and isinstance(args[0], slice)):  # a slice is only a view
            return function(first, *args, **kwargs)
        operands = [first, *(each for arg in args for each in (arg if isinstance(arg, tuple) else (arg,)))]
        key = tuple((each.shape, each.dtype) if isinstance(each, Tensor) else repr(each) for each in operands)
        if key not in results:
            results[key] = function(first, *args, **kwargs)
        return results[key]

    return call


@contextlib.contextmanager
def _quick_meta_operations() -> Iterator[None]:
    """torch works out these operations' shapes in Python for the meta device, which takes far longer than a launch."""
    methods = "__getitem__ __add__ clamp index_add_ index_copy_ index_fill_ index_put_"
    with contextlib.ExitStack() as patches:
        for owner, name in [(torch, "mm"), *((Tensor, name) for name in methods.split())]:
            patches.enter_context(mock.patch.object(owner, name, _remembering(getattr(owner, name))))
        yield


def measure(stub: Stub, engine: Engine, scenario: Scenario, steps: int) -> Cost:
    compiled, work = len(stub.variants), _steps(stub, engine, scenario)
    list(itertools.islice(work, _WARM_UP_STEPS))
    counts = list[tuple[int, int]]()
    while len(counts) < _COUNTED_STEPS:
        with stub.counting() as launches:
            plan, _ = next(work)
        assert (len(plan.admissions), len(plan.drafts)) == (scenario.arrivals, scenario.drafting), "not that scenario"
        counts.append((launches.graphs.total(), launches.total - launches.graphs.total()))
    with _quick_meta_operations():
        times_ms = [time_ms for _, time_ms in itertools.islice(work, steps)]
    for number in list(engine.scheduler.sequences):
        engine.scheduler.cancel(number)
    while engine.has_work:
        engine.step()
    graphs, others = map(max, zip(*counts, strict=True))
    slow_ms = statistics.quantiles(times_ms, n=20)[-1]
    return Cost(graphs, others, len(stub.variants) - compiled, statistics.median(times_ms), slow_ms)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--steps", type=click.IntRange(2, 800), default=300, help="Steps to time in each scenario.")
@click.option("--graphs/--no-graphs", default=True, help="Without, only decode steps are replayed from graphs.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def main(steps: int, graphs: bool, as_json: bool) -> None:
    """Count a step's launches, and measure the host's processor time for it. Keep the machine otherwise idle."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    stub = install()
    # Starting takes the stub long for each graph, and a step's cost does not depend on how many there are.
    limits = {"max_seq_len": 4096, "max_num_tokens": 1024, "max_batch_size": 260, "cuda_graph_batch_sizes": (256,)}
    settings: dict[str, Any] = limits | _DRAFTS | {"cuda_graph_max_num_tokens": None if graphs else 0}
    engine = stub.load(real_config("llama-3.1-8b"), **settings).start()
    scheduler = engine.scheduler
    assert isinstance(scheduler, Scheduler)
    speculation, costs = scheduler.speculation, {}
    gc.freeze()  # as the engine process does
    atexit.register(gc.unfreeze)  # or Triton reports leaks
    for scenario in SCENARIOS:
        scheduler.speculation = speculation if scenario.drafting else None
        costs[scenario.name] = measure(stub, engine, scenario, steps)
    if as_json:
        click.echo(json.dumps({name: cost._asdict() for name, cost in costs.items()}))
        return
    click.echo("| Step | Graphs | Other launches | Compiles | Median ms | 95th percentile |\n|---|--:|--:|--:|--:|--:|")
    for name, cost in costs.items():
        times = f"{cost.median_ms:.2f} | {cost.slow_ms:.2f}"
        click.echo(f"| {name} | {cost.graphs} | {cost.other_launches} | {cost.compiles} | {times} |")


if __name__ == "__main__":
    main()
