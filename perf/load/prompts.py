"""Random prompts, so that no request finds its prefix in a cache."""

import random

TokenIds = tuple[int, ...]


def random_token_ids(rng: random.Random, vocab_size: int, length: int) -> TokenIds:
    return tuple(rng.choices(range(vocab_size), k=length))
