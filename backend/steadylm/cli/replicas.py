"""`serve --replicas`, `gateway --ray-address` and `deploy`. Each imports Ray only as it runs."""

import contextlib
import signal
import socket
from dataclasses import replace
from typing import Any

import click

from steadylm.cli.launcher import with_files_at_hand
from steadylm.cli.options import SettingsCommand, given_settings, setting_options
from steadylm.cli.ports import local_address
from steadylm.cli.server_options import Command
from steadylm.cli.tritonserver import find_tritonserver
from steadylm.core import nvidia
from steadylm.core.adapter_names import as_setting, paths_by_name
from steadylm.core.errors import SetupError
from steadylm.core.hub import absolute_if_there
from steadylm.core.settings import Settings
from steadylm.kernels.cuda.tile_file import named_file
from steadylm.replicas.environment import prepare_for_ray
from steadylm.replicas.plan import REQUESTS_PER_REPLICA, Scale

_COUNT = click.IntRange(1, 10_000)
_SCALE = (
    click.option("--replicas", type=_COUNT, help="Serve from this many Tritons on Ray Serve, with failover."),
    click.option("--max-replicas", "--max_replicas", type=_COUNT, help="Let Ray add replicas under load, up to this."),
    click.option(
        "--requests-per-replica",
        "--requests_per_replica",
        type=_COUNT,
        help=f"The requests in progress that it then aims at.  [default: {REQUESTS_PER_REPLICA}]",
    ),
)
ray_address_option = click.option(
    "--ray-address",
    "--ray_address",
    help="The Ray cluster for the replicas, as its head's HOST:PORT. This machine must be one of its nodes.",
)


def scale_options(command: Command) -> Command:
    for option in reversed(_SCALE):
        command = option(command)
    return ray_address_option(command)


def given_scale(options: dict[str, Any]) -> Scale | None:
    least, most, target = (options[name] for name in ("replicas", "max_replicas", "requests_per_replica"))
    if not (least or most or target or options["ray_address"]):
        return None
    if target and not most:
        raise SetupError("--requests-per-replica is for autoscaling, and so needs --max-replicas.")
    return Scale(least or 1, most or least or 1, target or REQUESTS_PER_REPLICA)


def serve_replicas(
    settings: Settings, scale: Scale, ray_address: str | None, listener: socket.socket, api_key: str | None
) -> None:
    """Returns after a signal. The replicas end with this command, and so does Ray if it was started for them."""
    prepare_for_ray(ray_address)
    from steadylm.replicas.on_ray import cluster

    if not ray_address:  # what every replica would run into, before Ray starts; and one download for all
        find_tritonserver()
        with_files_at_hand(settings)
        _warn_of_unreachable_gpu(settings)
    ray = cluster.joined(ray_address) if ray_address else cluster.started(settings, scale)
    with contextlib.suppress(KeyboardInterrupt), ray as address:
        _interrupt_on_signals()
        if cluster.is_deployed():
            raise SetupError(
                f"The Ray at {address} has replicas already. `steadylm deploy` changes or removes them, and"
                " `steadylm gateway --ray-address` serves from them."
            )
        try:
            click.echo("Starting the replicas", err=True)
            cluster.deploy(_with_absolute_paths(settings), scale)
            _run_gateway(listener, address, api_key, settings.drain_timeout_s)
        finally:
            click.echo("Stopping", err=True)
            cluster.remove()


def _warn_of_unreachable_gpu(settings: Settings) -> None:
    """Ray will count no GPU here, so the replicas will be told to use the CPU, and their engines will not warn."""
    if settings.device == "auto" and not nvidia.hiding_variable() and (obstacle := nvidia.access_obstacle()):
        click.echo(f"Warning: the replicas cannot use this machine's NVIDIA GPU. {obstacle}", err=True)


def gateway_to_replicas(ray_address: str, listener: socket.socket, api_key: str | None) -> None:
    prepare_for_ray(ray_address)
    from steadylm.replicas.on_ray import cluster

    with contextlib.suppress(KeyboardInterrupt), cluster.joined(ray_address) as address:
        _interrupt_on_signals()
        if not cluster.is_deployed():
            raise SetupError(f"The Ray at {address} has no replicas; `steadylm deploy` starts some.")
        _run_gateway(listener, address, api_key, Settings.drain_timeout_s)


@click.command(cls=SettingsCommand)
@click.argument("model", required=False)
@scale_options
@click.option("--remove", is_flag=True, help="Drain and remove the replicas instead.")
@setting_options
def deploy(remove: bool, **options: Any) -> None:
    """Start, scale or update replicas of MODEL on a Ray cluster, and leave them running.

    Give all of the settings each time. If any has changed, the replicas are drained and replaced in turn.
    """
    if not options["ray_address"]:
        raise click.UsageError("Give the cluster's --ray-address.")
    if not (remove or options["replicas"] or options["max_replicas"]):
        raise click.UsageError("Give --replicas, or --remove.")
    settings, scale = Settings(**given_settings(options)), given_scale(options)
    assert scale
    prepare_for_ray(options["ray_address"])
    from steadylm.replicas.on_ray import cluster

    with cluster.joined(options["ray_address"]):
        if remove:
            cluster.remove()
        else:
            cluster.deploy(_with_absolute_paths(settings), scale)
    click.echo("The replicas are gone." if remove else "The replicas are running.")


def _with_absolute_paths(settings: Settings) -> Settings:
    """Each replica opens them on its own machine."""
    names = ("model", "tokenizer", "chat_template", "speculative_model")
    paths: dict[str, Any] = {name: absolute_if_there(text) for name in names if (text := getattr(settings, name))}
    if named_file(settings.tile_table):
        paths["tile_table"] = absolute_if_there(settings.tile_table)
    adapters = {name: absolute_if_there(path) for name, path in paths_by_name(settings.lora).items()}
    return replace(settings, **paths, lora=as_setting(adapters) or None)


def _interrupt_on_signals() -> None:
    """In place of Ray's handler, which would exit without removing anything."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def _run_gateway(listener: socket.socket, ray_address: str, api_key: str | None, drain_timeout_s: int) -> None:
    from steadylm.gateway.process import run_gateway
    from steadylm.replicas.on_ray.cluster import connector

    connect, address = connector(), local_address(*listener.getsockname()[:2])
    click.echo(
        f"\nsteadylm is ready.\n  OpenAI   http://{address}/v1\n  Metrics  http://{address}/prometheus/metrics\n"
        f"  Status   steadylm top --url http://{address}\n  Ray      {ray_address}\n"
    )
    run_gateway(listener, connect, api_key, drain_timeout_s)
