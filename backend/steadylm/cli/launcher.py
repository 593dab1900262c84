"""Running tritonserver in the foreground: start it, watch it, drain it, and leave nothing behind."""

import contextlib
import ctypes
import dataclasses
import http.client
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import click
from rich.console import Console

from steadylm.cli import triton_log
from steadylm.cli.ports import Ports
from steadylm.cli.tritonserver import TritonServer, is_plain
from steadylm.core.channel import Channel
from steadylm.core.errors import SetupError
from steadylm.core.settings import SETTINGS, Settings
from steadylm.serving import link
from steadylm.serving.repository import write_repository

_TICK_S = 0.1
_EXIT_TIMEOUT_S = 8
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class _Signalled(NamedTuple):
    number: int


def serve_repository(
    server: TritonServer, repository: Path | None, settings: Settings, ports: Ports, verbose: bool
) -> None:
    """Returns after a signal. Raises SetupError if the server cannot start, or fails."""
    with tempfile.TemporaryDirectory(prefix="steadylm-") as scratch, socket.socket(socket.AF_UNIX) as listener:
        stand_in = Path(scratch, "model_repository")
        if repository is None:
            write_repository(stand_in, {})
        elif not is_plain(repository.absolute()):
            stand_in.symlink_to(repository.absolute())
        repository = stand_in if repository is None or stand_in.exists() else repository
        listener.bind(str(Path(scratch, "link")))
        listener.listen()
        values = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
        environment = server.environment | {SETTINGS[name].variable: str(value) for name, value in values.items()}
        environment[link.ADDRESS_VARIABLE] = listener.getsockname()
        region_prefix = Path(scratch).name
        arguments = [*_arguments(repository, ports), f"--backend-config=python,shm-region-prefix-name={region_prefix}"]
        launcher = _Launcher(server.command(arguments), environment, listener, verbose)
        try:
            launcher.run(ports, settings.drain_timeout_s)
        finally:
            launcher.stop()
            for region in Path("/dev/shm").glob(f"{region_prefix}*"):  # left only if Triton was killed
                region.unlink(missing_ok=True)


def _arguments(repository: Path, ports: Ports) -> list[str]:
    arguments = [
        f"--model-repository={repository.absolute()}",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
    ]
    for service, port in (("http", ports.http), ("grpc", ports.grpc), ("metrics", ports.metrics)):
        host = f"[{ports.host}]" if ":" in ports.host and service == "grpc" else ports.host
        host = f"ipv6:{host}" if ":" in ports.host and service != "grpc" else host
        arguments += [f"--{service}-address={host}", f"--{service}-port={port}"]
    return arguments


class _Launcher:
    def __init__(self, command: list[str], environment: dict[str, str], listener: socket.socket, verbose: bool) -> None:
        self._events: SimpleQueue[link.Message | _Signalled] = SimpleQueue()
        self._channels: dict[str, Channel[link.Message]] = {}
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._serving = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._events.put(_Signalled(received)))

        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphaned stubs become our children, so that we can wait for them
        self._triton = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._log = threading.Thread(target=triton_log.relay, args=(self._triton.stdout, verbose), daemon=True)
        self._log.start()
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def run(self, ports: Ports, drain_timeout_s: float) -> None:
        with self._console.status("Starting Triton"):
            while not _answers(ports):
                if self._next_event():
                    return
        self._serving = True
        click.echo(_welcome(ports))
        while not isinstance(event := self._next_event(), _Signalled):
            pass
        self._drain(drain_timeout_s if event.number == signal.SIGTERM else 0)

    def stop(self) -> None:
        if self._serving and self._triton.poll() is None:
            self._triton.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._triton.wait(_EXIT_TIMEOUT_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._triton.pid, signal.SIGKILL)
        self._triton.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self._triton.pid, 0)
        self._log.join(1)

    def _drain(self, timeout_s: float) -> None:
        """Triton 2.51 stalls its gRPC streams when signalled, so they are finished or ended first."""
        self._console.print(f"Stopping; running requests have {timeout_s} s to finish" if timeout_s else "Stopping")
        self._channels["llm"].send(link.Drain(timeout_s))
        deadline_s = time.monotonic() + timeout_s + _EXIT_TIMEOUT_S
        while time.monotonic() < deadline_s and not isinstance(event := self._next_event(), link.Drained):
            if event:  # a second signal
                self._channels["llm"].send(link.Drain(0))
        time.sleep(0.3)  # for the last replies to pass through the detokenizer

    def _next_event(self) -> _Signalled | link.Drained | None:
        try:
            event = self._events.get(timeout=_TICK_S)
        except Empty:
            if self._triton.poll() is not None:
                raise SetupError(
                    f"tritonserver ended with status {self._triton.returncode}; --verbose shows its log."
                ) from None
            return None
        match event:
            case link.Notice(text):
                self._console.print(text)
            case link.Failed(text):
                raise SetupError(text)
            case _Signalled() | link.Drained():
                return event
        return None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel = Channel(listener.accept()[0], link.CODEC)
                threading.Thread(target=self._listen, args=(channel,), daemon=True).start()

    def _listen(self, channel: Channel[link.Message]) -> None:
        model = ""
        with contextlib.suppress(EOFError):
            while True:
                for message in channel.receive():
                    if isinstance(message, link.Hello):
                        model = message.model
                        self._channels[model] = channel
                    self._events.put(message)
        time.sleep(2 * _TICK_S)  # for Triton's own account of it, if there is one
        self._events.put(link.Failed(f"The process of the {model} model has died, so the server stops."))


def _answers(ports: Ports) -> bool:
    """Triton opens its ports once every model has loaded, and the metrics port last."""
    try:
        for port, path in ((ports.metrics, "/metrics"), (ports.http, "/v2/health/ready")):
            with contextlib.closing(http.client.HTTPConnection(ports.address(port), timeout=1)) as connection:
                connection.request("GET", path)
                if connection.getresponse().status != 200:
                    return False
    except (OSError, http.client.HTTPException):
        return False
    return True


def _welcome(ports: Ports) -> str:
    return f"""
steadylm is ready.
  HTTP     http://{ports.address(ports.http)}
  gRPC     {ports.address(ports.grpc)}
  Metrics  http://{ports.address(ports.metrics)}/metrics

Try:
  curl -N http://{ports.address(ports.http)}/v2/models/ensemble/generate_stream \\
    -d '{{"text_input": "The capital of France is", "max_tokens": 32, "stream": true}}'
"""
