"""The `unary` model: the ensemble for /infer and unary gRPC, which Triton refuses to decoupled models."""

import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from steadylm.core.errors import RequestError
from steadylm.core.settings import Settings
from steadylm.serving.model import Model, answering_errors
from steadylm.serving.tensors import (
    Request,
    Sender,
    refuse_parameters,
    send_arrays,
    stop_generation,
    to_tensors,
    trace_context,
)

_POLL_PERIOD_S = 0.25
_POLLS_PER_S = 250
_KEEP_SPENT_S = 10


@dataclass(eq=False)
class _Relayed:
    sender: Sender
    ticket: str
    accepted: bool = False


class TritonPythonModel(Model):
    def load(self, settings: Settings) -> None:
        self._max_live = settings.max_batch_size + settings.max_queued_requests
        self._live: set[_Relayed] = set()
        # Triton 2.51 drops its own reference to a finished iterator on a thread without the GIL. Were that the last
        # one, the responses' arrays would be freed there and corrupt the heap, so ours outlasts it.
        self._spent: deque[tuple[float, object]] = deque()
        threading.Thread(target=self._tend, daemon=True).start()

    def handle(self, request: Request, sender: Sender) -> None:
        refuse_parameters(request, "unary")
        inputs = {tensor.name(): _copy(tensor) for tensor in request.inputs()}
        for name in ("stream", "streaming", "acknowledge"):
            if name in inputs and inputs.pop(name).any():
                raise RequestError(f"{name} must be false, as unary answers once; call ensemble to stream")
        if len(self._live) >= self._max_live:
            raise RequestError.busy(f"{self._max_live} requests are in progress")

        shape = (max(map(len, inputs.values()), default=1), 1)
        if "ticket" not in inputs or not inputs["ticket"].any():
            inputs["ticket"] = np.full(shape, uuid.uuid4().hex.encode(), object)
        # A call to another model holds one of Triton's 32 threads until its first response, so ask for one at once.
        inputs["acknowledge"] = np.full(shape, True)
        call = pb_utils.InferenceRequest(
            model_name="ensemble",
            request_id=request.request_id(),
            timeout=request.timeout(),
            inputs=to_tensors(inputs),
            parameters=trace_context(request),
            requested_output_names=list({*request.requested_output_names(), "error_message"}),
        )
        relayed = _Relayed(sender, inputs["ticket"][0, 0].decode(errors="replace"))
        self._live.add(relayed)
        threading.Thread(target=self._answer, args=(relayed, call), daemon=True).start()

    def _answer(self, relayed: _Relayed, call: Request) -> None:
        with answering_errors(relayed.sender):
            outputs: list[Any] = []
            error = ""
            try:
                responses = call.exec(decoupled=True)
                for response in responses:  # to the end, or Triton keeps the iterator
                    relayed.accepted = True
                    error = response.error().message() if response.has_error() else error
                    outputs = response.output_tensors() or outputs
                self._spent.append((time.monotonic(), responses))
            finally:
                self._live.remove(relayed)
            if error:
                raise RequestError.from_labelled(error)
            arrays = {tensor.name(): _copy(tensor) for tensor in outputs}
            if "error_message" in arrays:
                raise RequestError.from_labelled(arrays["error_message"].item().decode())
            send_arrays(relayed.sender, arrays)

    def _tend(self) -> None:
        while True:
            time.sleep(_POLL_PERIOD_S)
            self._relay_cancels()
            while self._spent and time.monotonic() - self._spent[0][0] > _KEEP_SPENT_S:
                self._spent.popleft()

    def _relay_cancels(self) -> None:
        """Triton 2.51 cannot cancel a call to another model, so we send the stop ourselves."""
        for relayed in list(self._live):
            if relayed.accepted and relayed in self._live and relayed.sender.is_cancelled():
                stop_generation(relayed.ticket)
            time.sleep(1 / _POLLS_PER_S)


def _copy(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = tensor.as_numpy().copy()
    return array
