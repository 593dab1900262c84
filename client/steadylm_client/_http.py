"""Requests over /infer and /generate_stream. tritonclient.http lacks the second, so this uses aiohttp as it does."""

import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp

from steadylm_client._errors import ClientError, Status, from_server, unreachable
from steadylm_client._request import Request
from steadylm_client._results import Response
from steadylm_client._tensors import Tensor

_CONNECT_TIMEOUT_S = 20  # gRPC's own
_STATUSES = {400: Status.INVALID_ARG, 404: Status.NOT_FOUND, 503: Status.UNAVAILABLE}


class HttpTransport:
    def __init__(self, address: str) -> None:
        self._url = f"http://{address}"
        self._pool: aiohttp.ClientSession | None = None

    async def send(self, request: Request) -> AsyncGenerator[Response, None]:
        if self._pool is None:
            self._pool = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # or a stop would wait behind the requests it is to end
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
            )
        route, body = _encode(request)
        try:
            async with self._pool.post(self._url + route, json=body, allow_redirects=False) as answer:
                async for document in _documents(answer):
                    yield self._decode(document, answer.status)
        except aiohttp.ClientResponseError as error:
            raise unreachable(self._url, "that port does not speak HTTP") from error
        except aiohttp.ClientConnectorError as error:
            cause = "Connection refused" if isinstance(error.os_error, ConnectionRefusedError) else error.strerror
            raise unreachable(self._url, cause) from error
        except aiohttp.ClientError as error:
            raise unreachable(self._url, error) from error

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()

    def _decode(self, document: bytes, http_status: int) -> Response:
        status = _STATUSES.get(http_status, Status.INTERNAL)  # an error in mid-stream comes under 200
        try:
            fields: dict[str, Any] = {**json.loads(document)}
        except (ValueError, TypeError):
            raise ClientError(status, f"{self._url} answered HTTP {http_status}, and not as Triton does") from None
        if isinstance(fields.get("error"), dict):  # OpenAI's form, where Triton's is a string
            advice = "give the gRPC or HTTP address that `steadylm serve` prints, by default grpc://127.0.0.1:8001"
            raise ClientError(status, f"{self._url} is the OpenAI API's address, and not Triton's; {advice}")
        if "error" in fields or http_status != 200:
            raise from_server(status, str(fields.get("error", f"{self._url} answered HTTP {http_status}")))
        if "outputs" in fields:
            return {output["name"]: output["data"] for output in fields["outputs"]}
        # /generate_stream writes a tensor of one element as a scalar.
        return {name: value if isinstance(value, list) else [value] for name, value in fields.items()}


def _encode(request: Request) -> tuple[str, dict[str, Any]]:
    model = f"/v2/models/{request.model}"
    if request.decoupled:
        return f"{model}/generate_stream", {tensor.name: _json_values(tensor) for tensor in request.tensors}
    inputs = [
        {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "data": _json_values(tensor)}
        for tensor in request.tensors
    ]
    return f"{model}/infer", {"inputs": inputs}


def _json_values(tensor: Tensor) -> list[Any]:
    return list(map(_as_text, tensor.values)) if tensor.name == "images" else tensor.values


def _as_text(image: bytes) -> str:
    return (image if image[:5].lower() == b"data:" else base64.b64encode(image)).decode()


async def _documents(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The body, or each of its server-sent events. Lines are split as bytes: text has line breaks that SSE has not."""
    if answer.content_type != "text/event-stream":
        yield await answer.read()
        return
    unfinished = b""
    async for data in answer.content.iter_any():  # aiohttp's own line reader refuses long lines
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:")
