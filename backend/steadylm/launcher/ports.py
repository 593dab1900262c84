"""Chooses the ports of Triton and of the gateway."""

import errno
import ipaddress
import itertools
import socket
from collections.abc import Collection
from dataclasses import dataclass

import click

from steadylm.config.api_keys import ApiKeys
from steadylm.system.errors import SetupError

OPENAI_PORT = 9000
_DEFAULTS = {"--http-port": 8000, "--grpc-port": 8001, "--metrics-port": 8002}


@dataclass(frozen=True)
class TritonPorts:
    host: str
    http: int
    grpc: int
    metrics: int

    def address(self, port: int) -> str:
        return local_address(self.host, port)


def local_address(host: str, port: int) -> str:
    """Returns `host:port` as a client on this machine would write it."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def choose_ports(host: str, http: int | None, grpc: int | None, metrics: int | None, openai: int) -> TritonPorts:
    """A default port moves only if the user has given that port to another service. A busy port is an error."""
    requested = dict(zip(_DEFAULTS, (http, grpc, metrics), strict=True))
    taken = {port: flag for flag, port in requested.items() if port}
    if len(taken) < sum(map(bool, requested.values())) or (openai in taken and openai != OPENAI_PORT):
        raise SetupError("--http-port, --grpc-port, --metrics-port and --port must all differ.")
    taken.setdefault(openai, "--port")

    chosen = []
    for flag, default in _DEFAULTS.items():
        port = requested[flag] or default
        if not requested[flag] and port in taken:
            port = next(p for p in itertools.count(8003) if p not in taken and not _bind_error(host, p))
            click.echo(f"{taken[default]} has {default}, so Triton's {flag} moves to {port}.", err=True)
        if problem := _bind_error(host, port):
            raise SetupError(f"Port {port} cannot be opened on {host} ({problem}); choose another with {flag}.")
        taken[port] = flag
        chosen.append(port)
    return TritonPorts(host, *chosen)


def listen_for_gateway(host: str, port: int | None, keys: ApiKeys, taken: Collection[int]) -> socket.socket:
    """Without `port`, takes the first free port from 9000 up, so that several servers can share a machine."""
    if port is None:
        port = next(p for p in itertools.count(OPENAI_PORT) if p not in taken and not _bind_error(host, p, "--host"))
        if port != OPENAI_PORT:
            click.echo(f"Port {OPENAI_PORT} is taken, so the OpenAI API moves to {port}.", err=True)
    if problem := "Triton has it" if port in taken else _bind_error(host, port, "--host"):
        raise SetupError(f"Port {port} cannot be opened on {host} ({problem}); choose another with --port.")
    listener = socket.create_server((host, port), family=_family(host), dualstack_ipv6=host == "::")
    if not keys.names and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        click.echo(f"The OpenAI API is open on {host} to anyone who can reach it; --api-key would guard it.", err=True)
    return listener


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _bind_error(host: str, port: int, host_flag: str = "--triton-host") -> str:
    """Returns why the port cannot be opened, or "".

    Triton would report this only after the model has loaded, and it would share a busy gRPC port without an error.
    """
    try:
        with socket.socket(_family(host)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise SetupError(f"{host_flag} {host} is not an address of this machine ({error.strerror}).") from None
        return str(error.strerror).lower()
    return ""
