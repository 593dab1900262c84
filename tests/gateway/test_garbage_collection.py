import gc
import weakref
from unittest import mock

import pytest

from steadylm.config.api_keys import NO_KEYS
from steadylm.gateway import garbage_collection, process
from steadylm.gateway.app import create_app
from steadylm.gateway.middleware import RequestContext
from steadylm.gateway.upstream import TritonUpstream
from tests.support.connections import ThreadedGateway, app_without_triton
from tests.support.openai import call_gateway, serving_app
from tests.support.waiting import wait_until


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def tick(monkeypatch):
    """A function that runs ten of a collector's ticks at a given time."""
    thresholds, now_s = gc.get_threshold(), [0]
    monkeypatch.setattr(garbage_collection, "time", type("Clock", (), {"monotonic": lambda: now_s[0]}))
    collector = garbage_collection.GarbageCollector()

    def tick(at_s, num_connections):
        now_s[0] = at_s
        for number in range(10):
            collector.tick(number, num_connections)

    yield tick
    gc.unfreeze()
    gc.set_threshold(*thresholds)


def test_young_garbage_goes_at_once(tick):
    young = weakref.ref(Cycle())
    tick(0, num_connections=1000)
    assert young() is None


@pytest.mark.parametrize(("at_s", "num_connections"), [(62, 10), (3601, 1000)])
def test_old_garbage_goes_at_a_quiet_moment_or_within_an_hour(tick, at_s, num_connections):
    held = Cycle()
    old = weakref.ref(held)
    tick(0, num_connections=1000)
    del held
    tick(61, num_connections=1000)
    assert old() is not None
    tick(at_s, num_connections)
    assert old() is None


def test_the_server_numbers_the_ticks_and_counts_its_connections(connect):
    collector = mock.Mock()
    with ThreadedGateway(app_without_triton(), garbage_collector=collector) as gateway:
        connect(gateway)
        wait_until(lambda: collector.tick.call_count > 2 and collector.tick.call_args.args[1] == 1)
    assert [call.args[0] for call in collector.tick.call_args_list] == list(range(collector.tick.call_count))


def test_the_gateways_process_has_a_collector():
    replaced = dict.fromkeys(("GatewayServer", "GarbageCollector", "logging"), mock.DEFAULT)
    with mock.patch.multiple(process, **replaced) as mocks, mock.patch("resource.setrlimit"):
        process.run_gateway(None, None, NO_KEYS, drain_timeout_s=1)
    assert mocks["GarbageCollector"].return_value in mocks["GatewayServer"].call_args.args


@pytest.mark.parametrize("stream", [False, True])
def test_a_finished_request_is_in_no_reference_cycle(tiny_server, stream):
    """A busy gateway puts off full collections for up to an hour, so a request must be freed without one."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": stream}
    with serving_app(create_app(lambda: TritonUpstream(tiny_server.grpc))) as gateway:
        gc.collect()
        gc.disable()
        try:
            before = count_contexts()
            assert all(call_gateway(gateway, "/v1/chat/completions", body).status == 200 for _ in range(20))
            assert count_contexts() - before <= 2  # the last requests may still be ending
        finally:
            gc.enable()


def count_contexts():
    return sum(type(each) is RequestContext for each in gc.get_objects())
