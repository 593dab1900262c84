"""The `unary` model: the ensemble for /infer and unary gRPC, which Triton does not allow on a decoupled model.

Each request calls the ensemble from its own thread, through Triton's model-to-model API (BLS).
"""

import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import USER_PARAMETER
from steadylm.serving.base_model import (
    AuxiliaryModel,
    InferenceRequest,
    Responder,
    check_parameters,
    to_tensors,
    trace_context,
    user_of,
)
from steadylm.serving.model_config import SIGNATURES
from steadylm.serving.triton_workarounds import IteratorKeeper
from steadylm.system.errors import SetupError

_CANCEL_POLL_PERIOD_S = 0.25
_MAX_CANCEL_POLLS_PER_S = 250  # while they find no cancel


@dataclass(eq=False)
class _LiveRequest:
    responder: Responder
    ticket: str


class TritonPythonModel(AuxiliaryModel):
    def load(self, settings: Settings) -> None:
        if not self.group.ensemble:
            raise SetupError(f"{self.name} has nothing to call, as no ensemble has {self.group.host} as a step.")
        self._max_live = settings.max_live_sequences
        self._live: set[_LiveRequest] = set()
        self._finished_iterators = IteratorKeeper()
        threading.Thread(target=self._poll_for_cancels, daemon=True).start()

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, SIGNATURES["unary"])
        inputs = _copy_tensors(request.inputs())
        for name in ("stream", "streaming", "acknowledge"):
            if name in inputs and inputs.pop(name).any():
                raise RequestError.invalid(name, "must be false, as unary answers once; call ensemble to stream")
        if len(self._live) >= self._max_live:
            raise RequestError.overloaded(f"{self._max_live} requests are in progress")

        shape = (max(map(len, inputs.values()), default=1), 1)
        if "ticket" not in inputs or not inputs["ticket"].any():
            inputs["ticket"] = np.full(shape, uuid.uuid4().hex.encode(), object)
        # A BLS call holds one of Triton's 32 threads until its first response, so ask for one at once.
        inputs["acknowledge"] = np.full(shape, True)
        ensemble_request = pb_utils.InferenceRequest(
            model_name=self.group.ensemble,
            request_id=request.request_id(),
            timeout=request.timeout(),
            inputs=to_tensors(inputs),
            parameters=trace_context(request) | {USER_PARAMETER: user_of(request)},
            requested_output_names=list({*request.requested_output_names(), "error_message"}),
        )
        live = _LiveRequest(responder, inputs["ticket"][0, 0].decode(errors="replace"))
        self._live.add(live)
        threading.Thread(target=self._call_ensemble, args=(live, ensemble_request), daemon=True).start()

    def _call_ensemble(self, live: _LiveRequest, ensemble_request: InferenceRequest) -> None:
        with live.responder.sending_errors():
            outputs: list[Any] = []
            error = ""
            try:
                responses = ensemble_request.exec(decoupled=True)
                for response in responses:  # read to the end, or Triton never frees the iterator
                    error = response.error().message() if response.has_error() else error
                    outputs = response.output_tensors() or outputs
                self._finished_iterators.keep(responses)
            finally:
                self._live.remove(live)
            arrays = _copy_tensors(outputs)
            if error or "error_message" in arrays:
                live.responder.send_error(RequestError.from_wire(error or arrays["error_message"].item().decode()))
            else:
                live.responder.send(arrays)

    def _poll_for_cancels(self) -> None:
        while True:
            time.sleep(_CANCEL_POLL_PERIOD_S)
            self._stop_cancelled()
            self._finished_iterators.release_old()

    def _stop_cancelled(self) -> None:
        for live in list(self._live):
            if live in self._live and live.responder.is_cancelled():
                self.sideband.stop(live.ticket)
            else:
                time.sleep(1 / _MAX_CANCEL_POLLS_PER_S)


def _copy_tensors(tensors: list[Any]) -> dict[str, NDArray[Any]]:
    return {tensor.name(): tensor.as_numpy().copy() for tensor in tensors}
