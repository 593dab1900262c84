"""The interface between the gateway and what it serves from, and its implementation for one Triton."""

from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from steadylm.gateway.ensemble_client import EnsembleClient
from steadylm.gateway.session import SessionClient
from steadylm.gateway.triton_client import InputValues, OutputValues, RequestOrigin, TritonClient
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SESSION_VERSION, SequenceDelta


class Upstream(Protocol):
    """What the gateway calls for one served model: one Triton (`TritonUpstream`), or several replicas (`ReplicaPool`).

    An upstream belongs to the event loop that created it. Its methods raise RequestError.
    """

    async def generate(
        self, rows: Sequence[InputValues], origin: RequestOrigin, on_delta: Callable[[SequenceDelta], None]
    ) -> None:
        """Run a request with the ensemble's inputs. Cancelling this coroutine stops the generation."""

    def certain_refusal(self, user: str, priority: int | None) -> RequestError | None:
        """The error for overload that `generate` is sure to raise for such a request now, if there is one."""

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        """Send a request that has at most one response. Do not cancel this coroutine."""

    async def ask_batch(self, message: bytes) -> bytes:
        """Send one message to a pooling model, and return its answer. Do not cancel this coroutine."""

    async def list_hosts(self) -> list[str]:
        """The Triton model that runs the engine, for each served model that is loaded."""

    def connect_to(self, host: str) -> "Upstream":
        """A new upstream, for one of `list_hosts`."""

    async def metrics(self) -> str | None:
        """Prometheus text, or None if the metrics port is not known."""

    async def close(self) -> None: ...


class TritonUpstream:
    """Generates through a session if the server offers one, and otherwise through the ensemble."""

    def __init__(self, address: str, metrics_address: str | None = None, host: str = "llm") -> None:
        self._addresses = address, metrics_address
        self._triton = TritonClient(address, metrics_address, host)
        self._session, self._ensemble = SessionClient(self._triton), EnsembleClient(self._triton)
        self._server_info: ServerInfo | None = None  # from the latest `describe`, which the callers repeat anyway

    async def generate(
        self, rows: Sequence[InputValues], origin: RequestOrigin, on_delta: Callable[[SequenceDelta], None]
    ) -> None:
        while self._server_info is None:
            await self.ask("llm", {"describe": True})
        if self._server_info.session_version == SESSION_VERSION:
            await self._session.generate(rows, origin, on_delta, self._server_info)
        elif self._server_info.ensemble_has_replay:
            await self._ensemble.generate(
                [{**row, "return_system_fingerprint": True} for row in rows], origin, on_delta
            )
        else:  # an older repository has no tensor for the fingerprint, so the server's latest description gives it
            fingerprint = self._server_info.fingerprint(rows[0].get("adapter") or "")
            digest = fingerprint.digest if fingerprint else ""
            await self._ensemble.generate(
                rows, origin, lambda delta: on_delta(msgspec.structs.replace(delta, system_fingerprint=digest))
            )

    def certain_refusal(self, user: str, priority: int | None) -> RequestError | None:
        return self._session.certain_refusal(user, priority, self._server_info) if self._server_info else None

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        answer = await self._triton.ask(model, inputs, outputs)
        if "describe" in inputs:
            self._server_info = _checked_release(ServerInfo.from_json(answer["description"][0]))
            self._triton.model_names |= self._server_info.triton_models
        return answer

    async def ask_batch(self, message: bytes) -> bytes:
        return await self._triton.ask_batch("llm", message)

    async def list_hosts(self) -> list[str]:
        return await self._triton.list_hosts()

    def connect_to(self, host: str) -> Upstream:
        return TritonUpstream(*self._addresses, host)

    async def metrics(self) -> str | None:
        return await self._triton.metrics()

    async def close(self) -> None:
        await self._session.close()
        await self._ensemble.close()
        await self._triton.close()


def _checked_release(server_info: ServerInfo) -> ServerInfo:
    """A server of the first release would refuse every request as invalid, for the parameters that the gateway adds."""
    if server_info.task == "generate" and not server_info.output_format:
        cause = "the server behind this gateway runs an older release of steadylm; upgrade the server"
        raise RequestError(cause, ErrorCode.UNAVAILABLE)
    return server_info
