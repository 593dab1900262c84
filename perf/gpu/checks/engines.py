"""Small engines for the checks, and the requests that they answer."""

import contextlib
import dataclasses
import gc
import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch

from perf.gpu.job import Job
from perf.gpu.models import load_random
from perf.gpu.shapes import Config, family_config, toy_config, with_layers
from perf.gpu.stand_ins import fewer_graphs
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.protocol.outputs import EngineOutputs, SchedulerStats, TokenLogprobs
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity

Answers = list[list[TokenLogprobs]]
"""For each request, the scores of its prompt if it asks for them, and then those of its output."""

_CHECK_SETTINGS: dict[str, Any] = {
    "max_batch_size": 32,
    "max_num_tokens": 1024,
    "max_seq_len": 4096,
    "cuda_graph_batch_sizes": (1, 4, 32),
}
"""An engine then has about 40 graphs of a few layers each, where the default settings make about 100."""
TOY_SETTINGS: dict[str, Any] = {
    "max_batch_size": 2,
    "max_num_tokens": 16,
    "kv_cache_tokens_per_block": 4,
    "use_cuda_graph": False,
    "cuda_graph_batch_sizes": (2,),
    "cuda_graph_max_num_tokens": 0,
    "enable_parallel_verification": True,
}
SAMPLINGS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 1.2, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3},
    {
        "temperature": 0.7,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.3,
        "logit_bias_ids": (5,),
        "logit_bias_values": (2.0,),
    },
)
_ids = itertools.count()


def new_id() -> int:
    return next(_ids)


def shape_of(job: Job, family: str, layers: int = 2) -> Config:
    config = family_config(family)
    return toy_config(config) if job.toy else with_layers(config, layers)


def check_settings(job: Job) -> dict[str, Any]:
    return job.size(_CHECK_SETTINGS, TOY_SETTINGS)


def load(job: Job, config: Config, **options: Any) -> EngineBuilder:
    """`options` are those of `load_random`."""
    return load_random(config, job.device, **check_settings(job) | options)


def with_settings(loaded: EngineBuilder, **changes: Any) -> EngineBuilder:
    """Shares the weights. This cannot change a setting that the kernels have taken, such as `deterministic`."""
    return dataclasses.replace(loaded, settings=dataclasses.replace(loaded.settings, **changes))


def capacity_of(
    job: Job, loaded: EngineBuilder, step_tokens: int = 0, pool_tokens: int = 0, host_tokens: int = 0
) -> Capacity:
    settings, context = loaded.settings, loaded.model.context_length
    size, step_tokens = settings.kv_cache_tokens_per_block, step_tokens or settings.max_num_tokens or 1024
    blocks = -(-(pool_tokens or job.size(16384, 64)) // size)
    longest = min(blocks * size, context, settings.max_seq_len or context)
    tables = len(loaded.kv_cache_groups)
    return Capacity(
        settings.max_batch_size,
        step_tokens,
        longest,
        blocks * tables,
        size,
        host_tokens // size,
        groups=loaded.kv_cache_groups,
    )


def new_engine(
    job: Job, loaded: EngineBuilder, step_tokens: int = 0, pool_tokens: int = 0, host_tokens: int = 0
) -> Engine:
    """Skips the profiling run, which would measure other tasks' memory too. Kernels compile when first launched."""
    if not job.toy and not job.dry_run:
        free_memory()  # an engine is a reference cycle, so earlier ones may still hold their pools
    with fewer_graphs() if job.dry_run else contextlib.nullcontext():
        return loaded.build(capacity_of(job, loaded, step_tokens, pool_tokens, host_tokens))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_requests(
    vocab_size: int, prompt_lengths: Sequence[int], output_tokens: int, samplings: Sequence[dict[str, Any]] = SAMPLINGS
) -> list[SequenceRequest]:
    """The requests take the `samplings` in turn. Each asks for its logprobs, and runs to its full length."""
    rng, requests = random.Random(0), []
    for seed, (length, fields) in enumerate(zip(prompt_lengths, itertools.cycle(samplings))):
        sampling = SamplingParams(
            max_tokens=output_tokens, seed=seed, return_log_probs=True, detect_loops=False, **fields
        )
        requests.append(SequenceRequest(0, 0, 0, tuple(rng.choices(range(2, vocab_size), k=length)), sampling))
    return requests


def with_sampling(request: SequenceRequest, **changes: Any) -> SequenceRequest:
    return dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, **changes))


def uncached(requests: Sequence[SequenceRequest]) -> list[SequenceRequest]:
    """Returns the requests under a new cache salt, so that they find no prefix from an earlier run."""
    salt = str(new_id())
    return [dataclasses.replace(request, cache_salt=salt) for request in requests]


def run(engine: Engine, *requests: SequenceRequest) -> tuple[Answers, SchedulerStats]:
    """Runs the requests together to their ends."""
    answers: dict[int, list[TokenLogprobs]] = {}
    for request in requests:
        answers[number := new_id()] = []
        engine.scheduler.add(dataclasses.replace(request, id=number))
    while engine.has_work:
        report = engine.step()
        collect(report, answers)
    return list(answers.values()), report.stats


def collect(report: EngineOutputs, answers: dict[int, list[TokenLogprobs]]) -> None:
    for number, position, scores in report.prompt_logprobs:
        answers[number][position - 1 :] = scores
    for output in report.outputs:
        answers[output.sequence_id].append(TokenLogprobs(output.token, output.logprob, output.top_logprobs))


def whole_text(request: SequenceRequest, answer: Sequence[TokenLogprobs]) -> tuple[int, ...]:
    """Returns the prompt's tokens and the output's."""
    output = answer[len(request.prompt_ids) - 1 :] if request.sampling.return_prompt_scores else answer
    return request.prompt_ids + tuple(score.token for score in output)
