"""A `steadylm serve` on free loopback ports, which belongs to this process and never outlives it."""

import contextlib
import dataclasses
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from steadylm.config.api_keys import ADMIN_KEY_VARIABLE, KEYS_FILE_VARIABLE, NAMED_KEYS_VARIABLE, VLLM_KEY_VARIABLE
from steadylm.config.settings import ALL_SETTINGS, API_KEY_VARIABLE, SETTINGS, Settings
from steadylm.config.sources import ResolvedSettings
from steadylm.system.errors import SetupError
from steadylm.system.process import spawn
from steadylm.system.progress import is_unfinished_bar

STOP_TIMEOUT_S = 20
_HOST = "127.0.0.1"
_PORT_FLAGS = ("--port", "--grpc-port", "--http-port", "--metrics-port")
_POLL_PERIOD_S, _BAR_PERIOD_S = 0.1, 5
_KEPT_LOG_LINES, _MAX_CAUSE_BYTES = 10, 2**16
_OFFLINE_DEFAULTS = {"log_requests": False, "request_timeout_s": 0}
"""Offline requests wait in the queue on purpose. A time limit would make their answers depend on the load."""
_OTHER_SERVERS_VARIABLES = (
    *(setting.variable for setting in ALL_SETTINGS.values()),
    *(API_KEY_VARIABLE, NAMED_KEYS_VARIABLE, KEYS_FILE_VARIABLE, ADMIN_KEY_VARIABLE, VLLM_KEY_VARIABLE),
    "STEADYLM_MODEL_REPOSITORY",
)


class ServerEnded(SetupError):
    """The server's process has ended, and nothing will start it again."""


def offline_settings(resolved: ResolvedSettings) -> Settings:
    return Settings(**{**_OFFLINE_DEFAULTS, **resolved.values})


class PrivateServer:
    """The constructor returns once the server is ready, or raises `SetupError` with the cause.

    `show` gets each line of the server's log, on a thread of its own.
    """

    def __init__(self, settings: Settings, show: Callable[[str], None], *flags: str) -> None:
        self._owner_pid, self._is_closed = os.getpid(), False
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LOG_LINES)
        with contextlib.ExitStack() as resources:
            ports = [resources.enter_context(_reserve_port()).getsockname()[1] for _ in _PORT_FLAGS]
            self.gateway_address, self.grpc_address, self._http_address, _ = (f"{_HOST}:{port}" for port in ports)
            self._cause, banner = (_memory_file(name, resources) for name in ("cause", "banner"))
            command = [sys.executable, "-P", "-m", "steadylm.cli.private_serve", str(os.getpid()), str(self._cause)]
            self._process = spawn(
                [*command, *flags, *(f"{flag}={port}" for flag, port in zip(_PORT_FLAGS, ports, strict=True))],
                env=_environment(settings),
                pass_fds=[self._cause],
                stdout=banner,
                stderr=subprocess.PIPE,
                new_session=True,  # Ctrl-C is for the owner, who may want to go on using the server
            )
            resources.callback(self._stop)
            self._log_reader = threading.Thread(target=self._read_log, args=(show,), daemon=True)
            self._log_reader.start()
            while not (os.fstat(banner).st_size and self.is_healthy()):  # until the banner, a failure is fatal
                self.check_running()
                time.sleep(_POLL_PERIOD_S)
            self.task = self._read_task()
            self._resources = resources.pop_all()

    def is_healthy(self) -> bool:
        try:
            with contextlib.closing(http.client.HTTPConnection(self.gateway_address, timeout=1)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def check_running(self) -> None:
        """Raises `ServerEnded`. A server that is restarting its engine, gateway or Triton is still running."""
        if self._is_closed:
            raise ServerEnded("The server has been stopped.")
        if (status := self._process.poll()) is None:
            return
        self._log_reader.join(1)
        if cause := os.pread(self._cause, _MAX_CAUSE_BYTES, 0).decode(errors="replace"):
            raise ServerEnded(cause)
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise ServerEnded("\n  ".join([f"The server {ending}. Its log ends with:", *self._last_lines]))

    def close(self) -> None:
        if os.getpid() == self._owner_pid:  # a forked child runs its parent's exit handlers
            self._resources.close()

    def _read_task(self) -> str:
        """Returns "generate", "embed" or "score", as Triton's metadata shows."""
        with contextlib.closing(http.client.HTTPConnection(self._http_address, timeout=STOP_TIMEOUT_S)) as connection:
            connection.request("GET", "/v2/models/pooling")
            outputs = {output["name"] for output in json.load(connection.getresponse()).get("outputs", ())}
        return "embed" if "embedding" in outputs else "score" if "score" in outputs else "generate"

    def _stop(self) -> None:
        self._is_closed = True
        try:
            self._signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
        finally:  # also on a second Ctrl-C. The server's other processes end with this one.
            self._signal(signal.SIGKILL)
            self._process.wait()

    def _signal(self, number: int) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _read_log(self, show: Callable[[str], None]) -> None:
        assert self._process.stderr
        shown_at_s = time.monotonic()
        with self._process.stderr as log:
            for data in log:
                line = data.decode(errors="replace").rstrip()
                if self._is_closed or (is_unfinished_bar(line) and time.monotonic() - shown_at_s < _BAR_PERIOD_S):
                    continue
                self._last_lines.append(line)
                shown_at_s = time.monotonic()
                with contextlib.suppress(OSError, ValueError):  # the owner's stderr is closed
                    show(line)


def _memory_file(name: str, resources: contextlib.ExitStack) -> int:
    descriptor = os.memfd_create(f"steadylm-{name}")
    resources.callback(os.close, descriptor)
    return descriptor


def _reserve_port() -> socket.socket:
    """Linux gives a bound port to nobody who asks for a free one, but the server can listen on it, as this does not."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((_HOST, 0))
    return reservation


def _environment(settings: Settings) -> dict[str, str]:
    """`settings` already include the user's variables. Keys and a repository there are meant for a public server."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_SERVERS_VARIABLES}
    given = {name: value for name, value in dataclasses.asdict(settings).items() if value != SETTINGS[name].default}
    return inherited | {SETTINGS[name].variable: str(value) for name, value in given.items()}
