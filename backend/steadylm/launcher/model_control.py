"""Loads and unloads models through Triton's repository API, for an operator or to replace a model that has failed."""

import compileall
import contextlib
import http.client
import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from steadylm.launcher.triton_process import TICK_S, TritonProcess
from steadylm.serving.launcher_link import Drain
from steadylm.serving.model_group import ModelGroup
from steadylm.system.errors import SetupError

_KEY_HEADER = "steadylm-launcher-key"
_EXIT_WAIT_S = 3
_LOAD_TIMEOUT_S = 3600
"""This is also for an unload, which Triton holds back while another step of the same ensemble is loading."""


class ModelControl:
    def __init__(self, http_address: str, is_public: bool, initial_models: Sequence[str]) -> None:
        """Unless it `is_public`, only the launcher may use the API, because loading a model runs its code."""
        self._address, self.is_public = http_address, is_public
        self._key = secrets.token_hex(16)
        self.loaded = list(initial_models)
        """What Triton loads when it is started, or started again. "*" is every model."""
        self._lock = threading.Lock()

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

    def restart(self, group: ModelGroup, triton: TritonProcess, abort_requests: Callable[[], None]) -> None:
        """Replaces all processes of a group, and leaves the other models running. Raises SetupError.

        `abort_requests` ends the gateway's requests to the group. It may be called twice.
        """
        members = list(group.members.values())
        with self._taking_turn(members, triton, abort_requests):
            was_ready = set(self._ready_models())
            self._unload(members, triton, abort_requests)
            unloaded = sorted(was_ready - set(self._ready_models()))
            for name in unloaded:
                if name in members:
                    self._post(f"models/{name}/load", _LOAD_TIMEOUT_S)
            for name in unloaded:
                if name not in members:  # an operator's ensemble, which Triton has unloaded along with its step
                    try:
                        self._post(f"models/{name}/load", _LOAD_TIMEOUT_S)
                    except SetupError as error:  # the group itself is serving
                        click.echo(error, err=True)

    def stop(self, group: ModelGroup, triton: TritonProcess, abort_requests: Callable[[], None]) -> None:
        """Like `restart`, but the group stays unloaded."""
        members = list(group.members.values())
        with self._taking_turn(members, triton, abort_requests):
            self._unload(members, triton, abort_requests)

    @contextlib.contextmanager
    def _taking_turn(
        self, members: Sequence[str], triton: TritonProcess, abort_requests: Callable[[], None]
    ) -> Iterator[None]:
        """Ends a group's requests, and then waits until no other group is being restarted.

        An operator's ensemble can have steps in both groups, and neither restart could load it while the other ran.
        """
        for process in triton.processes_of(members):
            process.may_exit = True
            process.send(Drain(0))
        time.sleep(3 * TICK_S)  # for the last replies to pass through the detokenizer
        if self._lock.locked():  # the other group may take minutes to load
            abort_requests()
        with self._lock:
            yield

    def _unload(self, members: Sequence[str], triton: TritonProcess, abort_requests: Callable[[], None]) -> None:
        for name in reversed(members):
            self._post(f"models/{name}/unload", _LOAD_TIMEOUT_S)
        abort_requests()  # now that Triton accepts no new ones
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


def write_bytecode(repository: Path) -> None:
    """Compiles the Python models before Triton starts, as Python would when they load.

    Triton takes a `__pycache__` that appears later for a change to the model. Loading an ensemble would then reload
    each of its steps, and start a second engine for those that are healthy.
    """
    if not sys.dont_write_bytecode:
        for source in repository.glob("*/[0-9]*/*.py"):
            compileall.compile_file(source, quiet=2)


def _wait_for_exit(triton: TritonProcess, models: Sequence[str]) -> None:
    deadline_s = time.monotonic() + _EXIT_WAIT_S
    while triton.processes_of(models) and time.monotonic() < deadline_s:
        time.sleep(TICK_S)
    time.sleep(TICK_S)  # a process closes its socket before its children pass to the launcher
