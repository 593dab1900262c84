"""Parses JSON request bodies within limits, and writes JSON or server-sent events without blocking the event loop."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any

import pydantic_core
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from steadylm.gateway.errors import ApiError, from_validation
from steadylm.gateway.request_body import JsonObject
from steadylm.system.text import decode_text

_JSON = Headers({"content-type": "application/json"})
_MAX_CONTAINERS, _MAX_STRINGS, _MAX_FRACTIONS, _MAX_VALUES = 2**16, 2**18, 2**18, 2**21
_MAX_DEPTH = 200  # the parser's own limit
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"{[]}"))
_MAX_BLOCKING_S = 0.002
"""How long the encoding of one response may hold the event loop."""
_PLACEHOLDER = uuid.uuid4().hex


class LazyList:
    """A list in a response, whose items are built one at a time while the response is encoded."""

    def __init__(self, make: Callable[[Any], Any], sources: Iterable[Any]) -> None:
        self.make, self.sources = make, sources


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its Content-Type, because `curl -d` labels it as a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            parsed = _ParsedRequest(request, _parse(await request.body()))
            try:
                return await handle(parsed)
            except RequestValidationError as error:
                known = getattr(self.body_field.field_info.annotation, "model_fields", ())
                raise from_validation(error.errors(), parsed.value, known) from None

        return handle_json


class _ParsedRequest(Request):
    def __init__(self, request: Request, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._request, self.value = request, value

    @property
    def headers(self) -> Headers:
        return _JSON

    async def body(self) -> bytes:
        return await self._request.body()

    async def json(self) -> Any:
        return self.value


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

    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check(unescaped.count(b'"') // 2, _MAX_STRINGS, "strings and keys")
    structure = b"".join(unescaped.split(b'"')[::2])
    check(sum(map(structure.count, b"{[")), _MAX_CONTAINERS, "objects and lists")
    check(sum(map(structure.count, b".eE")), _MAX_FRACTIONS, "fractions and booleans")
    check(structure.count(b",") + 1, _MAX_VALUES, "values")
    return structure


def _depth(structure: bytes) -> int:
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)[: 2 * _MAX_CONTAINERS]
    return max(itertools.accumulate(1 if each in b"{[" else -1 for each in brackets), default=0)


async def json_response(content: JsonObject) -> Response:
    return Response(await _encode(content), media_type="application/json")


def event_stream(events: AsyncIterator[JsonObject | str]) -> Response:
    async def frames() -> AsyncIterator[bytes]:
        async for event in events:
            if isinstance(event, str):
                yield f"data: {event}\n\n".encode()
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                # ASCII only, because some clients also end a line at U+2028 and similar characters.
                yield b"%bdata: %b\n\n" % (name.encode(), await _encode(event, ensure_ascii=True))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)


async def _encode(content: JsonObject, ensure_ascii: bool = False) -> bytes:
    data, began_at_s = bytearray(), time.monotonic()
    for fragment in _fragments(content, ensure_ascii):
        data += fragment
        if time.monotonic() - began_at_s > _MAX_BLOCKING_S:
            await asyncio.sleep(0)
            began_at_s = time.monotonic()
    return bytes(data)


def _fragments(value: Any, ensure_ascii: bool) -> Iterator[bytes]:
    """pydantic encodes everything but the lazy lists, whose placeholders are then filled item by item."""
    lists: list[LazyList] = []

    def to_placeholder(lazy_list: LazyList) -> str:
        lists.append(lazy_list)
        return _PLACEHOLDER

    data = pydantic_core.to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null", fallback=to_placeholder)
    first, *rest = data.split(f'"{_PLACEHOLDER}"'.encode()) if lists else [data]
    yield first
    for lazy_list, after in zip(lists, rest, strict=True):
        yield b"["
        for index, source in enumerate(lazy_list.sources):
            yield b"," if index else b""
            yield from _fragments(lazy_list.make(source), ensure_ascii)
        yield b"]" + after
