"""A real `steadylm serve` on free loopback ports, for benchmarks and tests."""

import contextlib
import itertools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_START_TIMEOUT_S = 280
_PORTS = range(20000, 32768)
"""Above the ports of Ray's workers, and below the ephemeral ports that Linux gives out by default."""
_candidate_ports = itertools.cycle(random.Random().sample(_PORTS, len(_PORTS)))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log_file: Path
    http: str
    """This field and the three below are addresses of the form `host:port`."""
    grpc: str
    metrics_address: str
    gateway: str = ""

    @property
    def openai_url(self) -> str:
        return f"http://{self.gateway}/v1"

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def metrics(self) -> dict[str, float]:
        """The `llm` model's series, by `name` or `name{label value}`."""
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics", timeout=10) as response:
            text = response.read().decode()
        series = {}
        for name, labels, value in re.findall(r'^(\w+)\{(.*model="llm".*)\} (\S+)$', text, re.MULTILINE):
            own = [label for key, label in re.findall(r'(\w+)="([^"]*)"', labels) if key not in ("model", "version")]
            series[name + (f"{{{','.join(own)}}}" if own else "")] = float(value)
        return series

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def ranks(self) -> list[psutil.Process]:
        """Returns the rank processes, in rank order. The server must have only one engine."""
        ranks = (process for process in self.processes() if "steadylm.engine.process" in process.cmdline())
        return sorted(ranks, key=lambda process: (process.create_time(), process.pid))

    def find_process(self, text: str) -> psutil.Process:
        """The one process of this server with `text` in its command line."""
        (process,) = (process for process in self.processes()[1:] if text in " ".join(process.cmdline()))
        return process


def cpu_time_s(process: psutil.Process) -> float:
    """Returns the user and system CPU time that the process has used, without its children's."""
    times = process.cpu_times()
    return float(times.user + times.system)


def memory_bytes(server: Server) -> int:
    """Returns the proportional set size of all the server's processes."""
    total = 0
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def flags_for(settings: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def free_ports(count: int) -> list[int]:
    """Returns unused ports. They are not ephemeral, so no new connection takes one before the server binds it."""
    return list(itertools.islice(filter(_can_listen, _candidate_ports), count))


def _can_listen(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def running_server(*arguments: str | Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """`arguments` are those of `steadylm serve`."""
    ports = dict(zip(("--http-port", "--grpc-port", "--metrics-port", "--port"), free_ports(4), strict=True))
    flags = [f"{flag}={port}" for flag, port in ports.items()]
    with serving([*arguments, *flags], environment) as (process, log_file):
        yield Server(process, log_file, *(f"127.0.0.1:{port}" for port in ports.values()))


@contextlib.contextmanager
def running_tritonserver(*arguments: str, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Triton alone, with no launcher and no gateway. `arguments` are those of `tritonserver`."""
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = [flag for name, port in ports.items() for flag in (f"--{name}-port={port}", f"--{name}-address=127.0.0.1")]

    def is_listening(_log: str) -> bool:
        """The log cannot tell, because Triton announces a service before it listens."""
        return all(map(_accepts_connections, ports.values()))

    with _running(["tritonserver", *arguments, *flags], environment, is_listening, 60) as started:
        yield Server(*started, *(f"127.0.0.1:{port}" for port in ports.values()))


def _accepts_connections(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def serving(
    arguments: Sequence[str | Path], environment: Mapping[str, str] | None, exit_timeout_s: float = 30
) -> contextlib.AbstractContextManager[tuple[subprocess.Popen[bytes], Path]]:
    """Starts `steadylm serve` and waits until it is ready. Yields the process and its log file."""
    return _running(["serve", *arguments], environment, lambda log: "steadylm is ready" in log, exit_timeout_s)


@contextlib.contextmanager
def _running(
    arguments: Sequence[str | Path],
    environment: Mapping[str, str] | None,
    is_ready: Callable[[str], bool],
    exit_timeout_s: float,
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    command = [sys.executable, "-m", "steadylm", *map(str, arguments)]
    with tempfile.NamedTemporaryFile(prefix="steadylm-", suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(environment or {})})
        try:
            deadline_s = time.monotonic() + _START_TIMEOUT_S
            while not is_ready(text := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(f"the server did not start:\n{text}")
                time.sleep(0.1)
            yield process, Path(log.name)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(exit_timeout_s)
            finally:
                process.kill()
