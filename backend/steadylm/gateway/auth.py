"""Who may call which route, and which user a request counts for when the engine shares out its tokens."""

import hashlib

from starlette.datastructures import Headers, MutableHeaders

from steadylm.config.api_keys import ADMIN_NAME, ApiKeys
from steadylm.gateway.errors import ApiError

PROBE_PATHS = ("/health", "/health_generate", "/version")
"""These need no key."""
UPDATE_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/update_weights")
"""These change what every user is served. So a server with API keys refuses them unless it has an admin key too."""
ADMIN_PATHS = ("/status", "/trace", "/metrics", "/perf_metrics", "/prometheus/", "/requests/", *UPDATE_PATHS)
"""The beginnings of the paths that need the admin key, if there is one."""
_MAX_USER_LENGTH = 64
_WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"


class Authenticator:
    """Keys are looked up by their digests, so that timing reveals nothing about a key, not even its length."""

    def __init__(self, keys: ApiKeys) -> None:
        self._names = {_digest(key): name for key, name in keys.names.items()}
        self._admin_digest = _digest(keys.admin_key) if keys.admin_key else None
        self._valid_digests = {*self._names, self._admin_digest}
        self._has_several_names = len(set(self._names.values())) > 1

    def check(self, path: str, scope_headers: list[tuple[bytes, bytes]]) -> str | None:
        """Raise 401 or 403 unless the request may go on. Return its key's name, if the keys tell users apart.

        Anthropic's clients may send both headers, one of them with a dummy. If only `x-api-key` holds a valid key,
        `Authorization` is removed from the request, so that `key_digest` gives the key that was accepted.
        """
        needs_admin_key = self._admin_digest is not None and path.startswith(ADMIN_PATHS)
        if path in PROBE_PATHS or not (self._names or needs_admin_key):
            return None
        headers = Headers(raw=scope_headers)
        digest = key_digest(headers)
        if digest not in self._valid_digests:
            digest = _header_digest(headers.get("x-api-key", ""))
            if digest not in self._valid_digests:
                raise ApiError(401, _WRONG_KEY, code="invalid_api_key")
            del MutableHeaders(raw=scope_headers)["authorization"]
        if needs_admin_key and digest != self._admin_digest:
            raise ApiError(403, "this route needs the server's admin key", code="admin_key_required")
        if path in UPDATE_PATHS and self._admin_digest is None:
            cause = "this route needs an admin key, and the server has none; start it with --admin-key"
            raise ApiError(403, cause, code="admin_key_required")
        return self._names.get(digest, ADMIN_NAME) if self._has_several_names else None


def key_digest(headers: Headers) -> bytes:
    """The digest of the API key that a request was accepted with. A server without keys accepts any."""
    scheme, _, bearer_key = headers.get("authorization", "").partition(" ")
    return _header_digest(bearer_key if bearer_key and scheme.lower() == "bearer" else headers.get("x-api-key", ""))


def fair_share_user(key_name: str | None, user_field: str | None) -> str:
    """A key's name wins, because a client could vary its `user` field to take more shares.

    A long or unprintable `user` is replaced by its digest. That is longer than any `user` that is kept as it is, so two
    users never merge.
    """
    user = key_name or user_field or ""
    if len(user) <= _MAX_USER_LENGTH and user.isprintable():
        return user
    return f"sha256:{_digest(user).hex()}"


def _header_digest(key: str) -> bytes:
    return hashlib.sha256(key.strip(" \t").encode("latin-1")).digest()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()
