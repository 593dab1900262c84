"""`Fingerprint`: the named parts that an answer depends on besides its request, and their digest.

Two servers with one fingerprint give a request the same tokens, logprob bits and text. The parts come from
`frontend/fingerprint_parts.py` and `engine/fingerprint_parts.py`, and docs/fingerprints.md lists them.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from steadylm.config.settings import NAMED_PATHS, SETTINGS, TEXT, Effect
from steadylm.system.errors import short_repr

ADAPTER_PART = "adapter"
GRAMMAR_LIBRARY_PART = "llguidance"
"""It cannot change the answer to a request that has no grammar."""
IMAGE_LIBRARY_PART = "image_libraries"
"""It cannot change the answer to a request that has no image."""

_DIGEST_LENGTH = 32


@dataclass(frozen=True)
class Fingerprint:
    parts: Mapping[str, str]
    """Each value is either a digest, as for `weights`, or short enough to read, as for `kv_cache_dtype`."""

    @cached_property
    def digest(self) -> str:
        """What a response carries as its `system_fingerprint`."""
        return f"fp_{digest_json(dict(self.parts))}"

    def with_adapter(self, adapter_digest: str) -> "Fingerprint":
        return Fingerprint({**self.parts, ADAPTER_PART: adapter_digest})

    def differences(self, other: "Fingerprint", ignored: Collection[str] = ()) -> dict[str, str]:
        """Maps each part that differs to this one's value and the other's, as in "'fp8' against 'float32'"."""

        def show(value: str | None) -> str:
            return "none" if value is None else short_repr(value, 160)

        return {
            name: f"{show(self.parts.get(name))} against {show(other.parts.get(name))}"
            for name in dict.fromkeys([*self.parts, *other.parts])
            if name not in ignored and self.parts.get(name) != other.parts.get(name)
        }


def settings_of(parts: Mapping[str, str]) -> dict[str, str]:
    """The flags' values with which a server of the same files gets these parts. None of them names a file.

    `parts` may come from anyone, so a part or a value that is not known is passed over. So is a GPU, which a machine
    may lack.
    """
    values = {"generation_config": "auto"} if "generation_config" in parts else {}
    for name, value in parts.items():
        setting = SETTINGS.get(name)
        if not setting or setting.effect in (Effect.NONE, Effect.LIMIT) or setting.value_type in (TEXT, NAMED_PATHS):
            continue
        with contextlib.suppress(ValueError):  # such as the `float32` that `auto` has led to
            setting.value_type.parse(value)
            values[name] = value
    if values.get("device") != "cpu":
        values = {name: value for name, value in values.items() if name not in ("device", "kernels")}
    return values


def digest_json(value: Any) -> str:
    """The first 128 bits of the SHA-256 of the value's compact JSON, with sorted keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
