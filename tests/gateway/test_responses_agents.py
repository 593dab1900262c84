"""What agents need of /v1/responses: state, reasoning items and every kind of tool. The model's text is scripted."""

import asyncio
import codecs
import dataclasses
import json
from pathlib import Path

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from steadylm.config.api_keys import ApiKeys
from steadylm.gateway.app import create_app
from steadylm.gateway.conversation import AssistantTurn
from steadylm.gateway.responses import history, store
from steadylm.gateway.responses.custom_input import CustomInputReader
from steadylm.gateway.responses.prompt import ResponsesPrompt
from steadylm.gateway.responses.request import ResponsesRequest
from steadylm.gateway.responses.store import ResponseStore, StoredResponse
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta
from tests.support.openai import call_gateway, openai_client, send_without_reading, serving_app
from tests.support.waiting import wait_until

PATH = "/v1/responses"
INFO = ServerInfo("scripted", 1000, 1000, "hermes", True)  # so a body may have 1 MiB
KEY = {"Authorization": "Bearer unused"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WEB = {"type": "web_search"}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def user(text):
    return {"role": "user", "content": text}


def result(made, output="High."):
    return {"type": f"{made.type}_output", "call_id": made.call_id, "output": output}


def delta(text, tokens=()):
    """`tokens` are the bytes of the tokens that have logprobs."""
    logprobs = json.dumps([{"id": 1, "bytes": each.hex(), "log_prob": -1, "top": []} for each in tokens])
    blank = SequenceDelta("", 0, 0, text, "", "", 9, 0, 1, (), "", "", "")
    return replace(blank, token_scores=logprobs, num_output_tokens=len(tokens)) if tokens else blank


class ScriptedUpstream:
    """Answers with `text`, three characters at a time, and keeps the latest request's tensors."""

    def __init__(self):
        self.text, self.inputs, self.fails = "Fine.", None, False
        self.info = INFO
        self.deltas = None
        """Sent in place of `text`."""
        self.never_ends = self.was_cancelled = False

    @property
    def messages(self):
        return json.loads(self.inputs["messages"])

    @property
    def functions(self):
        return {tool["function"]["name"]: tool["function"] for tool in json.loads(self.inputs["tools"] or "[]")}

    async def generate(self, rows, origin, on_delta):
        (self.inputs,) = rows
        for each in self.deltas or [delta(self.text[start : start + 3]) for start in range(0, len(self.text), 3)]:
            on_delta(each)
        if self.never_ends:
            try:
                await asyncio.Future()
            finally:
                self.was_cancelled = True
        if self.fails:
            raise RequestError("the engine failed", ErrorCode.INTERNAL)
        on_delta(SequenceDelta("", 0, 0, "", "stop", "", 9, 0, 0, (), "", "", ""))

    async def list_hosts(self):
        return ["llm"]

    async def ask(self, model, inputs, outputs=()):
        return {"description": [self.info.to_json()]}

    async def close(self):
        pass


class Gateway:
    def __init__(self, app, server, client, model):
        self.app, self.server, self.client, self.model = app, server, client, model

    def create(self, says="Fine.", **fields):
        self.model.text = says
        return self.client.responses.create(**{"model": "any", "input": "Hi"} | fields)

    def events(self, says, **fields):
        """The events of a stream, each checked against OpenAI's types."""
        self.model.text = says
        lines = call_gateway(self.server, PATH, {"input": "Hi", "stream": True} | fields).events()
        return list(map(EVENT.validate_json, lines))


@pytest.fixture(scope="module")
def shared_gateway():
    model = ScriptedUpstream()
    app = create_app(lambda: model)
    with serving_app(app) as server, openai_client(server) as client:
        yield Gateway(app, server, client, model)


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.app.state.response_store = ResponseStore()
    shared_gateway.model.fails = False
    call_gateway(shared_gateway.server, "/health")  # this refreshes the gateway's copy of `info`
    return shared_gateway


def test_a_chain_gives_the_prompt_of_the_whole_conversation_without_earlier_instructions(gateway):
    first = gateway.create("<think>Look.</think>Wait." + call("tide", port="Oban"), instructions="Old.", tools=[TIDE])
    given = [result(first.output[-1])]
    second = gateway.create(input=given, previous_response_id=first.id, instructions="New.")
    chained = gateway.model.messages
    made = {"id": first.output[-1].call_id, "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    assert chained == [
        {"role": "system", "content": "New."},
        user("Hi"),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": made["id"], "content": "High."},
    ]
    assert (second.previous_response_id, second.store) == (first.id, True)
    references = [{"type": "item_reference", "id": first.output[0].id}, *({"id": each.id} for each in first.output[1:])]
    for earlier in (first.output, references):
        gateway.create(input=[user("Hi"), *earlier, *given], instructions="New.")
        assert gateway.model.messages == chained


def test_a_long_chain_costs_linear_memory(gateway):
    sizes, previous = [], None
    for _ in range(12):
        previous = gateway.create(input="x" * 10_000, previous_response_id=previous).id
        sizes.append(gateway.app.state.response_store.num_bytes)
    assert len(gateway.model.messages) == 23
    assert sizes[-1] - sizes[-2] <= sizes[0] + 100


def test_a_chain_whose_beginning_is_gone_is_refused(gateway):
    first = gateway.create()
    second = gateway.client.responses.create(model="any", previous_response_id=first.id)
    gateway.client.responses.delete(first.id)
    for previous in (first, second):
        with pytest.raises(openai.BadRequestError, match=f"Previous response with id '{first.id}' not found") as error:
            gateway.create(previous_response_id=previous.id)
        assert (error.value.code, error.value.param) == ("previous_response_not_found", "previous_response_id")


def test_another_key_finds_nothing(gateway):
    mine = gateway.create()
    other = gateway.client.with_options(api_key="other").responses
    for attempt in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(mine.id)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        other.create(model="any", input=[{"id": mine.output[0].id}])
    with pytest.raises(openai.BadRequestError, match="not found"):
        other.create(model="any", input="Hi", previous_response_id=mine.id)
    assert gateway.client.responses.retrieve(mine.id) == mine


@pytest.mark.parametrize(("max_bytes", "fields"), [(2**20, {"store": False}), (0, {}), (5000, {"input": "x" * 5000})])
def test_a_response_says_when_it_is_not_stored(gateway, max_bytes, fields):
    gateway.app.state.response_store = ResponseStore(max_bytes)
    response = gateway.create(**fields)
    assert response.store is False
    with pytest.raises(openai.NotFoundError):
        gateway.client.responses.retrieve(response.id)


def test_a_stream_is_stored_as_its_last_event_shows_it_unless_it_fails(gateway):
    last = gateway.events("Fine.")[-1].response
    assert Response.model_validate(call_gateway(gateway.server, f"{PATH}/{last.id}").json()) == last
    gateway.model.fails = True
    last = gateway.events("Fine.")[-1].response
    assert (last.status, last.store, call_gateway(gateway.server, f"{PATH}/{last.id}").status) == ("failed", False, 404)


def test_a_rebuilt_conversation_is_limited_like_a_body(gateway, monkeypatch):
    first = gateway.create(input=[user([{"type": "input_text", "text": "x" * 100_000}] * 3)])
    reference = {"id": gateway.client.responses.input_items.list(first.id).data[0].id}

    def refusal(**fields):
        with pytest.raises(openai.APIStatusError) as error:
            gateway.create(**fields)
        assert error.value.status_code == 413
        return error.value.message

    assert gateway.create(input=[reference] * 3).status == "completed"
    assert "1048576 bytes" in refusal(input=[reference] * 4)
    assert "1048576 bytes" in refusal(input="y" * 800_000, previous_response_id=first.id)
    monkeypatch.setattr(history, "MAX_CONTAINERS", 14)
    assert "14 JSON objects and lists" in refusal(input=[reference] * 3)


def test_stored_lists_count_as_in_a_body_and_brackets_in_a_text_do_not(gateway):
    tool = TIDE | {"parameters": {"examples": [[]] * 40_000}}
    first = gateway.create(input=[{"type": "additional_tools", "tools": [tool]}, user('\\"{[' * 70_000)])
    second = gateway.create(input=[{"type": "additional_tools", "tools": [tool]}], previous_response_id=first.id)
    with pytest.raises(openai.APIStatusError, match="65536 JSON objects and lists"):
        gateway.create(previous_response_id=second.id)


def test_a_stream_holds_its_stored_items_until_its_client_leaves_and_is_then_not_stored(gateway, monkeypatch):
    def status(path=PATH):
        return call_gateway(gateway.server, path, chain if path == PATH else None).status

    first = call_gateway(gateway.server, PATH, {"input": "x" * 100_000}).json()
    chain = {"previous_response_id": first["id"], "store": False}
    stored_bytes = gateway.app.state.response_store.num_bytes
    monkeypatch.setattr(store, "MAX_COPIED_BYTES", 150_000)
    monkeypatch.setattr(gateway.model, "never_ends", True)
    with send_without_reading(gateway.server, PATH, chain | {"stream": True, "store": True}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        gateway.model.never_ends = False
        assert (status(), status(f"{PATH}/{first['id']}/input_items")) == (429, 429)
    wait_until(lambda: gateway.model.was_cancelled and status() == 200)
    assert gateway.app.state.response_store.num_bytes == stored_bytes


def test_other_requests_get_turns_while_a_chain_is_read(monkeypatch):
    monkeypatch.setattr(history, "MAX_BLOCKING_S", -1)
    responses = ResponseStore()
    responses.put(b"", StoredResponse("resp_1", None, history.encode_items([user("Hi")] * 50), (), b""))

    async def count_turns():
        reader = history.History(responses, b"", INFO.max_prompt_bytes, 0, lambda _: None)
        reading, num_turns = asyncio.create_task(reader.conversation("resp_1", [])), 0
        while not reading.done():
            await asyncio.sleep(0)
            num_turns += 1
        return num_turns, len(reading.result())

    num_turns, num_items = asyncio.run(count_turns())
    assert num_turns >= num_items == 50


def test_a_response_belongs_to_the_key_that_was_accepted_in_either_header():
    app = create_app(ScriptedUpstream, ApiKeys({"ann-1": "ann", "ann-2": "ann"}, "admin"))
    with serving_app(app) as server:
        made = call_gateway(server, PATH, {"input": "Hi"}, **{"Authorization": "Bearer dummy", "x-api-key": "ann-1"})

        def status(bearer=None, header=None):
            headers = {"Authorization": bearer and f"Bearer {bearer}", "x-api-key": header}
            given = {name: value for name, value in headers.items() if value}
            return call_gateway(server, f"{PATH}/{made.json()['id']}", **given).status

        assert (status("ann-1"), status(None, "ann-1"), status("ann-1", "ann-2")) == (200, 200, 200)
        assert (status("dummy", "ann-2"), status("ann-2", "ann-1"), status("admin")) == (404, 404, 404)
        assert status("dummy") == 401


@pytest.mark.parametrize("tokens_per_delta", [2, 3, 4, 5, 100])
def test_a_messages_logprobs_do_not_depend_on_how_tokens_are_grouped(gateway, monkeypatch, tokens_per_delta):
    tokens = [b" <think>", b"Hm", b"</think>", b"On", b" it ", b"\xc3", b"\xa9", b"<tool_call>"]
    tokens += [b'{"name": "tide", ', b'"arguments": {}}', b"</tool_call>"]

    def scored_tokens(size):
        decode, groups = codecs.getincrementaldecoder("utf-8")().decode, range(0, len(tokens), size)
        groups = [tokens[start : start + size] for start in groups]
        deltas = [delta(decode(b"".join(group)).replace(" <think>", "<think>"), group) for group in groups]
        monkeypatch.setattr(gateway.model, "deltas", deltas)
        _, message, _ = gateway.create(tools=[TIDE], top_logprobs=1).output
        assert message.content[0].text == "On it é"
        return [bytes(entry.bytes) for entry in message.content[0].logprobs]

    assert scored_tokens(tokens_per_delta) == scored_tokens(1)
    assert scored_tokens(1)[-4:] == tokens[3:7]


def test_the_input_items_of_a_chain_are_listed_in_pages(gateway):
    says = "<think>Hm.</think>On it." + call("tide") + call("patch", input="x") + call("tool_search", query="q")
    first = gateway.create(says, tools=[TIDE, PATCH, SEARCH])
    found = {"type": "tool_search_output", "call_id": first.output[4].call_id, "tools": [TIDE]}
    given = [result(first.output[2]), result(first.output[3], [{"type": "input_text", "text": "Done."}]), found]
    second = gateway.create(input=given, previous_response_id=first.id)
    whole = ResponseItemList.model_validate(
        call_gateway(gateway.server, f"{PATH}/{second.id}/input_items", **KEY).json()
    )
    paged = list(gateway.client.responses.input_items.list(second.id, limit=2, order="asc"))
    assert [item.id for item in paged] == [item.id for item in reversed(whole.data)]
    assert [item.id for item in paged[1:6]] == [item.id for item in first.output]
    assert (len(paged), paged[0].content[0].text, paged[7].output) == (9, "Hi", "Done.")
    for query, param in (("/input_items?limit=0", "limit"), ("/input_items?after=x", "after"), ("?stream=1", "stream")):
        answer = call_gateway(gateway.server, f"{PATH}/{second.id}{query}", **KEY)
        assert (answer.status, answer.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content", "id"])
def test_reasoning_comes_back_from_whichever_field_a_client_keeps(gateway, kept):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "tools": [TIDE]}
    thought, made = gateway.create("<think>Look é.</think>" + call("tide"), **asked).output
    sent = {"type": "reasoning", "summary": [], kept: thought.model_dump()[kept]}
    response = gateway.create(input=[user("Hi"), sent, made, result(made)])
    assert (gateway.model.messages[1]["reasoning_content"], response.input_transformations) == ("Look é.", [])


@pytest.mark.parametrize("given", [{"content": "Hm."}, {"summary": ["Hm."]}])
def test_reasoning_may_be_a_plain_string(gateway, given):
    gateway.create(input=[user("Hi"), {"type": "reasoning", **given}, {"role": "assistant", "content": "So."}])
    assert gateway.model.messages[1]["reasoning_content"] == "Hm."


def test_reasoning_is_repeated_only_for_a_client_that_needs_it(gateway):
    stored, unstored = (gateway.create("<think>Hm.</think>So.", store=store).output[0] for store in (True, False))
    assert (stored.summary, stored.encrypted_content, unstored.encrypted_content) == ([], None, "unencrypted:Hm.")


@pytest.mark.parametrize(("context", "shown"), [(None, None), ("all_turns", "Hm.")])
def test_an_earlier_turns_reasoning_is_left_out_unless_it_is_asked_for(gateway, context, shown):
    first = gateway.create("<think>Hm.</think>So.")
    second = gateway.create(previous_response_id=first.id, reasoning={"context": context})
    assert gateway.model.messages[1].get("reasoning_content") == shown
    assert second.reasoning.context == (context or "current_turn")


def test_reasoning_that_cannot_be_read_is_reported(gateway):
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAB"}
    (removed,) = gateway.create(input=[user("Hi"), foreign]).input_transformations
    assert (removed.id, removed.action, gateway.model.messages) == ("rs_1", "removed", [user("Hi")])


def test_every_kind_of_item_streams_in_openais_shape(gateway):
    text = 'a "b"\n\\ \U0001f600'
    says = "<think>Let me see.</think>On it." + call("sea__tide", port=1) + call("patch", input=text)
    fields = {"tools": [namespace("sea", TIDE), PATCH, SEARCH, WEB], "reasoning": {"summary": "auto", "effort": "low"}}
    events = gateway.events(says + call("tool_search", query="wind"), **fields)

    def joined(name):
        return "".join(event.delta for event in events if event.type == f"response.{name}.delta")

    thought, message, function, custom, search = events[-1].response.output
    assert joined("reasoning_text") == joined("reasoning_summary_text") == thought.summary[0].text == "Let me see."
    assert joined("output_text") == message.content[0].text == "On it."
    assert (function.namespace, function.name, joined("function_call_arguments")) == ("sea", "tide", '{"port": 1}')
    assert (custom.type, custom.input, joined("custom_tool_call_input")) == ("custom_tool_call", text, text)
    assert sum(event.type == "response.custom_tool_call_input.delta" for event in events) > 1
    assert (search.arguments, search.execution) == ({"query": "wind"}, "client")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    with gateway.client.responses.stream(model="any", input="Hi", **fields) as stream:
        assert stream.get_final_response().output[3].input == text


def test_a_custom_call_goes_back_to_the_model_as_it_was_written(gateway):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"+'}
    (made,) = gateway.create(call("patch", input="x\n"), tools=[PATCH | {"format": grammar}]).output
    assert grammar["definition"] in gateway.model.functions["patch"]["description"]
    gateway.create(input=[user("Hi"), made, result(made)])
    _, answer, output = gateway.model.messages
    assert json.loads(answer["tool_calls"][0]["function"]["arguments"]) == {"input": "x\n"}
    assert output == {"role": "tool", "tool_call_id": made.call_id, "content": "High."}


def read_input(*chunks):
    reader = CustomInputReader()
    return "".join(map(reader.feed, chunks)) + reader.finish()


@given(st.text(), st.booleans())
def test_a_custom_input_is_decoded_one_character_at_a_time(text, as_ascii):
    assert read_input(*json.dumps({"input": text}, ensure_ascii=as_ascii)) == text


@given(st.lists(st.sampled_from(['{"input": "', '"', "\\", "\\u", "d83d", "de00", "n", "}", " "]), max_size=20))
def test_any_arguments_give_the_same_input_however_they_are_split(pieces):
    for arguments in (pieces, ['{"input":"', *pieces]):
        whole = "".join(arguments)
        assert read_input(*arguments).encode() == read_input(*whole).encode() == read_input(whole).encode()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "x"}', "x"),
        ('{"why": "y", "input": "x"}', "x"),
        ('{"a": 1}', '{"a": 1}'),
        ('{"input": "\\d+', "\\d+"),
    ],
)
def test_a_custom_input_is_found_in_other_arguments(arguments, text):
    assert read_input(arguments) == text


def test_names_that_collide_stay_apart(gateway):
    tools = [namespace("sea", TIDE, PATCH), namespace("bay", TIDE), TIDE, TIDE | {"name": "sea__tide"}]
    names = ["sea__tide_2", "sea__patch", "bay__tide", "tide", "sea__tide"]
    made = gateway.create("".join(map(call, names)), tools=tools).output
    assert list(gateway.model.functions) == names
    assert gateway.model.inputs["tools"].count("All about sea.") == 1
    addresses = [("sea", "tide"), ("sea", "patch"), ("bay", "tide"), (None, "tide"), (None, "sea__tide")]
    assert [(each.namespace, each.name) for each in made] == addresses
    gateway.create(input=[user("Hi"), *made], tools=tools)
    assert [each["function"]["name"] for each in gateway.model.messages[1]["tool_calls"]] == names


def test_tools_that_items_bring_can_be_called_for_the_rest_of_a_chain(gateway):
    first = gateway.create(call("tool_search", query="sea"), tools=[SEARCH])
    nullable = TIDE | {"parameters": {"properties": {"port": {"default": None}}}}
    found = {"type": "tool_search_output", "call_id": first.output[0].call_id, "tools": [namespace("sea", nullable)]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, WEB]}
    second = gateway.create(input=[found, added], previous_response_id=first.id)
    assert json.loads(gateway.model.messages[-1]["content"]) == {"loaded_tools": ["sea__tide"]}
    third = gateway.create(call("sea__tide"), previous_response_id=second.id)
    assert gateway.model.functions["sea__tide"]["parameters"] == nullable["parameters"]
    assert ([tool.name for tool in third.tools], third.output[0].namespace) == (["sea", "patch"], "sea")


def test_a_hosted_tool_is_left_out_of_the_prompt_and_the_response(gateway):
    hosted = [WEB, {"type": "tool_search"}, {"type": "mcp", "server_label": "a", "authorization": "secret"}]
    assert (
        [tool.name for tool in gateway.create(tools=[*hosted, TIDE]).tools] == list(gateway.model.functions) == ["tide"]
    )
    assert (gateway.create(tools=hosted).tools, gateway.model.functions) == ([], {})


def conversation(**fields):
    body = ResponsesRequest.model_validate({"input": "Hi"} | fields)
    return ResponsesPrompt(body, body.items, INFO).conversation


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


ALL = ["tide", "patch", "sea__tide", "sea__wind", "tool_search"]
CHOICES = [
    ({"type": "function", "name": "tide"}, "required", "tide", ALL),
    ({"type": "custom", "name": "patch"}, "required", "patch", ALL),
    ({"type": "function", "name": "wind"}, "required", "sea__wind", ALL),
    ({"type": "function", "name": "sea.tide"}, "required", "sea__tide", ALL),
    ({"type": "function", "name": "tide", "namespace": "sea"}, "required", "sea__tide", ALL),
    ({"type": "tool_search"}, "required", "tool_search", ALL),
    (allowing("auto", WEB, {"type": "custom", "name": "patch"}), "auto", None, ["patch"]),
    (allowing("required", {"type": "namespace", "name": "sea"}), "required", None, ["sea__tide", "sea__wind"]),
]


@pytest.mark.parametrize(("choice", "mode", "name", "shown"), CHOICES)
def test_each_form_of_tool_choice(choice, mode, name, shown):
    chosen = conversation(
        tools=[TIDE, PATCH, namespace("sea", TIDE, TIDE | {"name": "wind"}), SEARCH, WEB], tool_choice=choice
    )
    assert (chosen.mode, chosen.name, [function.name for function in chosen.functions]) == (mode, name, shown)


def test_strict_and_the_thinking_budget_are_passed_on():
    tools = [TIDE, namespace("sea", TIDE | {"strict": True}), PATCH]
    chosen = conversation(tools=tools, thinking_token_budget=7)
    assert ([bool(function.strict) for function in chosen.functions], chosen.thinking_budget) == (
        [False, True, False],
        7,
    )


def test_a_thinking_budget_of_minus_one_is_no_limit():
    assert conversation(thinking_token_budget=-1).thinking_budget is None


def test_the_models_default_temperature_is_used_and_echoed(gateway, monkeypatch):
    monkeypatch.setattr(gateway.model, "info", dataclasses.replace(INFO, sampling_defaults={"temperature": 0.25}))
    call_gateway(gateway.server, "/health")
    assert gateway.create().temperature == gateway.model.inputs["temperature"] == 0.25


def test_a_schema_mismatch_is_the_stop_reason(gateway, monkeypatch):
    read = AssistantTurn.read

    def read_a_mismatch(turn, output):
        events = read(turn, output)
        turn.schema_mismatch = "schema_mismatch: $.a"
        return events

    assert gateway.create().stop_reason is None
    monkeypatch.setattr(AssistantTurn, "read", read_a_mismatch)
    assert gateway.create().stop_reason == "schema_mismatch: $.a"


def test_every_field_of_the_sdk_is_known():
    assert ResponseCreateParamsBase.__annotations__.keys() <= ResponsesRequest.model_fields.keys()


def test_hints_change_no_tensor_and_the_docs_list_them(gateway):
    hints = {
        "client_metadata": {"a": "b"},
        "prompt_cache_options": {"ttl": "30m"},
        "prompt_cache_key": "k",
        "storage_routing": {"routing_key": "k"},
        "service_tier": "flex",
    }
    gateway.create(input=[user("Hi"), {"role": "assistant", "content": "So."}], extra_body={"seed": 1})
    plain = gateway.model.inputs
    items = [user("Hi"), {"role": "assistant", "content": "So.", "phase": "commentary"}]
    gateway.create(input=items, text={"verbosity": "low"}, extra_body=hints | {"seed": 1})
    assert gateway.model.inputs == plain
    page = (Path(__file__).parents[2] / "docs/responses.md").read_text()
    assert [name for name in (*hints, "phase", "text.verbosity") if f"`{name}`" not in page] == []


def test_the_echoed_fields_have_openais_shape(gateway):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}, "strict": True}}
    choice = allowing("auto", {"type": "function", "name": "tide"})
    body = {"input": "Hi", "text": text, "tools": [TIDE], "tool_choice": choice, "user": "u", "metadata": {"a": "b"}}
    echoed = call_gateway(gateway.server, PATH, body).json()
    assert (Response.model_validate(echoed).user, echoed["text"]["format"]) == ("u", text["format"])
    assert (echoed["tool_choice"], echoed["metadata"]) == (choice, {"a": "b"})


MANY = [TIDE | {"name": f"f{index}"} for index in range(300)]
REFUSED = [
    ({"tools": [WEB], "tool_choice": WEB}, "tool_choice", "no hosted tools"),
    ({"tools": [WEB, TIDE], "tool_choice": {"type": "web_search_preview"}}, "tool_choice", "no hosted tools"),
    ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "no hosted tools"),
    ({"tools": [WEB, TIDE], "tool_choice": allowing("required", WEB)}, "tool_choice", "no hosted tools"),
    ({"tools": [TIDE], "tool_choice": {"type": "custom", "name": "tide"}}, "tool_choice", "not in tools"),
    ({"tools": [TIDE], "tool_choice": {"type": "function"}}, "tool_choice", "no name"),
    ({"tools": [namespace("a", TIDE), namespace("b", TIDE)], "tool_choice": TIDE}, "tool_choice", "several namespaces"),
    ({"tools": [TIDE, PATCH | {"name": "tide"}]}, "tools", "two functions of one name"),
    ({"tools": [namespace("a", *MANY), namespace("b", *MANY)]}, "tools", "600 tools"),
    ({"tools": [{"type": "local_shell"}]}, "tools[0]", "'local_shell', which is not supported"),
    ({"tools": [{"type": ["function"]}]}, "tools[0]", "has no type"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]", "chat completions"),
    ({"tools": [namespace("a", {"type": "custom"})]}, "tools[0].tools[0].name", "is required"),
    ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0]", "'web_search_call'"),
    ({"input": [{"type": "item_reference"}]}, "input[0].id", "is required"),
    ({"input": [{"role": "user"}]}, "input[0].content", "is required"),
    ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type", "'input_file'"),
    ({"input": [user([{"type": "input_image", "image_url": "x"}])]}, "input[0].content[0]", "reads only text"),
    ({"input": [5]}, "input[0]", "not 5"),
    ({"input": None}, "input", "is required"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "not supported"),
    ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
]


@pytest.mark.parametrize(("fields", "param", "cause"), REFUSED, ids=[each[2] for each in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name(gateway, fields, param, cause):
    answer = call_gateway(gateway.server, PATH, {"input": "Hi"} | fields)
    error = answer.json()["error"]
    assert (answer.status, error["param"]) == (400, param)
    assert cause in error["message"]
