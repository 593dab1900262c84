"""No body, answer or reader can take the gateway's time or memory from the others."""

import asyncio
import json
import time

import pytest

from steadylm.gateway.chat import ChatRequest
from steadylm.gateway.completions import CompletionRequest
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import MAX_UNREAD_RESPONSES, GenerateRequest, Generation
from steadylm.gateway.json_io import LazyList, json_response
from steadylm.gateway.responses.handler import ResponsesRequest
from steadylm.gateway.tokenization import DetokenizeRequest, TokenizeRequest
from steadylm.gateway.triton_client import RequestOrigin
from steadylm.protocol.session import SequenceDelta
from tests.support.openai import HELLO, call_gateway

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MANY = 10**6
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": ["\\\\", {}]}'}}
BODIES = {
    "stop": (TEXT, lambda: {"stop": [1] * MANY}, "stop[0] must"),
    "stop ids": (TEXT, lambda: {"stop_token_ids": [-1] * MANY}, "stop_token_ids[0] must"),
    "parts": (CHAT, lambda: {"messages": [{"role": "user", "content": [{}] * (MANY // 2)}]}, "objects and lists"),
    "messages": (CHAT, lambda: {"messages": [{"role": "a"}] * (MANY // 2)}, "strings and keys"),
    "values": (TEXT, lambda: {"prompt": [1] * 3 * MANY}, "values; the limit"),
    "unknown keys": (TEXT, lambda: dict.fromkeys(map(str, range(MANY // 4)), 1), "0 is not a known field"),
    "biases": (TEXT, lambda: {"logit_bias": dict.fromkeys(range(MANY // 4), 1e10)}, "logit_bias.0 must"),
    "padding": (TEXT, lambda: {"prompt": [[1] * 2 * MANY] + [[1]] * 63}, "prompt comes to 64 rows"),
    "long stops": (TEXT, lambda: {"prompt": ["a"] * 64, "stop": ["a" * 1024] * 1024}, "stop comes to 64 rows"),
    "fractions": (TEXT, lambda: {"seed": [1.5] * MANY}, "fractions and booleans"),
    "shared list": (TEXT, lambda: {"prompt": ["a"] * 64, "stop": ["a"] * (MANY // 4)}, "stop has 250000 items"),
    "shared text": (TEXT, lambda: {"prompt": ["a"] * 64, "cache_salt": "a" * 7 * MANY}, "cache_salt has a string"),
    # These are within the limits, and so get as far as the tiny model's context.
    "full prompts": (TEXT, lambda: {"prompt": [[1] * 2**14] * 64}, "(max_seq_len)"),
    "long chat": (CHAT, lambda: {"messages": [{"role": "assistant", "tool_calls": [CALL]}] * 5000}, "(max_seq_len)"),
    "brackets in text": (TEXT, lambda: {"prompt": '\\"[{' * 70_000}, "(max_seq_len)"),
}


@pytest.mark.parametrize(("path", "fields", "cause"), BODIES.values(), ids=BODIES)
def test_a_crowded_body_costs_the_gateway_little(tiny_server, path, fields, cause):
    body = json.dumps(({"prompt": "a"} if path == TEXT else {}) | fields(), separators=(",", ":")).encode()
    gateway = tiny_server.find_process("steadylm.gateway.process")
    before_s = gateway.cpu_times().user
    assert cause in call_gateway(tiny_server, path, body).json()["error"]["message"]
    assert gateway.cpu_times().user - before_s < 1


def collections(schema):
    """Yields the collections in a pydantic core schema whose items can fail validation."""
    if isinstance(schema, dict):
        items = schema.get("items_schema") or schema.get("values_schema")
        yield from [schema] if items and items["type"] != "any" else []
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
        yield from collections(child)


@pytest.mark.parametrize("body", [ChatRequest, CompletionRequest, ResponsesRequest, TokenizeRequest, DetokenizeRequest])
def test_every_collection_stops_at_its_first_fault(body):
    assert {each.get("fail_fast") for each in collections(body.__pydantic_core_schema__)} == {True}


def test_others_have_their_turn_while_an_answer_is_written():
    turns = 0

    def slowly(index):
        time.sleep(0.005)
        return {"index": index, "turns": turns, "inner": LazyList(str, range(index))}

    async def write():
        nonlocal turns
        writing = asyncio.create_task(json_response({"items": LazyList(slowly, range(3))}))
        while not writing.done():
            turns += 1
            await asyncio.sleep(0)
        return json.loads(writing.result().body)["items"]

    items = asyncio.run(write())
    assert [item["inner"] for item in items] == [[], ["0"], ["0", "1"]]
    assert len({item["turns"] for item in items}) == 3


def test_echoes_and_logprobs_are_limited_for_all_choices_together(tiny_server):
    def refusal(path, **body):
        return call_gateway(tiny_server, path, body | {"n": 128}).json()["error"]["message"]

    long = "x" * 70_000
    said = [{"role": "assistant", "content": long}]
    assert refusal(CHAT, messages=said, prompt_token_ids=[5], echo=True).startswith("echo comes to 8960000 characters")
    assert refusal(TEXT, prompt=[[5] * 900] * 5, echo=True).startswith("echo comes to 576000 tokens")
    assert refusal(CHAT, messages=HELLO, logprobs=True, top_logprobs=20, max_tokens=196).endswith("of 195 tokens")


def test_a_stream_that_is_not_read_is_given_up():
    class Endless:
        async def generate(self, rows, origin, take):
            while True:
                take(SequenceDelta("", 0, 0, "a", "", "", 1, 0, 1, (5,), "", "", ""))
                await asyncio.sleep(0)

    async def leave_unread():
        generation = Generation(Endless(), GenerateRequest([{}], {}), RequestOrigin())
        await asyncio.wait([generation.task], timeout=30)
        assert generation.task.cancelled()
        await generation.wait_until_accepted()

    with pytest.raises(ApiError, match=f"over {MAX_UNREAD_RESPONSES} chunks behind"):
        asyncio.run(leave_unread())
