"""The thread that joins the engine to the live requests, and the lock under which anything happens to them."""

import threading
import time
import traceback

import triton_python_backend_utils as pb_utils

from steadylm.core.errors import EngineFault, RequestError, Status
from steadylm.core.results import Admitted, StepReport, StepStats
from steadylm.core.settings import Settings
from steadylm.engine.protocol import Message, Ready
from steadylm.engine.supervisor import Supervisor
from steadylm.serving.backlog import Backlog
from steadylm.serving.call import Call
from steadylm.serving.calls import Calls
from steadylm.serving.health import Health
from steadylm.serving.link import Drained, Failed, LauncherLink
from steadylm.serving.metrics import Metrics
from steadylm.serving.observation.observer import Observer

_TICK_S = 0.05
_HELD_UP_TICK_S = 0.01


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        engine: Supervisor,
        ready: Ready,
        metrics: Metrics,
        observer: Observer,
        link: LauncherLink,
        backlog: Backlog,
    ) -> None:
        self._engine, self._capacity, self._metrics, self._link = engine, ready.capacity, metrics, link
        self._observer = observer
        self._calls = Calls(settings, ready.capacity, observer, engine.send, backlog.is_full)
        self.live = self._calls.live
        self._health = Health(settings, time.monotonic())
        self._lock = threading.Lock()
        self._refusal = ""
        self._drain_deadline_s: float | None = None
        self._closing = False
        self._take([ready], time.monotonic())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def is_ready(self) -> bool:
        """Without the lock, so that there is an answer when its holder is stuck."""
        return not self._refusal and self._health.is_progressing(time.monotonic())

    def trouble(self) -> str:
        return "" if self.is_ready() else self._refusal or "the engine is making no progress"

    def accept(self, call: Call) -> None:
        with self._lock:
            if self._refusal:
                raise RequestError(self._refusal, Status.UNAVAILABLE)
            self._calls.accept(call)

    def stop(self, ticket: str, client_id: str, asked_at_s: float) -> None:
        with self._lock:
            self._calls.stop(time.monotonic(), ticket, client_id, asked_at_s)

    def cancel(self, call_id: str) -> bool:
        with self._lock:
            return self._calls.cancel(time.monotonic(), call_id)

    def drain(self, timeout_s: float) -> None:
        with self._lock:
            self._refusal = "the server is shutting down"
            self._drain_deadline_s = time.monotonic() + timeout_s

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._engine.close()
        self._observer.close()

    def _run(self) -> None:
        try:
            while not self._closing:
                try:
                    self._turn()
                except EngineFault as fault:
                    self._replace_engine(fault)
        except EngineFault as fault:
            self._give_up(str(fault))
        except Exception as error:
            pb_utils.Logger.log_error(traceback.format_exc())
            self._give_up(f"The llm model failed with {error!r}.")

    def _turn(self) -> None:
        messages = self._engine.receive(_HELD_UP_TICK_S if self._calls.is_held_up else _TICK_S)
        with self._lock:
            now_s = time.monotonic()
            self._take(messages, now_s)
            self._calls.tick(now_s)
            if not self._calls and not self._engine.owes_report:
                self._health.idled(now_s)
            if self._drain_deadline_s is not None and (not self._calls or now_s >= self._drain_deadline_s):
                self._drain_deadline_s = None
                self._calls.end_all(now_s)
                self._link.send(Drained())
            self._metrics.beat(self.is_ready(), now_s)
            self._observer.tick(now_s, self.live)
            self._link.beat()
            self._health.check(now_s)

    def _take(self, messages: list[Message], now_s: float) -> None:
        stats = None
        for message in messages:
            match message:
                case Admitted():
                    self._calls.take_admissions(message)
                case StepReport():
                    stats = message.stats
                    self._calls.take_report(message, time.monotonic())
                    self._observer.stepped(message, self.live)
                    if stats.scheduled:
                        self._health.worked(now_s)
                case Ready():
                    self._health.engine_ready(now_s)
                    self._observer.engine_ready(now_s)
                    self._calls.engine_ready()
                    stats = StepStats()
        if stats is not None:
            self._metrics.step(stats, now_s)

    def _replace_engine(self, fault: EngineFault) -> None:
        self._observer.engine_lost(time.monotonic(), str(fault), self.live())  # it writes a file, so without the lock
        with self._lock:
            now_s = time.monotonic()
            convicted = self._calls.engine_lost(now_s)
            self._metrics.step(StepStats(), now_s)
            if not self._health.may_restart(now_s, convicted):
                raise EngineFault(f"The engine keeps failing, and max_engine_restarts is used up. {fault}")
            verdict = " One request kept causing this, and has been failed." if convicted else ""
            pb_utils.Logger.log_warn(f"{fault}{verdict} Starting another, for {len(self._calls)} live requests.")
            self._metrics.restarted()
            self._engine.restart(self._capacity)

    def _give_up(self, cause: str) -> None:
        with self._lock:
            self._refusal = f"the server is down: {cause}"
            pb_utils.Logger.log_error(cause)
            try:
                self._engine.close()
                self._metrics.beat(False, time.monotonic())
                self._calls.end_all(time.monotonic(), RequestError(self._refusal, Status.INTERNAL))
            finally:
                self._link.send(Failed(cause))
