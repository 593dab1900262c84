"""Whether the engine is getting anywhere, and whether it is worth starting another."""

from steadylm.core.errors import EngineFault
from steadylm.core.settings import Settings

_LOAD_TIMEOUT_S = 1800
_STABLE_S = 60
"""An engine that lasts this long has broken the run of failures."""


class Health:
    """It reads no clock. `is_progressing` may be asked from any thread, and fails if the others stop being called."""

    def __init__(self, settings: Settings, now_s: float) -> None:
        self._stall_timeout_s, self._max_restarts = settings.stall_timeout_s, settings.max_engine_restarts
        self._progressed_at_s = self._started_at_s = now_s
        self._ready_at_s: float | None = None
        self._restarts_in_a_row = 0
        self._served_since_conviction = True

    def is_progressing(self, now_s: float) -> bool:
        return now_s - self._progressed_at_s <= self._stall_timeout_s

    def worked(self, now_s: float) -> None:
        self._progressed_at_s, self._served_since_conviction = now_s, True

    def idled(self, now_s: float) -> None:
        """No request is live, and the engine has answered all that it was sent."""
        if self._ready_at_s is not None:
            self._progressed_at_s = now_s

    def engine_ready(self, now_s: float) -> None:
        self._ready_at_s = now_s

    def check(self, now_s: float) -> None:
        """Raises EngineFault if the engine has stalled."""
        if self._ready_at_s is None:
            if now_s - self._started_at_s > _LOAD_TIMEOUT_S:
                raise EngineFault(f"The engine did not load within {_LOAD_TIMEOUT_S} s.")
        elif now_s - max(self._progressed_at_s, self._ready_at_s) > self._stall_timeout_s:
            raise EngineFault(
                f"The engine had work and made no progress for {self._stall_timeout_s} s (stall_timeout_s)."
            )

    def may_restart(self, now_s: float, convicted: bool) -> bool:
        """Count a failure. A guilty request explains the run of them, unless every request seems to be guilty."""
        stable = self._ready_at_s is not None and self._progressed_at_s - self._ready_at_s >= _STABLE_S
        explained = convicted and self._served_since_conviction
        self._served_since_conviction &= not convicted
        self._restarts_in_a_row = 1 if stable or explained else self._restarts_in_a_row + 1
        self._started_at_s, self._ready_at_s = now_s, None
        return self._restarts_in_a_row <= self._max_restarts
