"""The gRPC client through which the gateway calls Triton."""

import asyncio
import contextlib
import re
from array import array
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from steadylm.gateway.hosts import sorted_hosts
from steadylm.protocol.errors import JSON_ERRORS_PARAMETER, ErrorCode, RequestError
from steadylm.protocol.fields import input_fields, pad_rows
from steadylm.protocol.request import (
    MAX_TENSOR_ITEMS,
    USER_PARAMETER,
    ControlInputs,
    GenerationOptions,
    PromptInputs,
    ResponseOptions,
    SamplingParams,
)
from steadylm.protocol.session import BATCH_TENSOR, Rows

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
_LENGTH_BYTES = 4  # in a BYTES tensor, each string follows its length
_SCRAPE_TIMEOUT_S = 10
_CLOSED = "the answer was broken off, as the model or the gateway has stopped"


class RequestOrigin(NamedTuple):
    """The client's request id and trace headers, for the request log and for spans."""

    client_id: str = ""
    trace_context: tuple[tuple[str, str], ...] = ()
    user: str = ""
    """The name of the request's API key, or else its `user` field. Users of equal priority get fair shares."""


ANONYMOUS = RequestOrigin()


class TritonClient:
    """Calls the Triton models of one served model, by the names that they have in an unnamed repository.

    It belongs to the event loop that created it. Its methods raise RequestError.
    """

    def __init__(self, address: str, metrics_address: str | None = None, host: str = "llm") -> None:
        self.model_names = {"llm": host} | ({"tokenizer": "tokenizer", "ensemble": "ensemble"} if host == "llm" else {})
        """A named model's host tells the names of its other models, when it describes itself."""
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._metrics_address, self._is_closed = metrics_address, False

    async def stream(
        self, model: str, rows: Sequence[InputValues], outputs: Sequence[str] = (), origin: RequestOrigin = ANONYMOUS
    ) -> AsyncIterator[OutputValues]:
        async for response in self._call(_tensor_request(model, rows, outputs, origin)):
            yield _decode(response)

    async def ask(self, model: str, inputs: InputValues, outputs: Sequence[str] = ()) -> OutputValues:
        responses = [response async for response in self.stream(model, [inputs], outputs)]
        return responses[0] if responses else {}

    async def stream_batches(self, model: str, message: bytes) -> AsyncIterator[bytes]:
        """Send a message of `protocol/session.py`, and yield those that answer it."""
        request = _empty_request(model, [BATCH_TENSOR], ANONYMOUS)
        request.inputs.add(name=BATCH_TENSOR, datatype="BYTES", shape=(1, 1))
        request.raw_input_contents.append(_serialize_strings([message]))
        async for response in self._call(request):
            for content in response.raw_output_contents:
                yield content[_LENGTH_BYTES:]

    async def ask_batch(self, model: str, message: bytes) -> bytes:
        return b"".join([answer async for answer in self.stream_batches(model, message)])

    async def list_hosts(self) -> list[str]:
        """The loaded models that run one of steadylm's engines, with any unnamed one first."""
        if self._is_closed:
            raise RequestError(_CLOSED, ErrorCode.UNAVAILABLE)
        try:
            names = await self._loaded_models()
        except grpc.aio.AioRpcError as failure:
            if "restricted" in (failure.details() or ""):
                return [self.model_names["llm"]]
            raise RequestError(_why_unreachable(failure), ErrorCode.UNAVAILABLE) from None
        inputs = {}
        for name in names:
            with contextlib.suppress(grpc.aio.AioRpcError):  # it has been unloaded, or two namespaces have it
                metadata = await self._stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=name))
                inputs[name] = [tensor.name for tensor in metadata.inputs]
        return sorted_hosts(inputs)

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
        self._is_closed = True
        await self._channel.close()

    async def _loaded_models(self) -> set[str]:
        """The statistics come first, because the launcher restricts the repository's index."""
        try:
            statistics = await self._stub.ModelStatistics(service_pb2.ModelStatisticsRequest())
            return {model.name for model in statistics.model_stats}
        except grpc.aio.AioRpcError as failure:
            if failure.code() is not grpc.StatusCode.INVALID_ARGUMENT:
                raise
        # Under --model-namespacing, Triton 2.51 cannot give the statistics of all models.
        index = await self._stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True))
        return {model.name for model in index.models}

    async def _call(self, request: Any) -> AsyncIterator[Any]:
        """Read this to its end. A gRPC cancel that races with the end of a call can crash Triton 2.51.

        So can an error with the `triton_grpc_error` header, which is why errors carry their code in their text.
        """
        if not (name := self.model_names.get(request.model_name)):
            raise RequestError(f"{self.model_names['llm']} has no {request.model_name} model", ErrorCode.UNAVAILABLE)
        if self._is_closed:
            raise RequestError(_CLOSED, ErrorCode.UNAVAILABLE)
        request.model_name = name
        call, error = self._stub.ModelStreamInfer(iter([request])), ""
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if not (error := error or message.error_message):
                    yield message.infer_response
        except grpc.aio.AioRpcError as failure:
            raise RequestError(_why_unreachable(failure), ErrorCode.UNAVAILABLE) from None
        except asyncio.CancelledError:  # closing the channel raises this in each of its calls
            if self._is_closed and not ((task := asyncio.current_task()) and task.cancelling()):
                raise RequestError(_CLOSED, ErrorCode.UNAVAILABLE) from None
            raise
        if error:
            # Triton's own errors have no code. It quotes an input in this way if config.pbtxt does not declare it.
            is_outdated = any(f"input '{tensor.name}'" in error for tensor in request.inputs)
            code = ErrorCode.OUTDATED_REPOSITORY if is_outdated else ErrorCode.UNAVAILABLE
            if (refusal := RequestError.from_wire(error, code)).code is ErrorCode.OUTDATED_REPOSITORY:
                raise RequestError(f"{refusal}; run `steadylm upgrade` on the model repository", refusal.code)
            raise refusal


def _why_unreachable(failure: grpc.aio.AioRpcError) -> str:
    if re.search("failed to connect.*(Socket closed|reset by peer|HTTP/2)", failure.details() or ""):
        return "Triton cannot be reached, as its port is open but speaks no gRPC; give its gRPC port, 8001 by default"
    return "Triton cannot be reached; it may be starting"


def to_input_rows(rows: Sequence[InputValues]) -> Rows:
    """The rows as a model would read them from tensors: strings as bytes, and floats rounded to float32.

    Rows repeat their shared values, and tensors pad them to the longest. So sizes are checked first, row by row.
    """
    names = [name for name, first in rows[0].items() if first is not None and any(row[name] != [] for row in rows)]
    return [{name: _row_values(name, row[name], len(rows)) for name in names} for row in rows]


def _empty_request(model: str, outputs: Sequence[str], origin: RequestOrigin) -> Any:
    request = service_pb2.ModelInferRequest(
        model_name=model, id=origin.client_id, outputs=[{"name": name} for name in outputs]
    )
    is_control = model == "llm" and BATCH_TENSOR not in outputs
    if not is_control:  # `protocol/errors.py` says why
        request.parameters[JSON_ERRORS_PARAMETER].bool_param = True
    for name, value in origin.trace_context:
        request.parameters[name].string_param = value
    if origin.user:
        request.parameters[USER_PARAMETER].string_param = origin.user
    return request


def _tensor_request(model: str, rows: Sequence[InputValues], outputs: Sequence[str], origin: RequestOrigin) -> Any:
    request, input_rows = _empty_request(model, outputs, origin), to_input_rows(rows)
    for name in input_rows[0]:
        column = [row[name] for row in input_rows]
        if (datatype := INPUT_FIELDS[name].dtype.replace("STRING", "BYTES")) == "BYTES":
            content = _serialize_strings(text for row in column for text in row)
        else:
            content = pad_rows(column, triton_to_np_dtype(datatype), 0).tobytes()
        request.inputs.add(name=name, datatype=datatype, shape=(len(rows), max(map(len, column))))
        request.raw_input_contents.append(content)
    return request


def _serialize_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(len(each).to_bytes(_LENGTH_BYTES, "little") + each for each in strings)


def _row_values(name: str, given: Any, num_rows: int) -> list[Any]:
    """The size check assumes that every row is as long as this one, which padding makes true of the longest."""
    field, values = INPUT_FIELDS[name], given if isinstance(given, list) else [given]
    if field.dtype == "STRING" and not field.files:
        values = [text.encode() for text in values]
    field.check_size(name, values)
    size, unit = (sum(map(len, values)), "bytes") if field.max_items and field.max_bytes else (len(values), "items")
    if num_rows * size > MAX_TENSOR_ITEMS:
        problem = f"comes to {num_rows} rows of {size} {unit}; the limit is {MAX_TENSOR_ITEMS} in all"
        raise RequestError.invalid(name, problem)
    return array("f", values).tolist() if field.dtype == "FP32" else values


def _decode(response: Any) -> OutputValues:
    return {
        output.name: [text.decode() for text in deserialize_bytes_tensor(content)]
        if output.datatype == "BYTES"
        else np.frombuffer(content, triton_to_np_dtype(output.datatype)).tolist()
        for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
    }
