"""Calls a pooling model with the messages of `protocol/pooling_request.py`."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError, from_triton
from steadylm.gateway.triton_client import InputValues, RequestOrigin
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.outputs import FinishReason
from steadylm.protocol.pooling_request import PoolRequest, PoolResult, PoolStop
from steadylm.protocol.response import CANCELLED_BY_OPERATOR
from steadylm.protocol.session import decode, encode

_stopping: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references to its tasks


class Pooled(NamedTuple):
    values: NDArray[np.float32]
    """The embeddings or the scores of all rows, flattened."""
    num_tokens: int
    system_fingerprint: str | None
    """None from a server of an earlier release."""


async def pool(
    backend: Backend, rows: Sequence[InputValues], fields: Mapping[str, str], origin: RequestOrigin
) -> Pooled:
    """Cancelling this coroutine stops the request. `fields` maps a tensor's name to the API field that it came from."""
    ticket = uuid.uuid4().hex
    input_rows = [_to_input_row({**row, "ticket": ticket}) for row in rows]
    message = PoolRequest(input_rows, origin.client_id, dict(origin.trace_context), origin.user)
    try:
        with backend.admit_pooling(origin.user, rows[0].get("priority")):
            result = decode(await ask(backend, message, fields), PoolResult)
    except asyncio.CancelledError:
        _stopping.add(stop := asyncio.create_task(_stop(backend, ticket)))
        stop.add_done_callback(_stopping.discard)
        raise
    if result.finish_reason == FinishReason.TIMEOUT:
        raise ApiError(408, "the request ran out of time before all of its inputs were done", code="timeout")
    if result.stop_reason == json.dumps(CANCELLED_BY_OPERATOR):  # not 503, which clients retry
        raise ApiError(410, "the server's operator has cancelled this request", code="cancelled")
    if result.finish_reason:
        raise ApiError(503, "the server is shutting down", after_acceptance=True)
    return Pooled(np.frombuffer(result.values, "<f4"), result.num_tokens, result.system_fingerprint or None)


async def ask(backend: Backend, message: object, fields: Mapping[str, str]) -> bytes:
    try:
        return await backend.ask_batch(encode(message))
    except RequestError as error:
        refusal = from_triton(error, fields)
        if error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED:  # without the advice for chats, which speaks of an output
            problem = error.with_field_name(refusal.param) if refusal.param else error
            refusal = ApiError(refusal.status, str(problem), refusal.param, refusal.code)
        raise refusal from None


async def _stop(backend: Backend, ticket: str) -> None:
    with contextlib.suppress(ApiError):  # a model that cannot be reached has no work to stop
        await ask(backend, PoolStop(ticket), {})


def _to_input_row(row: InputValues) -> dict[str, list[Any]]:
    """The row as the model would read it from tensors."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in row.items() if value is not None}
    return {
        name: [text.encode() for text in values] if values and isinstance(values[0], str) else values
        for name, values in lists.items()
    }
