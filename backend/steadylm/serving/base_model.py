"""The base class of the Python models, and the wrapper through which they read and answer a Triton request."""

import contextlib
import gc
import json
import math
import os
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from steadylm.checkpoint.pins import PINS_VARIABLE, hold_pins_with_siblings
from steadylm.config.settings import Settings
from steadylm.config.sources import environment_source
from steadylm.protocol.errors import JSON_ERRORS_PARAMETER, ErrorCode, RefusalReason, RequestError
from steadylm.protocol.fields import InputRow
from steadylm.protocol.request import (
    MAX_TENSOR_ITEMS,
    MAX_TRACE_HEADER_BYTES,
    MAX_USER_BYTES,
    TRACE_HEADERS,
    USER_PARAMETER,
)
from steadylm.protocol.session import encode
from steadylm.serving.launcher_link import Configure, Failed, LauncherLink, Notice, Unloading
from steadylm.serving.model_config import BATCH, ModelSignature
from steadylm.serving.model_group import find_groups, group_of
from steadylm.serving.model_settings import divide_machine, for_group, resolve_groups
from steadylm.serving.sideband import SidebandSender, sideband_address
from steadylm.serving.triton_workarounds import GuardedSender, check_numpy_compatible
from steadylm.system.errors import SetupError, did_you_mean, short_repr
from steadylm.system.process import kill_after_parent
from steadylm.system.worker import BackgroundJob, BackgroundWorker

InferenceRequest = Any
"""Triton supplies this class at run time, without type hints."""

_ORPHAN_GRACE_S = 3
"""If Triton dies, its code in this process removes the shared memory and exits. But it sometimes hangs instead.

For example, a metric update waits for Triton with the GIL held.
"""
_GC_THRESHOLD = 10_000
"""Allocations between collections. At the default of 700, a large step's outputs would survive into the oldest
generation, and cause full collections."""
_FINAL: int = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# TensorRT-LLM's example client sends "Streaming" with a stop, and TensorRT-LLM's own server ignores it too.
_KNOWN_PARAMETERS = (
    "binary_data_output",
    "id",
    "timeout",
    "Streaming",
    JSON_ERRORS_PARAMETER,
    USER_PARAMETER,
    *TRACE_HEADERS,
)


class ErrorSender(ABC):
    """Where the error goes if one request is refused."""

    @abstractmethod
    def refuse(self, error: RequestError) -> None: ...

    @contextlib.contextmanager
    def sending_errors(self) -> Iterator[None]:
        """Turn any exception into this request's error response, so that it affects no other request."""
        try:
            yield
        except Exception as error:
            self.refuse(to_request_error(error))

    def run_in_background(
        self, worker: BackgroundWorker, job: BackgroundJob, queued_things: str, size_bytes: int = 0
    ) -> None:
        """The request is refused as overloaded if the worker's queue is full, or if it waits there too long."""

        def run() -> None:
            with self.sending_errors():
                job()

        def refuse() -> None:
            self.refuse(RequestError.overloaded(f"too many {queued_things} are waiting"))

        if not worker.try_submit(run, refuse, size_bytes):
            refuse()


def to_request_error(error: Exception) -> RequestError:
    """Any other exception is a bug. It is logged, and its message stays out of the response."""
    if isinstance(error, RequestError):
        return error
    pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
    return RequestError(f"steadylm failed on this request with {type(error).__name__}", ErrorCode.INTERNAL)


class Responder(ErrorSender):
    """Sends the responses to one request. Unlike the request, it may be used after `execute` has returned."""

    def __init__(self, request: InferenceRequest, count_refusal: Callable[[RefusalReason], None]) -> None:
        self._sender = GuardedSender(request.get_response_sender(), _FINAL)
        self._count_refusal = count_refusal
        self.is_gateway = False
        """A gateway marks its requests with `JSON_ERRORS_PARAMETER`. It gets its errors as JSON, and counts its own
        refusals."""

    def send(self, arrays: Mapping[str, NDArray[Any]], final: bool = True) -> None:
        self._sender.send(pb_utils.InferenceResponse(to_tensors(arrays)), final)

    def close(self) -> None:
        """Complete the request without a response."""
        self._sender.send(None, final=True)

    def refuse(self, error: RequestError) -> None:
        if not self.is_gateway:
            self._count_refusal(RefusalReason.of(error.code))
        self.send_error(error)

    def send_error(self, error: RequestError) -> None:
        """For an error that is not this model's refusal: a later failure, or another model's error."""
        status = getattr(pb_utils.TritonError, error.code.status.triton_code)
        triton_error = pb_utils.TritonError(error.to_wire(as_json=self.is_gateway), status)
        self._sender.send(pb_utils.InferenceResponse(error=triton_error), final=True)

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()


class Model(ABC):
    """Triton calls `initialize` and `execute`. A subclass implements `load` and `handle`."""

    def initialize(self, args: dict[str, str]) -> None:
        self.name, self.version = args["model_name"], args["model_version"]
        self.repository = Path(args["model_repository"]).parent
        self.link = LauncherLink(self.name)
        self._orphan_killer = kill_after_parent(_ORPHAN_GRACE_S)
        _configure_transformers()
        if PINS_VARIABLE not in os.environ:
            hold_pins_with_siblings()
        try:
            check_numpy_compatible()
            configuration = self.link.receive_configuration() or self._read_configuration()
            self.group = configuration.group
            self.load(configuration.settings)
        except SetupError as error:
            self.link.send(Failed(str(error)))
            raise pb_utils.TritonModelException(str(error)) from None
        gc.freeze()  # otherwise each full collection walks all of transformers' objects, and pauses every stream
        gc.set_threshold(_GC_THRESHOLD)

    def execute(self, requests: list[InferenceRequest]) -> None:
        for request in requests:
            responder = Responder(request, self.count_refusal)
            with responder.sending_errors():
                responder.is_gateway = JSON_ERRORS_PARAMETER in _parameters(request)
                self.handle(request, responder)

    def finalize(self) -> None:
        """Triton calls this when it unloads the model. A subclass that overrides it must call it first."""
        self.link.send(Unloading())

    def announce(self, text: str) -> None:
        """Write a line to Triton's log and to the output of `steadylm serve`."""
        pb_utils.Logger.log_info(text)
        self.link.send(Notice(text))

    def _read_configuration(self) -> Configure:
        """Does what `steadylm serve` would have done, under a plain tritonserver."""
        groups = find_groups(self.repository)
        group = group_of(self.repository, self.name, groups)
        groups = groups if group in groups else [group]
        resolved = resolve_groups(self.repository, groups, [environment_source(os.environ)], has_gateway=False)
        if self.name == group.host:
            for notice in resolved[group].notices:
                pb_utils.Logger.log_warn(notice)
        settings = divide_machine({each: for_group(resolved[each].settings, each) for each in groups})
        return Configure(group, settings[group])

    @abstractmethod
    def load(self, settings: Settings) -> None: ...

    @abstractmethod
    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        """Answer through the responder, now or later. Raise only before the first response."""

    @abstractmethod
    def count_refusal(self, reason: RefusalReason) -> None: ...


class AuxiliaryModel(Model):
    """Any model but `llm`. It reports to `llm` over the sideband, and sends its heartbeats from a thread."""

    def initialize(self, args: dict[str, str]) -> None:
        super().initialize(args)
        self.sideband = SidebandSender(self.name, sideband_address(self.repository, self.group.host))
        self.link.beat_in_background()

    def count_refusal(self, reason: RefusalReason) -> None:
        self.sideband.count_refusal(reason)


def read_rows(request: InferenceRequest) -> list[InputRow]:
    """Copy the inputs out of shared memory, which Triton reclaims when `execute` returns."""
    columns = {}
    for tensor in request.inputs():
        name, shape = tensor.name(), tensor.shape()
        if math.prod(max(size, 1) for size in shape) > MAX_TENSOR_ITEMS:  # an empty row still becomes a list
            raise RequestError.invalid(name, f"has the shape {shape}; the limit is {MAX_TENSOR_ITEMS} items")
        columns[name] = (tensor.as_numpy() if all(shape) else np.empty(shape)).tolist()
    return columns_to_rows(columns)


def columns_to_rows(columns: Mapping[str, list[Any]]) -> list[InputRow]:
    first, *others = columns or [""]
    for name in others:  # Triton checks this only for a model whose batch axis it knows
        if (count := len(columns[name])) != len(columns[first]):
            raise RequestError.invalid(name, f"has {count} batch rows, but {first} has {len(columns[first])}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [{}]


def check_parameters(request: InferenceRequest, signature: ModelSignature) -> None:
    """Refuse unknown request parameters. Triton's /generate turns any misspelled input into one, with no error."""
    for name in _parameters(request):
        if name.startswith("triton_") or name in _KNOWN_PARAMETERS:
            continue
        inputs = [spec.name for spec in signature.inputs]
        if name in inputs:
            raise RequestError.invalid(
                name,
                "is an input tensor, and cannot be sent as a request parameter;"
                " if this model's config.pbtxt lacks it, `steadylm upgrade` adds it",
            )
        raise RequestError(f"{short_repr(name)} is not an input of this model{did_you_mean(name, inputs)}")


def trace_context(request: InferenceRequest) -> dict[str, str]:
    """The W3C trace headers, which Triton passes to every ensemble step as request parameters."""
    parameters = _parameters(request)
    return {name: str(parameters[name])[:MAX_TRACE_HEADER_BYTES] for name in TRACE_HEADERS if name in parameters}


def user_of(request: InferenceRequest) -> str:
    user = str(_parameters(request).get(USER_PARAMETER, ""))
    if (size := len(user.encode())) > MAX_USER_BYTES:
        raise RequestError.invalid(USER_PARAMETER, f"has {size} bytes; the limit is {MAX_USER_BYTES}")
    return user


def read_batch(rows: Sequence[InputRow]) -> bytes | None:
    """A gateway's message, if the request is one."""
    return rows[0][BATCH.name][0] if BATCH.name in rows[0] else None


def batch_output(message: object) -> dict[str, NDArray[Any]]:
    return {BATCH.name: np.array([[encode(message)]], dtype=object)}


def to_tensors(arrays: Mapping[str, NDArray[Any]]) -> list[Any]:
    return [pb_utils.Tensor(name, array) for name, array in arrays.items()]


def _parameters(request: InferenceRequest) -> dict[str, Any]:
    try:
        parameters = json.loads(request.parameters() or "{}")
    except UnicodeDecodeError:
        raise RequestError("a request parameter or a trace header is not UTF-8") from None
    # Triton keeps the case in which a client wrote a header's name.
    return {name.lower() if name.lower() in TRACE_HEADERS else name: value for name, value in parameters.items()}


def _configure_transformers() -> None:
    # transformers imports torch if it can, even for a tokenizer. That costs each model 240 MB and three seconds.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
