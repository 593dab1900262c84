"""The routes that change a model's adapters or weights. `llm` checks each command, as Triton's clients can send it too.

The adapters' routes have vLLM's paths, fields and answers.
"""

import contextlib
import json
from typing import Annotated

from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field

from steadylm.gateway.backend import Backend
from steadylm.gateway.errors import ApiError
from steadylm.gateway.handler import backend_for, create_router, registry_of
from steadylm.gateway.request_body import JsonObject, RequestBody, unsupported
from steadylm.protocol.updates import (
    DEFAULT_TIMEOUT_S,
    MAX_PATH_LENGTH,
    MAX_TIMEOUT_S,
    LoadAdapter,
    UnloadAdapter,
    Update,
    UpdateWeights,
    encode_update,
)
from steadylm.system.errors import short_repr

router = create_router("OpenAI")

_Text = Annotated[str, Field(min_length=1, max_length=MAX_PATH_LENGTH)]


class UpdateRequest(RequestBody):
    model: str | None = Field(None, description="The base model. It is needed only if several generate text.")


class LoadAdapterRequest(UpdateRequest):
    lora_name: _Text
    lora_path: _Text = Field(description="A folder within `lora_update_dir`, on the server's machine.")
    load_inplace: bool = Field(False, description="Replace an adapter that has this name.")
    is_3d_lora_weight: Annotated[bool, unsupported("an adapter of routed experts")] = False


class UnloadAdapterRequest(UpdateRequest):
    lora_name: _Text
    lora_int_id: int | None = Field(None, description="Has no effect, as the name says which adapter is meant.")


class UpdateWeightsRequest(UpdateRequest):
    model_path: _Text = Field(description="A folder within `weights_update_dir`, on the server's machine.")
    weights_version: _Text | None = Field(None, description="A name for the weights. Default: 1, 2, and so on.")
    timeout_s: float = Field(
        DEFAULT_TIMEOUT_S, ge=0, le=MAX_TIMEOUT_S, description="How long to wait for the requests on the old weights."
    )


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: LoadAdapterRequest, request: Request) -> Response:
    """Serve a LoRA adapter under a name."""
    backend, registry = await _base_model(request, body.model), registry_of(request)
    await registry.refresh()
    if any(other is not backend for other in registry.named(body.lora_name)):
        raise ApiError.invalid("lora_name", f"{short_repr(body.lora_name)} names another model, or one of its adapters")
    await _apply(backend, LoadAdapter(body.lora_name, body.lora_path, body.load_inplace))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: UnloadAdapterRequest, request: Request) -> Response:
    """Stop serving a LoRA adapter. Its running requests finish."""
    backend = await _base_model(request, body.model, body.lora_name)
    if not (await _apply(backend, UnloadAdapter(body.lora_name)))["unloaded"]:
        problem = f"{short_repr(body.lora_name)} is not a loaded adapter; /v1/models lists them"
        raise ApiError(404, f"lora_name {problem}", "lora_name", "model_not_found")
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@router.post("/v1/update_weights")
async def update_weights(body: UpdateWeightsRequest, request: Request) -> Response:
    """Replace the model's weights. The answer comes once new requests get them."""
    backend = await _base_model(request, body.model)
    return JSONResponse(await _apply(backend, UpdateWeights(body.model_path, body.weights_version, body.timeout_s)))


async def _base_model(request: Request, model: str | None, lora_name: str | None = None) -> Backend:
    """Routing also accepts an adapter's name, or any name for a lone model. An update must not go by those."""
    backend = await backend_for(request, model or lora_name, "generate")
    if model and model != (await backend.server_info()).model_name:
        problem = f"{short_repr(model)} is not a base model that is served here; /v1/models lists the models"
        raise ApiError(404, f"model {problem}", "model", "model_not_found")
    return backend


async def _apply(backend: Backend, update: Update) -> JsonObject:
    result: JsonObject = json.loads(await backend.control({"update": encode_update(update)}, timeout_s=None))
    with contextlib.suppress(ApiError):  # the update has been made, whatever has happened since
        await backend.refresh()
    return result
