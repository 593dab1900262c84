"""Every use of Ray's private interfaces. Check this file when upgrading Ray."""

import contextlib
import ipaddress
from collections.abc import Awaitable, Iterator
from typing import Any
from unittest import mock

import ray


@contextlib.contextmanager
def without_api_server() -> Iterator[None]:
    """Even with the dashboard and usage reports off, Ray's API server queries three clouds' metadata addresses."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def keep_replica_port_on_loopback() -> None:
    """Each replica of Serve opens a gRPC port on every address, even if its node has only loopback."""
    from ray.serve._private import replica

    if ipaddress.ip_address(host := ray.util.get_node_ip_address()).is_loopback:
        add_port, address = replica.add_port_to_grpc_server, f"[{host}]:0" if ":" in host else f"{host}:0"
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def versioned(deployment: Any, version: str) -> Any:
    """Without a version, Serve replaces every replica when only their number changes."""
    return deployment.options(version=version, _internal=True)


async def each_result(broadcast: Any) -> list[Awaitable[Any]]:
    """A broadcast's public methods wait for all replicas, so one that hangs would hide the others."""
    return [result.get_async() for result in await broadcast._fetch_replica_results_async()]
