"""What a transport does, and which one a URL names."""

from collections.abc import AsyncGenerator
from typing import Protocol
from urllib.parse import urlsplit

from steadylm_client._request import Request
from steadylm_client._results import Response

DEFAULT_URL = "grpc://127.0.0.1:8001"
_DEFAULT_PORTS = {"grpc": 8001, "http": 8000}


class Transport(Protocol):
    """It connects on first use, and belongs to that event loop from then on."""

    def send(self, request: Request) -> AsyncGenerator[Response, None]:
        """Raises ClientError. Closing the generator closes the call."""

    async def close(self) -> None: ...


def transport_for(url: str) -> Transport:
    """Each library takes a noticeable time to load, so only the one in use is imported."""
    scheme, address = _parse(url)
    if scheme == "http":
        from steadylm_client._http import HttpTransport

        return HttpTransport(address)
    from steadylm_client._grpc import GrpcTransport

    return GrpcTransport(address)


def _parse(url: str) -> tuple[str, str]:
    problem = ValueError(f"the URL must be grpc://HOST:PORT, http://HOST:PORT or HOST:PORT, not {url!r}")
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        port = parts.port
    except ValueError:
        raise problem from None
    extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or extras:
        raise problem
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return parts.scheme, f"{host}:{_DEFAULT_PORTS[parts.scheme] if port is None else port}"
