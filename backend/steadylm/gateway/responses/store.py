"""Keeps recent responses in the gateway's memory, so that a later request with the same API key can refer to them."""

import contextlib
import heapq
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec

from steadylm.config.settings import GatewaySettings
from steadylm.gateway.errors import ApiError

MAX_RESPONSES = 2**16
MAX_IDLE_S = 24 * 3600
MAX_COPIED_BYTES = 256 * 2**20
"""For the parsed copies of stored items that all requests in progress hold."""
_SMALL_COPY_BYTES = 2**14
_ENTRY_OVERHEAD_BYTES, _ITEM_OVERHEAD_BYTES = 1024, 48


class StoredResponse(msgspec.Struct, frozen=True, gc=False):
    """It holds encoded JSON, which the garbage collector does not have to scan."""

    id: str
    previous_id: str | None
    """A chain's earlier items are not copied, so a chain's memory is linear in its length."""
    input: tuple[bytes, ...]
    """The request's own items. A reference stays a reference."""
    output: tuple[bytes, ...]
    """The output items, in the form of input items."""
    body: bytes
    """The response as the client got it."""


class _Entry(msgspec.Struct, gc=False):
    key: bytes
    response: StoredResponse
    num_bytes: int
    used_at_s: float


@dataclass(slots=True)
class _Share:
    """What one key holds, least recently used first."""

    entries: OrderedDict[str, _Entry] = field(default_factory=OrderedDict)
    num_bytes: int = 0


class ResponseStore:
    """`key` is the digest of an API key. A key sees only its own responses.

    A full store evicts from the key that holds the most. So with N keys in the store, a key that holds at most 1/N of
    it loses nothing, whatever the others send.
    """

    def __init__(
        self, max_bytes: int = GatewaySettings.response_store_bytes, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """With a `max_bytes` of 0, nothing is stored."""
        self._max_bytes, self._clock = max_bytes, clock
        self.num_bytes = self._copied_bytes = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # of all keys, least recently used first
        self._shares: dict[bytes, _Share] = {}
        # A heap of (-num_bytes, key). Every share has a record of at least its present size.
        self._sizes: list[tuple[int, bytes]] = []

    @property
    def is_enabled(self) -> bool:
        return self._max_bytes > 0

    def put(self, key: bytes, response: StoredResponse) -> bool:
        """Return False, and evict nothing, if the response is larger than both the free room and its key's part."""
        self._expire()
        num_bytes = self._charge(response)
        num_keys = len(self._shares) + (key not in self._shares)
        if num_bytes > max(self._max_bytes - self.num_bytes, self._max_bytes // num_keys):
            return False
        share = self._shares.setdefault(key, _Share())
        self._entries[response.id] = share.entries[response.id] = _Entry(key, response, num_bytes, self._clock())
        share.num_bytes += num_bytes
        self.num_bytes += num_bytes
        self._record_size(key)
        while self.num_bytes > self._max_bytes:
            self._remove(next(iter(self._largest_share().entries)))
        assert response.id in self._entries
        return True

    def get(self, key: bytes, response_id: str) -> StoredResponse | None:
        """This counts as a use, so a conversation that goes on keeps its beginning."""
        self._expire()
        entry = self._entries.get(response_id)
        if entry is None or entry.key != key:
            return None
        entry.used_at_s = self._clock()
        self._entries.move_to_end(response_id)
        self._shares[key].entries.move_to_end(response_id)
        return entry.response

    def delete(self, key: bytes, response_id: str) -> bool:
        if self.get(key, response_id) is None:
            return False
        self._remove(response_id)
        return True

    @contextlib.contextmanager
    def accounting_for_copies(self) -> Iterator[Callable[[int], None]]:
        """Yield the function that one request calls with the size of each stored item, before it parses the item.

        The limit on bodies in progress sees only such a request's small body. A request that is alone always passes.
        """
        own_bytes = 0

        def reserve(num_bytes: int) -> None:
            nonlocal own_bytes
            is_exempt = own_bytes + num_bytes <= _SMALL_COPY_BYTES or own_bytes == self._copied_bytes
            if not is_exempt and self._copied_bytes + num_bytes > MAX_COPIED_BYTES:
                raise ApiError(429, "the conversations in progress fill the gateway's memory; try again soon")
            own_bytes += num_bytes
            self._copied_bytes += num_bytes

        try:
            yield reserve
        finally:
            self._copied_bytes -= own_bytes

    def _charge(self, response: StoredResponse) -> int:
        """A response counts as at least 1/MAX_RESPONSES of the store, so the limit on bytes limits entries too."""
        items = response.input + response.output
        size = _ENTRY_OVERHEAD_BYTES + len(response.body) + sum(map(len, items)) + _ITEM_OVERHEAD_BYTES * len(items)
        return max(size, -(-self._max_bytes // MAX_RESPONSES))

    def _expire(self) -> None:
        oldest_kept_s = self._clock() - MAX_IDLE_S
        while (oldest := next(iter(self._entries.values()), None)) and oldest.used_at_s < oldest_kept_s:
            self._remove(oldest.response.id)

    def _remove(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        share = self._shares[entry.key]
        del share.entries[response_id]
        share.num_bytes -= entry.num_bytes
        self.num_bytes -= entry.num_bytes
        if not share.entries:
            del self._shares[entry.key]

    def _record_size(self, key: bytes) -> None:
        heapq.heappush(self._sizes, (-self._shares[key].num_bytes, key))
        if len(self._sizes) > 2 * len(self._shares):
            self._sizes = [(-share.num_bytes, each) for each, share in self._shares.items()]
            heapq.heapify(self._sizes)

    def _largest_share(self) -> _Share:
        """A server without keys takes any text as one, so there can be too many shares to search."""
        while True:
            negated_size, key = self._sizes[0]
            share = self._shares.get(key)
            if share is None:
                heapq.heappop(self._sizes)
            elif share.num_bytes != -negated_size:
                heapq.heapreplace(self._sizes, (-share.num_bytes, key))
            else:
                return share
