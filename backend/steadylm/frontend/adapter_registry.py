"""The LoRA adapters that requests may name now, and the earlier ones that running requests still use."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping

from steadylm.checkpoint.lora import LoRAAdapter, adapter_name
from steadylm.frontend.dispatcher import LiveRequests


class AdapterRegistry:
    """A request takes its adapter's key when it is accepted, and keeps it whatever happens to the name afterwards.

    Any thread may use `keys` and `lease`. One thread at a time may use the rest.
    """

    def __init__(self, names: Iterable[str]) -> None:
        """`names` are the adapters that the engines were started with. Each is its own key."""
        self.keys: Mapping[str, str] = {name: name for name in names}
        """The engine's key for each name. A change makes a new mapping."""
        self._retired: set[str] = set()
        self._descriptors: dict[str, int] = {}  # by key
        self._leases: dict[object, set[str]] = {}  # for each, the keys that were retired while it was open
        self._lock = threading.Lock()

    @property
    def num_retired(self) -> int:
        return len(self._retired)

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """A key that is read in this block stays valid to its end, by when the dispatcher must have the request."""
        with self._lock:
            self._leases[lease := object()] = set()
        try:
            yield
        finally:
            with self._lock:
                del self._leases[lease]

    def open(self, name: str, snapshot: str) -> str:
        """Returns the key of an adapter that is not served yet. The snapshot stays readable even if it is deleted."""
        descriptor = os.open(snapshot, os.O_RDONLY)
        try:
            key = LoRAAdapter.open(name, f"/proc/{os.getpid()}/fd/{descriptor}").engine_key()
        except Exception:
            os.close(descriptor)
            raise
        self._descriptors[key] = descriptor
        self._retired.add(key)
        return key

    def serve(self, key: str) -> None:
        self._retired.remove(key)
        self._set(adapter_name(key), key)

    def retire(self, name: str) -> None:
        self._set(name, None)

    def unused_keys(self, live: LiveRequests) -> set[str]:
        """The retired adapters that no request uses, or can come to use."""
        with self._lock:  # first, because a request passes from a lease to the dispatcher
            used = {key for keys in self._leases.values() for key in keys}
        used.update(sequence.request.lora_name for request in live() for sequence in request.sequences)
        return self._retired - used

    def close(self, keys: Iterable[str]) -> None:
        """The engines must have dropped every sequence with one of these keys."""
        for key in keys:
            self._retired.remove(key)
            if key in self._descriptors:
                os.close(self._descriptors.pop(key))

    def _set(self, name: str, key: str | None) -> None:
        keys = dict(self.keys)
        replaced = {keys[name]} if name in keys else set()
        if key:
            keys[name] = key
        else:
            del keys[name]
        with self._lock:
            self.keys = keys
            for retired in (self._retired, *self._leases.values()):
                retired.update(replaced)
