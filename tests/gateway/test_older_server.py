"""A gateway that has been upgraded before its server."""

import json

from steadylm.gateway.triton_client import TritonClient
from tests.support.connections import ThreadedGateway, app_without_triton
from tests.support.openai import call_gateway

FIRST_RELEASE = {
    "model_name": "m",
    "max_seq_len": 64,
    "max_prompt_bytes": 64,
    "tool_format": "hermes",
    "reasons": False,
}


def test_a_server_of_the_first_release_fails_the_health_check_and_is_named_as_the_cause(monkeypatch):
    async def describe(*arguments):
        return {"description": [json.dumps(FIRST_RELEASE)]}

    async def list_hosts(client):
        return ["llm"]

    monkeypatch.setattr(TritonClient, "ask", describe)
    monkeypatch.setattr(TritonClient, "list_hosts", list_hosts)
    with ThreadedGateway(app_without_triton()) as gateway:
        for answer in (call_gateway(gateway, "/health"), call_gateway(gateway, "/v1/completions", {"prompt": "Hi"})):
            assert answer.status == 503
            assert "older release of steadylm; upgrade the server" in answer.json()["error"]["message"]
