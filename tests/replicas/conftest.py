import pytest

from steadylm.gateway.app import create_app
from steadylm.replicas.pool import ReplicaPool
from tests.support.fake_replicas import FakeReplicas
from tests.support.openai import serving_app


@pytest.fixture(scope="module")
def shared_fake_replicas(shared_tiny_server):
    fake_replicas = FakeReplicas(shared_tiny_server)
    with serving_app(create_app(lambda: ReplicaPool(fake_replicas.connect()))) as fake_replicas.gateway:
        assert fake_replicas.connected.wait(30)
        yield fake_replicas


@pytest.fixture
def fake_replicas(shared_fake_replicas, tiny_server):
    """Three fake replicas, all backed by the tiny server's Triton. `fake_replicas.gateway` routes requests to them."""
    shared_fake_replicas.reset()
    return shared_fake_replicas
