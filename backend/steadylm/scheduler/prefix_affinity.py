"""Prefix-aware routing: a prompt goes to the engine or replica that has seen most of it, unless that one is busy.

The router remembers what it has sent where, and never asks a KV cache. A wrong guess costs only a prefill.
"""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from steadylm.protocol.request import SequenceRequest

Target = TypeVar("Target", bound=Hashable)

_MIN_CHUNK_BYTES, _CHUNK_DIVISOR = 128, 64  # chunks grow with the prefix, so that 2 MB has only about 400 keys
_MAX_PREFIXES = 2**16
_LOAD_RATIO, _LOAD_SLACK = 1.25, 4  # a target is busy if its load exceeds `least * ratio + slack`
_FORKS_PER_COPY = 8
"""A prefix that many prompts continue, such as a system prompt, is worth caching on one more target per this many."""


def prefix_keys(data: bytes, salt: bytes = b"") -> list[bytes]:
    """Hashes ever longer prefixes of `data`. Prompts with different salts share no key."""
    digest, keys, start = hashlib.blake2b(hashlib.sha256(salt).digest(), digest_size=8), [], 0
    while (end := start + max(_MIN_CHUNK_BYTES, start // _CHUNK_DIVISOR)) <= len(data):
        digest.update(data[start:end])
        keys.append(digest.digest())
        start = end
    return keys


def request_keys(request: SequenceRequest) -> list[bytes]:
    ids = array("i", request.prompt_ids)
    for image in request.images:  # all images have the same tokens, so each one's first token stands for its content
        ids[image.spans[0].start] = int.from_bytes(image.digest[:4], signed=True)
    return prefix_keys(ids.tobytes(), repr((request.cache_salt, request.lora_name)).encode())


@dataclass(slots=True)
class _Prefix:
    holders: dict[Hashable, None] = field(default_factory=dict)  # the targets that were sent it, the oldest first
    forks: int = 0  # the number of prompts whose longest known prefix was this one


class PrefixAffinity:
    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, _Prefix] = OrderedDict()  # least recently used first
        self._round_robin = itertools.count()

    def choose(self, keys: Sequence[bytes], loads: Mapping[Target, int]) -> Target:
        """Picks the target for a prompt. `loads` maps each eligible target to its number of requests in progress."""
        known = [self._prefixes[key] for key in itertools.takewhile(self._prefixes.__contains__, keys)]
        candidates = self._candidates(known, loads)
        least = min(loads[target] for target in candidates)
        tied = [target for target in candidates if loads[target] == least]
        chosen = tied[next(self._round_robin) % len(tied)] if len(tied) > 1 else tied[0]
        self._remember(keys, chosen, max_holders=2 * len(loads))
        return chosen

    def forget(self, target: Hashable) -> None:
        """Call this when a target has lost its KV cache."""
        for prefix in self._prefixes.values():
            prefix.holders.pop(target, None)

    def _candidates(self, known: list[_Prefix], loads: Mapping[Target, int]) -> list[Target]:
        least = min(loads.values())
        if known:
            known[-1].forks += 1
        for prefix in reversed(known):
            is_common = prefix.forks > 2  # a second copy would be reused, so less imbalance is tolerated
            limit = least + 1 if is_common else least * _LOAD_RATIO + _LOAD_SLACK
            if holders := [target for target in loads if target in prefix.holders and loads[target] <= limit]:
                others = [target for target in loads if target not in prefix.holders and loads[target] == least]
                return others if others and prefix.forks >= _FORKS_PER_COPY * len(prefix.holders) else holders
        return list(loads)

    def _remember(self, keys: Sequence[bytes], target: Hashable, max_holders: int) -> None:
        for key in reversed(keys):  # so that the end of a prompt is evicted before its start
            prefix = self._prefixes.setdefault(key, _Prefix())
            self._prefixes.move_to_end(key)
            prefix.holders[target] = None
            if len(prefix.holders) > max_holders:  # replicas that have gone must not pile up
                del prefix.holders[next(iter(prefix.holders))]
        while len(self._prefixes) > _MAX_PREFIXES:
            self._prefixes.popitem(last=False)
