"""Calls to Triton over gRPC."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from steadylm.core.errors import RequestError, Status
from steadylm.serving.contract import MODELS
from steadylm.serving.reply import padded, strings

Inputs = Mapping[str, Any]
"""One batch row: a value or a list for each tensor. None and empty lists are left out."""
Outputs = dict[str, list[Any]]
"""Each tensor, flat."""

_DTYPES = {spec.name: spec.dtype for model in MODELS.values() for spec in model.inputs}
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),  # by default, a server that is back is ignored for up to two minutes
    ("grpc.enable_http_proxy", 0),
)


class Triton:
    """It belongs to the event loop that makes it."""

    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def stream(self, model: str, rows: Sequence[Inputs], outputs: Sequence[str] = ()) -> AsyncIterator[Outputs]:
        """Read it to its end, and do not cancel it: a cancel that meets a call's end can crash Triton 2.51.

        So can an error under the triton_grpc_error header, which is why statuses come from the errors' text.
        """
        call, error = self._stub.ModelStreamInfer(iter([_encode(model, rows, outputs)])), ""
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if not (error := error or message.error_message):
                    yield _decode(message.infer_response)
        except grpc.aio.AioRpcError:
            raise RequestError("Triton cannot be reached; it may be starting", Status.UNAVAILABLE) from None
        if error:
            raise RequestError.from_labelled(error, otherwise=Status.UNAVAILABLE)

    async def ask(self, model: str, inputs: Inputs, outputs: Sequence[str] = ()) -> Outputs:
        """For a request with one response at most."""
        responses = [response async for response in self.stream(model, [inputs], outputs)]
        return responses[0] if responses else {}

    async def close(self) -> None:
        await self._channel.close()


def _encode(model: str, rows: Sequence[Inputs], outputs: Sequence[str]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": name} for name in outputs])
    for name, first in rows[0].items():
        if first is None or first == []:
            continue
        column = [row[name] if isinstance(first, list) else [row[name]] for row in rows]
        if (datatype := _DTYPES[name].replace("STRING", "BYTES")) == "BYTES":
            content = serialize_byte_tensor(strings([text for row in column for text in row])).item()
        else:
            content = padded(column, triton_to_np_dtype(datatype), 0).tobytes()
        request.inputs.add(name=name, datatype=datatype, shape=(len(rows), max(map(len, column))))
        request.raw_input_contents.append(content)
    return request


def _decode(response: Any) -> Outputs:
    return {
        output.name: [text.decode() for text in deserialize_bytes_tensor(content)]
        if output.datatype == "BYTES"
        else np.frombuffer(content, triton_to_np_dtype(output.datatype)).tolist()
        for output, content in zip(response.outputs, response.raw_output_contents, strict=True)
    }
