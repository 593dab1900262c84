"""Streamed chat, and all that its client can tell of the answer."""

import contextlib
import http.client
import itertools
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

_SILENCE_TIMEOUT_S = 300
_TOPICS = ("rivers", "the moon", "bread", "chess", "owls", "trains", "glass", "sleep")


class Answer(NamedTuple):
    text: str
    scores: list[Any]
    finish_reason: str
    usage: dict[str, Any]
    gaps_s: list[float]
    """Between its chunks."""

    def content(self) -> str:
        """What must not depend on the replica. How much of the prompt was cached does."""
        return json.dumps([*self[:3], self.usage["prompt_tokens"], self.usage["completion_tokens"]])


def seeded(number: int, tokens: int) -> dict[str, Any]:
    question = {"role": "user", "content": f"Write a long story about {_TOPICS[number % len(_TOPICS)]}."}
    return {"messages": [question], "seed": number, "max_tokens": tokens, "logprobs": True, "ignore_eos": True}


def chat(gateway: str, body: Mapping[str, Any]) -> Answer:
    """Raises OSError or HTTPException."""
    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection(gateway, timeout=_SILENCE_TIMEOUT_S)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(streamed).encode())
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(f"{response.status} {response.read().decode()}")
        arrivals = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: {")]
    events = [json.loads(data) for _, data in arrivals]
    if not events or not events[-1].get("usage"):
        raise http.client.HTTPException(f"the stream ended with {events[-1:]}")
    choices = [choice for event in events for choice in event["choices"]]
    return Answer(
        "".join(choice["delta"].get("content", "") for choice in choices),
        [score for choice in choices if choice["logprobs"] for score in choice["logprobs"]["content"]],
        choices[-1]["finish_reason"],
        events[-1]["usage"],
        [later - earlier for (earlier, _), (later, _) in itertools.pairwise(arrivals[1:-1])],
    )
