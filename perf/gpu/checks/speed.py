"""Measures the whole model's speed, and prints each figure beside its target.

The targets are for an H100 and Llama 3.1 8B's shape in bfloat16. A missed target is reported, and fails nothing.
"""

import gc
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from perf.gpu.checks import compare
from perf.gpu.checks.engines import TOY_SETTINGS, new_engine, new_id, random_requests, run, uncached
from perf.gpu.checks.launches import compiled_variants
from perf.gpu.checks.machine import bandwidth
from perf.gpu.job import Job
from perf.gpu.models import load_random, load_transformers
from perf.gpu.random_weights import WeightFormat
from perf.gpu.shapes import Config, with_layers
from perf.load.prompts import random_token_ids
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.kernels.cuda.tile_table import BUILTIN, custom_table_path, read_tile_file
from steadylm.protocol.outputs import EngineOutputs
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.memory_plan import count_active_weights

_G1_BANDWIDTH_SHARE = 0.75
_G2_TOKENS_PER_S = 16_000
_DETERMINISTIC_COST = 0.2
_FIRST_TOKEN_PROMPT, _FIRST_TOKEN_S = 8192, 0.25
_TRANSFORMERS_OUTPUT_TOKENS = 128
_PROFILE_ROWS = 14
_CHECKED_REQUESTS = 6


class Workload(NamedTuple):
    """A closed loop of greedy requests: each one that ends is followed by the next."""

    name: str
    concurrency: int
    lengths: Sequence[tuple[int, int]]
    """Each request's prompt tokens and output tokens."""


def g1(job: Job) -> Workload:
    return Workload("G1", 1, [(job.size(128, 2), job.steps(512, 2))])


def g2(job: Job, waves: int = 4) -> Workload:
    concurrency = job.size(256, 2)
    return Workload("G2", concurrency, [*g1(job).lengths] * job.steps(waves * concurrency, concurrency + 1))


def ragged_g2(job: Job) -> Workload:
    """Has G2's mean lengths. Requests end at different times, so most steps mix prefill with decoding."""
    even, rng = g2(job), random.Random(0)

    def around(mean: int) -> int:
        return rng.randint(max(mean // 8, 1), mean + mean * 7 // 8)

    return Workload(
        "Ragged G2", even.concurrency, [(around(prompt), around(output)) for prompt, output in even.lengths]
    )


def tuned_table(job: Job) -> str:
    """Returns the `tile_table` setting: the sweep's file, if it exists and was tuned on such a card."""
    if job.tile_table.exists() and (job.toy or torch.cuda.get_device_name() in read_tile_file(job.tile_table)):
        return str(job.tile_table)
    return "builtin"


def is_tuned(job: Job) -> bool:
    """Whether the table that `tuned_table` chooses has entries for this card."""
    table = custom_table_path(tuned_table(job)) or BUILTIN
    return bool(read_tile_file(table).get(torch.cuda.get_device_name()))


def measure_quickly(job: Job) -> None:
    """Gives the first figures early, from one run of G1 and a quarter of G2."""
    loaded, engine, peak = _start(job, deterministic=False)
    _report_g1(job, loaded, _rate(loaded, engine, g1(job)), peak)
    _report_g2(job, "A quarter of G2", _rate(loaded, engine, g2(job, waves=1)))
    _check_answers(job, loaded, engine)


def measure_speed(job: Job, deterministic: bool) -> None:
    loaded, engine, peak = _start(job, deterministic)
    variants, default_figures = compiled_variants(), job.scratch / "default-mode.json"
    default: dict[str, float] = json.loads(default_figures.read_text()) if default_figures.exists() else {}

    def compare_modes(name: str, rate: float) -> None:
        if not deterministic:
            default[name] = rate
            default_figures.write_text(json.dumps(default))
        elif name in default:
            cost = 1 - rate / default[name]
            verdict = _verdict(cost < _DETERMINISTIC_COST, f"under {_DETERMINISTIC_COST:.0%}")
            job.say(f"  - That is a cost of {cost:.0%} for deterministic mode ({verdict})")

    rate = statistics.median(_rate(loaded, engine, g1(job)) for _ in range(job.steps(3, 1)))
    _report_g1(job, loaded, rate, peak)
    compare_modes("G1", rate)
    rate = _rate(loaded, engine, g2(job))
    _report_g2(job, "G2", rate)
    compare_modes("G2", rate)
    for prompt_tokens in job.size((_FIRST_TOKEN_PROMPT, 32768), (3,)):
        if prompt_tokens < engine.scheduler.capacity.max_seq_len:
            prefill = Workload("", 1, [(prompt_tokens, 1)])
            rate = statistics.median(_rate(loaded, engine, prefill) for _ in range(job.steps(3, 1)))
            verdict = _verdict(1 / rate <= _FIRST_TOKEN_S, f"{_FIRST_TOKEN_S} s")
            target = f" ({verdict})" if prompt_tokens == _FIRST_TOKEN_PROMPT else ""
            job.say(f"- First token of a {prompt_tokens:,}-token prompt: {1 / rate:.3f} s{target}")
            compare_modes(f"{prompt_tokens} tokens", rate)
    rate = _rate(loaded, engine, ragged_g2(job))
    job.say(f"- Ragged G2: {rate:,.0f} output tokens/s (no target)")
    compare_modes("Ragged G2", rate)
    _check_answers(job, loaded, engine)
    late = compiled_variants() - variants
    job.expect(not late, f"Kernels that were compiled after start-up: {dict(late) or 'none'}", needs_values=False)


def measure_quantized(job: Job, weight_format: WeightFormat) -> None:
    """Runs G1, a quarter of G2 and a long prefill. There is no target: the unquantized figures are the comparison."""
    workload = g2(job, waves=1)
    loaded = _load(job, weight_format=weight_format, **_few_graphs(job))
    engine = new_engine(job, loaded, pool_tokens=workload.concurrency * sum(workload.lengths[0]))
    prompt_tokens = min(job.size(_FIRST_TOKEN_PROMPT, 3), engine.scheduler.capacity.max_seq_len - 1)

    def rate_once_compiled(workload: Workload) -> float:
        _rate(loaded, engine, workload)
        return _rate(loaded, engine, workload)

    job.say(f"- G1: {rate_once_compiled(g1(job)):,.1f} output tokens/s")
    job.say(f"- A quarter of G2: {rate_once_compiled(workload):,.0f} output tokens/s")
    first_token_s = 1 / rate_once_compiled(Workload("", 1, [(prompt_tokens, 1)]))
    job.say(f"- First token of a {prompt_tokens:,}-token prompt: {first_token_s:.3f} s")


def profile_kernels(job: Job) -> None:
    """Lists the time by kernel of decode steps halfway through G1 and G2, and of a long prefill."""
    concurrency, context, steps = g2(job).concurrency, job.size(128 + 512 // 2, 2), job.steps(10, 1)
    loaded = _load(job, **_few_graphs(job))
    output_tokens = steps + job.size(32, 6)  # the first requests decode while the last are prefilled
    engine = new_engine(job, loaded, pool_tokens=concurrency * (context + 2 * output_tokens))
    for name, batch_size in (("G1", 1), ("G2", concurrency)):
        reports = _steps(loaded, engine, Workload(name, batch_size, [(context, output_tokens)] * batch_size))
        next(report for report in reports if len(report.outputs) == batch_size and not report.stats.prefilling)
        _profile(job, f"A decode step of {name}", itertools.islice(reports, steps), steps)
        for number in list(engine.scheduler.sequences):
            engine.scheduler.cancel(number)
        list(reports)
    prompt_tokens = min(job.size(_FIRST_TOKEN_PROMPT, 3), engine.scheduler.capacity.max_seq_len - 1)
    prefill = Workload("", 1, [(prompt_tokens, 1)])
    list(_steps(loaded, engine, prefill))  # this compiles its kernels
    _profile(job, f"A prefill of {prompt_tokens:,} tokens", _steps(loaded, engine, prefill), 1)


def measure_transformers(job: Job) -> None:
    """Times `generate` on one static batch of each workload's requests."""
    model = load_transformers(_whole_model(job), job.device, torch.bfloat16)
    for workload in (g1(job), g2(job)):
        prompt_tokens, output_tokens = workload.lengths[0]
        prompts = torch.randint(model.config.vocab_size, (workload.concurrency, prompt_tokens), device=job.device)
        for count in (2, min(output_tokens, _TRANSFORMERS_OUTPUT_TOKENS)):  # the first is a warm-up
            began_at_s = time.perf_counter()
            output = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count).cpu()
            assert job.dry_run or output.shape[1] == prompt_tokens + count
        rate = len(prompts) * count / (time.perf_counter() - began_at_s)
        job.say(f"- {workload.name}, as one static batch of {count} output tokens: {rate:,.1f} output tokens/s")


def _whole_model(job: Job) -> Config:
    return with_layers(job.config, job.steps(sys.maxsize, 1))


def _few_graphs(job: Job) -> dict[str, Any]:
    """Settings that capture only the decode steps of G1 and G2, so that an engine starts quickly."""
    graphs: dict[str, Any] = {"cuda_graph_batch_sizes": (1, g2(job).concurrency), "cuda_graph_max_num_tokens": 0}
    return job.size(graphs | {"max_num_tokens": _FIRST_TOKEN_PROMPT}, {})


def _load(job: Job, **settings: Any) -> EngineBuilder:
    small: dict[str, Any] = job.size({}, TOY_SETTINGS | {"max_num_tokens": 2})
    return load_random(_whole_model(job), job.device, tile_table=tuned_table(job), **small | settings)


def _start(job: Job, deterministic: bool) -> tuple[EngineBuilder, Engine, float]:
    """Starts as the server does with default settings. Also returns the card's bandwidth."""
    peak = bandwidth(job)
    loaded = _load(job, deterministic=deterministic)
    torch.cuda.empty_cache()
    began_at_s = time.monotonic()
    engine = loaded.start()
    took_s, pool_tokens = time.monotonic() - began_at_s, engine.scheduler.capacity.kv_cache_tokens
    job.say(f"- Started in {took_s:.0f} s, with a pool of {pool_tokens:,} tokens")
    job.say(f"- The tile table is `{tuned_table(job)}`. {cast(Any, loaded.kernels).gpu.tiles.usage()}")
    return loaded, engine, peak


def _check_answers(job: Job, loaded: EngineBuilder, engine: Engine) -> None:
    """No other check has the model's full depth, the largest graphs and a pool that fills the card."""
    longest = min(job.size(5000, 3), engine.scheduler.capacity.max_seq_len // 2)
    requests = random_requests(
        loaded.model.vocab_size, job.size((longest, *range(1, 200)), (longest,)), job.steps(8, 2)
    )
    requests, answers = requests[:_CHECKED_REQUESTS], run(engine, *requests)[0][:_CHECKED_REQUESTS]
    subject = "The answers of a large batch, against each text as a prompt"
    compare.expect_close(job, subject, requests, answers, engine, compare.rounding_limit(job, job.config))
    if loaded.settings.deterministic:
        alone = [run(engine, request)[0][0] for request in uncached(requests)]
        compare.expect_same_bits(job, "In that batch against alone", answers, alone)


def _verdict(is_met: bool, target: str) -> str:
    return f"target {target}: {'met' if is_met else 'MISSED'}"


def _report_g1(job: Job, loaded: EngineBuilder, rate: float, peak: float) -> None:
    """A decode step has to read every matrix but the embeddings, and the sequence's KV cache."""
    prompt_tokens, output_tokens = g1(job).lengths[0]
    blocks = (prompt_tokens + output_tokens / 2) / loaded.settings.kv_cache_tokens_per_block
    share = (
        rate * (count_active_weights(loaded.model) * loaded.kernels.dtype.itemsize + blocks * loaded.block_bytes) / peak
    )
    verdict = _verdict(share >= _G1_BANDWIDTH_SHARE, f"{_G1_BANDWIDTH_SHARE:.0%}")
    job.say(f"- G1: {rate:,.1f} output tokens/s, {share:.0%} of the bandwidth of {peak / 1e9:,.0f} GB/s ({verdict})")


def _report_g2(job: Job, name: str, rate: float) -> None:
    job.say(f"- {name}: {rate:,.0f} output tokens/s ({_verdict(rate >= _G2_TOKENS_PER_S, f'{_G2_TOKENS_PER_S:,}')})")


def _steps(loaded: EngineBuilder, engine: Engine, workload: Workload) -> Iterator[EngineOutputs]:
    """Makes the requests at once, and runs a step whenever the next report is asked for."""
    rng, requests = random.Random(new_id()), []
    for prompt_tokens, output_tokens in workload.lengths:
        prompt = random_token_ids(rng, loaded.model.vocab_size, prompt_tokens)
        sampling = SamplingParams(max_tokens=output_tokens, seed=0, detect_loops=False)
        requests.append(SequenceRequest(new_id(), 0, 0, prompt, sampling))

    def closed_loop() -> Iterator[EngineOutputs]:
        waiting, room = iter(requests), workload.concurrency
        while True:
            for request in itertools.islice(waiting, room):
                engine.scheduler.add(request)
            if not engine.has_work:
                return
            yield (report := engine.step())
            room = sum(output.finish_reason is not None for output in report.outputs)

    return closed_loop()


def _rate(loaded: EngineBuilder, engine: Engine, workload: Workload) -> float:
    """Returns output tokens a second. As in the engine process, old objects are kept from the garbage collector."""
    reports = _steps(loaded, engine, workload)
    gc.freeze()
    began_at_s = time.perf_counter()
    tokens = sum(len(report.outputs) for report in reports)
    took_s = time.perf_counter() - began_at_s
    gc.unfreeze()
    assert tokens == sum(output_tokens for _, output_tokens in workload.lengths), "Some requests ended early."
    return tokens / took_s


def _profile(job: Job, subject: str, reports: Iterator[EngineOutputs], count: int) -> None:
    """Runs the steps under the profiler, and reports a `count`th of their time."""
    activities, on_card = torch.profiler.ProfilerActivity, not job.toy and not job.dry_run
    with torch.profiler.profile(activities=[activities.CUDA if on_card else activities.CPU]) as profile:
        began_at_s = time.perf_counter()
        list(reports)
        took_ms = 1000 * (time.perf_counter() - began_at_s) / count
    kernels = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    times_ms = [each.self_device_time_total / 1000 / count for each in kernels]
    job.say(f"\n{subject} takes {took_ms:.2f} ms, and its kernels take {sum(times_ms):.2f} ms.\n")
    job.say("| Kernel | Launches | ms |\n|---|--:|--:|")
    for kernel, time_ms in zip(kernels[:_PROFILE_ROWS], times_ms, strict=False):
        job.say(f"| `{kernel.key[:70]}` | {kernel.count / count:.0f} | {time_ms:.3f} |")
