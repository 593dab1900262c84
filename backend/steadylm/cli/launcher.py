"""Serving in the foreground: start Triton and the gateway, replace either if it is lost, and drain on a signal."""

import contextlib
import dataclasses
import http.client
import signal
import socket
import time
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from steadylm.cli.gateway_process import GatewayProcess
from steadylm.cli.inspecting import inspect_before_fetching
from steadylm.cli.ports import Ports
from steadylm.cli.restarts import Restarts
from steadylm.cli.spillway import spilling_stderr
from steadylm.cli.stand_in import loadable
from steadylm.cli.triton_gpu_flags import cpu_tensor_flags, has_only_our_models
from steadylm.cli.triton_process import EXIT_TIMEOUT_S, StartStuck, TritonLost, TritonProcess
from steadylm.cli.tritonserver import TritonServer
from steadylm.core.adapters import with_adapters_copied
from steadylm.core.draft import with_draft_folder
from steadylm.core.errors import SetupError
from steadylm.core.hub import find_folder, open_checkpoint, short_name
from steadylm.core.progress import is_unfinished_bar
from steadylm.core.ranks import check_ranks
from steadylm.core.request import TRACE_HEADERS
from steadylm.core.settings import SETTINGS, Settings
from steadylm.kernels.cuda.tile_file import checked_setting
from steadylm.serving import link

_MAX_RESTARTS, _RESTART_WINDOW_S = 3, 600
_STARTING = "Starting Triton"
_SILENCE_MARGIN_S = 15  # so that `llm` deals with a stalled engine before we deal with `llm`


@spilling_stderr()
def serve_repository(
    server: TritonServer,
    repository: Path | None,
    settings: Settings,
    ports: Ports,
    listener: socket.socket,
    api_key: str | None,
    verbose: bool,
) -> None:
    """Returns after a signal. Raises SetupError if the server cannot start, or cannot go on."""
    gateway = GatewayProcess(listener, ports, api_key)
    launcher = _Launcher(ports, gateway, settings.drain_timeout_s)
    restarts = Restarts(_MAX_RESTARTS, _RESTART_WINDOW_S)
    with contextlib.closing(gateway), loadable(repository) as folder:
        while True:
            shared = repository is not None and not has_only_our_models([repository])
            with contextlib.closing(start_triton(server, folder, settings, ports, verbose, shared)) as triton:
                try:
                    return launcher.run(triton)
                except TritonLost as lost:
                    if not ((launcher.serving or isinstance(lost, StartStuck)) and restarts.take()):
                        raise SetupError(str(lost)) from None
                    loss = " Its requests are lost." if launcher.serving else ""
                    click.echo(f"{lost}{loss} Starting Triton again.", err=True)


def with_files_at_hand(settings: Settings) -> Settings:
    """Fetch what is on the hub, so that no later process needs the hub, or the same working directory."""
    click.echo(f"Opening {settings.model}", err=True)
    settings = dataclasses.replace(settings, tile_table=checked_setting(settings.tile_table))
    settings = with_adapters_copied(settings)  # here too, for a Triton that is started again
    inspect_before_fetching(settings)
    checkpoint = open_checkpoint(settings.model, weights=True)
    check_ranks(checkpoint, settings)
    return dataclasses.replace(
        with_draft_folder(checkpoint, settings),
        model=str(checkpoint.folder),
        served_model_name=settings.served_model_name or short_name(settings.model),
        tokenizer=settings.tokenizer and str(find_folder(settings.tokenizer)),
    )


def start_triton(
    server: TritonServer, repository: Path, settings: Settings, ports: Ports, verbose: bool, shared: bool = False
) -> TritonProcess:
    """`shared` says that the repository also has models of the user's, which may need Triton's GPU memory pools."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    environment = server.environment | {SETTINGS[name].variable: str(value) for name, value in values.items()}
    arguments = _arguments(repository, ports, tracing=bool(settings.otlp_traces_endpoint))
    command = server.command(arguments if shared else [*cpu_tensor_flags(server), *arguments])
    return TritonProcess(command, environment, settings.stall_timeout_s + _SILENCE_MARGIN_S, verbose)


def _arguments(repository: Path, ports: Ports, tracing: bool) -> list[str]:
    arguments = [
        f"--model-repository={repository.absolute()}",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
    ]
    for service, port in (("http", ports.http), ("grpc", ports.grpc), ("metrics", ports.metrics)):
        host = f"[{ports.host}]" if ":" in ports.host and service == "grpc" else ports.host
        host = f"ipv6:{host}" if ":" in ports.host and service != "grpc" else host
        arguments += [f"--{service}-address={host}", f"--{service}-port={port}"]
    if tracing:
        arguments += [
            f"--{service}-header-forward-pattern=^({'|'.join(TRACE_HEADERS)})$" for service in ("http", "grpc")
        ]
    return arguments


class _Launcher:
    def __init__(self, ports: Ports, gateway: GatewayProcess, drain_timeout_s: float) -> None:
        self._ports, self._gateway, self._drain_timeout_s = ports, gateway, drain_timeout_s
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._status = self._console.status(_STARTING)
        self.serving = False
        self._signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._signals.append(received))

    def run(self, triton: TritonProcess) -> None:
        self.serving = False
        with self._status:
            while not (triton_answers(self._ports) and _answers(self._gateway.address, "/health")):
                self._listen(triton)
                triton.check_start()
                if self._signals:
                    return
        self.serving = True
        click.echo(_welcome(self._ports, self._gateway))
        try:
            while not self._signals:
                self._listen(triton)
        except SetupError:
            triton.terminate()
            raise
        self.serving = False
        self._drain(triton, self._drain_timeout_s if self._signals.pop() == signal.SIGTERM else 0)
        self._gateway.close()  # first, so that it can pass on the last replies
        triton.terminate()

    def _drain(self, triton: TritonProcess, timeout_s: float) -> None:
        """Triton 2.51 stalls its gRPC streams when signalled, so they are finished or ended first."""
        self._console.print(f"Stopping; running requests have {timeout_s} s to finish" if timeout_s else "Stopping")
        triton.drain(timeout_s)
        deadline_s = time.monotonic() + timeout_s + EXIT_TIMEOUT_S
        while time.monotonic() < deadline_s and not isinstance(self._listen(triton), link.Drained):
            if self._signals:  # a second one
                self._signals.clear()
                triton.drain(0)

    def _listen(self, triton: TritonProcess) -> link.Message | None:
        self._gateway.tend()
        match message := triton.next_message():
            case link.Notice(text) if self._console.is_terminal and is_unfinished_bar(text):
                self._status.update(Text(text))
            case link.Notice(text):
                self._status.update(_STARTING)
                self._console.print(text)
            case link.Failed(text):
                raise SetupError(text)
        return message


def triton_answers(ports: Ports) -> bool:
    """Triton opens its ports once every model has loaded, and the metrics port last."""
    return _answers(ports.address(ports.metrics), "/metrics") and _answers(
        ports.address(ports.http), "/v2/health/ready"
    )


def _answers(address: str, path: str) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=1)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _welcome(ports: Ports, gateway: GatewayProcess) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if gateway.has_key else ""
    return f"""
steadylm is ready.
  OpenAI   http://{gateway.address}/v1
  HTTP     http://{ports.address(ports.http)}
  gRPC     {ports.address(ports.grpc)}
  Metrics  http://{ports.address(ports.metrics)}/metrics
  Status   steadylm top --url http://{gateway.address}

Try:
  curl -N http://{ports.address(ports.http)}/v2/models/ensemble/generate_stream \\
    -d '{{"text_input": "The capital of France is", "max_tokens": 32, "stream": true}}'
  curl http://{gateway.address}/v1/completions{key} \\
    -d '{{"prompt": "The capital of France is", "max_tokens": 32}}'
"""
