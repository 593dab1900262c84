"""The thread that joins the engine to the live requests, and the lock under which anything happens to them."""

import threading
import time
import traceback
from collections import deque

import triton_python_backend_utils as pb_utils

from steadylm.core.errors import EngineFault, RequestError, Status
from steadylm.core.results import StepReport, StepStats
from steadylm.core.settings import Settings
from steadylm.engine.protocol import Message, Ready
from steadylm.engine.supervisor import Supervisor
from steadylm.serving.call import Call
from steadylm.serving.calls import Calls
from steadylm.serving.link import Drained, Failed, LauncherLink
from steadylm.serving.metrics import Metrics

_TICK_S = 0.05
_MAX_RESTARTS, _RESTART_WINDOW_S = 5, 300


class Dispatcher:
    def __init__(
        self, settings: Settings, engine: Supervisor, ready: Ready, metrics: Metrics, link: LauncherLink
    ) -> None:
        self._engine, self._metrics, self._link = engine, metrics, link
        self._calls = Calls(settings, ready.capacity, metrics, engine.send)
        self._lock = threading.Lock()
        self._refusal = ""
        self._drain_deadline_s: float | None = None
        self._restarts_at_s: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._closing = False
        self._take([ready])
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def accept(self, call: Call) -> None:
        with self._lock:
            if self._refusal:
                raise RequestError(self._refusal, Status.UNAVAILABLE)
            self._calls.accept(call)

    def stop(self, ticket: str, client_id: str) -> None:
        with self._lock:
            self._calls.stop(time.monotonic(), ticket, client_id)

    def drain(self, timeout_s: float) -> None:
        with self._lock:
            self._refusal = "the server is shutting down"
            self._drain_deadline_s = time.monotonic() + timeout_s

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._engine.close()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._turn()
        except Exception as error:
            pb_utils.Logger.log_error(traceback.format_exc())
            self._give_up(str(error) if isinstance(error, EngineFault) else f"The llm model failed with {error!r}.")

    def _turn(self) -> None:
        try:
            messages = self._engine.receive(_TICK_S)
        except EngineFault as fault:
            with self._lock:
                self._restart(fault)
            return
        with self._lock:
            self._take(messages)
            now_s = time.monotonic()
            self._calls.probe(now_s)
            if self._drain_deadline_s is not None and (not self._calls or now_s >= self._drain_deadline_s):
                self._drain_deadline_s = None
                self._calls.end_all(now_s)
                self._link.send(Drained())

    def _take(self, messages: list[Message]) -> None:
        stats = None
        for message in messages:
            if isinstance(message, StepReport):
                self._calls.take_report(message, time.monotonic())
                stats = message.stats
            elif isinstance(message, Ready):
                self._engine.mark_ready(message)
                self._calls.resubmit()
                stats = StepStats()
        if stats is not None:
            self._metrics.step(stats, time.monotonic())

    def _restart(self, fault: EngineFault) -> None:
        now_s = time.monotonic()
        if len(self._restarts_at_s) == _MAX_RESTARTS and now_s - self._restarts_at_s[0] < _RESTART_WINDOW_S:
            raise EngineFault(f"The engine has failed {_MAX_RESTARTS + 1} times in {_RESTART_WINDOW_S} s. {fault}")
        pb_utils.Logger.log_warn(f"{fault} Starting another, in which {len(self._calls)} requests will go on.")
        self._restarts_at_s.append(now_s)
        self._metrics.restarted()
        self._engine.restart()

    def _give_up(self, cause: str) -> None:
        with self._lock:
            self._refusal = f"the server is down: {cause}"
            self._engine.close()
            self._link.send(Failed(cause))
            self._calls.end_all(time.monotonic(), self._refusal)
