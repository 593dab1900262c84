"""Parses JSON request bodies within limits, and writes JSON or server-sent events without blocking the event loop."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, get_type_hints

import pydantic_core
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from steadylm.gateway.errors import ApiError, from_validation
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.request_body import JsonObject
from steadylm.system.text import decode_text

MAX_CONTAINERS, _MAX_STRINGS, _MAX_FRACTIONS, _MAX_VALUES = 2**16, 2**18, 2**18, 2**21
_MAX_DEPTH = 200  # the parser's own limit
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"{[]}"))
MAX_BLOCKING_S = 0.002
"""How long the work for one request, such as encoding its response, may hold the event loop."""
_PLACEHOLDER = uuid.uuid4().hex


class LazyList:
    """A list in a response, whose items are built one at a time while the response is encoded."""

    def __init__(self, make: Callable[[Any], Any], sources: Iterable[Any]) -> None:
        self.make, self.sources = make, sources


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its Content-Type, because `curl -d` labels it as a form.

    A route with a body takes `(body, request)` and returns a `Response`. It is called directly, because FastAPI's
    dependency injection would be a large part of the cost of a refusal.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        body_type: type[BaseModel] | None = get_type_hints(self.endpoint).get("body")
        if body_type is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            response: Response = await self.endpoint(_validate(body_type, _parse(await request.body())), request)
            return response

        return handle


def _validate(body_type: type[BaseModel], value: Any) -> BaseModel:
    try:
        return body_type.model_validate(value)
    except ValidationError as error:
        raise from_validation(error.errors(include_url=False), value) from None


def _parse(data: bytes) -> Any:
    """pydantic's parser refuses deep nesting and lone surrogates. It lets NaN pass, so that the error can name the
    field.
    """
    try:
        data = decode_text(data).encode()
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    structure = _checked_structure(data)
    try:
        return pydantic_core.from_json(data)
    except ValueError as error:
        if (depth := _depth(structure)) > _MAX_DEPTH:
            raise ApiError(400, f"the body is nested {depth} levels deep; the limit is {_MAX_DEPTH}") from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def _checked_structure(data: bytes) -> bytes:
    """Return the JSON without its strings.

    The cost of parsing and validating grows with the number of values, so they are counted first, in the raw bytes.
    """

    def check(count: int, limit: int, things: str) -> None:
        if count > limit:
            raise ApiError(413, f"the body has {count} {things}; the limit is {limit}", code="request_too_large")

    unescaped = _without_escapes(data)
    check(unescaped.count(b'"') // 2, _MAX_STRINGS, "strings and keys")
    structure = b"".join(unescaped.split(b'"')[::2])
    check(sum(map(structure.count, b"{[")), MAX_CONTAINERS, "objects and lists")
    check(sum(map(structure.count, b".eE")), _MAX_FRACTIONS, "fractions and booleans")
    check(structure.count(b",") + 1, _MAX_VALUES, "values")
    return structure


def without_strings(data: bytes) -> bytes:
    """What is left of JSON when its strings and keys are taken out."""
    return b"".join(_without_escapes(data).split(b'"')[::2])


def _without_escapes(data: bytes) -> bytes:
    """In the result, every quote opens or closes a string."""
    return data.replace(b"\\\\", b"").replace(b'\\"', b"")


def _depth(structure: bytes) -> int:
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)[: 2 * MAX_CONTAINERS]
    return max(itertools.accumulate(1 if each in b"{[" else -1 for each in brackets), default=0)


async def json_response(content: JsonObject) -> Response:
    return Response(await _encode(content), media_type="application/json")


class EventStream(Response):
    """Server-sent events. Unlike `StreamingResponse`, it needs no tasks, as `RequestGuard` watches for a disconnect."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[JsonObject | str]) -> None:
        self._events, self.status_code, self.background = events, 200, None
        # A proxy holds events back if it buffers or compresses a response. These headers ask it to do neither.
        self.init_headers({"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        RequestContext.of(Request(scope)).send_body = self._send_events

    async def _send_events(self, send: Send) -> None:
        async for event in self._events:
            if isinstance(event, str):
                frame = f"data: {event}\n\n".encode()
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                # ASCII only, because some clients also end a line at U+2028 and similar characters.
                frame = b"%bdata: %b\n\n" % (name.encode(), await _encode(event, ensure_ascii=True))
            await send({"type": "http.response.body", "body": frame, "more_body": True})
        await send({"type": "http.response.body"})


async def _encode(content: JsonObject, ensure_ascii: bool = False) -> bytes:
    outline, lists = _outline(content, ensure_ascii)
    if not lists:
        return outline
    data, began_at_s = bytearray(), time.monotonic()
    for fragment in _fragments(outline, lists, ensure_ascii):
        data += fragment
        if time.monotonic() - began_at_s > MAX_BLOCKING_S:
            await asyncio.sleep(0)
            began_at_s = time.monotonic()
    return bytes(data)


def _outline(value: Any, ensure_ascii: bool) -> tuple[bytes, list[LazyList]]:
    """Encode everything but the lazy lists, which leave placeholders."""
    lists: list[LazyList] = []

    def to_placeholder(lazy_list: LazyList) -> str:
        lists.append(lazy_list)
        return _PLACEHOLDER

    return pydantic_core.to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null", fallback=to_placeholder), lists


def _fragments(outline: bytes, lists: list[LazyList], ensure_ascii: bool) -> Iterator[bytes]:
    """Fill an outline's placeholders, item by item."""
    first, *rest = outline.split(f'"{_PLACEHOLDER}"'.encode()) if lists else [outline]
    yield first
    for lazy_list, after in zip(lists, rest, strict=True):
        yield b"["
        for index, source in enumerate(lazy_list.sources):
            yield b"," if index else b""
            yield from _fragments(*_outline(lazy_list.make(source), ensure_ascii), ensure_ascii)
        yield b"]" + after
