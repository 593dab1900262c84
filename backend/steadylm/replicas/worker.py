"""The messages between a gateway and a replica, and the replica's side, which passes requests to its own Triton."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.gateway.triton_client import (
    ANONYMOUS,
    INPUT_FIELDS,
    InputValues,
    OutputValues,
    RequestOrigin,
)
from steadylm.gateway.upstream import Upstream
from steadylm.protocol.errors import RequestError
from steadylm.protocol.session import SequenceDelta


@dataclass(frozen=True)
class ReplicaRequest:
    """A request to one of Triton's models, with what the router needs to choose a replica."""

    model: str
    prompts: Sequence[InputValues]
    outputs: Sequence[str] = ()
    origin: RequestOrigin = ANONYMOUS
    prefix_keys: Sequence[bytes] = ()
    """Hashes of the prompt's prefixes, for routing to the replica that has them cached."""
    began_at_s: float = 0.0
    """When the request reached the gateway, on the wall clock, which is the only clock that machines share."""
    failover_key: str = ""
    """The failover key of the replica that began the answer, or "" if none has."""
    tried_replicas: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RequestAccepted:
    replica: str
    failover_key: str


@dataclass(frozen=True)
class RequestDeclined:
    """The replica has done no work on the request."""

    replica: str
    cause: str


@dataclass(frozen=True)
class RequestFailed:
    error: RequestError


ReplicaResponse = SequenceDelta | OutputValues
"""A delta for a request to `ensemble`, and output tensors for a request to any other model."""
ReplicaMessage = RequestAccepted | RequestDeclined | list[ReplicaResponse] | RequestFailed
"""A replica first accepts or declines. It then sends lists of responses, and perhaps a failure."""


class ReplicaLost(Exception):
    """The replica has died or cannot be reached."""


class ReplicaTransport(Protocol):
    """How a gateway reaches the replicas. `RayTransport` implements it."""

    def run(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaMessage, None]:
        """Runs the request on one replica. Closing the generator stops the work. Raises `ReplicaLost`."""

    def ask_each(self, inputs: InputValues | None) -> AsyncGenerator[tuple[str, str], None]:
        """Yields `ReplicaWorker.report` from each replica that answers in time, the quickest first."""


_MIN_TIME_LIMIT_S = 1e-3


class ReplicaWorker:
    def __init__(
        self, name: str, failover_key: str, triton: Upstream, request_timeout_s: float, stream_interval: int | str = 1
    ) -> None:
        self.name, self.failover_key = name, failover_key
        self._triton, self._request_timeout_s = triton, request_timeout_s
        # A message through Ray costs as much as a Triton response, so the streams share the same budget.
        self._pacer = Pacer(stream_interval, TRITON_BUDGET, lambda now_s: False)
        self._responding: set[asyncio.Task[RequestFailed | None]] = set()
        """The work of the requests that have had a response. Queued requests take no part of the budget."""
        self.trouble = ""
        """Why the replica accepts no more requests, or "" while it does."""

    async def run(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaMessage, None]:
        """Responses that arrive while a stream waits for its next turn go together in one message."""
        if self.trouble or request.failover_key not in ("", self.failover_key):
            yield RequestDeclined(
                self.name, self.trouble or "its model or settings differ from those that began the answer"
            )
            return
        unsent: list[ReplicaResponse] = []
        changed = asyncio.Event()

        def on_response(response: ReplicaResponse) -> None:
            unsent.append(response)
            changed.set()

        yield RequestAccepted(self.name, self.failover_key)
        work = asyncio.create_task(self._work(request, on_response))
        work.add_done_callback(lambda _: changed.set())
        try:
            while unsent or not work.done():
                changed.clear()
                if responses := unsent.copy():
                    unsent.clear()
                    self._responding.add(work)
                    self._pacer.record_response(time.monotonic())
                    yield responses
                    await asyncio.wait([work], timeout=self._pacer.gap_s(time.monotonic(), len(self._responding)))
                else:
                    await changed.wait()
            if failure := work.result():
                yield failure
        finally:
            self._responding.discard(work)
            work.cancel()

    async def report(self, inputs: InputValues | None) -> tuple[str, str] | None:
        """Returns the replica's name with `llm`'s answer to `inputs`, or with Triton's metrics if `inputs` is None."""
        try:
            if inputs is None:
                return self.name, await self._triton.metrics() or ""
            return self.name, (await asyncio.shield(self._triton.ask("llm", inputs)))["description"][0]
        except RequestError:
            return None

    async def _work(
        self, request: ReplicaRequest, on_response: Callable[[ReplicaResponse], None]
    ) -> RequestFailed | None:
        try:
            if request.model == "ensemble":
                await self._triton.generate(self._with_time_left(request), request.origin, on_response)
            else:
                on_response(await asyncio.shield(self._triton.ask(request.model, request.prompts[0], request.outputs)))
        except RequestError as error:
            return RequestFailed(error)
        return None

    def _with_time_left(self, request: ReplicaRequest) -> Sequence[InputValues]:
        """Deducts the time since the request reached the gateway. The replica enforces it, as it holds the pending
        text.
        """
        limit_s = min(filter(None, (request.prompts[0].get("time_limit_s"), self._request_timeout_s)), default=math.inf)
        left_s = max(limit_s - max(time.time() - request.began_at_s, 0), _MIN_TIME_LIMIT_S)
        max_limit_s = INPUT_FIELDS["time_limit_s"].high or math.inf
        return [{**row, "time_limit_s": left_s if left_s <= max_limit_s else None} for row in request.prompts]
