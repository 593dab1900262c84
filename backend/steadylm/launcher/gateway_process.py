"""Runs the gateway as a child process, and replaces it if it dies or freezes."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import click

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, GatewaySettings
from steadylm.launcher.ports import TritonPorts, local_address
from steadylm.launcher.restart_budget import RestartBudget
from steadylm.launcher.triton_process import EXIT_TIMEOUT_S
from steadylm.system.errors import SetupError
from steadylm.system.process import die_with_parent, read_stat, spawn_module

_MAX_RESTARTS, _RESTART_WINDOW_S = 5, 60
_SILENCE_TIMEOUT_S = 15
_MAX_CHECK_INTERVAL_S = 0.5


class SilenceClock:
    """Measures how long a process has been silent although it could have spoken.

    While the process wants a CPU or waits for the disk, only the CPU time that it gets counts. So a busy machine does
    not make it look frozen, and an endless loop does. Time during which the caller was suspended does not count either.
    """

    def __init__(self, pid: int) -> None:
        self._stat = Path(f"/proc/{pid}/task/{pid}/stat")
        self._silent_s, self._checked_at_s, self._cpu_s = 0.0, time.monotonic(), 0.0

    def advance(self, has_spoken: bool) -> float:
        """Call this several times a second, until the process has been reaped. Returns the seconds of silence."""
        state, *fields = read_stat(self._stat)
        now_s, cpu_s = time.monotonic(), (int(fields[10]) + int(fields[11])) / os.sysconf("SC_CLK_TCK")
        passed_s = cpu_s - self._cpu_s if state in "RD" else now_s - self._checked_at_s
        self._silent_s = 0 if has_spoken else self._silent_s + min(passed_s, _MAX_CHECK_INTERVAL_S)
        self._checked_at_s, self._cpu_s = now_s, cpu_s
        return self._silent_s


class GatewayProcess:
    """The launcher owns the listening socket, so a client that connects during a restart waits and is not refused."""

    def __init__(
        self,
        listener: socket.socket,
        ports: TritonPorts,
        keys: ApiKeys,
        silence_timeout_s: float = _SILENCE_TIMEOUT_S,
        settings: GatewaySettings = GATEWAY_DEFAULTS,
    ) -> None:
        self._listener, self._triton_addresses = listener, [ports.address(ports.grpc), ports.address(ports.metrics)]
        self.address, self.keys = local_address(*listener.getsockname()[:2]), keys
        self._silence_timeout_s, self._settings = silence_timeout_s, settings
        self._heartbeats, self._heartbeat_sender = socket.socketpair()
        self._heartbeats.setblocking(False)
        self._restarts = RestartBudget(_MAX_RESTARTS, _RESTART_WINDOW_S)
        self._start()

    def restart_if_failed(self) -> None:
        """Call this several times a second. Raises `SetupError` if the gateway keeps failing."""
        if self._process.poll() is not None:
            cause = f"The gateway ended with status {self._process.returncode}."
        elif self._silence.advance(self._take_heartbeats()) > self._silence_timeout_s:
            cause = f"The gateway has been silent for {self._silence_timeout_s} s."
            self._kill()
        else:
            return
        if not self._restarts.take():
            raise SetupError(f"{cause} It has failed {_MAX_RESTARTS + 1} times in {_RESTART_WINDOW_S} s.")
        click.echo(f"{cause} Its requests are lost. Starting it again.", err=True)
        self._start()

    def abort_requests(self, host: str) -> None:
        """Has the gateway end the requests of a model that has lost a process."""
        with contextlib.suppress(BlockingIOError):  # it is frozen, and about to be replaced
            self._heartbeats.send(f"{host}\n".encode())

    def close(self) -> None:
        self._listener.close()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_S)
        self._kill()
        self._heartbeats.close()
        self._heartbeat_sender.close()

    def _take_heartbeats(self) -> bool:
        try:
            return bool(self._heartbeats.recv(2**16))
        except BlockingIOError:
            return False

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        # Anyone can read a command line, and a variable holds only 128 KiB. So the keys go in a file without a name.
        with open(os.memfd_create("steadylm-keys"), "w") as keys_file:
            keys_file.write(self.keys.to_json())
            keys_file.seek(0)
            descriptors = [self._heartbeat_sender.fileno(), keys_file.fileno()]
            self._process = spawn_module(
                "steadylm.gateway.process",
                self._listener,
                *map(str, descriptors),
                *self._triton_addresses,
                self._settings.to_json(),
                pass_fds=descriptors,
                new_session=True,  # Ctrl-C must reach the launcher alone, so that it can drain first
                before_exec=die_with_parent,
            )
        self._silence = SilenceClock(self._process.pid)
