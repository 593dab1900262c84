"""An OpenAI-compatible mock whose answers drift in one chosen way."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass, field

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

LOGPROB_DRIFTS_AT, TOKEN_DRIFTS_AT, GAP = 2, 5, 0.125


@dataclass
class DriftingServer:
    drifts: str = "never"
    """`never`, or when answers drift: `cold`, `unseeded`, `load` or `abort`."""
    changes_tokens: bool = True
    has_logprobs: bool = True
    bodies: list = field(default_factory=list)
    seen: Counter = field(default_factory=Counter)
    live: int = 0
    peak: int = 0
    hang_ups: int = 0
    keys: set = field(default_factory=set)

    def __post_init__(self):
        self.app = FastAPI()
        self.app.get("/v1/models")(lambda: {"data": [{"id": "mock"}]})
        self.app.post("/v1/chat/completions")(self.chat)

    async def chat(self, request: Request):
        self.bodies.append(body := await request.json())
        self.keys.add(request.headers.get("authorization"))
        prompt = body["messages"][0]["content"]
        self.seen[prompt] += 1
        if body.get("stream"):
            return StreamingResponse(self.endless_stream(), media_type="text/event-stream")
        was_alone = await self.take_time()
        is_drifting = {
            "never": False,
            "cold": self.seen[prompt] == 1,
            "unseeded": "seed" in body and self.seen[prompt] != 2,
            "load": not was_alone,
            "abort": any(each.get("stream") for each in self.bodies),
        }[self.drifts]
        return JSONResponse({"choices": [self.choice(prompt, body["max_tokens"], is_drifting)]})

    async def take_time(self):
        """Returns whether no other request was in progress meanwhile."""
        self.live += 1
        self.peak, was_alone, arrivals = max(self.peak, self.live), self.live == 1, len(self.bodies)
        await asyncio.sleep(0.1 if self.drifts == "load" else 0)
        self.live -= 1
        return was_alone and arrivals == len(self.bodies)

    def choice(self, prompt, length, is_drifting):
        rng, tokens = random.Random(prompt), []
        for position in range(length):
            token, logprob = f" {rng.randrange(100, 1000)}", -1.0
            if is_drifting and position >= LOGPROB_DRIFTS_AT:
                logprob -= GAP
            if is_drifting and self.changes_tokens and position >= TOKEN_DRIFTS_AT:
                token, logprob = "\x1b[2J", -9.0
            tokens.append({"token": token, "logprob": logprob})
        return {
            "message": {"content": "".join(each["token"] for each in tokens)},
            "logprobs": {"content": tokens} if self.has_logprobs else None,
            "finish_reason": "length",
        }

    async def endless_stream(self):
        try:
            while True:
                yield f"data: {json.dumps({'choices': [{'delta': {'content': ' on'}}]})}\n\n"
                await asyncio.sleep(0.002)
        finally:
            self.hang_ups += 1
