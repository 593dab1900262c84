"""Requests over gRPC, on tritonclient's stubs. Its client class hides the status of a unary call in a string."""

from collections.abc import AsyncGenerator
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from steadylm_client._errors import ClientError, Status, from_server, unreachable
from steadylm_client._request import Request
from steadylm_client._results import Response

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default, a server that is back is ignored for up to two minutes
    ("grpc.enable_http_proxy", 0),  # as over HTTP
)
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: Status.INVALID_ARG,
    grpc.StatusCode.NOT_FOUND: Status.NOT_FOUND,
    grpc.StatusCode.UNAVAILABLE: Status.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Status.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED: Status.CANCELLED,
}


class GrpcTransport:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channel: Any = None
        self._stub: Any = None

    async def send(self, request: Request) -> AsyncGenerator[Response, None]:
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)
            self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        if request.decoupled:
            # Without the triton_grpc_error header, under which an error can crash Triton 2.51.
            call = self._stub.ModelStreamInfer(iter([_encode(request)]))
        else:
            call = self._stub.ModelInfer(_encode(request))
        try:
            if not request.decoupled:
                yield _decode(await call)
                return
            while (message := await call.read()) is not grpc.aio.EOF:
                if message.error_message:
                    await call.read()  # the end, so that no cancel races with it
                    raise from_server(Status.INTERNAL, message.error_message)
                yield _decode(message.infer_response)
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from error
        finally:
            call.cancel()

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    def _translate(self, error: Any) -> ClientError:
        status, details = _STATUSES.get(error.code(), Status.INTERNAL), error.details() or error.code().name
        # Triton also says UNAVAILABLE, when its queue is full, but then the connection is still up.
        if status is Status.UNAVAILABLE and self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            return unreachable(f"grpc://{self._address}", details.rpartition(": ")[2])
        return from_server(status, details)


def _encode(request: Request) -> Any:
    message = service_pb2.ModelInferRequest(model_name=request.model)
    for tensor in request.tensors:
        if tensor.datatype == "BYTES":
            strings = [value.encode() if isinstance(value, str) else value for value in tensor.values]
            content = serialize_byte_tensor(np.array(strings, object)).item()
        else:
            content = np.array(tensor.values, triton_to_np_dtype(tensor.datatype)).tobytes()
        message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_input_contents.append(content)
    return message


def _decode(message: Any) -> Response:
    result, response = InferResult(message), {}
    for output in message.outputs:
        values = result.as_numpy(output.name).ravel().tolist()
        response[output.name] = [value.decode() for value in values] if output.datatype == "BYTES" else values
    return response
