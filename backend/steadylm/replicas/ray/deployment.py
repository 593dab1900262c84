"""The Ray Serve deployments: the replicas, their router, and a gateway for clusters behind Serve's proxy."""

import asyncio
import contextlib
import dataclasses
import hashlib
import os
import sys
import threading
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from importlib import metadata
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from steadylm.config.settings import GatewaySettings, Settings
from steadylm.gateway.app import create_app
from steadylm.gateway.triton_client import InputValues
from steadylm.gateway.upstream import TritonUpstream
from steadylm.protocol.response import ServerInfo
from steadylm.replicas.failover_key import failover_key
from steadylm.replicas.placement import ScalingConfig, max_ongoing_requests, replica_resources
from steadylm.replicas.pool import ReplicaPool
from steadylm.replicas.ray import private_api, read_api_keys
from steadylm.replicas.triton_supervisor import TritonSupervisor
from steadylm.replicas.worker import ReplicaLost, ReplicaMessage, ReplicaRequest, ReplicaWorker
from steadylm.scheduler.prefix_affinity import PrefixAffinity


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """Serve's hook for choosing a replica.

    It runs in each gateway, and prefers a replica that has the prefix cached.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = PrefixAffinity()
        self._loads: Counter[ReplicaID] = Counter()  # this gateway's requests; a replica with none has no entry

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns the chosen replica, and then the others. Serve tries those only if the first does not answer."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request: ReplicaRequest = pending_request.args[0]
        least = min(_penalties(replica, request) for replica in candidate_replicas)
        fitting = {each.replica_id: each for each in candidate_replicas if _penalties(each, request) == least}
        chosen = self._affinity.choose(request.prefix_keys, {name: self._loads[name] for name in fitting})
        self._count(chosen, 1)  # count it now, or every request of a burst would see the same loads
        pending_request.future.add_done_callback(lambda _: self._count(chosen, -1))
        return [[fitting[chosen]], [replica for replica in candidate_replicas if replica is not fitting[chosen]]]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._count(replica_id, 1)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._count(replica_id, -1)

    def _count(self, replica_id: ReplicaID, change: int) -> None:
        self._loads[replica_id] += change
        if self._loads[replica_id] <= 0:
            del self._loads[replica_id]


def _penalties(replica: RunningReplica, request: ReplicaRequest) -> tuple[bool, bool, bool]:
    """Reasons to avoid a replica, the most important first.

    Even an unfit replica is chosen if none is better. It declines, and the gateway then waits without holding up
    Serve's queue.
    """
    stats = replica.routing_stats or {}
    differs = bool(request.failover_key) and stats.get("failover_key", request.failover_key) != request.failover_key
    return differs, bool(stats.get("trouble")), replica.replica_id.unique_id in request.tried_replicas


_REPORT_TIMEOUT_S = 4  # shorter than the gateway's health check timeout
_RAY_ERRORS = (RayError, RayServeException)


class RayTransport:
    """Implements `ReplicaTransport` with Serve's deployment handles."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._running = handle.options(method_name="run", stream=True)

    async def run(self, request: ReplicaRequest) -> AsyncGenerator[ReplicaMessage, None]:
        messages, completed = self._running.remote(request), False
        try:
            async for message in messages:
                yield message
            completed = True
        except _RAY_ERRORS as error:
            raise ReplicaLost(f"Ray reports {type(error).__name__}") from None
        finally:
            if not completed:
                with contextlib.suppress(*_RAY_ERRORS):
                    messages.cancel()

    async def ask_each(self, inputs: InputValues | None) -> AsyncGenerator[tuple[str, str], None]:
        try:
            results = await asyncio.wait_for(
                private_api.each_result(self._handle.broadcast("report", inputs)), _REPORT_TIMEOUT_S
            )
        except (TimeoutError, *_RAY_ERRORS):
            return
        waits = [asyncio.create_task(_answer(result)) for result in results]
        try:
            for wait in asyncio.as_completed(waits):
                if answer := await wait:
                    yield answer
        finally:
            for task in waits:
                task.cancel()


async def _answer(result: Awaitable[tuple[str, str] | None]) -> tuple[str, str] | None:
    try:
        async with asyncio.timeout(_REPORT_TIMEOUT_S):
            return await result
    except (TimeoutError, *_RAY_ERRORS):
        return None


LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_HEALTH_PERIOD_S, _HEALTH_TIMEOUT_S = 2, 10
_UPSCALE_DELAY_S, _DOWNSCALE_DELAY_S = 10, 300
_MAX_GATEWAY_REQUESTS = 2**14


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        private_api.keep_replica_port_on_loopback()
        self._supervisor = TritonSupervisor(settings)
        started = await asyncio.to_thread(self._supervisor.wait_for_start)
        triton = TritonUpstream(started.grpc_address, started.metrics_address)
        name = serve.get_replica_context().replica_id.unique_id
        server_info = ServerInfo.from_json((await triton.ask("llm", {"describe": True}))["description"][0])
        key = failover_key(server_info, settings)
        self._worker = ReplicaWorker(name, key, triton, settings.request_timeout_s, settings.stream_interval)
        threading.Thread(target=self._watch, daemon=True).start()
        print(
            f"Replica {name} is ready, as process {os.getpid()}, with the fingerprint {server_info.system_fingerprint}"
            f" and the failover key {key}",
            file=sys.stderr,
        )

    async def run(self, request: ReplicaRequest) -> AsyncIterator[ReplicaMessage]:
        async with contextlib.aclosing(self._worker.run(request)) as messages:
            async for message in messages:
                yield message

    async def report(self, inputs: InputValues | None) -> tuple[str, str] | None:
        return await self._worker.report(inputs)

    async def check_health(self) -> None:
        """A stalled engine does not fail this check, because `llm` restarts it sooner than Ray could replace the
        replica.
        """
        if self._worker.trouble:
            raise RuntimeError(self._worker.trouble)

    async def record_routing_stats(self) -> dict[str, str]:
        answer = await self._worker.report({"describe": True})
        trouble = ServerInfo.from_json(answer[1]).trouble if answer else "Triton does not answer"
        return {"failover_key": self._worker.failover_key, "trouble": trouble}

    async def __del__(self) -> None:
        """Serve calls this once the replica's requests have ended."""
        await asyncio.to_thread(self._supervisor.close)

    def _watch(self) -> None:
        self._worker.trouble = self._supervisor.wait_for_exit()


class Gateway:
    def __init__(self, replicas: Any, settings: GatewaySettings) -> None:
        private_api.keep_replica_port_on_loopback()
        self._transport, self._keys, self._settings = RayTransport(replicas), read_api_keys(), settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(lambda: ReplicaPool(self._transport), self._keys, self._settings)


def build_replicas_application(settings: Settings, scaling: ScalingConfig) -> Any:
    """`settings` must come from `resolve_placement`."""
    autoscaling = {
        "min_replicas": scaling.replicas,
        "max_replicas": scaling.max_replicas,
        "target_ongoing_requests": scaling.requests_per_replica,
        "upscale_delay_s": _UPSCALE_DELAY_S,
        "downscale_delay_s": _DOWNSCALE_DELAY_S,
    }
    number = (
        {"autoscaling_config": autoscaling}
        if scaling.max_replicas > scaling.replicas
        else {"num_replicas": scaling.replicas}
    )
    deployment = serve.deployment(
        Replica,
        **number,
        ray_actor_options=replica_resources(settings),
        max_ongoing_requests=max_ongoing_requests(settings),
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter, request_routing_stats_period_s=_HEALTH_PERIOD_S
        ),
        health_check_period_s=_HEALTH_PERIOD_S,
        health_check_timeout_s=_HEALTH_TIMEOUT_S,
        graceful_shutdown_timeout_s=settings.drain_timeout_s,
        logging_config=LOGGING,
    )
    version = hashlib.sha256(repr((metadata.version("steadylm"), dataclasses.astuple(settings))).encode()).hexdigest()
    return private_api.versioned(deployment, version).bind(settings)


def build_gateway_application(replicas: Any, count: int, drain_timeout_s: int, settings: GatewaySettings) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Gateway),
        num_replicas=count,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MAX_GATEWAY_REQUESTS,
        graceful_shutdown_timeout_s=drain_timeout_s,
        logging_config=LOGGING,
    )
    return deployment.bind(replicas, settings)
