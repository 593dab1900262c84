"""An operator's line to a running server, by the gateway's address or either of Triton's."""

import asyncio
import contextlib
import http.client
import json
from typing import Any
from urllib.parse import quote, urlsplit

from steadylm.core.errors import RequestError, SetupError, quoted

_TIMEOUT_S = 20
_OUTDATED = "its model repository predates this command; run `steadylm upgrade` on it"


class RemoteError(Exception):
    """The message is one sentence, with words from the server in it."""


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https", "grpc") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.path.strip("/") not in ("", "v1") or "@" in parts.netloc or " " in url:
            raise SetupError(f"--url must be http://HOST:PORT, grpc://HOST:PORT or HOST:PORT, not {quoted(url)}.")
        self._address, self._secure = parts.netloc, parts.scheme == "https"
        self._key = {"Authorization": f"Bearer {api_key}".encode(errors="surrogateescape")} if api_key else {}
        self._kind = "grpc" if parts.scheme == "grpc" else None

    def report(self, name: str) -> str:
        """`status` or `trace`, as JSON."""
        if self._find_kind() == "gateway":
            return self._answer(*self._http("GET", f"/{name}", headers=self._key))
        return self._control({"inspect": name})

    def cancel(self, request_id: str) -> bool:
        """False if no live request has that id."""
        if self._find_kind() == "gateway":
            status, text = self._http("POST", f"/requests/{quote(request_id, safe='')}/cancel", headers=self._key)
            return status != 404 and bool(json.loads(self._answer(status, text)).get("cancelled"))
        return bool(json.loads(self._control({"cancel": request_id}))["cancelled"])

    def _find_kind(self) -> str:
        """Triton is never sent the key."""
        if self._kind is None:
            try:
                if '"extensions":' in self._http("GET", "/v2")[1]:
                    self._kind = "triton"
                elif self._http("GET", "/version")[1].startswith('{"version":'):
                    self._kind = "gateway"
                else:
                    raise self._error("it is neither steadylm's gateway nor Triton's HTTP or gRPC port")
            except RemoteError as error:
                if not isinstance(error.__cause__, http.client.BadStatusLine) or isinstance(error.__cause__, OSError):
                    raise
                self._kind = "grpc"
        return self._kind

    def _control(self, inputs: dict[str, str]) -> str:
        if self._kind == "grpc":
            return asyncio.run(self._grpc(inputs))
        # With no input that the model declares, Triton would answer with an index error.
        status, text = self._http("POST", "/v2/models/llm/generate", json.dumps({"stop": False, **inputs}))
        if status != 200 and "steadylm upgrade" in text:
            raise self._error(_OUTDATED)
        return str(json.loads(self._answer(status, text))["description"])

    async def _grpc(self, inputs: dict[str, str]) -> str:
        from steadylm.gateway.triton import Triton, is_outdated  # grpc is slow to import

        triton = Triton(self._address)
        try:
            return str((await asyncio.wait_for(triton.ask("llm", inputs), _TIMEOUT_S))["description"][0])
        except TimeoutError:
            raise self._error(f"it has not answered for {_TIMEOUT_S} s") from None
        except RequestError as error:
            raise self._error(_OUTDATED if is_outdated(error, inputs) else str(error)) from None
        finally:
            await triton.close()

    def _http(self, method: str, path: str, body: str | None = None, headers: Any = ()) -> tuple[int, str]:
        connect = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(self._address, timeout=_TIMEOUT_S)) as connection:
                connection.request(method, path, body, dict(headers))
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._error(getattr(error, "strerror", None) or str(error)) from error

    def _answer(self, status: int, text: str) -> str:
        if status == 200:
            with contextlib.suppress(ValueError):
                if isinstance(json.loads(text), dict):
                    return text
            raise self._error("its answer is not one of steadylm's")
        if status == 401:
            raise self._error("the API key is missing or wrong; give --api-key, or set STEADYLM_API_KEY")
        try:
            error = json.loads(text)["error"]
            message = error["message"] if isinstance(error, dict) else error
        except (ValueError, KeyError, TypeError):
            message = f"it answered HTTP {status}"
        raise self._error(message)

    def _error(self, cause: str) -> RemoteError:
        return RemoteError(f"Cannot ask {self._address}: {cause}.")
