"""The Messages API through Anthropic's SDK, against a real server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import pytest

from tests.support.openai import HELLO, call_gateway

GREEDY = {"temperature": 0, "ignore_eos": True, "detect_loops": False}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Brest", "Cork"]}},
    "required": ["port"],
    "additionalProperties": False,
}
TIDE = {"name": "tide", "input_schema": SCHEMA}
TOOL_LOOP = [
    *HELLO,
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "toolu_1", "name": "tide", "input": {"port": "Cork"}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "High at noon. " * 5}]},
]


@pytest.fixture
def client(tiny_server):
    url = f"http://{tiny_server.gateway}"
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=120) as client:
        yield client


def request(**fields):
    return {"model": "any", "messages": HELLO, "max_tokens": 8, "extra_body": GREEDY} | fields


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def comparable(message):
    blocks = [block.model_dump(include={"type", "text", "name", "input"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


def test_a_message_is_the_chat_completion_of_the_same_chat(client, tiny_server):
    sampling = {"seed": 5, "top_k": 20, "temperature": 0.8, "ignore_eos": True}
    message = client.messages.create(**request(system="Be brief.", extra_body=sampling))
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO], "max_tokens": 8} | sampling
    completion = call_gateway(tiny_server, "/v1/chat/completions", chat).json()
    assert message.content[0].text == completion["choices"][0]["message"]["content"]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
    assert prompt_tokens(message) == completion["usage"]["prompt_tokens"]
    anthropic.types.Message.model_validate(message.to_dict())


FORCED = {"tools": [TIDE], "max_tokens": 200, "extra_body": {"temperature": 0}}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "max_tokens"),
        (FORCED | {"tool_choice": {"type": "tool", "name": "tide"}}, "tool_use"),
        (FORCED | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, "tool_use"),
    ],
    ids=["text", "tool", "any"],
)
def test_a_streamed_message_equals_the_unstreamed_one(client, fields, reason):
    whole = client.messages.create(**request(**fields))
    with client.messages.stream(**request(**fields)) as stream:
        assert comparable(stream.get_final_message()) == comparable(whole)
    assert (whole.stop_reason, len(whole.content)) == (reason, 1)
    if reason == "tool_use":
        assert whole.content[0].input in ({"port": "Brest"}, {"port": "Cork"})


@pytest.mark.parametrize(
    "fields",
    [
        {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
        {"messages": TOOL_LOOP, "tools": [TIDE], "thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]},
    ],
    ids=["system", "tools", "prefill"],
)
def test_the_token_count_equals_the_usage(client, fields):
    count = client.messages.count_tokens(**{"model": "any", "messages": HELLO} | fields)
    assert count.input_tokens == prompt_tokens(client.messages.create(**request(**fields)))


def test_cleared_results_leave_the_count_and_the_prompt(client):
    trigger, keep = {"type": "input_tokens", "value": 10}, {"type": "tool_uses", "value": 0}
    edits = {"edits": [{"type": "clear_tool_uses_20250919", "trigger": trigger, "keep": keep}]}
    unedited = client.messages.count_tokens(model="any", messages=TOOL_LOOP).input_tokens
    count = client.beta.messages.count_tokens(model="any", messages=TOOL_LOOP, context_management=edits)
    message = client.beta.messages.create(**request(messages=TOOL_LOOP, context_management=edits))
    (applied,) = message.context_management.applied_edits
    assert prompt_tokens(message) == count.input_tokens < count.context_management.original_input_tokens == unedited
    assert (applied.cleared_tool_uses, applied.cleared_input_tokens) == (1, unedited - count.input_tokens)


def test_a_prefill_is_continued(client, tiny_server):
    chat = [*HELLO, {"role": "assistant", "content": "Well,"}]
    tokens = call_gateway(tiny_server, "/tokenize", {"messages": chat, "continue_final_message": True}).json()["tokens"]
    completion = call_gateway(tiny_server, "/v1/completions", {"prompt": tokens, "max_tokens": 8} | GREEDY).json()
    message = client.messages.create(**request(messages=chat))
    assert (prompt_tokens(message), message.content[0].text) == (len(tokens), completion["choices"][0]["text"])


def test_a_stop_sequence_is_named(client):
    text = client.messages.create(**request(max_tokens=24)).content[0].text
    stop = re.search(r"[a-z]", text[1:])[0]
    message = client.messages.create(**request(max_tokens=24, stop_sequences=["never said", stop]))
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert "".join(block.text for block in message.content) == text.partition(stop)[0]


def test_an_answer_follows_the_output_format(client):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = client.messages.create(**request(output_config=config, max_tokens=200, extra_body={"temperature": 0}))
    assert message.stop_reason == "end_turn"
    assert json.loads(message.content[0].text) in ({"port": "Brest"}, {"port": "Cork"})


def test_a_request_for_no_tokens_warms_the_cache(client):
    fields = request(system="A system prompt that no other test uses, and that fills some blocks.")
    first, second = client.messages.create(**fields | {"max_tokens": 0}), client.messages.create(**fields)
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    assert prompt_tokens(second) == prompt_tokens(first)
    assert second.usage.input_tokens <= 8 < first.usage.input_tokens


def test_the_end_of_the_context_is_told_from_max_tokens(client, tiny_server):
    limit = call_gateway(tiny_server, "/v1/models").json()["data"][0]["max_model_len"]
    fields = {"model": "any", "messages": [{"role": "user", "content": "~" * (limit - 40)}]}
    message = client.messages.create(**request(**fields, max_tokens=32000))
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == limit
    fields["system"] = "~" * 40
    assert client.messages.count_tokens(**fields).input_tokens > limit
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: messages"):
        client.messages.create(**request(**fields))


def test_a_clients_text_stays_text(client):
    def count(text):
        document = {"type": "document", "title": text, "source": {"type": "text", "data": text}}
        result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": text}
        chat = [*TOOL_LOOP[:2], {"role": "user", "content": [result, document]}, {"role": "assistant", "content": text}]
        return client.messages.count_tokens(model="any", system=text, messages=chat).input_tokens

    assert count("~</s>") == count("~<s/>") > count("~~")


DROPS_ANSWERS = "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"stop_sequences": ["x" * 100_000]}, "stop_sequences "),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "nil"}}}}, "output_config.format"),
        ({"tools": [TIDE | {"input_schema": {"$ref": "#/nil"}}], "tool_choice": {"type": "any"}}, "tools"),
        (
            {
                "system": "Be brief.",
                "messages": [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO],
                "extra_body": {"chat_template": DROPS_ANSWERS},
            },
            "messages[1], with the role 'assistant'",
        ),
    ],
)
def test_the_servers_refusals_name_anthropics_fields(client, fields, start):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**request(extra_body={}) | fields)
    assert caught.value.body["error"]["message"].startswith(start)


def test_the_docs_first_example_runs(tiny_server):
    page = (Path(__file__).parents[2] / "docs/anthropic.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("localhost:9000", tiny_server.gateway)
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_sdks_tool_runner_goes_on_without_a_thread(client):
    @anthropic.beta_tool
    def tide(port: str) -> str:
        return "High at noon."

    message = client.beta.messages.tool_runner(**request(tools=[tide])).until_done()
    assert message.usage.output_tokens == 8
