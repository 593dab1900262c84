"""The route that checks a receipt. Its docstring is its description in /openapi.json."""

import uuid
from typing import Any

from fastapi import Request, Response
from pydantic import Field, model_validator

from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation_routes import VERIFY_ROUTE
from steadylm.gateway.handler import backend_for, create_router, request_origin
from steadylm.gateway.json_io import json_response
from steadylm.gateway.receipts.format import Receipt
from steadylm.gateway.receipts.verifier import ReceiptVerifier
from steadylm.gateway.request_body import RequestBody, adapter_named, not_served, tensor_priority

router = create_router("OpenAI")


class VerifyRequest(RequestBody):
    receipt: Receipt
    user: str | None = Field(None, description="Who gets a fair share, unless the server has several API keys.")
    priority: float | None = Field(None, ge=0, le=1, description="1 is served first. The default is 0.5.")
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unwrapped(cls, given: Any) -> Any:
        if isinstance(given, dict) and (given.get("object") or given.get("type")):
            advice = 'must be sent as {"receipt": ...}, neither bare nor in its response; `steadylm verify` takes those'
            raise ApiError.invalid("receipt", advice)
        return given


@router.post(VERIFY_ROUTE)
async def verify(body: VerifyRequest, request: Request) -> Response:
    """Checks a receipt against `model`, by default the model and adapter that it names. Read `verified` in the answer:
    a receipt that differs gets 200 too.
    """
    receipt = body.receipt
    backend = await backend_for(request, body.model or receipt.model, "generate")
    server_info = await backend.server_info()
    adapter = adapter_named(body.model, server_info) or receipt.inputs.adapter
    if adapter and adapter not in server_info.adapters:
        server_info = await backend.refresh()  # it may have been loaded a moment ago
        if adapter not in server_info.adapters:
            raise not_served("receipt.inputs.adapter", adapter, server_info)
    overrides = {"adapter": adapter, "priority": tensor_priority(body.priority), "cache_salt": body.cache_salt}
    origin = request_origin(request, f"verify-{uuid.uuid4().hex}", body.user)
    verdict = await ReceiptVerifier(receipt, backend, server_info, overrides).verify(origin)
    return await json_response(verdict.model_dump(exclude_none=True))
