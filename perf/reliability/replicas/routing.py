"""Conversations that share system prompts, and how much of them was found in a cache."""

import random
from concurrent.futures import ThreadPoolExecutor

from perf.reliability.replicas.streams import chat
from tests.support.prompts import random_text

CONVERSATIONS, TURNS = 24, 4
_CLIENTS, _SYSTEM_PROMPTS, _SYSTEM_WORDS, _TURN_WORDS, _ANSWER_TOKENS = 8, 2, 100, 80, 12


def hit_rate(gateway: str) -> float:
    """The same conversations each time."""
    random.seed(0)
    systems = [random_text(_SYSTEM_WORDS) for _ in range(_SYSTEM_PROMPTS)]
    scripts = [(random.choice(systems), [random_text(_TURN_WORDS) for _ in range(TURNS)]) for _ in range(CONVERSATIONS)]

    def converse(script: tuple[str, list[str]]) -> tuple[int, int]:
        messages, cached, total = [{"role": "system", "content": script[0]}], 0, 0
        for turn in script[1]:
            messages.append({"role": "user", "content": turn})
            answer = chat(gateway, {"messages": messages, "temperature": 0, "max_tokens": _ANSWER_TOKENS})
            messages.append({"role": "assistant", "content": answer.text})
            cached += answer.usage["prompt_tokens_details"]["cached_tokens"]
            total += answer.usage["prompt_tokens"]
        return cached, total

    with ThreadPoolExecutor(_CLIENTS) as clients:
        cached, total = map(sum, zip(*clients.map(converse, scripts), strict=True))
    return float(cached / total)
