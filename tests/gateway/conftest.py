import pytest

from tests.support.openai import client_of


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def tiny_client(tiny_server):
    with client_of(tiny_server) as client:
        yield client
