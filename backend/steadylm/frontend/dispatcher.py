"""The thread that reads the engines' outputs and restarts failed engines, and the lock around all request state."""

import math
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Protocol

from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineMessage, EngineReady, UpdateChecked
from steadylm.frontend.engine_client import EnginePool, total_capacity, wait_for_any
from steadylm.frontend.engine_updater import EngineUpdater
from steadylm.frontend.request_manager import RequestManager, RequestObserver
from steadylm.frontend.request_state import RequestState
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.outputs import EngineOutputs, SchedulerStats, StepStarted
from steadylm.system.errors import EngineFault
from steadylm.system.worker import run_in_thread

_POLL_S = 0.05
_CONGESTED_POLL_S = 0.01
_LOAD_TIMEOUT_S = 1800
_STABLE_S = 60

LiveRequests = Callable[[], list[RequestState]]


class Host(Protocol):
    """The process that the dispatcher runs in: the `llm` model."""

    def trouble(self) -> str:
        """Why the rest of the server cannot serve requests, or ""."""

    def flush_replies(self) -> None:
        """Send the replies that callers have held back for batching. This is called without the lock."""

    def log_warning(self, text: str) -> None: ...

    def log_error(self, text: str) -> None: ...

    def on_alive(self) -> None: ...

    def on_drained(self) -> None: ...

    def on_fatal_error(self, cause: str) -> None: ...


class EngineObserver(RequestObserver, Protocol):
    """The events that `MetricsCollector` receives."""

    def on_step(self, step: EngineOutputs, live: LiveRequests, engine: int, /) -> None: ...

    def on_engine_ready(self, now_s: float, engine: int, /) -> None: ...

    def on_engine_unloaded(self, engine: int, /) -> None: ...

    def on_engine_lost(
        self, now_s: float, cause: str, live: list[RequestState], engine: int, stats: SchedulerStats, /
    ) -> None: ...

    def tick(self, now_s: float, live: LiveRequests, /) -> None: ...


class EngineGauges(Protocol):
    """The part of `PrometheusMetrics` that the dispatcher updates itself."""

    def heartbeat(self, ready: bool, now_s: float, /) -> None: ...

    def update_gauges(self, stats: SchedulerStats, now_s: float, /) -> None: ...

    def on_engine_restart(self) -> None: ...


class EngineHealth:
    """Tracks whether one engine is making progress, and whether another restart is allowed. It reads no clock."""

    def __init__(self, settings: Settings, now_s: float) -> None:
        self._stall_timeout_s, self._max_restarts = settings.stall_timeout_s, settings.max_engine_restarts
        self._progressed_at_s = self._started_at_s = now_s
        self._ready_at_s: float | None = None
        self._consecutive_restarts = 0
        self._worked_since_poison = True

    def is_progressing(self, now_s: float) -> bool:
        """Any thread may call this. It also turns false if the dispatcher's thread hangs."""
        return now_s - self._progressed_at_s <= self._stall_timeout_s

    def on_ready(self, now_s: float) -> None:
        self._ready_at_s = now_s

    def on_loading(self, now_s: float) -> None:
        self._started_at_s, self._ready_at_s = now_s, None

    def on_step(self, now_s: float) -> None:
        self._progressed_at_s, self._worked_since_poison = now_s, True

    def on_idle(self, now_s: float) -> None:
        """The engine has no requests, and has answered every message."""
        if self._ready_at_s is not None:
            self._progressed_at_s = now_s

    def check_stall(self, now_s: float) -> None:
        if self._ready_at_s is None:
            if now_s - self._started_at_s > _LOAD_TIMEOUT_S:
                raise EngineFault(f"The engine did not load within {_LOAD_TIMEOUT_S} s.")
        elif now_s - max(self._progressed_at_s, self._ready_at_s) > (timeout_s := self._stall_timeout_s):
            raise EngineFault(f"The engine had work and made no progress for {timeout_s} s (stall_timeout_s).")

    def may_restart(self, now_s: float, found_poison: bool) -> bool:
        """Count a failure toward `max_engine_restarts`.

        The count starts over if the engine had run for `_STABLE_S`, or if a poison request explains the failures. A
        poison request explains nothing if no step has succeeded since the last one: then the engine is broken.
        """
        was_stable = self._ready_at_s is not None and self._progressed_at_s - self._ready_at_s >= _STABLE_S
        if was_stable or (found_poison and self._worked_since_poison):
            self._consecutive_restarts = 0
        self._consecutive_restarts += 1
        if found_poison:
            self._worked_since_poison = False
        self.on_loading(now_s)
        return self._consecutive_restarts <= self._max_restarts


class Dispatcher:
    """The thread-safe entry to the `RequestManager`."""

    def __init__(
        self,
        settings: Settings,
        pool: EnginePool,
        ready: EngineReady,
        host: Host,
        observer: EngineObserver,
        gauges: EngineGauges,
    ) -> None:
        """`ready` describes one engine. All engines of the pool have loaded already."""
        self._pool, self._engine_capacity = pool, ready.capacity
        self._host, self._observer, self._gauges = host, observer, gauges
        senders = [engine.send for engine in pool.engines]
        capacity = total_capacity(ready, settings.dp_size).capacity
        self._requests = RequestManager(settings, capacity, observer, senders)
        self.live = self._requests.live
        self._health = {index: EngineHealth(settings, time.monotonic()) for index in range(settings.dp_size)}
        """Has an entry for each engine that is still in service."""
        self._replacements: dict[int, Future[None]] = {}
        """The engines whose processes are being ended or replaced. That can take seconds, and the others go on."""
        self._latest_stats = [SchedulerStats()] * settings.dp_size
        self._lock = threading.Lock()
        self._refusal = ""  # why new requests are refused
        self._drain_deadline_s: float | None = None
        self._closing = False
        self.updater = EngineUpdater(pool.engines, self._requests.router, self, self._lock)
        for index in self._health:
            self._handle_messages(index, [ready], time.monotonic())
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_ready(self) -> bool:
        return not self.why_not_ready()

    def why_not_ready(self) -> str:
        """This takes no lock, so it answers even if the lock's holder is stuck."""
        now_s = time.monotonic()
        is_progressing = any(health.is_progressing(now_s) for health in self._health.copy().values())
        return self._refusal or self._host.trouble() or ("" if is_progressing else "the engine is making no progress")

    def add_request(self, request: RequestState) -> None:
        with self._lock:
            if self._refusal:
                raise RequestError(self._refusal, ErrorCode.UNAVAILABLE)
            if self.updater.holds_requests:
                self._requests.router.postpone(request.sequences)
            try:
                self._requests.add_request(request)
            except RequestError:
                self._requests.router.forget_postponed(request.sequences)
                raise

    def stop(self, ticket: str, client_id: str, asked_at_s: float = math.inf) -> None:
        with self._lock:
            self._requests.stop(time.monotonic(), ticket, client_id, asked_at_s)

    def abandon(self, ticket: str) -> None:
        with self._lock:
            self._requests.abandon(time.monotonic(), ticket)

    def cancel(self, request_id: str) -> bool:
        with self._lock:
            return self._requests.cancel(time.monotonic(), request_id)

    def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and cancel those that are still live after the timeout."""
        with self._lock:
            self._refusal = "the server is shutting down"
            self._drain_deadline_s = time.monotonic() + timeout_s

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._close_engines()

    # The updater's `EngineControl` interface.

    def engines_in_service(self) -> set[int]:
        return set(self._health)

    def reload_engine(self, index: int) -> None:
        self._requests.router.engine_unloaded(index)
        self._health[index].on_loading(time.monotonic())
        self._observer.on_engine_unloaded(index)
        self._pool.engines[index].reload(self._engine_capacity)

    def refusal(self) -> str:
        return self._refusal

    def _close_engines(self) -> None:
        wait(self._replacements.values())
        self._pool.close()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._poll_engines()
                self._host.flush_replies()
                self._tick()
        except EngineFault as fault:
            self._fail_server(str(fault))
        except Exception as error:
            self._host.log_error(traceback.format_exc())
            self._fail_server(f"The llm model failed with {error!r}.")

    def _poll_engines(self) -> None:
        for index, replacement in list(self._replacements.items()):
            if replacement.done():
                self._replacements.pop(index).result()
        running = [index for index in self._health if index not in self._replacements]
        timeout_s = _CONGESTED_POLL_S if self._requests.has_delayed_responses else _POLL_S
        wait_for_any([self._pool.engines[index] for index in running], timeout_s)
        for index in running:
            try:
                self._read_engine(index)
            except EngineFault as fault:
                self._restart_engine(index, fault)

    def _tick(self) -> None:
        is_drained = False
        with self._lock:
            now_s = time.monotonic()
            self._requests.tick(now_s)
            if self._drain_deadline_s is not None and (not self._requests or now_s >= self._drain_deadline_s):
                self._drain_deadline_s, is_drained = None, True
                self._requests.end_all(now_s)
            self._gauges.heartbeat(self.is_ready(), now_s)
            self._observer.tick(now_s, self.live)
            self.updater.notify()
            if not self._replacements:  # so the launcher restarts Triton if an engine never exits
                self._host.on_alive()
        self._host.flush_replies()
        if is_drained:
            self._host.on_drained()

    def _read_engine(self, index: int) -> None:
        engine, health = self._pool.engines[index], self._health[index]
        messages = engine.receive(0)
        with self._lock:
            now_s = time.monotonic()
            self._handle_messages(index, messages, now_s)
            if not self._requests.router.load(index) and not engine.awaits_outputs:
                health.on_idle(now_s)
            health.check_stall(now_s)

    def _handle_messages(self, index: int, messages: list[EngineMessage], now_s: float) -> None:
        stats = None
        for message in messages:
            match message:
                case StepStarted():
                    self._requests.process_step_started(message)
                case EngineOutputs():
                    stats = self._merge_stats(index, message.stats)
                    step = replace(message, stats=stats)
                    self._requests.process_outputs(step, time.monotonic())
                    self._observer.on_step(step, self.live, index)
                    if message.stats.scheduled or message.stats.encoding:  # one image may take minutes on a CPU
                        self._health[index].on_step(now_s)
                case UpdateChecked():
                    self.updater.on_checked(index, message)
                case EngineReady() if self.updater.on_engine_ready(index):
                    self._health[index].on_ready(now_s)
                    self._observer.on_engine_ready(now_s, index)
                    self._requests.engine_ready(index)
                    stats = self._merge_stats(index, SchedulerStats())
        if stats is not None:
            self._gauges.update_gauges(stats, now_s)

    def _merge_stats(self, index: int, stats: SchedulerStats) -> SchedulerStats:
        """Combine the work of this engine's step with the state, such as queues and blocks, of all engines."""
        self._latest_stats[index] = stats
        if len(self._latest_stats) == 1:
            return stats
        total = sum(self._latest_stats, SchedulerStats())
        return replace(
            total, scheduled=stats.scheduled, prefilling=stats.prefilling, prefill_tokens=stats.prefill_tokens
        )

    def _restart_engine(self, index: int, fault: EngineFault) -> None:
        """An engine that is out of restarts is retired. If it was the last one, this raises EngineFault."""
        engine, stats = self._pool.engines[index], self._merge_stats(index, SchedulerStats())
        cause = f"Engine {index + 1}: {fault}" if len(self._pool.engines) > 1 else str(fault)
        self._observer.on_engine_lost(time.monotonic(), cause, self.live(), index, stats)  # unlocked: it writes a file
        with self._lock:
            now_s, num_live = time.monotonic(), self._requests.router.load(index)
            found_poison = self._requests.engine_lost(now_s, index)
            self._gauges.update_gauges(stats, now_s)
            if died_of_update := self.updater.on_engine_lost(index, str(fault)):
                self._health[index].on_loading(now_s)  # a bad checkpoint does not count toward `max_engine_restarts`
            if died_of_update or (not fault.is_permanent and self._health[index].may_restart(now_s, found_poison)):
                if found_poison:
                    cause += " One request kept causing this, and has been failed."
                    num_live -= 1
                self._host.log_warning(f"{cause} Starting another, for {num_live} live requests.")
                self._gauges.on_engine_restart()
                self._replacements[index] = run_in_thread(lambda: engine.restart(self._engine_capacity))
                return
            if not fault.is_permanent:
                cause = f"The engine keeps failing, and max_engine_restarts is used up. {cause}"
            if len(self._health) == 1:
                raise EngineFault(cause)
            self._host.log_error(f"{cause} The other engines go on without it.")
            del self._health[index]
            self._replacements[index] = run_in_thread(engine.close)
            self._requests.router.retire(index)

    def _fail_server(self, cause: str) -> None:
        try:
            with self._lock:
                self._refusal = f"the server is down: {cause}"
                self.updater.notify()
                self._host.log_error(cause)
                self._close_engines()
                self._gauges.heartbeat(False, time.monotonic())
                self._requests.end_all(time.monotonic(), RequestError(self._refusal, ErrorCode.SERVER_FAILED))
            self._host.flush_replies()
        finally:
            self._host.on_fatal_error(cause)
