"""Keeps recent responses, so that a later request can refer to them."""

DEFAULT_STORE_BYTES = 256 * 2**20


class ResponseStore:
    def __init__(self, max_bytes: int = DEFAULT_STORE_BYTES) -> None:
        """With a `max_bytes` of 0, nothing is stored."""
        self._max_bytes = max_bytes
