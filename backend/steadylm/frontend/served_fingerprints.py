"""The fingerprints of a running model, with and without each adapter. They follow its updates."""

import dataclasses
import threading
from collections import deque
from collections.abc import Iterable, Mapping

from steadylm.protocol.fingerprint import Fingerprint
from steadylm.protocol.response import ServerInfo

_MAX_REPLACED = 16


class ServedFingerprints:
    """Safe to use from several threads. No method reads a file, so the dispatcher's lock may be held."""

    def __init__(self, parts: Mapping[str, str], adapter_digests: Mapping[str, str]) -> None:
        """`adapter_digests` are by engine key."""
        self.base = Fingerprint(parts)
        """The fingerprint of the current weights, without an adapter."""
        self._adapter_digests = dict(adapter_digests)
        self._in_use: dict[str, Fingerprint] = {}  # by engine key, those that responses have carried
        self._replaced: deque[Fingerprint] = deque(maxlen=_MAX_REPLACED)
        self._lock = threading.Lock()

    def digest(self, lora_key: str) -> str:
        """The `system_fingerprint` of the current weights with this adapter, or with none for an empty key."""
        with self._lock:
            if lora_key not in self._in_use:
                adapted = self.base.with_adapter(self._adapter_digests[lora_key]) if lora_key else self.base
                self._in_use[lora_key] = adapted
            return self._in_use[lora_key].digest

    def replace_parts(self, parts: Mapping[str, str]) -> None:
        """Call this when no request has the old weights any more, and none has the new ones yet."""
        with self._lock:
            self.base = Fingerprint({**self.base.parts, **parts})
            self._replaced.extend(self._in_use.values())
            self._in_use = {}

    def add_adapter(self, lora_key: str, digest: str) -> None:
        with self._lock:
            self._adapter_digests[lora_key] = digest

    def remove_adapters(self, lora_keys: Iterable[str]) -> None:
        """No request may have one of these keys."""
        with self._lock:
            for key in lora_keys:
                self._adapter_digests.pop(key, None)  # one that the engine has refused was never added
                if key in self._in_use:
                    self._replaced.append(self._in_use.pop(key))

    def describe(self, server_info: ServerInfo, served_keys: Mapping[str, str]) -> ServerInfo:
        """Fills in the fields on fingerprints. `served_keys` has the engine key of each adapter's name."""
        with self._lock:
            current_keys, digests = {"", *served_keys.values()}, self._adapter_digests
            retired = [fingerprint for key, fingerprint in self._in_use.items() if key not in current_keys]
            return dataclasses.replace(
                server_info,
                system_fingerprint=self.base.digest,
                fingerprint_parts=self.base.parts,
                # An update may have removed an adapter since `served_keys` was read.
                adapter_digests={name: digests[key] for name, key in served_keys.items() if key in digests},
                replaced_fingerprints=[each.parts for each in [*self._replaced, *retired][-_MAX_REPLACED:]],
            )
