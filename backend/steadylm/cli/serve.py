"""The commands that run a server or check its settings: `serve`, `gateway`, `deploy` and `check`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from steadylm.checkpoint.pins import hold_pins
from steadylm.cli.model_options import explicit_models, model_options, open_models, resolve_models
from steadylm.cli.options import (
    SECRET_OPTIONS,
    SettingsCommand,
    format_value,
    gateway_options,
    given_settings,
    option,
    ray_address_option,
    resolve_with_notices,
    scaling_options,
    setting_options,
    triton_options,
)
from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import ALL_SETTINGS, Settings
from steadylm.config.sources import ResolvedSettings
from steadylm.launcher.launcher import serve_models
from steadylm.launcher.model_files import check_loadable
from steadylm.launcher.ports import OPENAI_PORT, choose_ports, listen_for_gateway, local_address
from steadylm.launcher.tritonserver import find_tritonserver, warn_if_exposed
from steadylm.replicas.launch import deploy_replicas, remove_replicas, serve_existing_replicas, serve_replicas
from steadylm.replicas.placement import REQUESTS_PER_REPLICA, ScalingConfig
from steadylm.system.errors import SetupError

_MAX_VALUE_WIDTH = 40  # in the table that `check` prints


@click.command(cls=SettingsCommand)
@click.argument("model", required=False)
@gateway_options
@triton_options
@model_options
@scaling_options
@setting_options
def serve(
    host: str,
    port: int | None,
    keys: ApiKeys,
    http_port: int | None,
    grpc_port: int | None,
    metrics_port: int | None,
    triton_host: str,
    verbose: bool,
    **options: Any,
) -> None:
    """Serve MODEL, a Hugging Face hub name or a folder. `steadylm MODEL` means the same."""
    resolved, explicit = resolve_models(options), explicit_models(options)
    for notice in dict.fromkeys(notice for each in resolved.values() for notice in each.notices):
        click.echo(notice, err=True)
    gateway_settings = next(iter(resolved.values())).gateway
    hold_pins()
    if scaling := _scaling_config(options):
        if http_port or grpc_port or metrics_port or options["model_repository"] or triton_host != "127.0.0.1":
            raise SetupError(
                "Replicas are reached through the OpenAI API alone, so Triton's ports, --triton-host and"
                " --model-repository cannot go with them."
            )
        if options["named_models"]:
            raise SetupError("Replicas serve one model, so --named-model cannot go with them.")
        settings = resolved[""].settings
        settings = replace(settings, log_level="debug") if verbose else settings
        with listen_for_gateway(host, port, keys, taken=()) as listener:
            serve_replicas(settings, scaling, options["ray_address"], listener, keys, gateway_settings)
        return
    ports = choose_ports(triton_host, http_port, grpc_port, metrics_port, port or OPENAI_PORT)
    with listen_for_gateway(host, port, keys, taken=(ports.http, ports.grpc, ports.metrics)) as listener:
        server = find_tritonserver()
        warn_if_exposed(server, [triton_host])
        verbose |= any(each.settings.log_level == "debug" for each in resolved.values())
        with open_models(options, resolved) as models:
            if explicit in (None, ["*"]):  # otherwise each model is prepared when it is loaded
                models.prepare_all()
            serve_models(server, models, ports, listener, keys, verbose, gateway_settings, explicit)


@click.command()
@option("--triton-url", "--url", default="127.0.0.1:8001", show_default=True, help="Triton's gRPC address.")
@option("--triton-metrics-url", "metrics_url", help="Triton's metrics address, for /prometheus/metrics.")
@ray_address_option
@gateway_options
def gateway(
    triton_url: str,
    metrics_url: str | None,
    ray_address: str | None,
    host: str,
    port: int | None,
    keys: ApiKeys,
    **options: Any,
) -> None:
    """Serve the OpenAI API alone, for a Triton that is already running steadylm's models, or for replicas on Ray."""
    from steadylm.gateway.process import run_gateway  # FastAPI takes half a second to import
    from steadylm.gateway.upstream import TritonUpstream

    gateway_settings = resolve_with_notices(options).gateway
    if ray_address:
        with listen_for_gateway(host, port or OPENAI_PORT, keys, taken=()) as listener:
            serve_existing_replicas(ray_address, listener, keys, gateway_settings)
        return
    address = triton_url.removeprefix("grpc://").rstrip("/")
    if not _is_host_and_port(address):
        raise click.BadParameter("give the host and port of Triton's gRPC service, as in localhost:8001")
    metrics_address = metrics_url and metrics_url.removeprefix("http://").removesuffix("/metrics").rstrip("/")
    if metrics_address and not _is_host_and_port(metrics_address):
        raise click.BadParameter("give the host and port of Triton's metrics service, as in localhost:8002")
    with listen_for_gateway(host, port or OPENAI_PORT, keys, taken=()) as listener:
        click.echo(
            f"The OpenAI API is at http://{local_address(*listener.getsockname()[:2])}/v1, for Triton at {address}"
        )
        connect = partial(TritonUpstream, address, metrics_address)
        run_gateway(listener, connect, keys, Settings.drain_timeout_s, settings=gateway_settings)


def _is_host_and_port(address: str) -> bool:
    return "/" not in address and address.rpartition(":")[2].isdigit()


@click.command(cls=SettingsCommand)
@click.argument("model", required=False)
@scaling_options
@option("--remove", is_flag=True, help="Drain and remove the replicas instead.")
@setting_options
def deploy(remove: bool, **options: Any) -> None:
    """Start, scale or update replicas of MODEL on a Ray cluster, and leave them running.

    Give all of the settings each time. If any has changed, the replicas are drained and replaced in turn.
    """
    if not options["ray_address"]:
        raise click.UsageError("Give the cluster's --ray-address.")
    if not (remove or options["replicas"] or options["max_replicas"]):
        raise click.UsageError("Give --replicas, or --remove.")
    settings, scaling = Settings(**given_settings(options)), _scaling_config(options)
    assert scaling
    if remove:
        remove_replicas(options["ray_address"])
    else:
        deploy_replicas(settings, scaling, options["ray_address"])
    click.echo("The replicas are gone." if remove else "The replicas are running.")


def _scaling_config(options: dict[str, Any]) -> ScalingConfig | None:
    """None for a single server without Ray."""
    minimum, maximum, target = options["replicas"], options["max_replicas"], options["requests_per_replica"]
    if not (minimum or maximum or target or options["ray_address"]):
        return None
    if target and not maximum:
        raise SetupError("--requests-per-replica is for autoscaling, and so needs --max-replicas.")
    return ScalingConfig(minimum or 1, maximum or minimum or 1, target or REQUESTS_PER_REPLICA)


@click.command(cls=SettingsCommand)
@click.argument("model", required=False)
@option("--checkpoint", is_flag=True, help="Check the model's files instead, without loading the weights.")
@gateway_options
@triton_options
@model_options
@scaling_options
@setting_options
@click.pass_context
def check(context: click.Context, /, checkpoint: bool, **options: Any) -> None:
    """Show the settings that `serve` would use with the same arguments, and where each comes from.

    Nothing is started, and the model is opened only with --checkpoint.
    """
    models = resolve_models(options)
    _scaling_config(options)  # for its errors
    explicit_models(options)
    for name, resolved in models.items():
        if len(models) > 1:
            click.echo(f"\n{name or 'The unnamed model'}:")
        if checkpoint:
            check_loadable(resolved.settings)
        else:
            _print_settings(resolved, context)


def _print_settings(resolved: ResolvedSettings, context: click.Context) -> None:
    rows = [("Setting", "Value", "From")]
    for name, value in (asdict(resolved.settings) | asdict(resolved.gateway)).items():
        origins = resolved.origins.get(name, ["default"])
        rows.append((name, format_value(value), "; over ".join(reversed(origins))))
    rows += _given_server_options(context)
    name_width = max(len(name) for name, _, _ in rows)
    value_width = min(max(len(value) for _, value, _ in rows), _MAX_VALUE_WIDTH)
    for name, value, origin in rows:
        click.echo(f"{name:{name_width}}  {value:{value_width}}  {origin}")
    if resolved.notices:
        click.echo("\n".join(["", *resolved.notices]))


def _given_server_options(context: click.Context) -> Iterator[tuple[str, str, str]]:
    """Defaults are left out, because the default ports depend on which are free when the server starts."""
    for flag in context.command.params:
        name = str(flag.name)
        source = context.get_parameter_source(name)
        if name not in ALL_SETTINGS and name != "yaml_file" and source and source is not ParameterSource.DEFAULT:
            origins = {ParameterSource.ENVIRONMENT: f"variable {flag.envvar}", ParameterSource.DEFAULT_MAP: "file"}
            origin = origins.get(source, f"flag {flag.opts[0]}")
            yield name, "(hidden)" if name in SECRET_OPTIONS else format_value(context.params[name]), origin
