"""/v1/responses, through the openai package."""

import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.gateway.test_chat import ASK, FRANCE, Alarm, Capital
from tests.support.openai import call_gateway

TOOL = {"type": "function", "name": "set_alarm", "parameters": Alarm.model_json_schema(), "strict": True}


def test_the_text_is_that_of_a_chat(client):
    chat = client.chat.completions.create(**ASK, messages=[{"role": "system", "content": "Be brief."}, *FRANCE])
    whole = client.responses.create(**ASK, instructions="Be brief.", input=FRANCE[0]["content"], top_logprobs=1)
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, *FRANCE]
    with client.responses.stream(**ASK, input=items) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert whole.output_text == streamed.output_text == "".join(deltas) == chat.choices[0].message.content
    assert (whole.status, whole.usage.total_tokens) == ("completed", chat.usage.total_tokens)
    assert "".join(entry.token for entry in whole.output[0].content[0].logprobs) == whole.output_text


def test_every_event_has_openais_shape(tiny_server):
    for extra, ending in (
        ({"max_output_tokens": 9, "ignore_eos": True}, "incomplete"),
        ({"tools": [TOOL], "tool_choice": "required"}, "completed"),
    ):
        body = ASK | {"input": "Hi"} | extra
        lines = call_gateway(tiny_server, "/v1/responses", body | {"stream": True}).events()
        events = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{ending}")
        assert Response.model_validate(call_gateway(tiny_server, "/v1/responses", body).json()).status == ending


def test_structured_output_parses(client):
    assert client.responses.parse(**ASK, input=FRANCE, text_format=Capital).output_parsed.city == "Paris"


def test_a_call_and_its_result_can_be_sent_back(client):
    items = [{"role": "user", "content": "Wake me at 7."}]
    named = {"type": "function", "name": "set_alarm"}
    (made,) = client.responses.create(**ASK, input=items, tools=[TOOL], tool_choice=named).output
    assert (made.name, type(Alarm.model_validate_json(made.arguments))) == ("set_alarm", Alarm)
    items += [made, {"type": "function_call_output", "call_id": made.call_id, "output": "done"}]
    assert client.responses.create(**ASK, input=items, tools=[TOOL], max_output_tokens=5).output_text


def test_a_chain_is_counted_and_answered_as_the_whole_conversation_is(tiny_client):
    responses, ask = tiny_client.responses, {"model": "any", "temperature": 0, "max_output_tokens": 4}
    first = responses.create(**ask, input="Hi")
    chain = {"input": "More", "previous_response_id": first.id, "instructions": "Be brief."}
    chained = responses.create(**ask, **chain)
    items = [{"role": "user", "content": "Hi"}, *first.output, {"role": "user", "content": "More"}]
    whole = responses.create(**ask, input=items, instructions="Be brief.")
    assert chained.output_text == whole.output_text
    assert responses.input_tokens.count(**chain).input_tokens == chained.usage.input_tokens == whole.usage.input_tokens


def test_truncation_drops_the_fewest_turns_that_leave_room_for_the_answer(tiny_client):
    responses, limit = tiny_client.responses, tiny_client.models.retrieve("any").max_model_len
    items = [{"role": role, "content": "dog " * 40} for _ in range(30) for role in ("user", "assistant")][:-1]
    ask = {"model": "any", "instructions": "Be brief."}
    with pytest.raises(openai.BadRequestError, match="max_seq_len"):
        responses.create(**ask, input=items)
    response = responses.create(**ask, input=items, truncation="auto", max_output_tokens=2)
    dropped = response.truncated_messages
    kept, one_more = (responses.input_tokens.count(**ask, input=items[n:]).input_tokens for n in (dropped, dropped - 2))
    assert response.usage.input_tokens == kept <= limit - 2 < one_more
    assert responses.create(**ask, input=items[-3:], truncation="auto", max_output_tokens=2).truncated_messages == 0


@pytest.mark.parametrize("pattern", [r"[a-c]{2}-\d", r"^(yes|no)$", "yes|no"])
def test_a_custom_tools_regex_is_enforced(tiny_client, pattern):
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
    (made,) = tiny_client.responses.create(
        model="any", input="Hi", temperature=0, tools=[tool], tool_choice={"type": "custom", "name": "pick"}
    ).output
    assert re.fullmatch(pattern, made.input)
