"""Chat completions, Responses and Messages, asked the same things through a real server."""

import json

import pytest

from tests.gateway.test_anthropic import DROPS_ANSWERS
from tests.gateway.test_structured_output import UNIQUE_TWINS, having
from tests.support.openai import HELLO, call_gateway
from tests.support.receipts import CHAT, MESSAGES, RESPONSES, assert_verifies, run_verify

ANY_HOUR, NINE = having("hour", {"type": "integer"}), having("hour", {"const": 9})
OK = having("ok", {"const": True})


def ask_responses(server, parameters=None, strict=False, forced=False, schema=None, budget=None):
    """Return the thoughts, the text, the calls' arguments, and whether a schema is broken."""
    body = {"input": "Hi", "temperature": 0, "thinking_token_budget": budget, "parallel_tool_calls": False}
    if parameters:
        body["tools"] = [{"type": "function", "name": "alarm", "parameters": parameters, "strict": strict}]
        body["tool_choice"] = "required" if forced else "auto"
    if schema:
        body["text"] = {"format": {"type": "json_schema", "schema": schema}}

    def summary(response):
        def texts(kind):
            return "".join(item["content"][0]["text"] for item in response["output"] if item["type"] == kind)

        calls = [json.loads(item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
        assert response["status"] == "completed"
        return texts("reasoning"), texts("message"), calls, bool(response["stop_reason"])

    whole = summary(call_gateway(server, "/v1/responses", body).json())
    last_event = call_gateway(server, "/v1/responses", body | {"stream": True}).events()[-1]
    assert summary(json.loads(last_event)["response"]) == whole
    return whole


def ask_messages(server, parameters=None, strict=False, forced=False, schema=None, budget=None):
    """Return the same as `ask_responses`."""
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 100}
    if parameters:
        body["tools"] = [{"name": "alarm", "input_schema": parameters, "strict": strict}]
        body["tool_choice"] = {"type": "any" if forced else "auto", "disable_parallel_tool_use": True}
    if schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if budget is not None:
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    message = call_gateway(server, "/v1/messages", body).json()
    events = call_gateway(server, "/v1/messages", body | {"stream": True}).events()
    deltas = [json.loads(event).get("delta", {}) for event in events]

    def joined(parts, key):
        return "".join(part.get(key, "") for part in parts)

    thoughts, text = joined(message["content"], "thinking"), joined(message["content"], "text")
    calls = [block["input"] for block in message["content"] if block["type"] == "tool_use"]
    assert (joined(deltas, "thinking"), joined(deltas, "text")) == (thoughts, text)
    assert json.loads(f"[{joined(deltas, 'partial_json')}]") == calls
    assert deltas[-2]["stop_reason"] == message["stop_reason"]
    return thoughts, text, calls, message["stop_reason"] != ("tool_use" if calls else "end_turn")


TURNS = {
    "call": ({"parameters": NINE}, ("Hm; seven?", "", [{"hour": 7}], False)),
    "strict": ({"parameters": NINE, "strict": True}, ("Hm; seven?", "", [{"hour": 9}], False)),
    "forced": ({"parameters": NINE, "forced": True}, ("Hm; seven?", "", [{"hour": 9}], False)),
    "format": ({"schema": OK}, ("Hm; seven?", '{"ok": true}', [], False)),
    "call or format": ({"parameters": ANY_HOUR, "schema": OK}, ("Hm; seven?", "", [{"hour": 7}], False)),
    "budget": ({"parameters": ANY_HOUR, "budget": 2}, ("Hm; ", "", [{"hour": 7}], False)),
    "budget and format": ({"schema": OK, "budget": 2}, ("Hm; ", '{"ok": true}', [], False)),
    "no thoughts": ({"parameters": ANY_HOUR, "budget": 0}, ("", "", [{"hour": 7}], False)),
    "broken format": ({"schema": UNIQUE_TWINS}, ("Hm; seven?", "[1, 1]", [], True)),
    "broken call": (
        {"parameters": having("hour", UNIQUE_TWINS), "forced": True},
        ("Hm; seven?", "", [{"hour": [1, 1]}], True),
    ),
}


@pytest.mark.parametrize("ask", [ask_responses, ask_messages])
@pytest.mark.parametrize(("options", "expected"), TURNS.values(), ids=TURNS)
def test_thoughts_calls_formats_and_budgets_compose(thinker, ask, options, expected):
    assert ask(thinker, **options) == expected


def test_a_custom_tools_regex_holds_when_the_model_chooses_to_call(thinker):
    tool = {"type": "custom", "name": "alarm", "format": {"type": "grammar", "syntax": "regex", "definition": "9 am"}}
    body = {"input": "Hi", "temperature": 0, "tools": [tool], "parallel_tool_calls": False}
    thought, call = call_gateway(thinker, "/v1/responses", body).json()["output"]
    assert (thought["content"][0]["text"], call["input"]) == ("Hm; seven?", "9 am")


def template(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}"
        "{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}" + call + "{{ c.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}[assistant]"
    )


ONLY_NINE = "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
TEMPLATES = {
    "ids as sent": (template("{{ c.id }}{{ c.function.name }}"), ["toolu_a", "toolu_b"]),
    "like Mistral's": (template(ONLY_NINE + "{{ c.id }}{{ c.function.name }}"), ["toolu_a", "toolu_b"]),
    "like Kimi's": (template("{{ c.id }}"), ["functions.alarm:0", "functions.alarm:1"]),
}


@pytest.mark.parametrize(("chat_template", "chat_ids"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_tool_loop_gives_one_prompt_through_all_three(tiny_server, chat_template, chat_ids):
    """The sampled text depends on the whole prompt. The other two APIs always send Anthropic's form of id."""
    shared = {"chat_template": chat_template, "seed": 3, "ignore_eos": True, "detect_loops": False}
    function, ids = {"name": "alarm", "description": "Rings.", "parameters": {"type": "object"}}, ["toolu_a", "toolu_b"]
    call = {"name": "alarm", "arguments": '{"hour": 7}'}

    calls = [{"id": each, "type": "function", "function": call} for each in chat_ids]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each, "content": "Set."} for each in chat_ids),
    ]
    body = {"messages": messages, "tools": [{"type": "function", "function": function}], "max_tokens": 16}
    chat = call_gateway(tiny_server, "/v1/chat/completions", shared | body).json()
    expected = chat["usage"]["prompt_tokens"], chat["choices"][0]["message"]["content"]

    items = [
        *HELLO,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Yes."},
        *({"type": "function_call", "call_id": each, **call} for each in ids),
        *({"type": "function_call_output", "call_id": each, "output": "Set."} for each in ids),
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": [{"type": "function", **function}]}
    response = call_gateway(tiny_server, "/v1/responses", shared | body | {"max_output_tokens": 16}).json()
    assert (response["usage"]["input_tokens"], response["output"][0]["content"][0]["text"]) == expected

    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    blocks += ({"type": "tool_use", "id": each, "name": "alarm", "input": {"hour": 7}} for each in ids)
    results = [{"type": "tool_result", "tool_use_id": each, "content": "Set."} for each in ids]
    body = {
        "system": "Be brief.",
        "messages": [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}],
        "tools": [{"name": "alarm", "description": "Rings.", "input_schema": {"type": "object"}}],
    }
    message = call_gateway(tiny_server, "/v1/messages", shared | body | {"max_tokens": 16}).json()
    num_tokens = message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]
    assert (num_tokens, message["content"][0]["text"]) == expected


def test_a_refused_message_is_named_by_its_place_in_the_request(tiny_server):
    def refusal(path="/v1/responses", **body):
        body |= {"instructions": "Be brief.", "chat_template": DROPS_ANSWERS}
        return call_gateway(tiny_server, path, body).json()["error"]["message"]

    items = [*HELLO, {"type": "reasoning"}, {"type": "reasoning"}, {"role": "assistant", "content": "Hi"}, *HELLO]
    assert refusal(input=items).startswith("input[3], with the role 'assistant'")
    assert refusal(input=items, truncation="auto").startswith("input[3], ")
    assert refusal("/v1/responses/input_tokens", input=items).startswith("input[3], ")
    body = {"input": "Hi", "max_output_tokens": 8, "temperature": 0, "ignore_eos": True}
    first = call_gateway(tiny_server, "/v1/responses", body).json()
    stored = f"the stored item '{first['output'][0]['id']}', "
    assert refusal(input="More", previous_response_id=first["id"]).startswith(stored)


ALARM = {"name": "alarm", "parameters": ANY_HOUR}
WITH_CALLS = {
    "chat": (CHAT, {"messages": HELLO, "tools": [{"function": ALARM | {"strict": True}}], "thinking_token_budget": 2}),
    "older form": (CHAT, {"messages": HELLO, "functions": [ALARM], "include_reasoning": False}),
    "responses": (RESPONSES, {"input": "Hi", "tools": [ALARM | {"type": "function"}], "tool_choice": "required"}),
    "custom tool": (RESPONSES, {"input": "Hi", "tools": [{"type": "custom", "name": "alarm"}]}),
    "messages": (MESSAGES, {"messages": HELLO, "max_tokens": 50, "tools": [{"name": "alarm", "input_schema": NINE}]}),
    "cut call": (MESSAGES, {"messages": HELLO, "max_tokens": 8, "tools": [{"name": "alarm", "input_schema": NINE}]}),
}


@pytest.mark.parametrize(("path", "body"), WITH_CALLS.values(), ids=WITH_CALLS)
def test_a_receipt_covers_the_thoughts_and_calls_that_its_response_shows(thinker, tmp_path, path, body):
    for saved in assert_verifies(thinker, tmp_path, path, body | {"temperature": 0}):
        status, output = run_verify(thinker, tmp_path, saved.replace('"name":"alarm"', '"name":"erase"'))
        assert (status, "the response calls 'erase'" in output) == (1, True), output
