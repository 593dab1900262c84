"""Starts or joins a Ray cluster, and deploys the replicas on it."""

import contextlib
import logging
import math
import re
import socket
import time
from collections.abc import Callable, Iterator

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from steadylm.config.settings import Settings
from steadylm.replicas.placement import ScalingConfig, replica_resources, resolve_placement
from steadylm.replicas.pool import ReplicaPool
from steadylm.replicas.ray import private_api
from steadylm.replicas.ray.deployment import LOGGING, RayTransport, Replica, build_replicas_application
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores

APPLICATION = "steadylm"
_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_TIMEOUT_S = 5

logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)  # Serve resets the level


@contextlib.contextmanager
def start_local(settings: Settings, scaling: ScalingConfig) -> Iterator[str]:
    """Starts a private Ray, and yields its address. Ray's CPUs are only a count, so many replicas may share a core."""
    with private_api.without_api_server():
        context = ray.init(
            "local",
            num_cpus=max(
                allowed_cores(),
                scaling.max_replicas * replica_resources(resolve_placement(settings, False, 1))["num_cpus"],
            ),
            resources={"TPU": 0},  # or Ray would ask a metadata address about any that it finds
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    try:
        gpus = round(ray.cluster_resources().get("GPU", 0))
        if (
            needed := scaling.replicas * replica_resources(resolve_placement(settings, gpus > 0, 1))["num_gpus"]
        ) > gpus:
            raise SetupError(f"{scaling.replicas} replicas need {needed} GPUs, and this machine has {gpus}.")
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()


@contextlib.contextmanager
def join(address: str) -> Iterator[str]:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()  # Ray tries for minutes
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(f"The Ray at {address} cannot be joined ({cause}); run this on one of its nodes.") from None
    try:
        yield address
    finally:
        ray.shutdown()


def is_deployed() -> bool:
    return APPLICATION in serve.status().applications


def deploy(settings: Settings, scaling: ScalingConfig) -> None:
    """Returns once all replicas run. Without `threads`, each gets an equal share of one machine's cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    machines = [round(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
    cores = max(min(machines) // math.ceil(scaling.max_replicas / len(machines)), 1)
    application = build_replicas_application(
        resolve_placement(settings, any("GPU" in node for node in nodes), cores), scaling
    )
    serve.start(proxy_location="Disabled", logging_config=LOGGING)
    try:
        serve.run(application, name=APPLICATION, route_prefix=None)
    except (RuntimeError, RayServeException) as error:
        ours = re.findall(r"SetupError: (.*)", str(error))
        raise SetupError(ours[-1] if ours else f"The replicas did not start. {error}") from None


def remove() -> None:
    """Returns once the replicas have drained and exited."""
    if is_deployed():
        serve.delete(APPLICATION, _blocking=False)
    while is_deployed():
        time.sleep(0.1)


def pool_factory() -> Callable[[], ReplicaPool]:
    handles = RayTransport(serve.get_deployment_handle(Replica.__name__, APPLICATION))
    return lambda: ReplicaPool(handles)
