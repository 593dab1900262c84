"""The `unary` model: the ensemble for /infer and unary gRPC, which Triton refuses to decoupled models."""

import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from steadylm.core.errors import RequestError, Status
from steadylm.core.settings import Settings
from steadylm.serving.model import Model, answering_errors
from steadylm.serving.tensors import Request, Sender, refuse_parameters, send_arrays, stop_generation, to_tensors

_POLL_PERIOD_S = 0.25
_POLLS_PER_S = 250


@dataclass(eq=False)
class _Relayed:
    sender: Sender
    ticket: str
    accepted: bool = False


class TritonPythonModel(Model):
    def load(self, settings: Settings) -> None:
        self._max_live = settings.max_batch_size + settings.max_queued_requests
        self._live: set[_Relayed] = set()
        threading.Thread(target=self._relay_cancels, daemon=True).start()

    def handle(self, request: Request, sender: Sender) -> None:
        refuse_parameters(request, "unary")
        inputs = {tensor.name(): _copy(tensor) for tensor in request.inputs()}
        for name in ("stream", "streaming", "acknowledge"):
            if name in inputs and inputs.pop(name).any():
                raise RequestError(f"{name} must be false, as unary answers once; call ensemble to stream")
        if len(self._live) >= self._max_live:
            raise RequestError(f"{self._max_live} requests are in progress; try again soon", Status.UNAVAILABLE)

        shape = (max(map(len, inputs.values()), default=1), 1)
        if "ticket" not in inputs or not inputs["ticket"].any():
            inputs["ticket"] = np.full(shape, uuid.uuid4().hex.encode(), object)
        # A call to another model holds one of Triton's 32 threads until its first response, so ask for one at once.
        inputs["acknowledge"] = np.full(shape, True)
        call = pb_utils.InferenceRequest(
            model_name="ensemble",
            request_id=request.request_id(),
            inputs=to_tensors(inputs),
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
                for response in call.exec(decoupled=True):  # to the end, or Triton keeps the iterator
                    relayed.accepted = True
                    error = response.error().message() if response.has_error() else error
                    outputs = response.output_tensors() or outputs
            finally:
                self._live.remove(relayed)
            if error:
                raise RequestError.from_labelled(error)
            arrays = {tensor.name(): _copy(tensor) for tensor in outputs}
            if "error_message" in arrays:
                raise RequestError(arrays["error_message"].item().decode(), Status.INTERNAL)
            send_arrays(relayed.sender, arrays)

    def _relay_cancels(self) -> None:
        """Triton 2.51 cannot cancel a call to another model, so we send the stop ourselves."""
        while True:
            time.sleep(_POLL_PERIOD_S)
            self._poll()

    def _poll(self) -> None:
        for relayed in list(self._live):
            if relayed.accepted and relayed in self._live and relayed.sender.is_cancelled():
                stop_generation(relayed.ticket)
            time.sleep(1 / _POLLS_PER_S)


def _copy(tensor: Any) -> NDArray[Any]:
    array: NDArray[Any] = tensor.as_numpy().copy()
    return array
