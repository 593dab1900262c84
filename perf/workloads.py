"""What the benchmark asks of every contender: greedy decoding that ignores the end token, in a closed loop."""

import dataclasses
import random
from dataclasses import dataclass

from perf.prompts import TokenIds, random_token_ids

_WARM_UP_OUTPUT_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    counts_prompts: bool = False
    """Whether its figure is all tokens a second, rather than output tokens a second."""

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.output_tokens + (self.prompt_tokens if self.counts_prompts else 0))

    def warm_up(self) -> "Workload":
        """One batch of the same shape, stopped early."""
        output_tokens = min(self.output_tokens, _WARM_UP_OUTPUT_TOKENS)
        return dataclasses.replace(self, requests=self.concurrency, output_tokens=output_tokens)

    def prompts(self, rng: random.Random, vocab_size: int) -> list[TokenIds]:
        """Token ids, since only they have the same exact length for every contender."""
        return [random_token_ids(rng, vocab_size, self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("W1", requests=4, concurrency=1, prompt_tokens=128, output_tokens=128),
        Workload("W2", requests=32, concurrency=16, prompt_tokens=128, output_tokens=128),
        Workload("W3", requests=8, concurrency=4, prompt_tokens=1024, output_tokens=16, counts_prompts=True),
    )
}
