"""Builds Triton requests for the generated gRPC stubs, which unlike tritonclient read a stream only on demand."""

from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor


def raw_request(model: str, fields: dict[str, Any]) -> Any:
    """Returns a `ModelInferRequest` with one row."""
    request = triton.service_pb2.ModelInferRequest(model_name=model)
    for name, value in fields.items():
        kind = type(value[0] if isinstance(value, list) else value)
        array = np.array(value, {bool: bool, int: np.int32, float: np.float32, str: object}[kind]).reshape(1, -1)
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(serialize_byte_tensor(array).item() if kind is str else array.tobytes())
    return request
