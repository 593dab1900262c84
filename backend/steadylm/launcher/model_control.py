"""Loads and unloads models through Triton's repository API, for an operator or to replace a model that has failed."""

import contextlib
import http.client
import json
import os
import secrets
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from steadylm.launcher.triton_process import TICK_S, TritonProcess
from steadylm.serving.launcher_link import Drain
from steadylm.serving.model_group import ModelGroup
from steadylm.system.errors import SetupError

_KEY_HEADER = "steadylm-launcher-key"
_UNLOAD_TIMEOUT_S, _LOAD_TIMEOUT_S = 3, 3600


class ModelControl:
    def __init__(self, http_address: str, is_public: bool, initial_models: Sequence[str]) -> None:
        """Unless it `is_public`, only the launcher may use the API, because loading a model runs its code."""
        self._address, self.is_public = http_address, is_public
        self._key = secrets.token_hex(16)
        self.loaded = list(initial_models)
        """What Triton loads when it is started, or started again. "*" is every model."""

    def triton_flags(self) -> list[str]:
        flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in self.loaded)]
        if not self.is_public:
            restriction = f"model-repository:{_KEY_HEADER}={self._key}"
            flags += [f"--http-restricted-api={restriction}", f"--grpc-restricted-protocol={restriction}"]
        return flags

    def note_loaded(self) -> None:
        """Keeps `loaded` up with what the operator has loaded and unloaded."""
        with contextlib.suppress(SetupError):
            self.loaded = self._ready_models()

    def restart(self, group: ModelGroup, triton: TritonProcess, on_unloaded: Callable[[], None]) -> None:
        """Replaces all processes of a group, and leaves the other models running. Raises SetupError."""
        ready, members = set(self._ready_models()), group.members.values()
        self.stop(group, triton, on_unloaded)
        # An operator's ensemble has been unloaded along with its steps, and is loaded after them.
        for name in sorted(ready - set(self._ready_models()), key=lambda name: name not in members):
            self._post(f"models/{name}/load", _LOAD_TIMEOUT_S)

    def stop(self, group: ModelGroup, triton: TritonProcess, on_unloaded: Callable[[], None]) -> None:
        """`on_unloaded` is called once Triton sends the group no new requests."""
        members = list(group.members.values())
        for process in triton.processes_of(members):
            process.may_exit = True
            process.send(Drain(0))
        time.sleep(3 * TICK_S)  # for the last replies to pass through the detokenizer
        for name in reversed(members):
            self._post(f"models/{name}/unload")
        on_unloaded()
        _wait_for_exit(triton, members)
        for process in triton.processes_of(members):  # Triton waits forever for the requests of the dead one
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        _wait_for_exit(triton, members)
        triton.kill_orphans()

    def _ready_models(self) -> list[str]:
        return sorted({model["name"] for model in self._post("index") if model.get("state") == "READY"})

    def _post(self, path: str, timeout_s: float = 5) -> Any:
        try:
            with contextlib.closing(http.client.HTTPConnection(self._address, timeout=timeout_s)) as connection:
                connection.request("POST", f"/v2/repository/{path}", b"{}", {_KEY_HEADER: self._key})
                response = connection.getresponse()
                answer = json.loads(response.read() or "null")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SetupError(f"Triton has not answered /v2/repository/{path}: {error}.") from None
        if response.status != 200:
            raise SetupError(f"Triton refused /v2/repository/{path}: {answer['error']}")
        return answer


def _wait_for_exit(triton: TritonProcess, models: Sequence[str]) -> None:
    deadline_s = time.monotonic() + _UNLOAD_TIMEOUT_S
    while triton.processes_of(models) and time.monotonic() < deadline_s:
        time.sleep(TICK_S)
    time.sleep(TICK_S)  # a process closes its socket before its children pass to the launcher
