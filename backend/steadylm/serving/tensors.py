"""Triton's requests and responses, to and from plain values."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from steadylm.core.errors import RequestError, quoted, suggestion
from steadylm.core.fields import Row
from steadylm.core.request import MAX_TENSOR_ITEMS, MAX_TRACE_HEADER_BYTES, TRACE_HEADERS
from steadylm.serving.contract import MODELS

Request = Any
Sender = Any
"""The server supplies these classes at run time, without types."""

FINAL: int = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_TRITON_PARAMETERS = ("binary_data_output", "id", "timeout", *TRACE_HEADERS)
_UNREAD_PARAMETER = "Streaming"
"""TensorRT-LLM's example client sends this with a `stop`, and its server takes no notice either."""


def read_rows(request: Request) -> list[Row]:
    """Copy the inputs out of shared memory, which is not ours once `execute` returns."""
    columns = {}
    for tensor in request.inputs():
        name, shape = tensor.name(), tensor.shape()
        if math.prod(max(size, 1) for size in shape) > MAX_TENSOR_ITEMS:  # empty rows are lists to build too
            raise RequestError(f"{name} has the shape {shape}; the limit is {MAX_TENSOR_ITEMS} items")
        columns[name] = (tensor.as_numpy() if all(shape) else np.empty(shape)).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [{}]


def prompt_bytes(rows: list[Row], most: int) -> int:
    """The size of all inputs together, where a number counts as a byte. Raises RequestError above `most`."""
    sizes = {name: sum(_size(row[name]) for row in rows) for name in rows[0]}
    if (size := sum(sizes.values())) > most:
        name = max(sizes, key=sizes.__getitem__)
        raise RequestError(f"{name} brings this request to {size} bytes; the limit is {most} (max_prompt_bytes)")
    return size


def _size(values: list[Any]) -> int:
    return sum(map(len, values)) if values and isinstance(values[0], bytes | list) else len(values)


def refuse_parameters(request: Request, model: str) -> None:
    refuse_parameters_besides(request, [spec.name for spec in MODELS[model].inputs])


def refuse_parameters_besides(request: Request, inputs: list[str]) -> None:
    """Triton's /generate turns any key that is not an input into a parameter, so typing errors end up here."""
    for name in _parameters(request):
        if name in inputs:
            raise RequestError(
                f"{name} is an input tensor, and cannot be sent as a request parameter;"
                " if this model's config.pbtxt lacks it, `steadylm upgrade` adds it"
            )
        if not name.startswith("triton_") and name not in (*_TRITON_PARAMETERS, _UNREAD_PARAMETER):
            raise RequestError(f"{quoted(name)} is not an input of this model{suggestion(name, inputs)}")


def trace_context(request: Request) -> dict[str, str]:
    """Triton passes these on as parameters, from step to step of an ensemble."""
    parameters = _parameters(request)
    return {name: str(parameters[name])[:MAX_TRACE_HEADER_BYTES] for name in TRACE_HEADERS if name in parameters}


def _parameters(request: Request) -> dict[str, Any]:
    """Triton forwards a header as its sender spelt it."""
    try:
        parameters = json.loads(request.parameters() or "{}")
    except UnicodeDecodeError:
        raise RequestError("a request parameter or a trace header is not UTF-8") from None
    return {name.lower() if name.lower() in TRACE_HEADERS else name: value for name, value in parameters.items()}


def to_tensors(arrays: Mapping[str, NDArray[Any]]) -> list[Any]:
    return [pb_utils.Tensor(name, array) for name, array in arrays.items()]


def send_arrays(sender: Sender, arrays: Mapping[str, NDArray[Any]], final: bool = True) -> None:
    sender.send(pb_utils.InferenceResponse(to_tensors(arrays)), flags=FINAL if final else 0)


def send_error(sender: Sender, error: RequestError) -> None:
    triton_error = pb_utils.TritonError(error.labelled(), getattr(pb_utils.TritonError, error.status))
    sender.send(pb_utils.InferenceResponse(error=triton_error), flags=FINAL)


def stop_generation(ticket: str) -> None:
    """Ask `llm` to end a request. This blocks, so keep it off a model's execute thread."""
    inputs = {"stop": np.array([[True]]), "ticket": np.array([[ticket.encode()]], dtype=object)}
    request = pb_utils.InferenceRequest(model_name="llm", inputs=to_tensors(inputs), requested_output_names=[])
    for _ in request.exec(decoupled=True):
        pass
