"""Fetches an image's URL from a host that the operator has listed in `allowed_media_domains`.

The list is the only thing that keeps a client from having the gateway call its neighbors on a private network. So one
parser reads each URL for both the check and the connection, and every redirect is checked like the first URL.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from steadylm.gateway.errors import ApiError
from steadylm.multimodal.files import ImageError
from steadylm.system.errors import short_repr

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

FETCH_TIMEOUT_S = 10
MAX_REDIRECTS = 3
MAX_FETCHES = 256
"""At one time. Each takes a file descriptor."""
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",  # so that the limit on bytes is one on memory too
    "User-Agent": "steadylm",
}
_SEND_DATA_URL = "send the file as a data: URL, in the form data:image/png;base64,DATA"

hold_memory: ContextVar[Callable[[int], None]] = ContextVar("hold_memory")
"""Counts bytes as part of the current request's body until the request is over, or raises 429."""
_free_fetches = threading.Semaphore(MAX_FETCHES)


async def fetch_image(given_url: str, allowed_hosts: Sequence[str], max_bytes: int) -> bytes:
    """The caller limits the time. A file over `max_bytes` is returned cut short, just past that. Raises ImageError."""
    url = _allowed_url(given_url, allowed_hosts)
    import aiohttp  # importing it costs 0.2 s and 10 MB

    try:
        with _fetch_slot():
            # A session of its own shares no connection with other clients' fetches. It reads no proxy and no .netrc.
            jar = aiohttp.DummyCookieJar()
            async with aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False, cookie_jar=jar) as session:
                return await _follow_redirects(session, url, allowed_hosts, max_bytes)
    except ImageError:
        raise
    except (aiohttp.ClientError, ValueError) as error:  # its text could quote a URL's password or signature
        raise ImageError(f"could not be fetched from {url.raw_host} ({type(error).__name__})") from None


@contextlib.contextmanager
def _fetch_slot() -> Iterator[None]:
    if not _free_fetches.acquire(blocking=False):
        raise ApiError(429, f"the gateway is fetching {MAX_FETCHES} images, which is its limit; try again soon")
    try:
        yield
    finally:
        _free_fetches.release()


async def _follow_redirects(
    session: "ClientSession", url: "URL", allowed_hosts: Sequence[str], max_bytes: int
) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return await _read_body(response, max_bytes)
            url = url.join(_parse_url(response.headers["Location"]))
        if not _is_listed(url, allowed_hosts):
            raise ImageError("is redirected to a host that is not in this server's allowed_media_domains")
    raise ImageError(f"could not be fetched, as it is redirected more than {MAX_REDIRECTS} times")


def _parse_url(text: str) -> "URL":
    """A valid path and query keep their exact escapes, because a signed URL's signature covers them."""
    from yarl import URL

    url = URL(text)
    if not re.fullmatch("[!-~]+", text):
        return url
    given = URL(text, encoded=True)
    path, query = given.raw_path, given.raw_query_string
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _allowed_url(text: str, allowed_hosts: Sequence[str]) -> "URL":
    if not re.match(r"\s*https?://", text, re.IGNORECASE):
        raise ImageError(f"is not a data:, http: or https: URL, and the server reads no files; {_SEND_DATA_URL}")
    if not allowed_hosts:
        raise ImageError(f"is a web address, and this server fetches none (allowed_media_domains); {_SEND_DATA_URL}")
    try:
        url = _parse_url(text.strip())
        is_listed, host = _is_listed(url, allowed_hosts), short_repr(url.host_port_subcomponent or "")
    except ValueError:
        raise ImageError("is not a valid URL") from None
    if not is_listed:
        raise ImageError(f"is on {host}, which is not in this server's allowed_media_domains; {_SEND_DATA_URL}")
    return url


def _is_listed(url: "URL", allowed_hosts: Sequence[str]) -> bool:
    """An entry without a port allows only the scheme's own port. It does not allow subdomains."""
    if url.scheme not in ("http", "https") or not (host := url.host_subcomponent):
        return False
    return f"{host}:{url.port}" in allowed_hosts or (url.is_default_port() and host in allowed_hosts)


async def _read_body(response: "ClientResponse", max_bytes: int) -> bytes:
    if response.status != 200:
        raise ImageError(f"could not be fetched, as {response.url.raw_host} answered with HTTP {response.status}")
    body = bytearray()
    while len(body) <= max_bytes and (chunk := await response.content.readany()):
        hold_memory.get()(len(chunk))
        body += chunk
    return bytes(body)
