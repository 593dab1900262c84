"""Builds Triton requests for the generated gRPC stubs, which unlike tritonclient read a stream only on demand."""

from typing import Any

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor


def raw_request(model: str, fields: dict[str, Any]) -> Any:
    """Returns a `ModelInferRequest` with one row."""
    request = triton.service_pb2.ModelInferRequest(model_name=model)
    for name, value in fields.items():
        array = _row(value)
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(
            serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        )
    return request


def infer_inputs(fields: dict[str, Any]) -> list[Any]:
    """Returns the same row as inputs for tritonclient."""
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in zip(fields, map(_row, fields.values()), strict=True)
    ]


def _row(value: Any) -> NDArray[Any]:
    kind = type(value[0] if isinstance(value, list) else value)
    return np.array(value, {bool: bool, int: np.int32, float: np.float32, str: object}[kind]).reshape(1, -1)
