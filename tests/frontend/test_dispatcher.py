"""The dispatcher, with engines that are only sockets."""

import socket
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.dispatcher import Dispatcher
from steadylm.protocol.outputs import EngineOutputs, SchedulerStats
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import EngineFault
from tests.support.waiting import wait_until

READY = EngineReady(Capacity(1, 8, 64, 4, 32), kv_cache_bytes=1, gpu_bytes=0, pinned_bytes=0)


def test_one_engines_steps_are_read_while_another_is_slow_to_restart():
    restarting, may_restart, observer = threading.Event(), threading.Event(), Mock()
    with socket.socket() as always_ready:
        dead, healthy = (Mock(fileno=always_ready.fileno, is_exiting=False, folder="model") for _ in range(2))
        healthy.receive = lambda timeout_s: [EngineOutputs((), SchedulerStats())]
        dead.receive.side_effect = lambda timeout_s: [] if restarting.is_set() else throw(EngineFault("It died."))
        dead.restart = lambda capacity: (restarting.set(), may_restart.wait())
        pool = SimpleNamespace(engines=[dead, healthy], close=lambda: None)
        host = Mock(trouble=str)
        dispatcher = Dispatcher(Settings(dp_size=2), pool, READY, host, observer, Mock())
        dispatcher.start()
        try:
            assert restarting.wait(30)
            steps = observer.on_step.call_count
            wait_until(lambda: observer.on_step.call_count > steps + 10)
            assert not dispatcher.cancel("nobody")  # it takes the lock
            assert not host.on_alive.called  # the launcher notices a restart that never ends
        finally:
            may_restart.set()
            dispatcher.close()


@pytest.mark.parametrize("encoding", [0, 1])
def test_a_step_that_only_encodes_an_image_is_progress_of_its_own_engine(encoding):
    pool = SimpleNamespace(engines=[Mock(folder="model"), Mock(folder="model")])
    dispatcher = Dispatcher(Settings(dp_size=2, stall_timeout_s=10), pool, READY, Mock(), Mock(), Mock())
    later_s = time.monotonic() + 100
    dispatcher._handle_messages(0, [EngineOutputs((), SchedulerStats(running=1, encoding=encoding))], later_s)
    dispatcher._handle_messages(1, [EngineOutputs((), SchedulerStats(running=1))], later_s)
    assert [health.is_progressing(later_s) for health in dispatcher._health.values()] == [bool(encoding), False]


def throw(error):
    raise error
