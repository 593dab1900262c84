"""Starting, serving from and removing replicas. Ray is imported late, as it reads its variables on import."""

import contextlib
import importlib.util
import os
import signal
import socket
from dataclasses import replace
from typing import Any

import click

from steadylm.checkpoint.hub import absolute_if_exists
from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import GatewaySettings, Settings, format_lora_setting, parse_lora_setting
from steadylm.kernels.cuda.tile_table import custom_table_path
from steadylm.launcher.banner import top_command
from steadylm.launcher.model_files import prepare_model_files, task_of
from steadylm.launcher.ports import local_address
from steadylm.launcher.tritonserver import find_tritonserver
from steadylm.replicas.placement import ScalingConfig
from steadylm.system import host
from steadylm.system.errors import SetupError

_RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_kill_child_processes_on_worker_exit": "false",  # a killed supervisor would leak Triton's shared memory
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Keeps Ray on loopback, on Linux too. Otherwise Ray binds the address that routes to a public DNS server."""


def prepare_for_ray(ray_address: str | None) -> None:
    if importlib.util.find_spec("ray") is None:
        raise SetupError(
            "Replicas need Ray, which is an optional extra; in a checkout, run `scripts/setup ray`"
            " or `pip install '.[ray]'`."
        )
    hostname, _, port = (ray_address or "localhost:0").rpartition(":")
    if not hostname or "/" in hostname or not port.isdecimal() or int(port) >= 2**16:
        raise SetupError("--ray-address must be the HOST:PORT of the cluster's head, as in 10.0.0.5:6379.")
    os.environ.update(_RAY_VARIABLES | (_LOOPBACK_ONLY if hostname in ("localhost", "127.0.0.1", "[::1]") else {}))


def serve_replicas(
    settings: Settings,
    scaling: ScalingConfig,
    ray_address: str | None,
    listener: socket.socket,
    keys: ApiKeys,
    gateway_settings: GatewaySettings,
) -> None:
    """Serve until a signal, then remove the replicas. Without an address, a local Ray runs for that long."""
    _refuse_updates(settings)
    prepare_for_ray(ray_address)
    from steadylm.replicas.ray import cluster

    if not ray_address:  # fail before Ray starts, and download the model once for all replicas
        find_tritonserver()
        check_generates(prepare_model_files(settings))
        warn_of_unreachable_gpu(settings)
    ray = cluster.join(ray_address) if ray_address else cluster.start_local(settings, scaling)
    with contextlib.suppress(KeyboardInterrupt), ray as address:
        _interrupt_on_signals()
        if cluster.is_deployed():
            raise SetupError(
                f"The Ray at {address} has replicas already. `steadylm deploy` changes or removes them, and"
                " `steadylm gateway --ray-address` serves from them."
            )
        try:
            click.echo("Starting the replicas", err=True)
            cluster.deploy(_with_absolute_paths(settings), scaling)
            _run_gateway(listener, address, keys, settings.drain_timeout_s, gateway_settings)
        finally:
            click.echo("Stopping", err=True)
            cluster.remove()


def serve_existing_replicas(
    ray_address: str, listener: socket.socket, keys: ApiKeys, gateway_settings: GatewaySettings
) -> None:
    prepare_for_ray(ray_address)
    from steadylm.replicas.ray import cluster

    with contextlib.suppress(KeyboardInterrupt), cluster.join(ray_address) as address:
        _interrupt_on_signals()
        if not cluster.is_deployed():
            raise SetupError(f"The Ray at {address} has no replicas; `steadylm deploy` starts some.")
        _run_gateway(listener, address, keys, Settings.drain_timeout_s, gateway_settings)


def deploy_replicas(settings: Settings, scaling: ScalingConfig, ray_address: str) -> None:
    _refuse_updates(settings)
    prepare_for_ray(ray_address)
    from steadylm.replicas.ray import cluster

    with cluster.join(ray_address):
        cluster.deploy(_with_absolute_paths(settings), scaling)


def remove_replicas(ray_address: str) -> None:
    prepare_for_ray(ray_address)
    from steadylm.replicas.ray import cluster

    with cluster.join(ray_address):
        cluster.remove()


def warn_of_unreachable_gpu(settings: Settings) -> None:
    """Ray counts no GPU in this case and gives the replicas `device=cpu`, so their engines would not warn."""
    if settings.device == "auto" and not host.gpu_hiding_variable() and (problem := host.gpu_access_problem()):
        click.echo(f"Warning: the replicas cannot use this machine's NVIDIA GPU. {problem}", err=True)


def check_generates(settings: Settings) -> None:
    if task_of(settings) != "generate":
        raise SetupError("Replicas serve only models that generate text; serve an embedding model or a reranker alone.")


def _refuse_updates(settings: Settings) -> None:
    for name in ("lora_update_dir", "weights_update_dir"):
        if getattr(settings, name):
            raise SetupError(
                f"{name} cannot be used with replicas, as an update would reach only one of them;"
                " roll out new replicas with `steadylm deploy` instead."
            )


def _with_absolute_paths(settings: Settings) -> Settings:
    """Replicas open these paths on their own machines, from another working directory."""
    names = ("model", "tokenizer", "chat_template", "speculative_model")
    paths: dict[str, Any] = {name: absolute_if_exists(text) for name in names if (text := getattr(settings, name))}
    if custom_table_path(settings.tile_table):
        paths["tile_table"] = absolute_if_exists(settings.tile_table)
    adapters = {name: absolute_if_exists(path) for name, path in parse_lora_setting(settings.lora).items()}
    return replace(settings, **paths, lora=format_lora_setting(adapters) or None)


def _interrupt_on_signals() -> None:
    """Replace Ray's signal handler, which would exit without removing the replicas."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def _run_gateway(
    listener: socket.socket, ray_address: str, keys: ApiKeys, drain_timeout_s: int, settings: GatewaySettings
) -> None:
    from steadylm.gateway.process import run_gateway
    from steadylm.replicas.ray.cluster import pool_factory

    connect, address = pool_factory(), local_address(*listener.getsockname()[:2])
    click.echo(
        f"\nsteadylm is ready.\n  OpenAI   http://{address}/v1\n  Metrics  http://{address}/prometheus/metrics\n"
        f"  Status   {top_command(address, keys)}\n  Ray      {ray_address}\n"
    )
    run_gateway(listener, connect, keys, drain_timeout_s, settings=settings)
