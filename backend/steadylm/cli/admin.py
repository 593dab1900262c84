"""`steadylm cancel` and `steadylm trace`, and the client that they share with `steadylm top` and `verify`."""

import asyncio
import contextlib
import http.client
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, TypeVar
from urllib.parse import quote, urlsplit

import click

from steadylm.cli.options import admin_key_option, api_key_option, option, option_group
from steadylm.gateway.hosts import sorted_hosts
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.system.errors import SetupError, short_repr

if TYPE_CHECKING:
    from steadylm.gateway.triton_client import TritonClient

Answer = TypeVar("Answer")
_TIMEOUT_S = 20
_BUSY_RETRIES, _BUSY_WAIT_S = 30, 1
_OUTDATED = "its model repository predates this command; run `steadylm upgrade` on it"


class AdminError(Exception):
    """The message may quote the server, so escape it with `printable`."""


class RefusedByServer(AdminError):
    """The server has refused one request for what it holds, and may well accept the next."""


class AdminClient:
    """Reaches a server through the gateway, or through Triton's HTTP or gRPC port. Only the gateway gets the key."""

    def __init__(self, url: str, api_key: str | None, model: str | None = None) -> None:
        """On a server with several models, `model` names the one to ask."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https", "grpc") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.path.strip("/") not in ("", "v1") or "@" in parts.netloc or " " in url:
            raise SetupError(f"--url must be http://HOST:PORT, grpc://HOST:PORT or HOST:PORT, not {short_repr(url)}.")
        self._address, self._secure = parts.netloc, parts.scheme == "https"
        self._auth_header = {"Authorization": f"Bearer {api_key}".encode(errors="surrogateescape")} if api_key else {}
        self._port_kind = "grpc" if parts.scheme == "grpc" else None
        self._model = model

    def report(self, name: str) -> str:
        """Fetch the report `status` or `trace`, as JSON. The status of several models is a list, under `models`."""
        if self._detect_port() == "gateway":
            query = f"?model={quote(self._model, safe='', errors='replace')}" if self._model else ""
            return self._check_response(*self._http("GET", f"/{name}{query}", headers=self._auth_header))
        hosts = self._hosts()
        if len(hosts) == 1:
            return self._call_host(hosts[0], {"inspect": name})
        if name != "status":
            raise self._error("it has several models; choose one with --model")
        return f'{{"models":[{",".join(self._call_each(hosts, {"inspect": name}).values())}]}}'

    def cancel(self, request_id: str) -> bool:
        """Return False if no live request has that id."""
        if self._detect_port() == "gateway":
            status, text = self._http(
                "POST", f"/requests/{quote(request_id, safe='')}/cancel", headers=self._auth_header
            )
            return status != 404 and bool(json.loads(self._check_response(status, text)).get("cancelled"))
        answers = self._call_each(self._hosts(), {"cancel": request_id})
        return any(json.loads(answer)["cancelled"] for answer in answers.values())

    def verify(self, body: str) -> str:
        """Post a receipt to the gateway, and return its verdict as JSON. A prefill may take long, so this waits."""
        if self._detect_port() != "gateway":
            raise self._error("it is one of Triton's ports, and a receipt needs the gateway's, 9000 by default")
        data = body.encode(errors="surrogatepass")
        for _ in range(_BUSY_RETRIES):
            status, text = self._http("POST", "/v1/verify", data, self._auth_header, timeout_s=None)
            if status != 429:
                break
            time.sleep(_BUSY_WAIT_S)
        if status in (400, 404, 408, 413):
            raise RefusedByServer(_error_message(status, text))
        return self._check_response(status, text)

    def _detect_port(self) -> str:
        if self._port_kind is None:
            try:
                if '"extensions":' in self._http("GET", "/v2")[1]:
                    self._port_kind = "triton"
                elif self._http("GET", "/version")[1].startswith('{"version":'):
                    self._port_kind = "gateway"
                else:
                    raise self._error("it is neither steadylm's gateway nor Triton's HTTP or gRPC port")
            except AdminError as error:
                if not isinstance(error.__cause__, http.client.BadStatusLine) or isinstance(error.__cause__, OSError):
                    raise
                # The port answered, but not in HTTP/1.
                self._port_kind = "grpc"
        return self._port_kind

    def _hosts(self) -> list[str]:
        """The Triton models that run an engine: all of them, or that of the chosen model."""
        if self._port_kind == "grpc":
            hosts = asyncio.run(self._grpc("llm", lambda triton: triton.list_hosts()))
        else:
            hosts = sorted_hosts({name: self._inputs_of(name) or () for name in self._loaded_models()})
        if not hosts:
            raise self._error("it has none of steadylm's models loaded")
        if not self._model:
            return hosts
        descriptions = self._call_each(hosts, {"describe": True})
        served = {host: json.loads(description)["model_name"] for host, description in descriptions.items()}
        if self._model not in served.values():
            raise self._error(f"it serves {', '.join(served.values())}, and not {short_repr(self._model)}")
        return [host for host, name in served.items() if name == self._model]

    def _loaded_models(self) -> set[str]:
        status, text = self._http("GET", "/v2/models/stats")
        if status == 400:  # under --model-namespacing, Triton 2.51 cannot give the statistics of all models
            index_status, index = self._http("POST", "/v2/repository/index", '{"ready": true}')
            if index_status == 200:
                return {model["name"] for model in json.loads(index)}
        return {model["name"] for model in json.loads(self._check_response(status, text))["model_stats"]}

    def _call_each(self, hosts: Sequence[str], inputs: dict[str, str | bool]) -> dict[str, str]:
        """The answers of the models that give one, as at the gateway. If none does, this raises the first error."""
        answers, errors = {}, []
        for host in hosts:
            try:
                answers[host] = self._call_host(host, inputs)
            except AdminError as error:
                errors.append(error)
        if not answers:
            raise errors[0]
        return answers

    def _call_host(self, host: str, inputs: dict[str, str | bool]) -> str:
        if self._port_kind == "grpc":
            return str(asyncio.run(self._grpc(host, lambda triton: triton.ask("llm", inputs)))["description"][0])
        # `stop` is declared by every release. Without any declared input, Triton answers with an index error.
        status, text = self._http("POST", f"/v2/models/{quote(host)}/generate", json.dumps({"stop": False, **inputs}))
        if status != 200 and (declared := self._inputs_of(host)) and not inputs.keys() <= declared:
            raise self._error(_OUTDATED)
        return str(json.loads(self._check_response(status, text))["description"])

    def _inputs_of(self, model: str) -> set[str] | None:
        status, metadata = self._http("GET", f"/v2/models/{quote(model)}")
        return {each["name"] for each in json.loads(metadata)["inputs"]} if status == 200 else None

    async def _grpc(self, host: str, call: "Callable[[TritonClient], Awaitable[Answer]]") -> Answer:
        from steadylm.gateway.triton_client import TritonClient  # grpc is slow to import

        triton = TritonClient(self._address, host=host)
        try:
            return await asyncio.wait_for(call(triton), _TIMEOUT_S)
        except TimeoutError:
            raise self._error(f"it has not answered for {_TIMEOUT_S} s") from None
        except RequestError as error:
            raise self._error(_OUTDATED if error.code is ErrorCode.OUTDATED_REPOSITORY else str(error)) from None
        finally:
            await triton.close()

    def _http(
        self,
        method: str,
        path: str,
        body: str | bytes | None = None,
        headers: Any = (),
        timeout_s: float | None = _TIMEOUT_S,
    ) -> tuple[int, str]:
        connect = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(self._address, timeout=timeout_s)) as connection:
                connection.request(method, path, body, dict(headers))
                response = connection.getresponse()
                return response.status, response.read().decode(errors="replace")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._error(getattr(error, "strerror", None) or str(error)) from error

    def _check_response(self, status: int, text: str) -> str:
        if status == 200:
            with contextlib.suppress(ValueError):
                if isinstance(json.loads(text), dict):
                    return text
            raise self._error("its answer is not one of steadylm's")
        if status == 401:
            raise self._error(
                "the API key is missing or wrong; give --api-key or STEADYLM_API_KEY, or --admin-key if it has one"
            )
        if status == 403:
            raise self._error("it needs its admin key; give --admin-key, or set STEADYLM_ADMIN_KEY")
        raise self._error(_error_message(status, text))

    def _error(self, cause: str) -> AdminError:
        return AdminError(f"Cannot ask {self._address}: {cause}.")


def _error_message(status: int, text: str) -> str:
    try:
        error = json.loads(text)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, TypeError):
        return f"it answered HTTP {status}"


def printable(text: str) -> str:
    """Escape control characters, line breaks and bidirectional marks in text from the server."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


admin_options = option_group(
    option(
        "--url",
        default="http://127.0.0.1:9000",
        show_default=True,
        envvar="STEADYLM_URL",
        help="The gateway's address, or Triton's HTTP or gRPC address.",
    ),
    api_key_option("The gateway's API key."),
    admin_key_option("The gateway's admin key, if it has one. It is sent in place of --api-key."),
)


@contextlib.contextmanager
def admin_client(url: str, api_key: str | None, model: str | None = None) -> Iterator[AdminClient]:
    try:
        yield AdminClient(url, api_key, model)
    except AdminError as error:
        raise SetupError(printable(str(error))) from None


@click.command()
@click.argument("request_id", metavar="ID")
@admin_options
def cancel(request_id: str, url: str, api_key: str | None, admin_key: str | None) -> None:
    """End the request that `steadylm top` shows with this ID."""
    with admin_client(url, admin_key or api_key) as client:
        if not (request_id.isascii() and request_id.isalnum() and client.cancel(request_id)):
            raise SetupError(f"No live request has the id {short_repr(request_id)}; `steadylm top` lists them.")
    click.echo(f"Cancelled {request_id}.")


@click.command()
@click.argument("file", type=click.File("w", lazy=True), default="steadylm-trace.json")
@admin_options
@option("--model", help="The model to trace, if the server has several.")
def trace(file: TextIO, url: str, api_key: str | None, admin_key: str | None, model: str | None) -> None:
    """Write a running server's latest steps and requests to FILE, as a timeline that Perfetto opens."""
    with admin_client(url, admin_key or api_key, model) as client:
        timeline = client.report("trace")
    file.write(timeline)
    click.echo(f"Wrote {file.name}; open it at https://ui.perfetto.dev.", err=True)
