"""Finds the models that Triton serves, and routes a request to one of them by its `model` field."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence

from steadylm.config.settings import Settings
from steadylm.gateway.backend import Backend, SingleFlight
from steadylm.gateway.errors import ApiError
from steadylm.gateway.hosts import UNNAMED_HOSTS
from steadylm.gateway.upstream import Upstream
from steadylm.protocol.errors import RequestError
from steadylm.protocol.response import ServerInfo
from steadylm.system.errors import did_you_mean, short_repr

_STALE_S = 5
_DISCOVERY_TIMEOUT_S = 8
_DESCRIBE_WAIT_S = 5
_HEALTH_GRACE_S = 0.3
TASKS = {
    "generate": "generates text, at /v1/chat/completions and /v1/completions",
    "embed": "embeds text, at /v1/embeddings",
    "score": "scores pairs of texts, at /v1/rerank and /v1/score",
}
ANY_TASK = tuple(TASKS)


class ModelRegistry:
    """It has a `Backend` for each Triton model that runs an engine, which is called the served model's host.

    A model that has gone down or has been unloaded keeps its `Backend`. Its requests get 503, and reach no other.
    """

    def __init__(self, upstream: Upstream) -> None:
        """`upstream` leads to the unnamed model, and to the list of the others."""
        self._upstream = upstream
        self._backends = {UNNAMED_HOSTS[0]: Backend(upstream)}
        self._loaded_hosts: list[str] = []
        self._discovery, self._discovered_at_s = SingleFlight(self._discover), -math.inf
        self.has_stopped = False

    @property
    def first(self) -> Backend:
        """It also reports the refusals that concern no particular model, such as those for a wrong API key."""
        return self._backends[self._loaded_hosts[0] if self._loaded_hosts else UNNAMED_HOSTS[0]]

    @property
    def max_prompt_bytes(self) -> int:
        """The largest limit of any model. The setting's default applies until one has answered."""
        return max((info.max_prompt_bytes for _, info in self._known()), default=Settings.max_prompt_bytes)

    @property
    def max_image_bytes(self) -> int:
        """The same for images. It is 0 unless a model has said that it takes some."""
        return max((info.max_image_bytes for _, info in self._known()), default=0)

    @property
    def has_several(self) -> bool:
        described = [info for _, info in self._known()]
        return len(described) > 1 or any(info.has_siblings for info in described)

    @property
    def needs_names(self) -> bool:
        """A lone, unnamed model answers to any name. Otherwise a wrong name could reach the wrong model."""
        return self.has_several or self.first.host not in UNNAMED_HOSTS

    def is_overloaded(self) -> bool:
        return any(backend.is_overloaded() for backend in self._backends.values())

    async def loaded(self) -> list[Backend]:
        """Raises 503 if there are none. The list is refreshed in the background, so that requests do not wait."""
        if not self._loaded_hosts:
            await self.refresh()
        elif self._is_stale:
            self._discovery.start()
        return [self._backends[host] for host in self._loaded_hosts]

    async def refresh(self) -> None:
        """Look for models, and for the adapters of those that can load some."""
        await self._discovery.result(_DISCOVERY_TIMEOUT_S)
        if calls := [backend.start_describing() for backend, info in self._known() if info.loads_adapters]:
            await asyncio.wait(calls, timeout=_DESCRIBE_WAIT_S)

    async def route(self, name: str | None, tasks: Sequence[str]) -> Backend:
        """`name` is a model's or a LoRA adapter's. Without a name, there must be only one model for the task.

        The model must have one of the `tasks`, of which the first is preferred.
        """
        list_was_stale = bool(self._loaded_hosts) and self._is_stale
        await self.loaded()
        if name and not any(backend.host in self._loaded_hosts for backend in self.named(name)):
            # It may have been loaded a moment ago. A lone, unnamed model may get any name, and must not ask each time.
            refuses_wrong_names = self.needs_names or any(info.loads_adapters for _, info in self._known())
            if refuses_wrong_names or list_was_stale:
                await self.refresh()
        matches = self._matches(name, tasks)
        if len(matches) != 1:
            raise self._routing_error(name, tasks, len(matches))
        server_info = await matches[0].server_info()
        if server_info.task not in tasks:
            problem = f"{short_repr(server_info.model_name)} cannot be used here; it {TASKS[server_info.task]}"
            raise ApiError(400, f"model {problem}", "model", "wrong_task")
        return matches[0]

    def named(self, name: str) -> list[Backend]:
        """The models that have this name, or an adapter with it. One that is not loaded is the last resort."""
        named = [backend for backend, info in self._known() if name == info.model_name or name in info.adapters]
        return [backend for backend in named if backend.host in self._loaded_hosts] or named[:1]

    def route_at_once(self, name: str | None) -> Backend | None:
        """The model that would generate for a request, if that is clear without asking Triton."""
        matches = self._matches(name, ["generate"])
        return matches[0] if len(matches) == 1 else None

    async def health(self) -> dict[str, str]:
        """For each model by name, why it cannot serve requests, or "" if it can.

        Once one model has proved healthy, the others have only a moment more. So one that hangs fails no probe.
        """

        async def trouble_of(backend: Backend) -> str:
            try:
                await backend.check_health()
            except ApiError as error:
                return str(error)
            return ""

        await self.loaded()
        checks = {info.model_name: asyncio.create_task(trouble_of(backend)) for backend, info in self._known()}
        try:
            pending = set(checks.values())
            while pending and all(check.result() for check in checks.values() if check.done()):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(checks.values(), timeout=_HEALTH_GRACE_S)
            return {name: check.result() if check.done() else "it is slow to answer" for name, check in checks.items()}
        finally:
            for task in checks.values():
                task.cancel()

    async def abort_requests(self, host: str) -> None:
        """A process of this model has died. Triton leaves its requests open forever, so they are ended here."""
        if backend := self._backends.get(host):
            await backend.reconnect(self._upstream.connect_to(host))

    def stop(self) -> None:
        """The gateway is shutting down, and the drain is over."""
        self.has_stopped = True
        for backend in self._backends.values():
            backend.stop()

    async def close(self) -> None:
        await asyncio.gather(*(backend.close() for backend in self._backends.values()))

    @property
    def _is_stale(self) -> bool:
        return time.monotonic() - self._discovered_at_s > _STALE_S

    def _known(self) -> Iterator[tuple[Backend, ServerInfo]]:
        """Every model that has ever described itself."""
        return ((backend, backend.last_server_info) for backend in self._backends.values() if backend.last_server_info)

    def _matches(self, name: str | None, tasks: Sequence[str]) -> list[Backend]:
        if not self.needs_names:
            return [self.first]
        if name:
            return self.named(name)
        if tasks is ANY_TASK:
            return [backend for backend, _ in self._known()]
        for task in tasks:
            if able := [backend for backend, info in self._known() if info.task == task]:
                return able
        return []

    def _routing_error(self, name: str | None, tasks: Sequence[str], num_matches: int) -> ApiError:
        if name and not num_matches:
            hint = did_you_mean(name, [each for _, info in self._known() for each in (info.model_name, *info.adapters)])
            problem = f"{short_repr(name)} is not served here{hint}; /v1/models lists the models"
            return ApiError(404, f"model {problem}", "model", "model_not_found")
        if name:
            return ApiError.invalid("model", f"{short_repr(name)} is the name of {num_matches} models or adapters here")
        if not num_matches:
            return ApiError(404, f"no model here {TASKS[tasks[0]]}", "model", "model_not_found")
        return ApiError.invalid("model", "is required, as this server has several; /v1/models lists them")

    async def _discover(self) -> None:
        backends = self._backends
        self._discovered_at_s = time.monotonic()
        try:
            hosts = await backends[UNNAMED_HOSTS[0]].upstream.list_hosts()
        except RequestError as error:
            raise ApiError(503, str(error)) from None
        for host in hosts:
            if host not in backends:
                backends[host] = Backend(self._upstream.connect_to(host), host)
        # A model that is known already is not waited for, so that one that hangs holds up no request for another.
        new_hosts = [host for host in hosts if not backends[host].last_server_info]
        described = {host: backends[host].start_describing() for host in hosts}
        if calls := [described[host] for host in new_hosts]:
            await asyncio.wait(calls, timeout=_DESCRIBE_WAIT_S)
        self._loaded_hosts = [host for host in hosts if backends[host].last_server_info]
        if not self._loaded_hosts:
            errors = (call.exception() for call in calls if call.done())
            cause = f"the model has not answered for {_DESCRIBE_WAIT_S} s" if hosts else "Triton has no model loaded"
            raise next(filter(None, errors), ApiError(503, cause))
