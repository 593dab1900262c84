import contextlib
import socket
import threading

import pytest
import uvicorn

from steadylm.gateway.app import create_app
from steadylm.replicas.pool import ReplicaPool
from tests.support.fake_replicas import FakeReplicas
from tests.support.server import Server


@contextlib.contextmanager
def gateway_for(fake_replicas):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = uvicorn.Server(
            uvicorn.Config(create_app(lambda: ReplicaPool(fake_replicas.connect())), log_level="critical")
        )
        thread = threading.Thread(target=gateway.run, args=([listener],))
        thread.start()
        yield Server(None, None, "", "", "", f"127.0.0.1:{listener.getsockname()[1]}")
        gateway.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def shared_fake_replicas(shared_tiny_server):
    fake_replicas = FakeReplicas(shared_tiny_server)
    with gateway_for(fake_replicas) as fake_replicas.gateway:
        assert fake_replicas.connected.wait(30)
        yield fake_replicas


@pytest.fixture
def fake_replicas(shared_fake_replicas, tiny_server):
    """Three fake replicas, all backed by the tiny server's Triton. `fake_replicas.gateway` routes requests to them."""
    shared_fake_replicas.reset()
    return shared_fake_replicas
