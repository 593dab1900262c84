import pytest

from tests.support.connections import connect  # noqa: F401
from tests.support.models import write_scripted_model
from tests.support.openai import openai_client
from tests.support.server import running_server

SCRIPT = ["<think>", "Hm", "; ", "seven?", "</think>", "<tool_call>", '{"name": "alarm", ', '"arguments": {"hour": 7}}']
SCRIPT += ["</tool_call>"]


@pytest.fixture
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture
def tiny_client(tiny_server):
    with openai_client(tiny_server) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its model thinks and then calls `alarm`. Where a grammar forbids that, it writes whatever is allowed."""
    model = write_scripted_model(tmp_path_factory.mktemp("thinker") / "model", SCRIPT)
    template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}{{ opening }}"
    with running_server(
        model, "--chat_template", template, "--reasoning_parser=think", "--stream_interval=1"
    ) as server:
        yield server
