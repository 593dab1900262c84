"""Sends the audit's requests to one server. It uses only fields of OpenAI's own API, and follows no redirect."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec
from yarl import URL

from steadylm.audit.answers import Answer, read_answer
from steadylm.audit.prompts import AuditRequest
from steadylm.system.errors import SetupError, short_repr

Api = Literal["chat", "completions"]

_MAX_RESPONSE_BYTES = 16 * 2**20
_ROUTES = {"chat": "chat/completions", "completions": "completions"}
_LOGPROB_FIELDS: dict[Api, dict[str, Any]] = {
    "chat": {"logprobs": True, "top_logprobs": 1},
    "completions": {"logprobs": 1},
}
_ADVICE = {
    400: "--extra-body can change or remove a field",
    401: "give --api-key",
    404: "check --url, --api and --model",
    429: "lower --concurrency",
}


class AuditError(Exception):
    """The audit cannot go on. The message may quote the server."""


def parse_base_url(text: str) -> URL:
    """Takes a base URL as OpenAI's clients do. One without a path gets `/v1`."""
    with contextlib.suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and not (url.user or url.password):
            path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return url.with_path(path or "/v1", keep_query=True)
    raise SetupError("--url must be a base URL such as http://localhost:8080/v1, with no user or password.")


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Target:
    """The server to audit, and how to address it."""

    base_url: URL
    api_key: str | None
    model: str | None
    api: Api
    extra_body: Mapping[str, Any]
    """Fields that are added to each request. A value of None removes the field."""


class AuditClient:
    def __init__(self, session: aiohttp.ClientSession, target: Target) -> None:
        self._session, self._target, self.model = session, target, target.model

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, target: Target) -> AsyncIterator["AuditClient"]:
        """Each request gets a connection of its own, so that a hang-up cannot disturb another request's."""
        headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(sock_connect=30)
        ) as session:
            client = cls(session, target)
            client.model = target.model or await client._find_only_model()
            yield client

    async def ask(self, request: AuditRequest) -> Answer:
        async with self._send(_ROUTES[self._target.api], self._body(request)) as response:
            body = await _read(response)
        try:
            return read_answer(body)
        except ValueError as error:
            raise AuditError(f"The server's response is not an OpenAI completion: {error}.") from None

    async def abort(self, request: AuditRequest, num_events: int) -> None:
        """Starts a stream, and hangs up after that many events. With 0, it hangs up as soon as it has the headers."""
        async with self._send(_ROUTES[self._target.api], self._body(request) | {"stream": True}) as response:
            while num_events and (line := await response.content.readline()):
                if line.startswith(b"data:"):
                    num_events -= 1
            response.close()

    def _body(self, request: AuditRequest) -> dict[str, Any]:
        body = {"model": self.model, "max_tokens": request.max_tokens, **_LOGPROB_FIELDS[self._target.api]}
        body |= {"temperature": 0} if request.seed is None else {"temperature": 1, "seed": request.seed}
        if self._target.api == "chat":
            body["messages"] = [{"role": "user", "content": request.prompt}]
        else:
            body["prompt"] = request.prompt
        return {name: value for name, value in {**body, **self._target.extra_body}.items() if value is not None}

    async def _find_only_model(self) -> str:
        async with self._send("models") as response:
            body = await _read(response)
        try:
            names = [model.id for model in msgspec.json.decode(body, type=_ModelList).data]
        except (msgspec.MsgspecError, ValueError):
            raise AuditError("The server's /models is not a list of models; check --url, or give --model.") from None
        if len(names) != 1:
            raise AuditError(f"The server has the models {short_repr(names, 300)}; choose one with --model.")
        return names[0]

    @contextlib.asynccontextmanager
    async def _send(self, route: str, body: dict[str, Any] | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        base_url = self._target.base_url
        url = base_url.with_path(f"{base_url.path}/{route}", keep_query=True)
        try:
            async with self._session.request(
                "POST" if body else "GET", url, json=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    text = short_repr((await _read(response)).decode(errors="replace"), 300)
                    advice = f"; {_ADVICE[response.status]}" if response.status in _ADVICE else ""
                    raise AuditError(f"{url.path} answered HTTP {response.status} with {text}{advice}.")
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            raise AuditError(f"The request to {url.with_query(None)} failed: {error}.") from None


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            raise AuditError(f"The server's response is over {_MAX_RESPONSE_BYTES // 2**20} MiB.")
    return bytes(body)
