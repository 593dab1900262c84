"""The audit's requests, which are made up from a seed.

No API empties a server's prefix cache. So each prompt starts with a random number, and is cold when it is first sent.
"""

import random
from typing import NamedTuple

_PEOPLE = ("The baker", "A sailor", "The mayor", "Our neighbor", "A student", "The night guard", "An old gardener")
_VERBS = ("found", "repaired", "sold", "painted", "borrowed", "lost", "described", "weighed")
_THINGS = ("a brass key", "the ferry", "three lanterns", "a map", "the tower clock", "a box of letters", "a violin")
_TIMES = ("on Monday", "before dawn", "during the storm", "last winter", "at the market", "after the festival")
_TASKS = (
    "Write a long story that is based on these notes.",
    "Explain in detail what may have happened next.",
    "Write a long letter to a friend about these events.",
    "List ten questions that a detective would ask about this.",
)
_MAX_SENTENCES = 24  # about 250 tokens, which spans several KV blocks


class AuditRequest(NamedTuple):
    prompt: str
    max_tokens: int
    seed: int | None
    """None makes the request greedy. With a seed, it samples at temperature 1."""


def make_request(rng: random.Random, max_tokens: int, is_seeded: bool) -> AuditRequest:
    sentences = (
        " ".join(map(rng.choice, (_PEOPLE, _VERBS, _THINGS, _TIMES))) + "."
        for _ in range(rng.randint(1, _MAX_SENTENCES))
    )
    prompt = f"{rng.randrange(10**9)}. Notes: {' '.join(sentences)}\n\n{rng.choice(_TASKS)}\n"
    return AuditRequest(prompt, max_tokens, rng.randrange(1, 2**31) if is_seeded else None)
