"""Has the engines check an update, and moves them to new weights.

An engine holds one version of the weights at a time, so an update has three stages:

1. New requests are accepted but held back, and the requests that came earlier finish.
2. Each engine frees its model and its KV cache, and loads the new weights. So no cached prefix crosses versions.
3. Once all engines have them, the update is committed, and the held requests start.

An engine that dies in the first stage restarts on the old weights. If one dies in the second, all return to those.
"""

import threading
from collections.abc import Callable
from typing import Protocol

from steadylm.engine.messages import CheckUpdate, UpdateChecked
from steadylm.frontend.dp_router import DPRouter
from steadylm.frontend.engine_client import EngineClient
from steadylm.frontend.request_state import RequestState
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.system.errors import SetupError


class EngineControl(Protocol):
    """The dispatcher. These are called with its lock held."""

    live: Callable[[], list[RequestState]]

    def engines_in_service(self) -> set[int]: ...

    def reload_engine(self, index: int) -> None:
        """Has an idle engine load its `folder`."""

    def refusal(self) -> str:
        """Why the server takes no more requests, or ""."""


class EngineUpdater:
    """`check` and `replace_weights` block, and one thread at a time may call them.

    The dispatcher calls the other methods, with its lock held.
    """

    def __init__(
        self, engines: list[EngineClient], router: DPRouter, control: EngineControl, lock: threading.Lock
    ) -> None:
        self._engines, self._router, self._control = engines, router, control
        self._changed = threading.Condition(lock)
        self._folder = engines[0].folder
        """The weights that every engine is to have."""
        self._previous_folder: str | None = None
        """What to return to if the weights that are being loaded fail."""
        self._loaded: set[int] = set()  # the engines that are ready, with the weights of `_folder`
        self._checking: set[int] = set()
        self._error: Exception | None = None
        self.holds_requests = False

    def check(self, update: CheckUpdate) -> None:
        """Raises SetupError if the update does not fit the model.

        When this returns, every engine has also dropped the sequences that had ended before the call.
        """
        with self._changed:
            self._wait_for(lambda: bool(self._loaded))
            self._checking, self._error = set(self._loaded), None
            for index in self._checking:
                self._engines[index].send(update)
            self._wait_for(lambda: not self._checking)
            if self._error:
                raise self._error

    def replace_weights(self, folder: str, timeout_s: float, commit: Callable[[], None]) -> None:
        """`commit` runs before any request meets the new weights. If anything raises, the old ones go on serving."""
        with self._changed:
            self.holds_requests = True
            try:
                self._wait_for_requests(timeout_s)
                self._previous_folder, self._error = self._folder, None
                self._load(folder)
                self._wait_for(lambda: bool(self._error) or self._loaded >= self._control.engines_in_service())
                if self._error:
                    raise self._error
                commit()
                self._previous_folder = None
            finally:
                self._roll_back()
                self.holds_requests = False
                self._router.resume_postponed()

    def on_engine_ready(self, index: int) -> bool:
        """Returns whether the engine may serve. If the weights have changed since it began to load, it starts over."""
        if self._engines[index].folder == self._folder:
            self._loaded.add(index)
        else:
            self._reload(index)
        return index in self._loaded

    def on_engine_lost(self, index: int, cause: str) -> bool:
        """Chooses the weights for its replacement. Returns whether it died of weights that have been given up."""
        self._loaded.discard(index)
        if index in self._checking:
            self._checking.remove(index)
            self._error = RequestError(f"the engine failed while it checked the update. {cause}", ErrorCode.UNAVAILABLE)
        if self._previous_folder:
            self._error = SetupError(f"The engine failed while it loaded them. {cause}")
            self._roll_back()
        engine = self._engines[index]
        had_other_weights, engine.folder = engine.folder != self._folder, self._folder
        return had_other_weights

    def on_checked(self, index: int, answer: UpdateChecked) -> None:
        self._checking.discard(index)
        if answer.problem:
            self._error = SetupError(answer.problem)

    def notify(self) -> None:
        """Wakes the thread that waits for a change of the engines or of the requests."""
        self._changed.notify()

    def _wait_for_requests(self, timeout_s: float) -> None:
        running = self._control.live()

        def have_ended() -> bool:
            while running and running[-1].num_finished == len(running[-1].sequences):
                running.pop()
            return not running

        if not self._wait_for(have_ended, timeout_s):
            raise RequestError(
                f"requests were still running on the old weights after {timeout_s:g} s, so the update was given up;"
                " raise timeout_s, or cancel them",
                ErrorCode.UNAVAILABLE,
            )

    def _wait_for(self, is_done: Callable[[], bool], timeout_s: float | None = None) -> bool:
        has_happened = self._changed.wait_for(lambda: bool(self._control.refusal()) or is_done(), timeout_s)
        if refusal := self._control.refusal():
            raise RequestError(refusal, ErrorCode.UNAVAILABLE)
        return has_happened

    def _roll_back(self) -> None:
        if self._previous_folder:
            folder, self._previous_folder = self._previous_folder, None
            self._load(folder)

    def _load(self, folder: str) -> None:
        """An engine that is loading now is dealt with when it is ready."""
        self._folder = folder
        for index in list(self._loaded):
            self._reload(index)

    def _reload(self, index: int) -> None:
        self._loaded.discard(index)
        self._engines[index].folder = self._folder
        self._control.reload_engine(index)
