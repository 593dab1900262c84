"""The routes for health, status and metrics. A route's docstring is its description in /openapi.json.

If the server has several models, `?model=NAME` chooses one.
"""

import asyncio
import json
from importlib import metadata

from fastapi import Request, Response

from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError
from steadylm.gateway.handler import backend_for, create_router, registry_of
from steadylm.gateway.json_io import json_response
from steadylm.gateway.request_body import JsonObject
from steadylm.system.errors import short_repr

VERSION = metadata.version("steadylm")
router = create_router("OpenAI")


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request, model: str | None = None) -> Response:
    """200 if requests are accepted and the engine is making progress, or else 503.

    With several models and no `model`, one healthy model is enough, and the body gives the health of each.
    """
    if not await _concerns_several(request, model):
        await (await backend_for(request, model)).check_health()
        return Response()
    troubles = await registry_of(request).health()
    if all(troubles.values()):
        raise ApiError(503, "; ".join(f"{name}: {trouble}" for name, trouble in troubles.items()))
    return await json_response({"models": {name: trouble or "ready" for name, trouble in troubles.items()}})


@router.head("/health_generate", include_in_schema=False)
@router.get("/health_generate")
async def health_generate(request: Request, model: str | None = None) -> Response:
    """200 if the model can run a short request, or else 503. With several models and no `model`, one is enough."""
    several = await _concerns_several(request, model)
    backends = await registry_of(request).loaded() if several else [await backend_for(request, model)]
    failures = []
    for backend in backends:
        try:
            await backend.check_generation()
        except ApiError as error:
            failures.append(str(error))
        else:
            return Response()
    raise ApiError(503, "; ".join(failures))


@router.get("/version")
async def version() -> JsonObject:
    return {"version": VERSION}


@router.get("/status")
async def status(request: Request, model: str | None = None) -> Response:
    """What `steadylm top` shows: rates, latencies, findings and the live requests.

    With several models and no `model`, the body has `models`, with the status of each one that answers.
    """
    if not await _concerns_several(request, model):
        return await _report(request, model, "status")
    statuses = await _ask_each(await registry_of(request).loaded(), {"inspect": "status"})
    return Response(f'{{"models":[{",".join(statuses)}]}}', media_type="application/json")


@router.get("/trace")
async def trace(request: Request, model: str | None = None) -> Response:
    """The latest steps and requests, as a timeline that Perfetto opens."""
    return await _report(request, model, "trace")


@router.get("/metrics")
async def iterations(request: Request, model: str | None = None) -> Response:
    """The engine steps since the last call, with trtllm-serve's keys."""
    return await _report(request, model, "iterations")


@router.get("/perf_metrics")
async def perf_metrics(request: Request, model: str | None = None) -> Response:
    """The requests that have ended since the last call, with trtllm-serve's keys."""
    return await _report(request, model, "perf_metrics")


@router.post("/requests/{request_id}/cancel")
async def cancel(request_id: str, request: Request) -> Response:
    """Cancel the request that has this `id` in `/status`."""
    for answer in await _ask_each(await registry_of(request).loaded(), {"cancel": request_id}):
        if json.loads(answer)["cancelled"]:
            return Response(answer, media_type="application/json")
    raise ApiError(404, f"no live request has the id {short_repr(request_id)}; /status lists them")


@router.get("/prometheus/metrics")
async def prometheus_metrics(request: Request) -> Response:
    """The contents of Triton's metrics port."""
    if (text := await registry_of(request).first.metrics()) is None:
        raise ApiError(404, "this gateway does not know Triton's metrics port; start it with --triton-metrics-url")
    return Response(text, media_type="text/plain; version=0.0.4")


async def _concerns_several(request: Request, model: str | None) -> bool:
    registry = registry_of(request)
    await registry.loaded()
    return not model and registry.has_several


async def _report(request: Request, model: str | None, name: str) -> Response:
    """The model writes its reports. They pass through the gateway unparsed."""
    backend = await backend_for(request, model)
    return Response(await backend.control({"inspect": name}), media_type="application/json")


async def _ask_each(backends: list[Backend], inputs: dict[str, str]) -> list[str]:
    """The answers of the models that give one. If none does, this raises the first error."""
    calls = [asyncio.create_task(backend.control(inputs)) for backend in backends]
    await asyncio.gather(*calls, return_exceptions=True)
    return [call.result() for call in calls if not call.exception()] or [calls[0].result()]
