"""Runs the server in the foreground. It starts Triton and the gateway, restarts either if it fails, and drains on a
signal. On a server with several models, only the one that fails is restarted.
"""

import contextlib
import http.client
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GATEWAY_DEFAULTS, GatewaySettings, Settings
from steadylm.launcher.banner import ready_banner
from steadylm.launcher.gateway_process import GatewayProcess
from steadylm.launcher.log_pipe import nonblocking_stderr
from steadylm.launcher.model_control import ModelControl, write_bytecode
from steadylm.launcher.ports import TritonPorts
from steadylm.launcher.restart_budget import RestartBudget
from steadylm.launcher.served_models import ServedModels
from steadylm.launcher.triton_process import (
    EXIT_TIMEOUT_S,
    ModelFailure,
    TritonFailure,
    TritonProcess,
    TritonStartupHang,
)
from steadylm.launcher.tritonserver import TritonInstallation, cpu_tensor_flags, has_only_our_models
from steadylm.protocol.request import TRACE_HEADERS
from steadylm.serving import launcher_link
from steadylm.serving.model_group import ModelGroup
from steadylm.system.errors import SetupError
from steadylm.system.progress import is_unfinished_bar
from steadylm.system.worker import run_in_thread

_MAX_RESTARTS, _RESTART_WINDOW_S = 3, 600
_STARTING = "Starting Triton"
_INDEX_PERIOD_S = 1


@nonblocking_stderr()
def serve_models(
    server: TritonInstallation,
    models: ServedModels,
    ports: TritonPorts,
    listener: socket.socket,
    keys: ApiKeys,
    verbose: bool,
    gateway_settings: GatewaySettings = GATEWAY_DEFAULTS,
    explicit_models: Sequence[str] | None = None,
) -> None:
    """Returns after a signal. Raises SetupError if the server cannot start, or cannot go on.

    With `explicit_models`, Triton loads only those at first, and an operator may load and unload models.
    """
    control = None
    if explicit_models is not None or len(models.groups) > 1:
        control = ModelControl(ports.address(ports.http), explicit_models is not None, explicit_models or ["*"])
    gateway = GatewayProcess(listener, ports, keys, settings=gateway_settings)
    launcher = _Launcher(ports, gateway, models, control)
    restarts = RestartBudget(_MAX_RESTARTS, _RESTART_WINDOW_S)
    with contextlib.closing(gateway):
        while True:
            with contextlib.closing(
                start_triton(server, models, ports, verbose, launcher.configure, control)
            ) as triton:
                try:
                    return launcher.run(triton)
                except TritonFailure as failure:
                    if not ((launcher.serving or isinstance(failure, TritonStartupHang)) and restarts.take()):
                        raise SetupError(str(failure)) from None
                    loss = " Its requests are lost." if launcher.serving else ""
                    click.echo(f"{failure}{loss} Starting Triton again.", err=True)
                    launcher.serving = False


def start_triton(
    server: TritonInstallation,
    models: ServedModels,
    ports: TritonPorts,
    verbose: bool,
    configure: Callable[[str], launcher_link.Configure],
    control: ModelControl | None = None,
) -> TritonProcess:
    models.on_triton_start()
    tracing = any(settings.otlp_traces_endpoint for settings in models.settings)
    arguments = _arguments(models.repository, ports, tracing)
    if control:  # the models load one at a time, so that each sees the memory that the others have left
        arguments += [*control.triton_flags(), "--model-load-thread-count=1"]
        write_bytecode(models.repository)
    # The user's own models may need Triton's GPU memory pools.
    if has_only_our_models([models.repository]) and not (control and control.is_public):
        arguments = [*cpu_tensor_flags(server), *arguments]
    return TritonProcess(server.command(arguments), server.environment, configure, verbose)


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


@dataclass
class _Restart:
    """The restart of one model, which runs on a thread."""

    began_at_s: float
    future: Future[None]
    next_failure: ModelFailure | None = None
    """That of a process which this restart has started. It is handled once the restart is over."""


class _Launcher:
    def __init__(
        self, ports: TritonPorts, gateway: GatewayProcess, models: ServedModels, control: ModelControl | None
    ) -> None:
        self._ports, self._gateway, self._models, self._control = ports, gateway, models, control
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._status = self._console.status(_STARTING)
        self.serving = self._is_draining = False
        self._triton: TritonProcess
        self._restarts: dict[str, _Restart] = {}  # those in progress, by the model's host
        self._restart_budgets = defaultdict[str, RestartBudget](lambda: RestartBudget(_MAX_RESTARTS, _RESTART_WINDOW_S))
        self._failed_hosts: set[str] = set()
        self._indexed_at_s = 0.0
        self._signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._signals.append(received))

    def configure(self, model: str) -> launcher_link.Configure:
        """Only an operator's own load reads the repository again. A restart must not change what is served."""
        if not (self._control and self._control.is_public):
            return self._models.configure(model)
        restarting = {
            name for each in self._models.groups if each.host in self._restarts for name in each.members.values()
        }
        if self.serving and model not in restarting:
            self._models.read_again(model, lambda name: bool(self._triton.processes_of([name])))
        configuration = self._models.configure(model)
        if self.serving:
            self._refuse_taken_name(configuration)
        # Another model can be loaded at any time, so the gateway must not take a wrong name for this one's.
        return replace(configuration, group=replace(configuration.group, has_siblings=True))

    def run(self, triton: TritonProcess) -> None:
        self._triton, self._restarts, self._failed_hosts = triton, {}, set()
        with self._status:
            while not self._is_ready():
                self._handle_message()
                triton.check_startup_hang()
                if self._signals:
                    return
        self.serving = True
        click.echo(ready_banner(self._ports, self._gateway, self._loaded_models()))
        try:
            while not self._signals:
                self._supervise()
        except SetupError:
            triton.terminate()
            raise
        self.serving, self._is_draining = False, True
        self._drain(is_graceful=self._signals.pop() == signal.SIGTERM)
        self._gateway.close()  # first, so that it can pass on the last replies
        triton.terminate()

    def _refuse_taken_name(self, new: launcher_link.Configure) -> None:
        """With two models of one name, the gateway would refuse the requests of the one that is serving."""
        name, others = new.settings.served_model_name, {group.host for group in self._models.groups} - {new.group.host}
        for other in self._triton.processes_of(others):
            if not other.may_exit and other.configuration and other.configuration.settings.served_model_name == name:
                raise SetupError(f"{other.model} is served as {name} already; unload it, or set served_model_name.")

    def _is_ready(self) -> bool:
        return is_triton_ready(self._ports) and _is_ok(
            self._gateway.address, "/health" if self._loaded_models() else "/version"
        )

    def _loaded_models(self) -> dict[ModelGroup, Settings]:
        hosts = self._triton.processes_of([group.host for group in self._models.groups])
        return {each.configuration.group: each.configuration.settings for each in hosts if each.configuration}

    def _supervise(self) -> None:
        try:
            self._handle_message()
        except ModelFailure as failure:
            if self._control is None:
                raise
            self._restart_model(self._control, failure)
        for host, restart in list(self._restarts.items()):
            if self._control and restart.future.done():
                del self._restarts[host]
                if error := restart.future.exception():
                    self._give_up(host, str(error))
                elif restart.next_failure:
                    self._restart_model(self._control, restart.next_failure)
                elif self._triton.processes_of([host]):
                    self._failed_hosts.discard(host)
                    self._console.print(f"{self._prefix(host)}The model is serving again.")
        is_index_due = time.monotonic() - self._indexed_at_s > _INDEX_PERIOD_S
        if self._control and self._control.is_public and is_index_due and not self._restarts:
            self._control.note_loaded()
            self._indexed_at_s = time.monotonic()

    def _restart_model(self, control: ModelControl, failure: ModelFailure) -> None:
        if not failure.had_loaded:  # Triton refuses the load, and whoever asked for it gets the error
            self._console.print(str(failure))
            return
        group = self._models.group_of(failure.model)
        if failure.model not in group.members.values():  # TensorRT-LLM's `preprocessing`
            raise failure
        if restart := self._restarts.get(group.host):
            if failure.started_at_s > restart.began_at_s:  # an older process is being replaced anyway
                restart.next_failure = failure
            return
        if self._restart_budgets[group.host].take():
            self._console.print(f"{self._prefix(group.host)}{failure} Its requests are lost. Loading it again.")
            action = control.restart
        else:
            self._give_up(group.host, f"{failure} It has failed {_MAX_RESTARTS + 1} times in {_RESTART_WINDOW_S} s.")
            action = control.stop
        abort_requests = partial(self._gateway.abort_requests, group.host)
        job = partial(action, group, self._triton, abort_requests)
        self._restarts[group.host] = _Restart(time.monotonic(), run_in_thread(job))

    def _give_up(self, host: str, cause: str) -> None:
        """A model cannot start, or cannot go on. The server exits once it has nothing to serve."""
        if self._control is None or not (self.serving or self._is_draining):
            raise SetupError(self._prefix(host) + cause)
        self._failed_hosts.add(host)
        if not self._control.is_public and len(self._failed_hosts) == len(self._models.groups):
            raise SetupError(f"{self._prefix(host)}{cause} No model is left.")
        self._console.print(f"{self._prefix(host)}{cause} The other models go on.")

    def _drain(self, is_graceful: bool) -> None:
        """Ends the running requests first, because Triton 2.51 stalls its gRPC streams once it is signaled."""
        timeouts_s = {group.host: each.drain_timeout_s for group, each in self._loaded_models().items()}
        longest_s = max(timeouts_s.values(), default=0) if is_graceful else 0
        self._console.print(f"Stopping; running requests have {longest_s} s to finish" if longest_s else "Stopping")
        draining = [process for process in self._triton.processes_of(timeouts_s) if not process.may_exit]
        for process in draining:
            process.send(launcher_link.Drain(min(timeouts_s[process.model], longest_s)))
        deadline_s = time.monotonic() + longest_s + EXIT_TIMEOUT_S
        busy_hosts = [process.model for process in draining]  # a model that is being reloaded has two processes
        while busy_hosts and time.monotonic() < deadline_s:
            if (host := self._next_drained_host()) in busy_hosts:
                busy_hosts.remove(host)
            if self._signals:  # a second signal ends the drain at once
                self._signals.clear()
                for process in draining:
                    if process.model in busy_hosts:
                        process.send(launcher_link.Drain(0))

    def _next_drained_host(self) -> str | None:
        """Waits for one tick. A model that fails counts as drained, so that the others can finish their requests."""
        try:
            model, message = self._handle_message()
        except ModelFailure as failure:
            if self._control is None:
                raise
            host = self._host_of(failure.model)
            self._console.print(f"{self._prefix(host)}{failure} Its requests are lost.")
            self._gateway.abort_requests(host)
            return host
        return model if isinstance(message, launcher_link.Drained | launcher_link.Failed) else None

    def _handle_message(self) -> tuple[str, launcher_link.Message | None]:
        self._gateway.restart_if_failed()
        model, message = self._triton.next_message()
        match message:
            case launcher_link.Notice(text) if self._console.is_terminal and is_unfinished_bar(text):
                self._status.update(Text(self._prefix(model) + text))
            case launcher_link.Notice(text):
                self._status.update(_STARTING)
                self._console.print(self._prefix(model) + text)
            case launcher_link.Failed(text):
                self._give_up(self._host_of(model), text)
        return model, message

    def _host_of(self, model: str) -> str:
        return next((group.host for group in self._models.groups if model in group.members.values()), model)

    def _prefix(self, model: str) -> str:
        """With several models, each line says which one it is about."""
        names = {group.host: group.name or group.host for group in self._models.groups}
        return f"{names.get(self._host_of(model), model)}: " if self._control else ""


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
