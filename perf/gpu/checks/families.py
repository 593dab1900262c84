"""Checks whole models against transformers, by the logprobs of a chunked prompt and of decoded tokens.

The reference is transformers in float32. In a 16-bit type, we may lose twice what transformers loses in that type.
Where FP8 tensor cores may be used, transformers rounds its activations to FP8 too, to show what that loses.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from perf.gpu.checks import compare
from perf.gpu.checks.compare import Error
from perf.gpu.checks.engines import (
    Answers,
    free_memory,
    load,
    new_engine,
    random_requests,
    run,
    shape_of,
    uncached,
    whole_text,
    with_sampling,
)
from perf.gpu.job import Job
from perf.gpu.models import load_transformers
from perf.gpu.random_weights import FP8_FORMATS, WeightFormat
from perf.gpu.shapes import Config, with_layers
from steadylm.protocol.outputs import TokenLogprobs, TopLogprob
from steadylm.protocol.request import SequenceRequest

_TOP_TOKENS = 5
_EXPERTS_SLACK = 2
"""Rounding now and then sends a token to another expert, so the largest error of such a model varies more."""


def check_logits(job: Job, dtype: str, deterministic: bool) -> None:
    """Checks three layers of the job's model, with its whole vocabulary."""
    _check(job, with_layers(job.config, 3) | {"dtype": dtype}, None, [deterministic], job.size(2500, 9))


def check_family(job: Job, family: str, weight_format: WeightFormat | None = None) -> None:
    _check(job, shape_of(job, family), weight_format, [False, True], job.size(1500, 6))


def _check(job: Job, config: Config, weight_format: WeightFormat | None, modes: Sequence[bool], longest: int) -> None:
    output_tokens = job.steps(64, 2)
    longest = min(longest, config["max_position_embeddings"] - output_tokens - 1)
    requests = random_requests(config["vocab_size"], job.size((longest, 1, 33, 200), (longest,)), output_tokens)
    requests = [with_sampling(request, num_top_tokens=_TOP_TOKENS) for request in requests]
    requests[0] = with_sampling(requests[0], return_prompt_scores=True)
    answers = {}
    for deterministic in modes:
        dtype, answers[deterministic] = _answer(job, config, weight_format, deterministic, requests)
        free_memory()

    model = load_transformers(config, job.device, torch.float32, weight_format)
    exact = {mode: reference_logprobs(job, model, requests, answers[mode]) for mode in modes}
    if dtype != torch.float32:
        del model
        free_memory()
        model = load_transformers(config, job.device, dtype, weight_format)
    for deterministic in modes:
        limit, rounds_to_fp8 = compare.FLOAT32, weight_format in FP8_FORMATS and not deterministic
        if dtype != torch.float32 or rounds_to_fp8:
            with _inputs_in_fp8(model) if rounds_to_fp8 else contextlib.nullcontext():
                rounded = reference_logprobs(job, model, requests, answers[deterministic])
            theirs = Error.between(rounded, exact[deterministic])
            slack = _EXPERTS_SLACK if "num_experts_per_tok" in config else 1
            limit = Error(2 * theirs.rms, 2 * slack * theirs.largest)
        ours = own_logprobs(answers[deterministic])
        subject = f"{'Deterministic' if deterministic else 'Default'} mode in {dtype}, against transformers"
        compare.expect_within(job, subject, Error.between(ours, exact[deterministic]), limit, len(ours))


def _answer(
    job: Job, config: Config, weight_format: WeightFormat | None, deterministic: bool, requests: list[SequenceRequest]
) -> tuple[torch.dtype, Answers]:
    """The first request runs apart, because a step that scores a prompt need not take the others' path."""
    loaded = load(job, config, weight_format=weight_format, deterministic=deterministic)
    engine = new_engine(job, loaded, step_tokens=job.size(1024, 8))
    answers = run(engine, requests[0])[0]
    if others := requests[1:]:
        together = run(engine, *others)[0]
        answers += together
        if deterministic:
            alone = [run(engine, request)[0][0] for request in uncached(others)]
            compare.expect_same_bits(job, "In a batch against alone", together, alone)
    return loaded.kernels.dtype, answers


@contextlib.contextmanager
def _inputs_in_fp8(model: Any) -> Iterator[None]:
    """Makes transformers round each token's activations to FP8 before the layers' matmuls."""

    def rounded(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0].float()
        scales = x.abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs[0].dtype), *inputs[1:]

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("_proj", "_proj_with_mqa", ".experts")):
                hooks.enter_context(module.register_forward_pre_hook(rounded))
        yield


def own_logprobs(answers: Answers) -> NDArray[np.float32]:
    """Returns each position's logprobs end to end: its token's, and then those of the likeliest tokens."""
    return np.array([each.logprob for answer in answers for score in answer for each in _entries(score)], np.float32)


def _entries(score: TokenLogprobs) -> list[TokenLogprobs | TopLogprob]:
    return [score, *score.top_logprobs]


def reference_logprobs(
    job: Job, model: Any, requests: Sequence[SequenceRequest], answers: Answers
) -> NDArray[np.float32]:
    """Returns what transformers' model gives for the entries of `own_logprobs`."""
    logprobs: list[float] = []
    for request, answer in zip(requests, answers, strict=True):
        tokens = torch.tensor([whole_text(request, answer)[:-1]], device=job.device)
        columns = torch.tensor([[each.token for each in _entries(score)] for score in answer], device=job.device)
        logits = model(tokens, use_cache=False).logits[0, -len(answer) :].float()
        logprobs += logits.log_softmax(1).gather(1, columns).flatten().tolist()
    return np.array(logprobs, np.float32)
