"""The closed loop that drives every contender, and the check of its token counts.

The peers' environments import this file, so it uses only the standard library.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from perf.load.prompts import TokenIds


class RunFailed(RuntimeError):
    """A contender did not do the work that was asked, so its time means nothing."""


class Request(NamedTuple):
    prompt: TokenIds
    output_tokens: int
    reusable_tokens: int = 0
    """How much of the prompt an earlier request has had."""


@dataclass(frozen=True)
class Load:
    requests: Sequence[Request]
    concurrency: int
    latecomers: Sequence[Request] = ()
    """Sent together, as soon as every request has had its first token."""


class Counts(NamedTuple):
    """What a contender says of a finished request."""

    prompt_tokens: int
    cached_tokens: int | None
    """None if it does not say."""
    output_tokens: int


class Output(NamedTuple):
    """One or more tokens have reached the caller. Only a request's last output has counts."""

    number: int
    counts: Counts | None = None


class Stepper(Protocol):
    def add(self, number: int, request: Request) -> None:
        """Greedy, and past any end token."""

    def step(self) -> Iterable[Output]: ...


@dataclass
class Trace:
    """One request's history, in seconds since the load began."""

    sent_at_s: float
    outputs_at_s: list[float] = field(default_factory=list)
    counts: Counts | None = None

    @property
    def first_token_s(self) -> float:
        return self.outputs_at_s[0] - self.sent_at_s

    @property
    def longest_gap_s(self) -> float:
        return max((later - earlier for earlier, later in itertools.pairwise(self.outputs_at_s)), default=0)


def drive(stepper: Stepper, load: Load) -> list[Trace]:
    """A trace for each request and then each latecomer. Raises RunFailed if any count is wrong."""
    requests, traces, began_at_s = [*load.requests, *load.latecomers], list[Trace](), time.perf_counter()
    started = finished = 0
    while finished < len(requests):
        due = len(requests) if started >= len(load.requests) else min(finished + load.concurrency, len(load.requests))
        for number in range(len(traces), due):
            traces.append(Trace(time.perf_counter() - began_at_s))
            stepper.add(number, requests[number])
        for number, counts in stepper.step():
            trace = traces[number]
            started += not trace.outputs_at_s
            trace.outputs_at_s.append(time.perf_counter() - began_at_s)
            if counts:
                _verify(requests[number], counts)
                trace.counts = counts
                finished += 1
    return traces


def _verify(request: Request, counts: Counts) -> None:
    if counts.prompt_tokens != len(request.prompt):
        raise RunFailed(f"sent a prompt of {len(request.prompt)} tokens and it counted {counts.prompt_tokens}")
    if counts.output_tokens != request.output_tokens:
        raise RunFailed(f"asked for {request.output_tokens} tokens and got {counts.output_tokens}")
    if (counts.cached_tokens or 0) > request.reusable_tokens:
        raise RunFailed(f"{counts.cached_tokens} tokens came from a cache, and at most {request.reusable_tokens} may")
