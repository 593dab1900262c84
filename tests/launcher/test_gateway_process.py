"""The launcher replaces a frozen gateway, and only a frozen one."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from steadylm.config.api_keys import ApiKeys
from steadylm.launcher.gateway_process import GatewayProcess, SilenceClock
from steadylm.launcher.ports import TritonPorts
from tests.support.openai import call_gateway
from tests.support.server import Server, cpu_time_s, free_ports
from tests.support.waiting import wait_until


def test_a_frozen_gateway_is_replaced_with_all_its_keys(capfd):
    keys = ApiKeys({f"secret-{index:040}": f"user{index}" for index in range(5000)})  # too many for a variable
    listener, ports = socket.create_server(("127.0.0.1", 0)), TritonPorts("127.0.0.1", *free_ports(3))
    with contextlib.closing(GatewayProcess(listener, ports, keys, silence_timeout_s=1000)) as gateway:
        server = Server(None, None, "", "", "", gateway.address)
        assert call_gateway(server, "/version").status == 200
        first = psutil.Process(gateway._process.pid)
        assert "secret-" not in str(first.cmdline()) + str(first.environ())
        gateway._silence_timeout_s = 1
        for _ in range(20):
            gateway.restart_if_failed()
            time.sleep(0.1)
        assert first.is_running()

        first.suspend()
        wait_until(lambda: gateway.restart_if_failed() or not first.is_running())
        assert "The gateway has been silent for 1 s." in capfd.readouterr().err
        assert call_gateway(server, "/openapi.json").status == 401
        assert call_gateway(server, "/openapi.json", Authorization=f"Bearer {max(keys.names)}").status == 200


@pytest.fixture
def spinning():
    with subprocess.Popen(
        [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        yield psutil.Process(child.pid)
        child.kill()


def test_an_endless_loop_is_silence_but_waiting_for_a_cpu_is_not(spinning):
    clock, cores = SilenceClock(spinning.pid), os.sched_getaffinity(0)
    wait_until(lambda: clock.advance(has_spoken=False) > 0.2)
    spinning.cpu_affinity([min(cores)])
    spinning.nice(19)
    os.sched_setaffinity(0, [min(cores)])  # this thread now takes nearly all of that core
    try:
        deadline_s = time.monotonic() + 1
        while time.monotonic() < deadline_s:
            silent_s = clock.advance(has_spoken=False)
    finally:
        os.sched_setaffinity(0, cores)
    assert silent_s <= cpu_time_s(spinning) + 0.02


def test_the_launchers_own_suspension_is_not_silence(spinning, monkeypatch):
    spinning.suspend()
    wait_until(lambda: spinning.status() == psutil.STATUS_STOPPED)
    clock, an_hour_later_s = SilenceClock(spinning.pid), time.monotonic() + 3600
    monkeypatch.setattr(time, "monotonic", lambda: an_hour_later_s)
    assert clock.advance(has_spoken=False) < 1
