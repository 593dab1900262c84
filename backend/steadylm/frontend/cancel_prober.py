"""Finds out which of Triton's own clients have cancelled. Triton does not announce a cancel, so it has to be asked.

Asking about an ensemble request takes a reply, which costs a millisecond of CPU. So all requests share a budget of
probes. Clients tend to leave together, so each cancel that is found pays for more probes.
"""

from collections import OrderedDict
from collections.abc import Iterator

from steadylm.frontend.request_state import RequestState

_PROBES_PER_S = 200
_PROBE_AFTER_S = 0.5  # longer than the gaps of a busy stream, whose responses detect a cancel anyway
_MAX_CHECK_GAP_S = 1
_MAX_TICK_S = 0.25
_PROBES_PER_CANCEL, _MAX_EARNED_PROBES = 4, 512


class CancelProber:
    def __init__(self) -> None:
        self._requests: OrderedDict[RequestState, None] = OrderedDict()  # least recently probed first
        self._earned_probes = 0

    def add(self, request: RequestState) -> None:
        if request.caller.needs_probes:
            self._mark_probed(request, request.arrived_at_s)

    def remove(self, request: RequestState) -> None:
        if request.caller.needs_probes:
            del self._requests[request]
            if request.aborted:
                self._earned_probes = min(self._earned_probes + _PROBES_PER_CANCEL, _MAX_EARNED_PROBES)

    def on_reply(self, request: RequestState, now_s: float) -> None:
        if request.caller.probed_by_replies:
            self._mark_probed(request, now_s)

    def is_check_due(self, request: RequestState, now_s: float) -> bool:
        """Whether a streamed reply should have `detokenizer` check for a cancel, which costs a fifth of a response."""
        if now_s < request.next_cancel_check_s:
            return False
        request.next_cancel_check_s = now_s + min(len(self._requests) / _PROBES_PER_S, _MAX_CHECK_GAP_S)
        return True

    def find_cancelled(self, now_s: float, elapsed_s: float) -> Iterator[RequestState]:
        """Probes the requests that have been quiet for longest. An ensemble's cancel comes back later, as a stop."""
        num_probes = int(min(elapsed_s, _MAX_TICK_S) * _PROBES_PER_S)
        while request := next(iter(self._requests), None):
            if now_s - request.probed_at_s < _PROBE_AFTER_S:
                return
            if num_probes:
                num_probes -= 1
            elif self._earned_probes and not request.caller.pacer.is_congested(now_s):
                self._earned_probes -= 1
            else:
                return
            self._mark_probed(request, now_s)
            if not request.caller.probe(request.reply()):
                yield request

    def _mark_probed(self, request: RequestState, now_s: float) -> None:
        request.probed_at_s = now_s
        self._requests[request] = None
        self._requests.move_to_end(request)
