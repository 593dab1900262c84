"""A crowd of long streams that all hang up at the same moment, by each way into the server."""

import asyncio
import contextlib
import random
import resource
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from enum import StrEnum
from typing import Any

import tritonclient.grpc.aio as triton

from perf.load.prompts import TokenIds
from perf.load.raw_stream import Outcome, stream_completion
from tests.support.raw_grpc import infer_inputs
from tests.support.server import Server

MAX_TOKENS = 4000
_PROMPT_TOKENS = 8


class Route(StrEnum):
    GATEWAY = "gateway"
    """A connection to the gateway for each request."""
    GRPC = "grpc"
    """A gRPC stream to Triton for each request."""
    FLOOD = "flood"
    """All requests on one gRPC stream, which fills Triton's queues as fast as anything can."""


class Crowd:
    """Use it as an async context manager. Entering opens the streams, and leaving hangs up."""

    def __init__(self, server: Server, route: Route, size: int) -> None:
        self._server, self._route, rng = server, route, random.Random()
        self._prompts = [tuple(rng.choices(range(10, 300), k=_PROMPT_TOKENS)) for _ in range(size)]
        self._tasks: list[asyncio.Task[None]] = []
        self._cleanup = contextlib.AsyncExitStack()
        self.ended_early: Counter[Outcome] = Counter()
        """The requests that ended before the hang-up."""
        self.hung_up_at_s = 0.0

    async def __aenter__(self) -> "Crowd":
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        calls: list[Coroutine[Any, Any, None]]
        if self._route is Route.GATEWAY:
            calls = [self._call_gateway(prompt) for prompt in self._prompts]
        else:
            client = await self._cleanup.enter_async_context(triton.InferenceServerClient(self._server.grpc))
            groups = [self._prompts] if self._route is Route.FLOOD else [[prompt] for prompt in self._prompts]
            calls = [self._call_triton(client.stream_infer, prompts) for prompts in groups]
        self._tasks = [asyncio.create_task(call) for call in calls]
        return self

    async def __aexit__(self, *_: object) -> None:
        self.hung_up_at_s = time.monotonic()
        for task in self._tasks:
            task.cancel()
        results = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._cleanup.aclose()
        for result in results:
            if isinstance(result, Exception):  # a CancelledError is not one
                raise result

    async def _call_gateway(self, prompt: TokenIds) -> None:
        outcome = await stream_completion(self._server.gateway, prompt, MAX_TOKENS)
        self.ended_early[outcome] += 1

    async def _call_triton(self, stream_infer: Callable[..., Any], prompts: list[TokenIds]) -> None:
        async def requests() -> AsyncIterator[dict[str, Any]]:
            for prompt in prompts:
                fields = {"input_ids": list(prompt), "max_tokens": MAX_TOKENS, "ignore_eos": True, "stream": True}
                yield {"model_name": "ensemble", "inputs": infer_inputs(fields)}

        responses = stream_infer(requests())
        try:
            async for result, error in responses:
                if error:
                    # Triton's own refusal reaches a stream with no status.
                    is_refusal = "UNAVAILABLE" in error.message() or "maximum queue size" in error.message()
                    self.ended_early[Outcome.REFUSED if is_refusal else Outcome.FAILED] += 1
                elif result.get_response().parameters["triton_final_response"].bool_param:
                    self.ended_early[Outcome.COMPLETED] += 1
        except triton.InferenceServerException:
            self.ended_early[Outcome.FAILED] += 1
        finally:
            responses.cancel()
