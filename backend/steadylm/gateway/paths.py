"""The path that a request means, however its client wrote it, and what to say if no route has that path."""

import re
from collections.abc import Collection

from steadylm.system.errors import short_repr

_SCHEME_AND_HOST = re.compile("^https?://[^/]*", re.IGNORECASE)
_MODEL_CARD = re.compile("/+v1/+models/(.+)", re.DOTALL)


def canonical_path(target: str) -> str:
    """Drops the scheme and host that a proxy may send, and the extra slashes that come of joining URLs.

    The key check and the router both get this path. It begins with a slash, so it cannot merge with a route's prefix.
    """
    if target.startswith("/") and not target.endswith("/") and "//" not in target:
        return target
    path = _SCHEME_AND_HOST.sub("", target)
    if card := _MODEL_CARD.fullmatch(path):
        return f"/v1/models/{card[1]}"  # a model's name may be a folder's path, so its slashes count
    return "/" + "/".join(filter(None, path.split("/")))


def not_found_message(path: str, routes: Collection[str]) -> str:
    """Most wrong paths come from a client's base URL, which some clients extend with /v1 and others do not."""
    problem = f"there is no route {short_repr(path)}"
    if f"/v1{path}" in routes:
        return f"{problem}; add /v1 to the client's base URL, so that it calls /v1{path}"
    if meant := max(filter(path.endswith, routes), key=len, default=None):
        extra = short_repr(path.removesuffix(meant))
        return f"{problem}; remove {extra} from the client's base URL, so that it calls {meant}"
    return f"{problem}; /openapi.json lists the routes"
