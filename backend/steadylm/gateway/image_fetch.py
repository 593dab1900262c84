"""Fetches an image's URL from a host that the operator has listed in `allowed_media_domains`.

The list is the only thing that keeps a client from having the gateway call its neighbors on a private network. So one
parser reads each URL for both the check and the connection, and every redirect is checked like the first URL.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from steadylm.multimodal.files import ImageError
from steadylm.system.errors import short_repr

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

FETCH_TIMEOUT_S = 10
MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",  # so that the limit on bytes is one on memory too
    "User-Agent": "steadylm",
}
_SEND_DATA_URL = "send the file as a data: URL, in the form data:image/png;base64,DATA"

hold_memory: ContextVar[Callable[[int], None]] = ContextVar("hold_memory")
"""Counts bytes as part of the current request's body until the request is over, or raises 429."""


async def fetch_image(given_url: str, allowed_hosts: Sequence[str], max_bytes: int) -> bytes:
    """The caller limits the time. A file over `max_bytes` is returned cut short, just past that. Raises ImageError."""
    import aiohttp  # importing it costs 0.2 s and 10 MB

    url = _allowed_url(given_url, allowed_hosts)
    # A session of its own keeps no cookies or connections for other clients. It reads no proxy and no .netrc.
    session = aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar())
    try:
        async with session:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read_body(response, max_bytes)
                    url = _redirect_target(url, response.headers["Location"], allowed_hosts)
    except ImageError:
        raise
    except (aiohttp.ClientError, ValueError) as error:  # its text could quote a URL's password or signature
        raise ImageError(f"could not be fetched from {url.host} ({type(error).__name__})") from None
    raise ImageError(f"could not be fetched, as it is redirected more than {MAX_REDIRECTS} times")


def _allowed_url(text: str, allowed_hosts: Sequence[str]) -> "URL":
    from yarl import URL

    try:
        url = URL(text.strip()) if text.lstrip()[:8].lower().startswith(("http://", "https://")) else None
    except ValueError:
        url = None
    if url is None or not url.raw_host:
        raise ImageError(f"is not a data:, http: or https: URL, and the server reads no files; {_SEND_DATA_URL}")
    if not allowed_hosts:
        raise ImageError(f"is a web address, and this server fetches none (allowed_media_domains); {_SEND_DATA_URL}")
    if not _is_listed(url, allowed_hosts):
        host = short_repr(url.host_port_subcomponent or "")
        raise ImageError(f"is on {host}, which is not in this server's allowed_media_domains; {_SEND_DATA_URL}")
    return url


def _is_listed(url: "URL", allowed_hosts: Sequence[str]) -> bool:
    """An entry without a port allows only the scheme's own port. It does not allow subdomains."""
    names = {url.host_subcomponent, url.host}
    entries = {f"{name}:{url.port}" for name in names} | (names if url.is_default_port() else set())
    return not entries.isdisjoint(allowed_hosts)


def _redirect_target(url: "URL", location: str, allowed_hosts: Sequence[str]) -> "URL":
    target = url.join(type(url)(location))
    if target.scheme not in ("http", "https") or not target.raw_host or not _is_listed(target, allowed_hosts):
        raise ImageError("is redirected to a host that is not in this server's allowed_media_domains")
    return target


async def _read_body(response: "ClientResponse", max_bytes: int) -> bytes:
    if response.status != 200:
        raise ImageError(f"could not be fetched, as {response.url.host} answered with HTTP {response.status}")
    body = bytearray()
    while len(body) <= max_bytes and (chunk := await response.content.readany()):
        hold_memory.get()(len(chunk))
        body += chunk
    return bytes(body)
