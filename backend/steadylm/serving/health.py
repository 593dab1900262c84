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

    def is_progressing(self, now_s: float) -> bool:
        return now_s - self._progressed_at_s <= self._stall_timeout_s

    def progressed(self, now_s: float) -> None:
        """A step has done work, or there is none to do."""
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

    def may_restart(self, now_s: float, cause_removed: bool) -> bool:
        """Count a failure. `cause_removed` says that a request was found guilty of the run of them."""
        stable = self._ready_at_s is not None and self._progressed_at_s - self._ready_at_s >= _STABLE_S
        self._restarts_in_a_row = 1 if stable or cause_removed else self._restarts_in_a_row + 1
        self._started_at_s, self._ready_at_s = now_s, None
        return self._restarts_in_a_row <= self._max_restarts
