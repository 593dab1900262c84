"""The gRPC client through which the gateway calls Triton."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from steadylm.protocol.errors import JSON_ERRORS_PARAMETER, ErrorCode, RequestError
from steadylm.protocol.fields import input_fields, pad_rows
from steadylm.protocol.request import (
    MAX_TENSOR_ITEMS,
    ControlInputs,
    GenerationOptions,
    PromptInputs,
    ResponseOptions,
    SamplingParams,
)

InputValues = Mapping[str, Any]
"""One batch row: a value or a list for each tensor. None and empty lists are left out."""
OutputValues = dict[str, list[Any]]
"""One response: the flattened values of each output tensor."""

INPUT_FIELDS = {
    name: field
    for section in (PromptInputs, SamplingParams, GenerationOptions, ResponseOptions, ControlInputs)
    for name, field in input_fields(section).items()
}
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),  # gRPC's default would ignore a restarted server for up to two minutes
    ("grpc.enable_http_proxy", 0),
)
_FIRST_STOP_RETRY_S, _LAST_STOP_RETRY_S = 0.05, 2
_SCRAPE_TIMEOUT_S = 10


class RequestOrigin(NamedTuple):
    """The client's request id and trace headers, for the request log and for spans."""

    client_id: str = ""
    trace_context: tuple[tuple[str, str], ...] = ()
    user: str = ""
    """The name of the request's API key, or else its `user` field. Users of equal priority get fair shares."""


ANONYMOUS = RequestOrigin()


class Upstream(Protocol):
    """What the gateway calls: one Triton (`TritonClient`), or several replicas (`ReplicaPool`).

    An upstream belongs to the event loop that created it. Its methods raise RequestError.
    """

    async def generate(
        self, rows: Sequence[InputValues], origin: RequestOrigin, on_response: Callable[[OutputValues], None]
    ) -> None:
        """Run a request through the ensemble. Cancelling this coroutine stops the generation."""

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        """Send a request that has at most one response. Do not cancel this coroutine."""

    async def metrics(self) -> str | None:
        """Prometheus text, or None if the metrics port is not known."""

    async def close(self) -> None: ...


class TritonClient:
    """The `Upstream` for one Triton."""

    def __init__(self, address: str, metrics_address: str | None = None) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._metrics_address = metrics_address
        self._stopping: set[asyncio.Task[None]] = set()

    async def generate(
        self, rows: Sequence[InputValues], origin: RequestOrigin, on_response: Callable[[OutputValues], None]
    ) -> None:
        """A separate task reads the responses, so the call is read to its end even if this coroutine is cancelled."""
        ticket, is_wanted = uuid.uuid4().hex, True

        async def read() -> None:
            async for response in self.stream("ensemble", [{**row, "ticket": ticket} for row in rows], origin=origin):
                if response and is_wanted:
                    on_response(response)

        reading = asyncio.create_task(read())
        try:
            await asyncio.wait([reading])
        except asyncio.CancelledError:
            is_wanted = False
            self._stopping.add(stopping := asyncio.create_task(self._stop(ticket, reading)))
            stopping.add_done_callback(self._stopping.discard)
            raise
        reading.result()

    async def stream(
        self, model: str, rows: Sequence[InputValues], outputs: Sequence[str] = (), origin: RequestOrigin = ANONYMOUS
    ) -> AsyncIterator[OutputValues]:
        """Always read this to its end. A gRPC cancel that races with the end of a call can crash Triton 2.51.

        So can an error with the `triton_grpc_error` header, which is why errors carry their code in their text.
        """
        call, error = self._stub.ModelStreamInfer(iter([_encode(model, rows, outputs, origin)])), ""
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if not (error := error or message.error_message):
                    yield _decode(message.infer_response)
        except grpc.aio.AioRpcError as failure:
            raise RequestError(_why_unreachable(failure), ErrorCode.UNAVAILABLE) from None
        if error:
            # Triton's own errors have no code. It quotes an input in this way if config.pbtxt does not declare it.
            is_outdated = any(f"input '{name}'" in error for name in rows[0])
            raise RequestError.from_wire(error, ErrorCode.OUTDATED_REPOSITORY if is_outdated else ErrorCode.UNAVAILABLE)

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        responses = [response async for response in self.stream(model, [inputs], outputs)]
        return responses[0] if responses else {}

    async def metrics(self) -> str | None:
        import aiohttp  # importing it costs 0.2 s and 10 MB

        if not self._metrics_address:
            return None
        try:
            async with aiohttp.request(
                "GET",
                f"http://{self._metrics_address}/metrics",
                timeout=aiohttp.ClientTimeout(_SCRAPE_TIMEOUT_S),
                allow_redirects=False,
                raise_for_status=True,
            ) as answer:
                return (await answer.read()).decode(errors="replace")
        except (aiohttp.ClientError, TimeoutError):
            cause = "Triton's metrics port does not answer; it may be starting"
            raise RequestError(cause, ErrorCode.UNAVAILABLE) from None

    async def close(self) -> None:
        if self._stopping:
            await asyncio.wait(self._stopping, timeout=1)
        await self._channel.close()

    async def _stop(self, ticket: str, reading: asyncio.Task[None]) -> None:
        """The stop is repeated, because one that overtakes its request on the way to `llm` has no effect."""
        retry_s = _FIRST_STOP_RETRY_S
        while not reading.done():
            with contextlib.suppress(RequestError):
                await self.ask("llm", {"stop": True, "ticket": ticket})
            await asyncio.wait([reading], timeout=retry_s)
            retry_s = min(2 * retry_s, _LAST_STOP_RETRY_S)
        with contextlib.suppress(RequestError):
            reading.result()


def _why_unreachable(failure: grpc.aio.AioRpcError) -> str:
    if re.search("failed to connect.*(Socket closed|reset by peer|HTTP/2)", failure.details() or ""):
        return "Triton cannot be reached, as its port is open but speaks no gRPC; give its gRPC port, 8001 by default"
    return "Triton cannot be reached; it may be starting"


def _encode(model: str, rows: Sequence[InputValues], outputs: Sequence[str], origin: RequestOrigin) -> Any:
    """Rows repeat their shared values and are padded to the longest. So sizes are checked first, row by row."""
    request = service_pb2.ModelInferRequest(
        model_name=model, id=origin.client_id, outputs=[{"name": name} for name in outputs]
    )
    if model != "llm":
        request.parameters[JSON_ERRORS_PARAMETER].bool_param = True
    for name, value in origin.trace_context:
        request.parameters[name].string_param = value
    for name, first in rows[0].items():
        if first is None or all(row[name] == [] for row in rows):
            continue
        column = [_row_values(name, row[name], len(rows)) for row in rows]
        if (datatype := INPUT_FIELDS[name].dtype.replace("STRING", "BYTES")) == "BYTES":
            content = b"".join(len(text).to_bytes(4, "little") + text for row in column for text in row)
        else:
            content = pad_rows(column, triton_to_np_dtype(datatype), 0).tobytes()
        request.inputs.add(name=name, datatype=datatype, shape=(len(rows), max(map(len, column))))
        request.raw_input_contents.append(content)
    return request


def _row_values(name: str, given: Any, num_rows: int) -> list[Any]:
    """The size check assumes that every row is as long as this one, which padding makes true of the longest."""
    field, values = INPUT_FIELDS[name], given if isinstance(given, list) else [given]
    if field.dtype == "STRING":
        values = [text.encode() for text in values]
    field.check_size(name, values)
    size, unit = (sum(map(len, values)), "bytes") if field.max_items and field.max_bytes else (len(values), "items")
    if num_rows * size > MAX_TENSOR_ITEMS:
        problem = f"comes to {num_rows} rows of {size} {unit}; the limit is {MAX_TENSOR_ITEMS} in all"
        raise RequestError.invalid(name, problem)
    return values


def _decode(response: Any) -> OutputValues:
    return {
        output.name: [text.decode() for text in deserialize_bytes_tensor(content)]
        if output.datatype == "BYTES"
        else np.frombuffer(content, triton_to_np_dtype(output.datatype)).tolist()
        for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
    }
