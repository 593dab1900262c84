"""Compares two engines' answers: bit for bit where that is promised, and otherwise by their logprobs.

Where rounding may differ, two engines soon sample different tokens, and the rest of their answers cannot be compared.
So the reference engine is given the other's whole text as a prompt, and scores every token of it.

On the random weights, logits have a standard deviation of about 1. Unrelated logits thus differ by about 1.4.
The costs that are given for each limit come from transformers on a CPU, at a width of 256 and at 2 to 32 layers.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from perf.gpu.checks.engines import Answers, run, whole_text, with_sampling
from perf.gpu.job import Job
from perf.gpu.shapes import Config
from steadylm.engine.engine import Engine
from steadylm.protocol.request import SequenceRequest


class Error(NamedTuple):
    """A difference between logprobs, or a limit on it."""

    rms: float
    largest: float

    @classmethod
    def between(cls, actual: ArrayLike, expected: ArrayLike) -> "Error":
        differences = np.abs(np.asarray(actual, np.float64) - np.asarray(expected, np.float64))
        return cls(float(np.sqrt(np.mean(differences**2))), float(differences.max()))

    def is_within(self, limit: "Error") -> bool:
        """NaN is within no limit."""
        return self.rms <= limit.rms and self.largest <= limit.largest

    def __str__(self) -> str:
        return f"RMS {self.rms:.2g}, largest {self.largest:.2g}"


FLOAT32 = Error(1e-3, 1e-3)
BFLOAT16 = Error(0.06, 0.35)
"""For the same arithmetic in another order. Rounding costs an RMS of 0.01, or 0.025 with MLA. Leaving out a 50th of the
context costs 0.15 or more."""
FP8 = Error(0.25, 1.25)
"""For activations, keys or values that are rounded to FP8, which costs up to 0.13 in a Llama. Leaving out a 16th of one
matmul's inputs costs 0.34 or more."""
_SENSITIVE = Error(0.5, 5.0)
"""For a model in which rounding changes a token's experts, or whose logits are larger, as Gemma's are."""


def rounding_limit(job: Job, config: Config | None = None, usual: Error = BFLOAT16) -> Error:
    """`config` is needed only if the user may have chosen the model."""
    if config and ("num_experts_per_tok" in config or config["model_type"].startswith("gemma")):
        return _SENSITIVE
    return FLOAT32 if job.toy and usual is BFLOAT16 else usual


def expect_within(job: Job, subject: str, error: Error, limit: Error, count: int) -> None:
    job.expect(error.is_within(limit), f"{subject}: {count:,} logprobs differ by {error} (limits: {limit})")


def expect_same_bits(job: Job, subject: str, answers: Answers, expected: Answers) -> None:
    for index, pair in enumerate(zip(answers, expected, strict=True)):
        for position, (got, wanted) in enumerate(itertools.zip_longest(*pair)):
            if got != wanted:
                job.expect(False, f"{subject}: request {index} differs at token {position}: {got} against {wanted}")
                return
    job.expect(True, f"{subject}: the same bits in {sum(map(len, answers)):,} tokens")


def expect_close(
    job: Job, subject: str, requests: Sequence[SequenceRequest], answers: Answers, reference: Engine, limit: Error
) -> None:
    scoring = [
        dataclasses.replace(
            with_sampling(request, max_tokens=1, return_prompt_scores=True), prompt_ids=whole_text(request, answer)
        )
        for request, answer in zip(requests, answers, strict=True)
    ]
    actual, expected = [], []
    for answer, scores in zip(answers, run(reference, *scoring)[0], strict=True):
        actual += [score.logprob for score in answer]
        expected += [score.logprob for score in scores[-len(answer) - 1 : -1]]  # the last is a new token's
    expect_within(job, subject, Error.between(actual, expected), limit, len(actual))


def expect_same_answers(
    job: Job, subject: str, requests: Sequence[SequenceRequest], answers: Answers, reference: Engine, same_bits: bool
) -> None:
    if same_bits:
        expect_same_bits(job, subject, answers, run(reference, *requests)[0])
    else:
        expect_close(job, subject, requests, answers, reference, rounding_limit(job))
