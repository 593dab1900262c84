"""Runs the server in the foreground. It starts Triton and the gateway, restarts either if it fails, and drains on a
signal.
"""

import contextlib
import dataclasses
import http.client
import signal
import socket
import subprocess
import time
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from steadylm.checkpoint.hub import needs_download, open_checkpoint
from steadylm.checkpoint.lora import snapshot_lora_adapters
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.checkpoint.tensor_parallel import check_tp_size
from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, SETTINGS, GatewaySettings, Settings
from steadylm.engine.messages import CODEC, LoadEngine
from steadylm.kernels.cuda.tile_table import resolve_tile_table
from steadylm.launcher.gateway_process import GatewayProcess
from steadylm.launcher.log_pipe import nonblocking_stderr
from steadylm.launcher.ports import TritonPorts
from steadylm.launcher.restart_budget import RestartBudget
from steadylm.launcher.triton_process import EXIT_TIMEOUT_S, TritonFailure, TritonProcess, TritonStartupHang
from steadylm.launcher.tritonserver import TritonInstallation, cpu_tensor_flags, has_only_our_models, stage_repository
from steadylm.protocol.request import TRACE_HEADERS
from steadylm.serving import launcher_link
from steadylm.system.errors import SetupError
from steadylm.system.process import spawn_with_channel
from steadylm.system.progress import is_unfinished_bar

_MAX_RESTARTS, _RESTART_WINDOW_S = 3, 600
_STARTING = "Starting Triton"
_SILENCE_MARGIN_S = 15  # lets `llm` restart a stalled engine before we restart Triton


@nonblocking_stderr()
def serve_repository(
    server: TritonInstallation,
    repository: Path | None,
    settings: Settings,
    ports: TritonPorts,
    listener: socket.socket,
    keys: ApiKeys,
    verbose: bool,
    gateway_settings: GatewaySettings = GATEWAY_DEFAULTS,
) -> None:
    """Returns after a signal. Raises SetupError if the server cannot start, or cannot go on."""
    gateway = GatewayProcess(listener, ports, keys, settings=gateway_settings)
    launcher = _Launcher(ports, gateway, settings.drain_timeout_s)
    restarts = RestartBudget(_MAX_RESTARTS, _RESTART_WINDOW_S)
    with contextlib.closing(gateway), stage_repository(repository) as folder:
        while True:
            has_other_models = repository is not None and not has_only_our_models([repository])
            with contextlib.closing(start_triton(server, folder, settings, ports, verbose, has_other_models)) as triton:
                try:
                    return launcher.run(triton)
                except TritonFailure as failure:
                    if not ((launcher.serving or isinstance(failure, TritonStartupHang)) and restarts.take()):
                        raise SetupError(str(failure)) from None
                    loss = " Its requests are lost." if launcher.serving else ""
                    click.echo(f"{failure}{loss} Starting Triton again.", err=True)


def prepare_model_files(settings: Settings) -> Settings:
    """Downloads and pins the model, so that no later process needs the hub or this working directory."""
    click.echo(f"Opening {settings.model}", err=True)
    settings = dataclasses.replace(settings, tile_table=resolve_tile_table(settings.tile_table))
    settings = snapshot_lora_adapters(settings)  # so that a restarted Triton serves the same adapters
    inspect_before_fetching(settings)
    pins = Pins.of_server()
    for reader in (Reader.ENGINE, Reader.TOKENIZER):
        settings = pins.pin(settings, reader)
    check_tp_size(open_checkpoint(settings.model, weights=False), settings)
    return settings


def start_triton(
    server: TritonInstallation,
    repository: Path,
    settings: Settings,
    ports: TritonPorts,
    verbose: bool,
    has_other_models: bool = False,
) -> TritonProcess:
    """The user's own models in the repository may need Triton's GPU memory pools, which are otherwise turned off."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    environment = server.environment | {SETTINGS[name].variable: str(value) for name, value in values.items()}
    arguments = _arguments(repository, ports, tracing=bool(settings.otlp_traces_endpoint))
    command = server.command(arguments if has_other_models else [*cpu_tensor_flags(server), *arguments])
    return TritonProcess(command, environment, settings.stall_timeout_s + _SILENCE_MARGIN_S, verbose)


def _arguments(repository: Path, ports: TritonPorts, tracing: bool) -> list[str]:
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
    def __init__(self, ports: TritonPorts, gateway: GatewayProcess, drain_timeout_s: float) -> None:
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
            while not (is_triton_ready(self._ports) and _is_ok(self._gateway.address, "/health")):
                self._handle_message(triton)
                triton.check_startup_hang()
                if self._signals:
                    return
        self.serving = True
        click.echo(_ready_banner(self._ports, self._gateway))
        try:
            while not self._signals:
                self._handle_message(triton)
        except SetupError:
            triton.terminate()
            raise
        self.serving = False
        self._drain(triton, self._drain_timeout_s if self._signals.pop() == signal.SIGTERM else 0)
        self._gateway.close()  # first, so that it can pass on the last replies
        triton.terminate()

    def _drain(self, triton: TritonProcess, timeout_s: float) -> None:
        """Ends the running requests first, because Triton 2.51 stalls its gRPC streams once it is signaled."""
        self._console.print(f"Stopping; running requests have {timeout_s} s to finish" if timeout_s else "Stopping")
        triton.drain(timeout_s)
        deadline_s = time.monotonic() + timeout_s + EXIT_TIMEOUT_S
        while time.monotonic() < deadline_s and not isinstance(self._handle_message(triton), launcher_link.Drained):
            if self._signals:  # a second signal ends the drain at once
                self._signals.clear()
                triton.drain(0)

    def _handle_message(self, triton: TritonProcess) -> launcher_link.Message | None:
        self._gateway.restart_if_failed()
        match message := triton.next_message():
            case launcher_link.Notice(text) if self._console.is_terminal and is_unfinished_bar(text):
                self._status.update(Text(text))
            case launcher_link.Notice(text):
                self._status.update(_STARTING)
                self._console.print(text)
            case launcher_link.Failed(text):
                raise SetupError(text)
        return message


def is_triton_ready(ports: TritonPorts) -> bool:
    """Triton opens its ports once every model has loaded, and the metrics port last."""
    return _is_ok(ports.address(ports.metrics), "/metrics") and _is_ok(ports.address(ports.http), "/v2/health/ready")


def _is_ok(address: str, path: str) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=1)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def top_command(address: str, keys: ApiKeys) -> str:
    command = f"steadylm top --url http://{address}"
    if keys.admin_key:
        return f'{command} --admin-key "$ADMIN_KEY"'
    return f'{command} --api-key "$KEY"' if keys.names else command


def _ready_banner(ports: TritonPorts, gateway: GatewayProcess) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if gateway.keys.names else ""
    return f"""
steadylm is ready.
  OpenAI   http://{gateway.address}/v1
  HTTP     http://{ports.address(ports.http)}
  gRPC     {ports.address(ports.grpc)}
  Metrics  http://{ports.address(ports.metrics)}/metrics
  Status   {top_command(gateway.address, gateway.keys)}

Try:
  curl -N http://{ports.address(ports.http)}/v2/models/ensemble/generate_stream \\
    -d '{{"text_input": "The capital of France is", "max_tokens": 32, "stream": true}}'
  curl http://{gateway.address}/v1/completions{key} \\
    -d '{{"prompt": "The capital of France is", "max_tokens": 32}}'
"""


def check_loadable(settings: Settings, quietly: bool = False) -> None:
    """Runs `engine/dry_run.py`. If the checkpoint cannot be served here, the command ends with the cause."""
    child, channel = spawn_with_channel(
        "steadylm.engine.dry_run", CODEC, stdout=subprocess.DEVNULL if quietly else None
    )
    with contextlib.closing(channel), contextlib.suppress(OSError):
        channel.send(LoadEngine("", settings, None, None))
    if child.wait():
        raise click.exceptions.Exit(1)


def inspect_before_fetching(settings: Settings) -> None:
    """Checks a hub model's headers, so that nobody waits for a download that will then be refused."""
    if needs_download(settings.model, settings.revision):
        check_loadable(settings, quietly=True)
