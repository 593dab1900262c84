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

ADAPTER_PART = "adapter"
GRAMMAR_LIBRARY_PART = "llguidance"
"""This part cannot change the answer to a request that has no grammar."""
IMAGE_LIBRARY_PART = "image_libraries"
"""This part cannot change the answer to a request that has no image."""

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

    def differences(self, other: "Fingerprint", ignored: Collection[str] = ()) -> list[str]:
        """Returns the names of the parts that differ, or that only one of the two has."""
        names = dict.fromkeys([*self.parts, *other.parts])
        return [name for name in names if name not in ignored and self.parts.get(name) != other.parts.get(name)]


def settings_of(parts: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings that give a server of the same files these parts. No setting that names a file is included.

    `parts` may come from anyone, so an unknown part or value is ignored. A `device` other than the CPU is ignored too,
    because this machine may lack it.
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
