"""Checks that speculative decoding changes no answer, with drafts that are accepted and drafts that are rejected.

Random weights predict nothing, so the requests are chosen to make drafts succeed.
"""

import dataclasses
from typing import Any

from perf.gpu.checks import compare
from perf.gpu.checks.engines import SAMPLINGS, load, new_engine, random_requests, run, shape_of, with_settings
from perf.gpu.job import Job
from perf.gpu.shapes import Config, with_layers, without_experts

NEARLY_UNIFORM: dict[str, Any] = {"temperature": 100.0}
"""A draft token is drawn with the real token's random number. From nearly equal probabilities, the two often agree."""
SMALL_VOCABULARY = 4096
"""They agree more often when there are fewer tokens."""
ONE_TOKEN: dict[str, Any] = {"logit_bias_ids": (7,), "logit_bias_values": (50.0,)}
"""The output repeats one token, so every n-gram draft is accepted."""
_THREE_TOKENS: dict[str, Any] = {
    "temperature": 1.0,
    "frequency_penalty": 0.1,
    "logit_bias_ids": (7, 8, 9),
    "logit_bias_values": (50.0, 50.0, 50.0),
}
"""The output is a random mix of three tokens, so some n-gram drafts are accepted in part."""


def with_small_vocabulary(config: Config) -> Config:
    return config | {"vocab_size": min(config["vocab_size"], SMALL_VOCABULARY)}


def check_drafts(job: Job, drafter: str, deterministic: bool) -> None:
    if drafter == "MTP":  # the prediction layer keeps its experts
        config = without_experts(shape_of(job, "deepseek_v3"), job.size(2, 1))
    else:
        config = shape_of(job, "llama")
    config = with_small_vocabulary(config)
    draft_config = with_layers(config, 1) if drafter == "DraftTarget" else None
    loaded = load(
        job, config, speculative_decoding_type=drafter, draft_config=draft_config, deterministic=deterministic
    )

    agreeing = (ONE_TOKEN, _THREE_TOKENS) if drafter == "NGram" else (NEARLY_UNIFORM, NEARLY_UNIFORM)
    lengths = job.size((1500, 1, 33, 64, *range(100, 120, 2)), (3,))
    requests = random_requests(config["vocab_size"], lengths, job.steps(96, 6), (*agreeing, *SAMPLINGS))
    answers, stats = run(new_engine(job, loaded), *requests)
    drafted, accepted = stats.total_draft_tokens, stats.total_accepted_tokens
    job.expect(drafted > 0, f"{drafted:,} tokens were drafted", needs_values=False)
    job.expect(accepted > 0 and (job.toy or accepted < drafted), f"{accepted:,} of them were accepted")

    plain = dataclasses.replace(with_settings(loaded, speculative_decoding_type=None), draft_model=None)
    compare.expect_same_answers(job, "Against no drafts", requests, answers, new_engine(job, plain), deterministic)
