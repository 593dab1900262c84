"""The failures as most of their reporters met them: through the OpenAI API."""

import asyncio
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.failures.test_five_failures import assert_all_accounted_for
from tests.support.faults import CANARY, NAN_TOKEN, SLOW_TOKEN
from tests.support.openai import HELLO, call_gateway, openai_client, send_without_reading
from tests.support.triton import get_response, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

PATTERN = r"([a-m][0-9]é){40}"


def structured_request(prompt, **fields):
    grammar = {"response_format": {"type": "regex", "regex": PATTERN}}
    return {"model": "any", "prompt": prompt, "seed": 1, "logprobs": 2, "extra_body": grammar} | fields


def joined(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(each.text for each in choices), [top for each in choices for top in each.logprobs.top_logprobs]


def test_f2_aborted_streams_leave_nothing_and_change_no_survivor(tiny_server, canary):
    def abort(index):
        """Hangs up, sometimes before the gateway has read the request and sometimes during its grammar's check."""
        rng = random.Random(index)
        body = {"prompt": CANARY["text_input"] * rng.randint(1, 20), "stream": index % 4 > 0}
        grammar = {"response_format": {"type": "regex", "regex": f"[a-z]{{{900 + index}}}"}}
        with send_without_reading(
            tiny_server, "/v1/completions", body | (grammar if index % 5 == 0 else {"ignore_eos": True})
        ) as connection:
            if index % 4 > 1:  # a busy gateway drops most of the others before the server has seen them
                connection.recv(1)
            time.sleep(rng.choice([0, 0.005, 0.05]))

    before = tiny_server.metrics()["steadylm_requests_ended_total{cancelled}"]
    with ThreadPoolExecutor(8) as pool:
        aborts = [pool.submit(abort, index) for index in range(200)]
        while not all(each.done() for each in aborts):
            assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
    assert [each.result() for each in aborts] == [None] * 200
    wait_until(lambda: is_idle(tiny_server))  # the clients can abort faster than a busy server empties its queue
    structured = {"prompt": "x", "response_format": {"type": "regex", "regex": "f2"}}
    assert call_gateway(tiny_server, "/v1/completions", structured).status == 200
    assert_all_accounted_for(tiny_server)
    assert tiny_server.metrics()["steadylm_requests_ended_total{cancelled}"] > before + 50
    assert "Traceback" not in tiny_server.log()


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 512}], ids=["without-max_tokens", "with"])
def test_f3_three_requests_all_begin_before_any_ends(server, limit):
    """The pool holds two whole contexts, so reserving for them would keep the third waiting."""
    events = []

    async def ask(client):
        messages = [{"role": "user", "content": "What is gravity? Answer in one sentence."}]
        fields = {"model": "google/gemma-3-27b-it", "stop": ["<end_of_turn>"], "temperature": 0} | limit
        async for chunk in await client.chat.completions.create(messages=messages, stream=True, **fields):
            events.append(chunk.choices[0].delta.role or chunk.choices[0].finish_reason)

    async def ask_three():
        async with openai_client(server, openai.AsyncOpenAI) as client:
            await asyncio.gather(*(ask(client) for _ in range(3)))

    asyncio.run(ask_three())
    assert list(filter(None, events)) == ["assistant"] * 3 + ["stop"] * 3


def test_f5_max_tokens_0_gets_a_400_twice_and_the_server_lives(server):
    request = {
        "model": "model",
        "messages": [{"role": "user", "content": "سلام"}],
        "temperature": 0.1,
        "extra_body": {"top_k": 1},
    }
    with openai_client(server) as client:
        for _ in range(2):
            with pytest.raises(openai.BadRequestError) as refusal:
                client.chat.completions.create(max_tokens=0, **request)
            assert refusal.value.param == "max_tokens"
        assert client.chat.completions.create(max_tokens=3, **request).usage.completion_tokens == 3


def test_structured_output_requests_are_the_same_alone_and_preempted_among_plain_ones(tiny_server, canary):
    requests = [structured_request(list(range(10 + index, 60 + index)), echo=True) for index in range(12)]
    with openai_client(tiny_server) as client, ThreadPoolExecutor(12) as pool:
        alone = [joined([client.completions.create(**each)]) for each in requests]
        before = tiny_server.metrics()["steadylm_preemptions_total"]
        together = pool.map(lambda each: joined([client.completions.create(**each)]), requests)
        assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
        assert list(together) == alone
    assert all(re.search(f"{PATTERN}$", text) for text, _ in alone)
    assert tiny_server.metrics()["steadylm_preemptions_total"] > before


def test_a_structured_output_stream_outlives_its_engine_to_the_bit(faulty_server):
    request = structured_request([SLOW_TOKEN, 9], stream=True, logit_bias={NAN_TOKEN: -100})
    with openai_client(faulty_server) as client:
        undisturbed = joined(client.completions.create(**request))
        stream = client.completions.create(**request)
        begun = [next(stream) for _ in range(3)]
        before = faulty_server.metrics()["steadylm_engine_restarts_total"]
        faulty_server.find_process("steadylm.engine.process").send_signal(signal.SIGKILL)
        assert joined([*begun, *stream]) == undisturbed
    assert faulty_server.metrics()["steadylm_engine_restarts_total"] == before + 1


def test_hostile_grammars_are_refused_beside_an_undisturbed_stream(tiny_server, canary):
    nested = {"type": "integer"}
    for _ in range(90):
        nested = {"type": "array", "items": nested}
    chain = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(2000)} | {
        "d2000": {"type": "object"}
    }
    hostile = [
        {"type": "regex", "regex": "(" * 50_000 + ")" * 50_000},
        {"type": "ebnf", "ebnf": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"type": "json_schema", "schema": {"$ref": "#/$defs/d0", "$defs": chain}},
        {
            "type": "json_schema",
            "schema": {"properties": {"a": {"type": "array", "items": nested}}, "items": {"items": [[nested] * 2]}},
        },
    ]
    with ThreadPoolExecutor() as pool:
        answers = [
            pool.submit(
                call_gateway,
                tiny_server,
                "/v1/chat/completions",
                {"messages": HELLO, "max_tokens": 1, "response_format": each},
            )
            for each in hostile
        ]
        while not all(each.done() for each in answers):
            assert tokens_and_logprobs([get_response(tiny_server, **CANARY)]) == canary
    assert [each.result().json().get("error", {}).get("param") for each in answers] == ["response_format"] * len(
        hostile
    )
    assert_all_accounted_for(tiny_server)


def test_health_fails_while_the_engine_is_stalled(faulty_server):
    faulty_server.find_process("steadylm.engine.process").suspend()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(call_gateway, faulty_server, "/v1/completions", {"prompt": [9], "max_tokens": 1})
        assert "no progress" in wait_until(lambda: call_gateway(faulty_server, "/health").text)
        assert waiting.result().status == 200
    assert call_gateway(faulty_server, "/health").status == 200
