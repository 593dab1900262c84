import pytest

from tests.support.connections import connect  # noqa: F401
from tests.support.openai import openai_client


@pytest.fixture
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture
def tiny_client(tiny_server):
    with openai_client(tiny_server) as client:
        yield client
