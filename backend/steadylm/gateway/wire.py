"""JSON in, and JSON or server-sent events out."""

import asyncio
import codecs
import json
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

from steadylm.gateway.bodies import Object
from steadylm.gateway.errors import ApiError, from_validation

_JSON = Headers({"content-type": "application/json"})
_MAX_CONTAINERS, _MAX_STRINGS, _MAX_FRACTIONS, _MAX_VALUES = 2**16, 2**18, 2**18, 2**21
_TURN_S = 0.002
"""How long one answer may keep the event loop."""
_GAP = uuid.uuid4().hex


class Deferred:
    """A list in an answer, whose items are made one at a time as it is written."""

    def __init__(self, make: Callable[[Any], Any], sources: Iterable[Any]) -> None:
        self.make, self.sources = make, sources


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its label, since `curl -d` calls it a form, and names the field that is wrong."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            parsed = _Parsed(request, _parse(await request.body()))
            try:
                return await handle(parsed)
            except RequestValidationError as error:
                known = getattr(self.body_field.field_info.annotation, "model_fields", ())
                raise from_validation(error.errors(), parsed.value, known) from None

        return handle_json


class _Parsed(Request):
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
    """This parser refuses deep nesting and half a surrogate pair, which would fail further in. NaN passes, to be
    refused under its field's name."""
    try:
        if (encoding := json.detect_encoding(data)).startswith(("utf-16", "utf-32")):  # as PowerShell saves a file
            data = data.decode(encoding).encode()
        _check_counts(data)
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def _check_counts(data: bytes) -> None:
    """The work of parsing and checking goes by the number of things, so they are first counted in the bytes."""

    def check(count: int, most: int, things: str) -> None:
        if count > most:
            raise ApiError(413, f"the body has {count} {things}; the limit is {most}", code="request_too_large")

    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    check(unescaped.count(b'"') // 2, _MAX_STRINGS, "strings and keys")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    check(sum(map(outside_strings.count, b"{[")), _MAX_CONTAINERS, "objects and lists")
    check(sum(map(outside_strings.count, b".eE")), _MAX_FRACTIONS, "fractions and booleans")
    check(outside_strings.count(b",") + 1, _MAX_VALUES, "values")


async def json_response(content: Object) -> Response:
    return Response(await _encode(content), media_type="application/json")


def event_stream(events: AsyncIterator[Object | str]) -> Response:
    async def frames() -> AsyncIterator[bytes]:
        async for event in events:
            if isinstance(event, str):
                yield f"data: {event}\n\n".encode()
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                # In ASCII, as some clients also end a line at U+2028 and its like.
                yield b"%bdata: %b\n\n" % (name.encode(), await _encode(event, ensure_ascii=True))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)


async def _encode(content: Object, ensure_ascii: bool = False) -> bytes:
    data, began_at_s = bytearray(), time.monotonic()
    for fragment in _fragments(content, ensure_ascii):
        data += fragment
        if time.monotonic() - began_at_s > _TURN_S:
            await asyncio.sleep(0)
            began_at_s = time.monotonic()
    return bytes(data)


def _fragments(value: Any, ensure_ascii: bool) -> Iterator[bytes]:
    """pydantic writes all but the deferred lists, for which it leaves gaps."""
    lists: list[Deferred] = []

    def leave_gap(deferred: Deferred) -> str:
        lists.append(deferred)
        return _GAP

    data = pydantic_core.to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null", fallback=leave_gap)
    first, *rest = data.split(f'"{_GAP}"'.encode()) if lists else [data]
    yield first
    for deferred, after in zip(lists, rest, strict=True):
        yield b"["
        for index, source in enumerate(deferred.sources):
            yield b"," if index else b""
            yield from _fragments(deferred.make(source), ensure_ascii)
        yield b"]" + after
