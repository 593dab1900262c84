import pytest

from steadylm_client import Client


@pytest.fixture(params=["grpc", "http"])
def scheme(request):
    return request.param


@pytest.fixture
def url(server, scheme):
    return f"{scheme}://{getattr(server, scheme)}"


@pytest.fixture
def tiny_url(tiny_server, scheme):
    return f"{scheme}://{getattr(tiny_server, scheme)}"


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def tiny_client(tiny_url):
    with Client(tiny_url) as client:
        yield client
