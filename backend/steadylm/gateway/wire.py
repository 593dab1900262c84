"""JSON in, and JSON or server-sent events out."""

import codecs
import json
from collections.abc import AsyncIterator, Callable, Coroutine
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
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def json_response(content: Object) -> Response:
    return Response(_encode(content), media_type="application/json")


def event_stream(events: AsyncIterator[Object | str]) -> Response:
    async def frames() -> AsyncIterator[bytes]:
        async for event in events:
            if isinstance(event, str):
                yield f"data: {event}\n\n".encode()
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                # In ASCII, as some clients also end a line at U+2028 and its like.
                yield f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)


def _encode(content: Object) -> bytes:
    return pydantic_core.to_json(content, inf_nan_mode="null")
