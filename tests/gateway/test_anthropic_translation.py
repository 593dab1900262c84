"""What the Messages API asks of the server, and what it makes of the output. Only the server is a stand-in."""

import json
import re
from typing import get_type_hints

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent, message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from msgspec.structs import replace

from steadylm.gateway.anthropic.context_editing import CLEARED_RESULT
from steadylm.gateway.anthropic.handler import MessagesHandler
from steadylm.gateway.anthropic.request import MessagesRequest, PromptBody
from steadylm.gateway.app import create_app
from steadylm.gateway.conversation import AssistantTurn
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta
from steadylm.text.tool_parsers.output_format import OutputFormat
from tests.support.openai import HELLO, call_gateway, serving_app

INFO = ServerInfo("base", 4096, 2**20, "hermes", True, ("sql",), output_format=OutputFormat("hermes", True).to_json())
ALARM = {"name": "alarm", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
CALL = '<tool_call>{"name": "alarm", "arguments": {"hour": 7, "label": "é"}}</tool_call>'
INPUT = {"hour": 7, "label": "é"}


class Reciter:
    """An upstream that writes `text`, a character a token, and remembers what it was asked."""

    def __init__(self):
        self.recite("Hi")

    def recite(self, text, finish_reason="stop", stop_reason=None, error=None):
        self._text, self._error = text, error
        self._ending = {"finish_reason": finish_reason, "stop_reason": json.dumps(stop_reason) if stop_reason else ""}

    @property
    def messages(self):
        return json.loads(self.inputs["messages"])

    @property
    def functions(self):
        return [tool["function"] for tool in json.loads(self.inputs["tools"] or "[]")]

    async def generate(self, rows, origin, on_delta):
        (self.inputs,), self.user = rows, origin.user
        blank = SequenceDelta("", 0, 0, "", "", "", 30, 16, 0, (), "", "", "")  # 16 of 30 prompt tokens are cached
        for character in self._text:
            on_delta(replace(blank, text=character, num_output_tokens=1))
        if self._error:
            raise self._error
        on_delta(replace(blank, **self._ending))

    async def list_hosts(self):
        return ["llm"]

    async def ask(self, model, inputs, outputs=()):
        return (
            {"input_ids": [0] * len(inputs["messages"])} if model == "tokenizer" else {"description": [INFO.to_json()]}
        )

    def certain_refusal(self, user, priority):
        return None

    async def close(self):
        pass


@pytest.fixture(scope="module")
def served():
    upstream = Reciter()
    with serving_app(create_app(lambda: upstream)) as gateway:
        url = f"http://{gateway.gateway}"
        with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=120) as client:
            yield upstream, gateway, client


@pytest.fixture
def model(served):
    served[0].recite("Hi")
    return served[0]


@pytest.fixture
def gateway(served, model):
    return served[1]


@pytest.fixture
def client(served, model):
    return served[2]


def request(**fields):
    return {"model": "base", "messages": HELLO, "max_tokens": 1000} | fields


def answer(client, **fields):
    """Return the unstreamed message, once the SDK has accumulated the same one from a stream."""

    def comparable(message):
        fields = message.model_dump(mode="json", exclude={"id", "seed"}, exclude_none=True, warnings=False)
        return re.sub(r"toolu_\w+", "", json.dumps(fields, sort_keys=True))

    with client.beta.messages.stream(**request(**fields)) as stream:
        streamed = stream.get_final_message()
    whole = client.beta.messages.create(**request(**fields))
    assert comparable(streamed) == comparable(whole)
    return whole


def events(gateway, **fields):
    response = call_gateway(gateway, "/v1/messages", request(stream=True, **fields))
    parsed = list(map(json.loads, response.events()))
    assert re.findall(r"^event: (.*)", response.text, re.MULTILINE) == [event["type"] for event in parsed]
    return parsed


def text(words):
    return {"type": "text", "text": words}


def use(call_id, name="alarm"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"hour": 7}}


def result(call_id, content="Set.", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "any"}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (MessagesRequest, message_create_params.MessageCreateParamsStreaming),
        (MessagesRequest, beta_create_params.MessageCreateParamsStreaming),
        (PromptBody, message_count_tokens_params.MessageCountTokensParams),
        (PromptBody, beta_count_params.MessageCountTokensParams),
    ],
)
def test_every_field_of_the_sdk_is_known(body, params):
    sent_as_headers = {"betas", "user_profile_id", "workspace_id"}
    assert get_type_hints(params).keys() - sent_as_headers <= body.model_fields.keys()


def test_thoughts_text_and_calls_become_blocks(client, model):
    model.recite(script := f"<think>Hm.</think>On it.{CALL}{CALL}")
    message = answer(client, tools=[ALARM])
    thinking, words, first, second = message.content
    assert (thinking.thinking, words.text, first.name, first.input) == ("Hm.", "On it.", "alarm", INPUT)
    assert thinking.signature
    assert first.id != second.id
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(script))
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (14, 16)
    one_call = answer(client, tools=[ALARM], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in one_call.content] == ["thinking", "text", "tool_use"]
    no_call = answer(client, tools=[ALARM], tool_choice={"type": "none"})
    assert (no_call.stop_reason, model.functions) == ("end_turn", [])


def test_the_events_have_anthropics_order_and_types(gateway, model):
    model.recite(f"<think>Hm.</think>On it.{CALL}")
    stream = events(gateway, tools=[ALARM])
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(stream)
    names = " ".join(f"{each.get('delta', {}).get('type', each['type'])}{each.get('index', '')}" for each in stream)
    assert re.fullmatch(
        "message_start content_block_start0 (thinking_delta0 )+signature_delta0 content_block_stop0"
        " content_block_start1 (text_delta1 )+content_block_stop1"
        " content_block_start2 (input_json_delta2 )+content_block_stop2 message_delta message_stop",
        names,
    )
    assert (stream[0]["message"]["content"], stream[0]["message"]["stop_reason"]) == ([], None)


@pytest.mark.parametrize(
    ("options", "is_streamed"),
    [({}, False), ({"eager_input_streaming": True}, True), ({"strict": True}, True)],
)
def test_input_streams_if_it_is_sure_to_be_json_or_the_client_asks(gateway, model, options, is_streamed):
    model.recite(CALL)
    pieces = [each.get("delta", {}).get("partial_json") for each in events(gateway, tools=[ALARM | options])]
    pieces = list(filter(None, pieces))
    assert (json.loads("".join(pieces)), len(pieces) > 1) == (INPUT, is_streamed)


@pytest.mark.parametrize("eager", [False, True])
def test_a_call_may_be_cut_anywhere(client, model, eager):
    tools, inputs = [ALARM | {"eager_input_streaming": eager}], []
    for length in range(CALL.index('{"hour'), CALL.index("</"), 2):
        model.recite(CALL[:length], "length")
        message = answer(client, tools=tools, max_tokens=length)
        assert message.stop_reason == "max_tokens"
        inputs += [block.input for block in message.content if block.type == "tool_use"]
    assert {json.dumps(each) for each in inputs} == set(map(json.dumps, [{}, {"hour": 7}, INPUT]))


@pytest.mark.parametrize("arguments", ["{'hour': 7}", "[7]", '{"hour": NaN}', '{"a": "\\ud800"}'])
def test_input_that_is_no_json_object_is_passed_on_as_text(client, model, arguments):
    model.recite(f'<tool_call>{{"name": "alarm", "arguments": {arguments}}}</tool_call>')
    assert answer(client, tools=[ALARM]).content[0].input == {"INVALID_JSON": arguments}


@pytest.mark.parametrize(
    ("script", "ending", "expected"),
    [
        ("", ("stop",), ("end_turn", None, None)),
        ("Hi", ("stop", "END"), ("stop_sequence", "END", None)),
        ("Hi", ("stop", 17), ("end_turn", None, None)),
        (CALL, ("stop", "END"), ("tool_use", None, None)),
        (CALL[:50], ("stop", "END"), ("stop_sequence", "END", None)),
        ("Hi", ("length",), ("model_context_window_exceeded", None, None)),
        ("Hi", ("repetition",), ("max_tokens", None, "repetition")),
        ("Hi", ("timeout",), ("max_tokens", None, "timeout")),
    ],
)
def test_each_ending_has_its_stop_reason(client, model, script, ending, expected):
    model.recite(script, *ending)
    message = answer(client, tools=[ALARM], stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence, message.stop_details and message.stop_details.type) == expected


def test_a_schema_mismatch_is_shown(client, model, monkeypatch):
    class MismatchedTurn(AssistantTurn):
        def read(self, output):
            parsed = super().read(output)
            self.schema_mismatch = "schema_mismatch: at /hour"
            return parsed

    monkeypatch.setattr("steadylm.gateway.anthropic.handler.AssistantTurn", MismatchedTurn)
    model.recite(CALL)
    message = answer(client, tools=[ALARM])
    assert message.stop_reason == "schema_enforcement_failed"
    assert message.stop_details.explanation == "schema_mismatch: at /hour"


def test_a_failure_in_mid_stream_is_an_error_event(client, gateway, model):
    model.recite("Hi", error=RequestError("the engine failed", ErrorCode.INTERNAL))
    assert events(gateway)[-1] == {"type": "error", "error": {"type": "api_error", "message": "the engine failed"}}
    with (
        pytest.raises(anthropic.APIStatusError, match="the engine failed"),
        client.messages.stream(**request()) as each,
    ):
        each.get_final_message()
    with pytest.raises(anthropic.InternalServerError):
        client.messages.create(**request())


def test_a_history_becomes_chat_messages(client, model):
    document = {"type": "document", "title": "Rules", "source": {"type": "content", "content": [text("No snoozing.")]}}
    found = {"type": "search_result", "title": "Clocks", "source": "wiki", "content": [text("They tick.")]}
    history = [
        user(document, text("Wake me.")),
        {"role": "system", "content": "Expired.", "clear_at": "next_user_message"},
        assistant(thought("Hm.")),
        assistant(text("On it."), use("a"), use("b")),
        user(result("a", [text("Set."), found]), result("b", "Too many.", is_error=True), text("And?")),
        {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
    ]
    client.beta.messages.create(**request(system=[text("One."), text("Two.")], messages=history))
    calls = [
        {"id": each, "type": "function", "function": {"name": "alarm", "arguments": '{"hour":7}'}} for each in "ab"
    ]
    quoted = "<search_result>\nTitle: Clocks\nSource: wiki\nThey tick.\n</search_result>"
    assert model.messages == [
        {"role": "system", "content": "One.\nTwo."},
        {"role": "user", "content": "<document>\nTitle: Rules\nNo snoozing.\n</document>\nWake me."},
        {"role": "assistant", "content": "On it.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": f"Set.\n{quoted}"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: Too many."},
        {"role": "user", "content": "And?"},
        {"role": "system", "content": "Hurry."},
    ]


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hm, é."), ("omitted", "")])
def test_thoughts_come_back_in_the_next_turn(client, model, display, shown):
    model.recite("<think>Hm, é.</think>Hi")
    message = answer(client, thinking={"type": "adaptive", "display": display})
    assert message.content[0].thinking == shown
    client.beta.messages.create(**request(messages=[*HELLO, {"role": "assistant", "content": message.content}, *HELLO]))
    assert model.messages[1] == {"role": "assistant", "content": "Hi", "reasoning_content": "Hm, é."}


@pytest.mark.parametrize(
    ("thinking", "switch", "budget"),
    [
        (None, None, None),
        ({"type": "enabled", "budget_tokens": 50}, True, 50),
        ({"type": "adaptive"}, True, None),
        ({"type": "disabled"}, False, None),
    ],
)
def test_thinking_sets_the_templates_switch_and_the_budget(thinking, switch, budget):
    prompt = MessagesHandler(MessagesRequest.model_validate(request(thinking=thinking)), INFO).prompt
    variables = json.loads(prompt.inputs()["chat_template_kwargs"] or "{}")
    assert (variables.get("enable_thinking"), prompt.conversation.thinking_budget) == (switch, budget)


def test_the_latest_effort_applies(client, model):
    change = {"role": "system", "output_config": {"effort": "low"}}
    for messages, effort in ((HELLO, "high"), ([*HELLO, change], "low")):
        client.beta.messages.create(**request(messages=messages, output_config={"effort": "high"}))
        assert (json.loads(model.inputs["chat_template_kwargs"]), model.messages) == (
            {"reasoning_effort": effort},
            HELLO,
        )


@pytest.mark.parametrize(
    ("prefill", "extra", "num_messages", "is_continued"),
    [("Well,", {}, 2, True), ("", {}, 1, False), ("Well,", {"continue_final_message": False}, 2, False)],
)
def test_a_final_assistant_message_is_a_prefill(client, model, prefill, extra, num_messages, is_continued):
    client.messages.create(**request(messages=[*HELLO, {"role": "assistant", "content": prefill}]), extra_body=extra)
    assert (len(model.messages), bool(model.inputs["continue_final_message"])) == (num_messages, is_continued)


def test_a_hosted_tool_is_left_out_and_named(client, model):
    tools = [SEARCH, ALARM | {"description": "Rings.", "input_examples": [{"hour": 7}]}]
    assert answer(client, tools=tools).omitted_tools == ["web_search"]
    assert [(each["name"], each["description"]) for each in model.functions] == [
        ("alarm", 'Rings.\nExample input: {"hour":7}')
    ]
    assert client.messages.count_tokens(model="base", messages=HELLO, tools=tools).omitted_tools == ["web_search"]


def test_a_deferred_tool_is_shown_once_it_is_found(client, model):
    def shown(*tools, messages=HELLO):
        client.messages.create(**request(tools=[ALARM | {"defer_loading": True}, *tools], messages=messages))
        return [function["name"] for function in model.functions]

    found = [*HELLO, assistant(use("a", "find")), user(result("a", [{"type": "tool_reference", "tool_name": "alarm"}]))]
    assert shown() == []
    assert shown(messages=found) == ["alarm"]
    assert shown({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}) == ["alarm"]


LONG = "A long result. " * 10
LOOPS = [
    *HELLO,
    assistant(thought("One."), use("a")),
    user(result("a", LONG)),
    assistant(thought("Two."), use("a", "clock")),
    user(result("a", LONG), text("Again.")),
    assistant(thought("Three."), use("a")),
    user(result("a", LONG)),
]
CLEAR_RESULTS = {
    "type": "clear_tool_uses_20250919",
    "trigger": {"type": "tool_uses", "value": 2},
    "keep": {"type": "tool_uses", "value": 1},
}


@pytest.mark.parametrize(
    ("options", "cleared"),
    [
        ({}, [True, True, False]),
        ({"exclude_tools": ["clock"]}, [True, False, False]),
        ({"trigger": {"type": "tool_uses", "value": 3}}, [False] * 3),
        ({"trigger": {"type": "input_tokens", "value": 100}}, [True, True, False]),
        ({"trigger": None}, [False] * 3),
        ({"clear_at_least": {"type": "input_tokens", "value": 1000}}, [False] * 3),
    ],
)
def test_old_results_are_cleared_as_asked(client, model, options, cleared):
    message = answer(client, messages=LOOPS, context_management={"edits": [CLEAR_RESULTS | options]})
    assert [each["content"] == CLEARED_RESULT for each in model.messages if each["role"] == "tool"] == cleared
    assert sum(edit.cleared_tool_uses for edit in message.context_management.applied_edits) == sum(cleared)


@pytest.mark.parametrize(("inputs", "kept"), [(False, [1, 1, 1]), (True, [0, 0, 1]), (["clock"], [1, 0, 1])])
def test_old_inputs_are_cleared_as_asked(client, model, inputs, kept):
    answer(client, messages=LOOPS, context_management={"edits": [CLEAR_RESULTS | {"clear_tool_inputs": inputs}]})
    calls = [call for each in model.messages for call in each.get("tool_calls", ())]
    assert [len(json.loads(call["function"]["arguments"])) for call in calls] == kept


@pytest.mark.parametrize(
    ("keep", "kept"),
    [("all", ["One.", "Two.", "Three."]), ({"type": "all"}, ["One.", "Two.", "Three."]), (None, ["Three."])],
)
def test_old_thoughts_are_cleared_by_the_turn(client, model, keep, kept):
    edit = {"type": "clear_thinking_20251015", "keep": keep}
    applied = answer(client, messages=LOOPS, context_management={"edits": [edit]}).context_management.applied_edits
    assert [each["reasoning_content"] for each in model.messages if "reasoning_content" in each] == kept
    assert [each.cleared_thinking_turns for each in applied] == ([] if keep else [1])


def test_hints_change_no_input(client, model):
    client.messages.create(**request(tools=[ALARM]), extra_body={"seed": 1})
    plain, cached = model.inputs, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    hints = {"service_tier": "auto", "speed": "fast", "inference_geo": "us", "fallbacks": "default", **cached}
    fields = request(tools=[ALARM | cached], messages=[user(text("Hello") | cached)], **hints)
    client.beta.messages.create(**fields, betas=["any-2026-01-01"], metadata={"user_id": "ann"}, extra_body={"seed": 1})
    assert (model.inputs, model.user) == (plain, "ann")


def test_the_model_field_chooses_an_adapter(client, model):
    message = client.messages.create(**request(model="sql"), extra_body={"seed": 3, "priority": 1})
    assert (message.model, *map(model.inputs.get, ("adapter", "seed", "priority"))) == ("sql", "sql", 3, 1)
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(**request(model="other"))
    with pytest.raises(anthropic.NotFoundError):
        client.messages.count_tokens(model="other", messages=HELLO)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
CITED = {"type": "document", "source": {"type": "text", "data": "Hi"}, "citations": {"enabled": True}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
REFUSALS = [
    ({"max_tokens": None}, "max_tokens is required"),
    ({"messages": [], "system": "Hi"}, "messages must have"),
    ({"messages": ["Hi"]}, "messages[0] must be an object whose role is"),
    ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0] has the role 'tool'"),
    ({"messages": [assistant() | {"tool_calls": []}]}, "messages[0] has the unknown field 'tool_calls'"),
    ({"messages": [user(text("See:"), IMAGE)]}, "messages[0].content[1] is an image, but the model reads only text"),
    ({"messages": [user(result("a", [IMAGE]))]}, "messages[0].content[0].content[0] is an image, but"),
    ({"messages": [assistant(IMAGE)]}, "messages[0].content[0] has the type 'image'"),
    ({"messages": [user(IMAGE | {"source": {"type": "file"}})]}, "messages[0].content[0].source has the type 'file'"),
    ({"messages": [user(PDF)]}, "messages[0].content[0].source has the type 'base64'"),
    ({"messages": [user(CITED)]}, "messages[0].content[0].citations.enabled cannot be honoured"),
    ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text is required"),
    ({"messages": [user(use("a"))]}, "messages[0].content[0] has the type 'tool_use'"),
    ({"messages": [user(result("a", status="running"))]}, "messages[0].content[0].status must be"),
    ({"messages": [assistant({"type": "redacted_thinking"})]}, "messages[0].content[0] has the type 'redacted_"),
    ({"messages": [assistant(thought(""))]}, "messages[0].content[0].thinking is empty"),
    ({"messages": [*HELLO, assistant(use("a"))]}, "messages[1] ends the chat with a tool_use"),
    ({"messages": [*HELLO, assistant(text("{"))], "output_format": FORMAT}, "output_format cannot be used with a"),
    ({"system": [IMAGE]}, "system[0] has the type 'image'"),
    ({"tools": [{"name": "alarm"}]}, "tools[0].input_schema is required"),
    ({"tools": [ALARM | {"strickt": True}]}, "tools[0] has the unknown field 'strickt' (did you mean strict?)"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type 'bash_20250124' is not supported"),
    ({"tools": [ALARM | {"allowed_callers": ["code_execution_20250825"]}]}, "tools[0].allowed_callers must"),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice forces the hosted tool web_search"),
    ({"tools": [SEARCH, ALARM], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice forces the"),
    ({"tools": [ALARM], "tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
    ({"tools": [ALARM], "tool_choice": {"type": "tool", "name": "clock"}}, "tool_choice asks for"),
    ({"thinking": {"type": "enabled"}}, "thinking has the type enabled, but no budget_tokens"),
    ({"thinking": {"type": "between_tools"}}, "thinking.type must be"),
    ({"thinking": {"type": "adaptive"}, "enable_thinking": False}, "enable_thinking contradicts"),
    ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "output_format and output_config.format"),
    ({"output_config": {"task_budget": {"total": 5}}}, "output_config.task_budget cannot be honoured"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0] has the type"),
    ({"mcp_servers": [{"name": "files"}]}, "mcp_servers cannot be honoured"),
    ({"container": "container_1"}, "container cannot be honoured"),
    ({"stop": ["END"]}, "stop cannot be honoured"),
    ({"n": 2}, "n is not a known field"),
]


@pytest.mark.parametrize(("fields", "start"), REFUSALS, ids=[start for _, start in REFUSALS])
def test_what_cannot_be_used_is_refused_by_name(gateway, fields, start):
    response = call_gateway(gateway, "/v1/messages", request(**fields))
    body = response.json()
    assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(start)


def test_the_openapi_schema_has_both_routes(gateway):
    assert {"/v1/messages", "/v1/messages/count_tokens"} <= call_gateway(gateway, "/openapi.json").json()[
        "paths"
    ].keys()
