"""/v1/responses, through the openai package."""

import pydantic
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
