"""Refusals: their status, their shape and the field that they name."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.openai import HELLO, call_gateway, send_without_reading
from tests.support.waiting import wait_until

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
VALID = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
TOOL = {"type": "function", "function": {"name": "f"}}
MISSPELT = {"type": "text", "txt": "x"}
IMAGE = {"type": "image_url", "image_url": {"url": "x"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


REFUSED = [
    (CHAT, {"max_tokens": 0}, "max_tokens", "must be at least 1, not 0"),
    (CHAT, {"max_tokens": 2**40}, "max_tokens", "2147483647"),
    (CHAT, {"max_token": 5}, "max_token", "did you mean max_tokens"),
    (CHAT, {"temperature": float("nan")}, "temperature", "finite"),
    (CHAT, {"temperature": "hot"}, "temperature", "valid number"),
    (CHAT, {"repetition_penalty": 1e-60}, "repetition_penalty", "above 0"),
    (CHAT, {"messages": None}, "messages", "is required"),
    (CHAT, {"messages": []}, "messages", "at least one"),
    (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role", "is required"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages", "messages[0].content must be"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]", "reads only text"),
    (CHAT, {"messages": [{"role": "user", "content": [MISSPELT]}]}, "messages[0].content[0]", "but no text"),
    (CHAT, {"chat_template": "{% if %}"}, "chat_template", "fails on line 1"),
    (CHAT, {"chat_template": "{{ '' }}"}, "chat_template", "characters, not 0"),
    (CHAT, {"chat_template": "{{ raise_exception('no') }}"}, "messages", "refused by the chat template: 'no'"),
    (CHAT, {"stop": 5}, "stop", "valid string or be a valid list"),
    (CHAT, {"stop": "x" * 2000}, "stop", "the limit is 1024"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias", "from 0 to"),
    (CHAT, {"logit_bias": {"x": 1}}, "logit_bias.x", "integer"),
    (CHAT, {"stop_token_ids": [99999]}, "stop_token_ids", "from 0 to"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"use_beam_search": True, "temperature": 0.5}, "temperature", "in a beam search"),
    (CHAT, {"n": 2, "best_of": 1}, "best_of", "at least n"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "not in tools"),
    (CHAT, {"tool_choice": "any"}, "tool_choice", "'required'"),
    (CHAT, {"tools": [TOOL] * 1280}, "tools", "tools has 1280 items; the limit is "),
    (RESPONSES, {"tools": [{"type": "function", "name": "f"}] * 1280}, "tools", "tools has 1280 items; the limit is "),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools", "two functions"),
    (
        CHAT,
        {"tools": [{"function": {"name": "f", "parameters": {"type": 5}}}], "tool_choice": "required"},
        "tools",
        "usable",
    ),
    (CHAT, {"response_format": {"type": "regex"}}, "response_format", "no regex"),
    (CHAT, {"response_format": {"type": "regex", "regex": "("}}, "response_format", "unclosed group"),
    (CHAT, {"response_format": {"type": "regex", "regex": "[a&&b]"}}, "response_format", "no text matches"),
    (CHAT, {"response_format": {"type": "ebnf", "ebnf": "root ::= missing"}}, "response_format", "missing"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos", "grammar"),
    (CHAT, schema({"type": "nothing"}), "response_format", "nothing"),
    (CHAT, schema({"$ref": "other.json"}), "response_format", "usable"),
    (CHAT, schema({"description": "x" * 300_000}), "response_format", "the limit is 262144"),
    (TEXT, {"prompt": ""}, "prompt", "empty"),
    (TEXT, {"prompt": [[5], []]}, "prompt", "empty"),
    (TEXT, {"prompt": [5, "x"]}, "prompt[1]", "valid integer"),
    (TEXT, {"prompt": [1, -1]}, "prompt[1]", "at least 0, not -1"),
    (TEXT, {"prompt": ["x", [1]]}, "prompt[1]", "valid string"),
    (TEXT, {"prompt": 5}, "prompt", "must be text, token ids or"),
    (TEXT, {"echo": True, "detokenize": False}, "echo", "as token ids"),
    (TEXT, {"prompt": [99999]}, "prompt", "from 0 to 412"),
    (TEXT, {"prompt": [5] * 1024}, "prompt", "the limit is 1023"),
    (TEXT, {"prompt": ["x"] * 65}, "prompt", "the limit is 64"),
    (TEXT, {"max_tokens": 0}, "max_tokens", "at least 1"),
    (TEXT, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 30}, "logprobs", "the limit is 524288"),
    (TEXT, {"min_tokens": 9, "stop_token_ids": list(range(413))}, "stop_token_ids", "every token"),
    (RESPONSES, {"tools": [{"type": "local_shell"}]}, "tools[0]", "'local_shell', which is not supported"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].id", "is required"),
    (RESPONSES, {"input": "dog " * 2000}, "input", "max_seq_len"),
]


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"), REFUSED, ids=[f"{i}-{each[2]}" for i, each in enumerate(REFUSED)]
)
def test_a_bad_field_is_named_in_a_400_even_for_a_stream(tiny_server, path, fields, param, cause):
    for stream in (False, True):
        answer = call_gateway(tiny_server, path, VALID[path] | fields | {"stream": stream})
        error = answer.json()["error"]
        assert (answer.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert error["message"].startswith(param)
        assert cause in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 9999, b"1" * 9999], ids=range(8)
)
def test_a_body_that_is_no_json_object_gets_a_400(tiny_server, body):
    answer = call_gateway(tiny_server, TEXT, body)
    assert (answer.status, answer.json()["error"]["message"][:8]) == (400, "the body")


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"[": ', "}")], ids=["lists", "objects"])
def test_nesting_has_a_stated_limit(tiny_server, opening, closing):
    def nested(depth):
        value = opening * (depth - 2) + "1" + closing * (depth - 2)
        body = f'{{"messages": {json.dumps(VALID[CHAT]["messages"])}, "max_tokens": 1, "metadata": {{"a": {value}}}}}'
        return call_gateway(tiny_server, CHAT, body.encode())

    assert nested(200).status == 200
    assert nested(201).json()["error"]["message"] == "the body is nested 201 levels deep; the limit is 200"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_reads_like_a_clean_one(tiny_server, encoding):
    body = json.dumps({"prompt": "café"}, ensure_ascii=False)
    assert (
        call_gateway(tiny_server, "/tokenize", body.encode(encoding)).text
        == call_gateway(tiny_server, "/tokenize", body.encode()).text
    )


def test_the_openai_package_raises_its_own_classes(tiny_server, tiny_client):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny_client.completions.create(model="any", prompt=[5] * 2000, stream=True)
    assert (refusal.value.param, refusal.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError, match="lists the routes"):
        tiny_client.moderations.create(model="any", input="x")

    with send_without_reading(tiny_server, TEXT, {"prompt": [5], "n": 128, "ignore_eos": True}):
        wait_until(lambda: tiny_server.metrics()["steadylm_requests_live"])
        with pytest.raises(openai.RateLimitError, match="the queue is full") as refusal:
            tiny_client.completions.create(model="any", prompt=[5], n=100, stream=True)
    assert refusal.value.response.headers["Retry-After"] == "1"


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (TEXT, "prompt"), (RESPONSES, "input")])
def test_a_long_prompt_is_refused_in_the_words_that_frameworks_look_for(tiny_server, path, field):
    def message_for(text):
        prompt = [{"role": "user", "content": text}] if path == CHAT else text
        return call_gateway(tiny_server, path, {field: prompt}).json()["error"]["message"]

    message = message_for("dog " * 2000)
    assert re.match(rf"{field} has \d+ tokens; the limit is 1023", message)
    assert "prompt is too long" in message
    assert "is longer than the model's context length" in message
    assert re.match(rf"{field} .* \(max_prompt_bytes\).* prompt is too long", message_for("x" * 3_000_000))


def test_a_large_body_is_refused_unread_while_health_answers(tiny_server):
    body = json.dumps({"prompt": "x" * 27_000_000}).encode()
    chunked = (body[start : start + 2**16] for start in range(0, len(body), 2**16))
    with ThreadPoolExecutor() as pool:
        answers = [
            pool.submit(call_gateway, tiny_server, TEXT, each) for each in (body, chunked, {"prompt": "x" * 3_000_000})
        ]
        while not all(answer.done() for answer in answers):
            assert call_gateway(tiny_server, "/health").status == 200
            time.sleep(0.01)
    assert [(each.result().status, each.result().json()["error"]["code"]) for each in answers] == [
        (413, "request_too_large")
    ] * 3
    with send_without_reading(tiny_server, "/version", {}) as connection:  # the refusal needs none of the body
        connection.recv(4096)
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 27000000\r\n\r\n")
        wait_until(lambda: b"limit of 8388608" in connection.recv(4096))


def test_a_structured_output_request_with_no_token_left_is_told_each_possible_cause(tiny_server):
    body = {"prompt": "Hi", "response_format": {"type": "choice", "choice": ["!"]}, "stop_token_ids": [3 + ord("!")]}
    message = call_gateway(tiny_server, TEXT, body).json()["error"]["message"]
    assert all(cause in message for cause in ("the grammar allows no", "stop_token_ids", "not finite"))
