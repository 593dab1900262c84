"""The entry point for Ray Serve config files such as KubeRay's: replicas and their gateways as one application."""

from typing import Any

import click

from steadylm.config.sources import resolve_settings
from steadylm.config.yaml_file import parsed_yaml_source
from steadylm.replicas.placement import REQUESTS_PER_REPLICA, ScalingConfig, check_count, resolve_placement
from steadylm.replicas.ray.deployment import build_gateway_application, build_replicas_application
from steadylm.system.errors import SetupError, did_you_mean, short_repr

_ARGUMENTS = ("settings", "replicas", "max_replicas", "requests_per_replica", "gateways")
_KEEP_ALIVE_NOTICE = (
    "Ignoring keep_alive_timeout_s: Ray Serve's proxy owns the connections; set it in Serve's `http_options`."
)


def build(args: dict[str, Any]) -> Any:
    """`args["settings"]` has the keys of a settings file."""
    for name in args.keys() - set(_ARGUMENTS):
        raise SetupError(f"{short_repr(name)} is not one of the application's args{did_you_mean(name, _ARGUMENTS)}.")
    resolved = resolve_settings(parsed_yaml_source(args.get("settings"), "settings"), has_gateway=True)
    for notice in resolved.notices:
        click.echo(notice, err=True)
    if "keep_alive_timeout_s" in resolved.origins:
        click.echo(_KEEP_ALIVE_NOTICE, err=True)
    # The cluster may have no workers yet, so replicas get GPUs only with an explicit `device: cuda`.
    settings = resolve_placement(resolved.settings, has_gpus=False, default_cores=1)
    minimum, target = args.get("replicas", 1), args.get("requests_per_replica", REQUESTS_PER_REPLICA)
    replicas = build_replicas_application(settings, ScalingConfig(minimum, args.get("max_replicas", minimum), target))
    num_gateways = check_count("gateways", args.get("gateways", 1))
    return build_gateway_application(replicas, num_gateways, settings.drain_timeout_s, resolved.gateway)
