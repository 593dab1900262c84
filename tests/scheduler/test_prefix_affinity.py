import random
from collections import Counter, deque

import pytest

from steadylm.scheduler import prefix_affinity
from steadylm.scheduler.prefix_affinity import PrefixAffinity, prefix_keys

SYSTEM_BYTES = 2000


def conversations(rng, count, turns, system_prompts):
    """Each turn's prompt, with the conversations interleaved."""
    systems = [rng.randbytes(SYSTEM_BYTES) for _ in range(system_prompts)]
    texts = [rng.choice(systems) for _ in range(count)]
    for index in rng.sample(range(count), count * turns, counts=[turns] * count):
        texts[index] += rng.randbytes(rng.randrange(200, 1500))
        yield texts[index]


def shared_length(prompt, earlier):
    return max(length for length in (0, SYSTEM_BYTES, len(earlier)) if prompt[:length] == earlier[:length])


def serve(prompts, targets, in_flight):
    """The bytes that a cache would have had, and the requests that each target got."""
    chooser, seen, running, hits = PrefixAffinity(), [[b""] for _ in range(targets)], deque(maxlen=in_flight), 0
    for prompt in prompts:
        target = chooser.choose(prefix_keys(prompt), {each: running.count(each) for each in range(targets)})
        hits += max(shared_length(prompt, each) for each in seen[target])
        seen[target].append(prompt)
        running.append(target)
    return hits, [len(each) - 1 for each in seen]


@pytest.mark.parametrize(("targets", "in_flight", "system_prompts"), [(2, 0, 1), (2, 16, 1), (4, 24, 3)])
def test_conversations_keep_most_of_one_servers_hits_and_spread_evenly(targets, in_flight, system_prompts):
    prompts = list(conversations(random.Random(0), 32, 5, system_prompts))
    (alone, _), (hits, requests) = serve(prompts, 1, in_flight), serve(prompts, targets, in_flight)
    assert hits >= 0.9 * alone
    assert max(requests) <= 1.35 * len(prompts) / targets


def test_a_prefix_yields_to_load():
    chooser, keys = PrefixAffinity(), prefix_keys(bytes(1000))
    assert chooser.choose(keys, {"a": 0, "b": 1}) == "a"
    assert chooser.choose(keys + prefix_keys(b"1" * 500), {"a": 12, "b": 8}) == "a"
    assert chooser.choose(keys + prefix_keys(b"1" * 900), {"a": 15, "b": 8}) == "b"


def test_prompts_that_share_nothing_take_turns():
    chooser = PrefixAffinity()
    assert Counter(chooser.choose([], dict.fromkeys("abc", 0)) for _ in range(9)) == dict.fromkeys("abc", 3)


def test_a_salt_or_a_lost_cache_leaves_no_affinity():
    chooser, text = PrefixAffinity(), bytes(1000)
    assert chooser.choose(prefix_keys(text), {"a": 0, "b": 1}) == "a"
    assert chooser.choose(prefix_keys(text, b"salt"), {"a": 1, "b": 0}) == "b"
    chooser.forget("a")
    assert chooser.choose(prefix_keys(text), {"a": 1, "b": 0}) == "b"


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(prefix_affinity, "_MAX_PREFIXES", 50)
    chooser, rng = PrefixAffinity(), random.Random(0)
    for replica in range(200):
        chooser.choose(prefix_keys(bytes(300) + rng.randbytes(1000)), {replica: 0})
    assert len(chooser._prefixes) == 50
    assert max(len(prefix.holders) for prefix in chooser._prefixes.values()) == 2
    assert len(prefix_keys(bytes(2 * 2**20))) < 450
