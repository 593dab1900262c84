"""What the benchmark asks of every contender: greedy decoding that ignores the end token, in a closed loop."""

import dataclasses
import random
from dataclasses import dataclass

from perf.load.closed_loop import Load, Request
from perf.load.prompts import TokenIds, random_token_ids
from steadylm.checkpoint.checkpoint import Checkpoint

_WARM_UP_OUTPUT_TOKENS = _LATE_OUTPUT_TOKENS = 16
_LARGE_MODEL_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    counts_prompts: bool = False
    """Whether its figure is all tokens a second, rather than output tokens a second."""
    shared_tokens: int = 0
    """The length of a prefix that all its prompts have."""
    late_prompts: tuple[int, ...] = ()
    """The lengths of further prompts, which arrive while all the requests are streaming."""

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.output_tokens + (self.prompt_tokens if self.counts_prompts else 0))

    @property
    def measures_rate(self) -> bool:
        return not self.shared_tokens and not self.late_prompts

    @property
    def longest_request(self) -> int:
        late = (length + _LATE_OUTPUT_TOKENS for length in self.late_prompts)
        return max((self.prompt_tokens + self.output_tokens, *late))

    def warm_up(self) -> "Workload":
        """One batch of the same shape, stopped early. With a shared prefix it takes two to meet the warm case."""
        output_tokens = min(self.output_tokens, _WARM_UP_OUTPUT_TOKENS)
        return dataclasses.replace(
            self, requests=self.concurrency + bool(self.shared_tokens), output_tokens=output_tokens
        )

    def prompts(self, rng: random.Random, vocab_size: int) -> list[TokenIds]:
        """Token ids, since only they have the same exact length for every contender."""
        shared, own_tokens = (
            random_token_ids(rng, vocab_size, self.shared_tokens),
            self.prompt_tokens - self.shared_tokens,
        )
        return [shared + random_token_ids(rng, vocab_size, own_tokens) for _ in range(self.requests)]

    def load(self, rng: random.Random, vocab_size: int) -> Load:
        requests = [
            Request(prompt, self.output_tokens, self.shared_tokens if number else 0)
            for number, prompt in enumerate(self.prompts(rng, vocab_size))
        ]
        late = [Request(random_token_ids(rng, vocab_size, size), _LATE_OUTPUT_TOKENS) for size in self.late_prompts]
        return Load(requests, self.concurrency, late)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", requests=4, concurrency=1, prompt_tokens=128, output_tokens=128),
        Workload("W2", requests=32, concurrency=16, prompt_tokens=128, output_tokens=128),
        Workload("W3", requests=8, concurrency=4, prompt_tokens=1024, output_tokens=16, counts_prompts=True),
        Workload("W4", requests=16, concurrency=1, prompt_tokens=1056, output_tokens=16, shared_tokens=1024),
        Workload("W5", requests=8, concurrency=8, prompt_tokens=64, output_tokens=256, late_prompts=(2048, 2048)),
    )
}
LARGE_MODEL_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", requests=1, concurrency=1, prompt_tokens=32, output_tokens=96),
        Workload("W2", requests=8, concurrency=8, prompt_tokens=32, output_tokens=48),
        Workload("W3", requests=2, concurrency=2, prompt_tokens=512, output_tokens=4, counts_prompts=True),
    )
}
"""Sizes that take SmolLM2-1.7B about as long as those above take SmolLM2-135M."""


def workloads_for(checkpoint: Checkpoint) -> dict[str, Workload]:
    is_large = sum(file.stat().st_size for file in checkpoint.weight_files()) > _LARGE_MODEL_BYTES
    return WORKLOADS | LARGE_MODEL_WORKLOADS if is_large else WORKLOADS
