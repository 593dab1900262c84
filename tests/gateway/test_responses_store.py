"""The store of responses: its bounds, and what one API key can do to another. These need no server."""

import gc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadylm.gateway.errors import ApiError
from steadylm.gateway.responses import store as store_module
from steadylm.gateway.responses.store import MAX_COPIED_BYTES, MAX_IDLE_S, ResponseStore, StoredResponse

KIB = 1024


def response(name, kib=1):
    """A response that is charged `kib` KiB, of which one is the overhead of an entry."""
    return StoredResponse(name, None, (), (), bytes((kib - 1) * KIB))


def kept(store, key, names):
    return [name for name in names if store.get(key, name)]


def test_a_key_neither_reads_nor_deletes_anothers_response():
    store = ResponseStore()
    store.put(b"a", response("1"))
    assert (store.get(b"b", "1"), store.delete(b"b", "1")) == (None, False)
    assert (store.delete(b"a", "1"), store.get(b"a", "1"), store.num_bytes) == (True, None, 0)


def test_the_least_recently_used_response_goes_first():
    store = ResponseStore(3 * KIB)
    for name in "123":
        store.put(b"a", response(name))
    store.get(b"a", "1")
    store.put(b"a", response("4"))
    assert kept(store, b"a", "1234") == ["1", "3", "4"]


def test_a_flood_leaves_another_key_its_half():
    store = ResponseStore(10 * KIB)
    for name in "0123456789":
        store.put(b"quiet", response(name))
    for index in range(100):
        assert store.put(b"loud", response(f"x{index}"))
    assert kept(store, b"quiet", "0123456789") == list("56789")


def test_a_response_that_is_too_large_evicts_nothing():
    store = ResponseStore(10 * KIB)
    store.put(b"a", response("1", 3))
    store.put(b"b", response("2", 3))
    assert not store.put(b"b", response("3", 6))
    assert (kept(store, b"a", "1"), kept(store, b"b", "23")) == (["1"], ["2"])
    assert not ResponseStore(0).put(b"a", response("1"))


@given(st.lists(st.tuples(st.sampled_from([b"a", b"b", b"c", b"d"]), st.integers(1, 14), st.booleans()), max_size=60))
def test_a_key_within_its_part_loses_nothing_to_others(steps):
    store, held = ResponseStore(24 * KIB), {}
    for index, (key, kib, deletes) in enumerate(steps):
        before = Counter()
        for owner, size in held.values():
            before[owner] += size
        if store.put(key, response(str(index), kib)):
            assert store.get(key, str(index))
            held[str(index)] = key, kib
        for name, (owner, _) in list(held.items()):
            if not store.get(owner, name):
                assert owner == key or before[owner] > 24 / len({*before, key})
                del held[name]
        if deletes and held:
            name = next(iter(held))
            assert store.delete(held.pop(name)[0], name)
        assert store.num_bytes == sum(size for _, size in held.values()) * KIB <= 24 * KIB


def test_the_number_of_responses_is_bounded(monkeypatch):
    monkeypatch.setattr(store_module, "MAX_RESPONSES", 4)
    store = ResponseStore()
    for name in "123456":
        store.put(b"a", response(name))
    assert kept(store, b"a", "123456") == list("3456")


def test_a_response_expires_once_it_has_not_been_used_for_a_day():
    now_s = 0
    store = ResponseStore(clock=lambda: now_s)
    store.put(b"a", response("used"))
    store.put(b"b", response("idle"))
    now_s = MAX_IDLE_S
    size = store.num_bytes
    assert store.get(b"a", "used")
    now_s += 1
    assert store.get(b"a", "used")
    assert (store.num_bytes, store.get(b"b", "idle")) == (size / 2, None)


def test_stored_responses_give_the_garbage_collector_nothing_to_scan():
    store = ResponseStore()
    gc.collect()
    before = len(gc.get_objects())
    for index in range(2000):
        store.put(b"a", StoredResponse(str(index), None, (b"%d" % index,), (b"-%d" % index,), b""))
    gc.collect()
    assert len(gc.get_objects()) - before < 500


def test_the_copies_that_requests_hold_are_bounded():
    store = ResponseStore()
    with store.accounting_for_copies() as first, store.accounting_for_copies() as second:
        first(MAX_COPIED_BYTES)
        first(2**20)  # it is alone
        second(10 * KIB)
        with pytest.raises(ApiError) as refusal:
            second(10 * KIB)
    assert refusal.value.status == 429
    with store.accounting_for_copies() as first, store.accounting_for_copies() as second:
        first(MAX_COPIED_BYTES // 2)
        second(MAX_COPIED_BYTES // 2)
