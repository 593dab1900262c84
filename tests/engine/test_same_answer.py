"""The answer is a function of the request: the same tokens and log-probability bits, whatever else happens."""

import dataclasses
import random
from typing import get_args

import pytest

from steadylm.kernels.cpu.backend import MatmulPrecision
from steadylm.kernels.interface import FP8
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.support.capturable_kernels import CapturableCpuKernels
from tests.support.engines import EngineFactory, make_request, run_requests

SAMPLINGS = [
    {},
    {"temperature": 0.9, "seed": 7},
    {"temperature": 1.2, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "seed": 2**64 - 1},
    {"temperature": 0.7, "presence_penalty": 0.5, "frequency_penalty": 0.3, "seed": 3},
]


@pytest.fixture(
    scope="module",
    params=[*(("tiny_model", precision) for precision in get_args(MatmulPrecision)), ("real_model", "float32")],
    ids="-".join,
)
def engines(request):
    model, precision = request.param
    return EngineFactory(request.getfixturevalue(model), CapturableCpuKernels(2, precision))


@pytest.fixture(scope="module")
def requests():
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 400), k=length) for length in (1, 33, 48, 20)]
    return [
        make_request(prompt, max_tokens=100, **sampling) for prompt, sampling in zip(prompts, SAMPLINGS, strict=True)
    ]


@pytest.fixture(scope="module")
def alone(engines, requests):
    return [run_requests(engines.new(), each)[0][0] for each in requests]


@pytest.mark.parametrize(("budget", "block_size"), [(256, 16), (4, 32), (7, 5), (33, 64)])
def test_in_a_batch_at_any_chunk_and_block_size(engines, requests, alone, budget, block_size):
    assert run_requests(engines.new(token_budget=budget, block_size=block_size, blocks=128), *requests)[0] == alone


def test_from_the_prefix_cache(engines, requests, alone):
    engine = engines.new()
    run_requests(engine, *(make_request(each.prompt_ids, max_tokens=1) for each in requests))
    outputs, stats = run_requests(engine, *requests)
    assert stats.total_reused_blocks == 0 + 2 + 2 + 1
    assert outputs == alone


def test_after_preemption(engines, requests, alone):
    outputs, stats = run_requests(engines.new(blocks=19), *requests)
    assert stats.total_preemptions > 0
    assert outputs == alone


def test_with_speculation(engines):
    looping = make_request([5, 6, 7, 8] * 9, max_tokens=40, logit_bias_ids=(7,), logit_bias_values=(20.0,))
    engine = engines.new(speculation=SpecDecodeConfig(NGramPlanner(2, False), 4, 4, 0.01))
    outputs, stats = run_requests(engine, looping)
    assert stats.total_accepted_tokens > 0
    assert outputs == run_requests(engines.new(), looping)[0]


def test_resumed_in_another_engine(engines, requests, alone):
    resumed = [
        dataclasses.replace(each, output_ids=tuple(token for token, _ in output[:80]))
        for each, output in zip(requests, alone, strict=True)
    ]
    assert run_requests(engines.new(), *resumed)[0] == [output[80:] for output in alone]


@pytest.mark.parametrize("blocks", [64, 19], ids=["roomy", "preempted"])
def test_with_cuda_style_overlap_and_padded_graphs(engines, requests, alone, blocks):
    assert run_requests(engines.new(blocks=blocks, overlap=True, graphs=(2, 8)), *requests)[0] == alone


@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=["float32", "fp8"])
def test_from_the_host_cache(engines, requests, kv_dtype):
    longest, engine = (
        dataclasses.replace(requests[2], sampling=make_request([]).sampling),
        engines.new(blocks=5, cpu_blocks=9, kv_dtype=kv_dtype),
    )
    cold, _ = run_requests(engine, longest)
    run_requests(engine, make_request(range(100, 170), max_tokens=1))  # which takes every block
    assert longest_prefix(engine, longest) == 0
    warm, stats = run_requests(engine, longest)
    assert (warm, stats.total_reused_blocks) == (cold, 2)


def longest_prefix(engine, each):
    engine.scheduler.add(each)
    blocks = engine.scheduler.block_pool.lookup([engine.scheduler.sequences[each.id].block_key(0)])
    engine.scheduler.cancel(each.id)
    return len(blocks)
