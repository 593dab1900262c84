"""Checks that an answer depends on its request alone: to the bit in deterministic mode, and otherwise to rounding."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from perf.gpu.checks import compare
from perf.gpu.checks.engines import (
    Answers,
    load,
    new_engine,
    random_requests,
    run,
    uncached,
    with_sampling,
    with_settings,
)
from perf.gpu.job import Job
from perf.gpu.shapes import Config, with_layers
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.scheduler import HEADROOM_TOKENS


def check_invariance(job: Job, kv_cache_dtype: str, deterministic: bool) -> None:
    loaded = load(job, _shallow(job), deterministic=deterministic, kv_cache_dtype=kv_cache_dtype)
    requests, engine = varied_requests(job), new_engine(job, loaded)
    alone = [run(engine, request)[0][0] for request in requests]
    limit = compare.rounding_limit(job, job.config, compare.FP8 if kv_cache_dtype == "fp8" else compare.BFLOAT16)
    for disturbance, answers in disturbed_answers(job, loaded, engine, requests, alone):
        if deterministic:
            compare.expect_same_bits(job, disturbance, answers, alone)
        else:
            compare.expect_close(job, disturbance, requests, answers, engine, limit)
    if kv_cache_dtype == "fp8":
        unrounded = new_engine(job, with_settings(loaded, kv_cache_dtype="auto", use_cuda_graph=False))
        compare.expect_close(job, "Against an unrounded KV cache", requests, alone, unrounded, limit)


def check_graphs(job: Job, deterministic: bool) -> None:
    _check_switch(job, deterministic, on={"use_cuda_graph": True}, off={"use_cuda_graph": False})


def check_overlap(job: Job, deterministic: bool) -> None:
    _check_switch(job, deterministic, on={"disable_overlap_scheduler": False}, off={"disable_overlap_scheduler": True})


def _check_switch(job: Job, deterministic: bool, on: dict[str, Any], off: dict[str, Any]) -> None:
    loaded = load(job, _shallow(job), deterministic=deterministic, **on)
    requests, engine = varied_requests(job), new_engine(job, loaded)
    answers, _ = run(engine, *requests)
    without = new_engine(job, with_settings(loaded, **off))
    if deterministic:
        compare.expect_same_bits(job, "On against off", answers, run(without, *requests)[0])
    else:
        compare.expect_close(job, "On against off", requests, answers, without, compare.rounding_limit(job, job.config))
    if not job.toy:
        torch.cuda.set_sync_debug_mode("error")
        run(engine, *uncached(requests))
        torch.cuda.set_sync_debug_mode("default")
        job.say("- No step synchronized, except to wait for its result")


def varied_requests(job: Job) -> list[SequenceRequest]:
    """The first has the longest prompt, which spans several of attention's splits. The second has a token mask."""
    config, output_tokens = _shallow(job), job.steps(160, 2)
    longest = min(job.size(2500, 9), config["max_position_embeddings"] - output_tokens - 2)
    lengths = job.size((longest, 1, 33, 64, *range(100, 140, 2)), (longest, 2))
    requests = random_requests(config["vocab_size"], lengths, output_tokens)
    requests[1] = dataclasses.replace(requests[1], bad_words=((3,), (4, 5)))
    return requests


def disturbed_answers(
    job: Job, loaded: EngineBuilder, used: Engine, requests: list[SequenceRequest], alone: Answers
) -> Iterator[tuple[str, Answers]]:
    """Yields the answers under each disturbance, and checks that it has happened. `used` has run the requests."""
    yield "In a batch, in other chunks", run(new_engine(job, loaded, step_tokens=job.size(77, 5)), *requests)[0]

    answers, stats = run(used, *requests)
    assert stats.total_reused_blocks, "The prefix cache was not hit."
    yield "From the prefix cache", answers

    halves = [answer[: len(answer) // 2] for answer in alone]
    resumed = [
        dataclasses.replace(request, output_ids=tuple(score.token for score in half))
        for request, half in zip(requests, halves, strict=True)
    ]
    rests, _ = run(new_engine(job, loaded), *resumed)
    yield "Resumed in another engine", [half + rest for half, rest in zip(halves, rests, strict=True)]

    longest = len(requests[0].prompt_ids) + len(alone[0])
    tight = new_engine(
        job, loaded, pool_tokens=longest, host_tokens=len(requests) * longest * len(loaded.kv_cache_groups)
    )
    run(tight, *requests)
    evicting = dataclasses.replace(with_sampling(requests[0], max_tokens=1), prompt_ids=(1,) * (longest - 1))
    _, before = run(tight, evicting)
    answers, stats = run(tight, *requests)
    # Preempted requests also reuse a few blocks, so nothing less than the first's whole prompt will do.
    saved_blocks = (len(requests[0].prompt_ids) - 1) // tight.scheduler.capacity.block_size
    assert stats.total_reused_blocks - before.total_reused_blocks >= saved_blocks, "The host cache was not hit."
    yield "From the host cache", answers

    if len(alone[0]) > 2 * HEADROOM_TOKENS:  # shorter outputs fit in the room that admission leaves
        answers, stats = run(new_engine(job, loaded, pool_tokens=longest), *requests[1:])
        assert stats.total_preemptions, "No request was preempted."
        yield "Preempted", [alone[0], *answers]


def _shallow(job: Job) -> Config:
    return with_layers(job.config, job.steps(3, 1))
