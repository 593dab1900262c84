"""Answers through replicas that are lost at every point, against those of the same Triton's own gateway."""

import json
import uuid
from collections import defaultdict

import pytest

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.replicas import failover
from steadylm.replicas.worker import RequestFailed
from tests.support.openai import HELLO, call_gateway, send_without_reading
from tests.support.waiting import is_idle, wait_until

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
PROMPT = "The quick brown fox jumps over the lazy dog, and then the dog sleeps"
SAMPLED = {"prompt": PROMPT, "seed": 7, "max_tokens": 6, "ignore_eos": True}
ALARM = {
    "type": "object",
    "properties": {"hour": {"enum": [7, 8]}},
    "required": ["hour"],
    "additionalProperties": False,
}
NEVER_UNIQUE = {"type": "array", "items": {"type": "array", "maxItems": 0}, "minItems": 3, "maxItems": 3}
NEVER_UNIQUE |= {"uniqueItems": True}
CANCELLED = "steadylm_requests_ended_total{cancelled}"


def reciting(text):
    return {"prompt": PROMPT, "seed": 1, "response_format": {"type": "choice", "choice": [text]}}


def answer(server, path, body):
    """Sends a request with a cold prefix cache. Returns the whole answer, however it was split into chunks."""
    counted = {"stream_options": {"include_usage": True}} if body["stream"] and path != RESPONSES else {}
    reply = call_gateway(server, path, body | counted | {"cache_salt": uuid.uuid4().hex})
    assert reply.status == 200, reply.text
    events = [json.loads(event) for event in reply.events() if event != "[DONE]"] if body["stream"] else [reply.json()]
    if path == RESPONSES:
        whole = events[-1].get("response", events[-1])
        deltas = "".join(event.get("delta", "") for event in events)
        return deltas, [item["content"] for item in whole["output"]], whole["status"], whole["usage"]
    assert not any("error" in event for event in events), events
    choices = defaultdict(dict)
    for choice in (choice for event in events for choice in event["choices"]):
        join(choices[choice["index"]], choice)
    return dict(choices), events[-1]["usage"]


def join(whole, part):
    for key, value in part.items():
        if key == "tool_calls":
            for each in value:
                join(whole.setdefault(key, {}).setdefault(each.get("index"), {}), each["function"])
        elif isinstance(value, dict):
            join(whole.setdefault(key, {}), value)
        elif key != "index" and value is not None:
            whole[key] = whole[key] + value if key in whole else value


CASES = {
    "logprobs": (TEXT, SAMPLED | {"logprobs": 2}),
    "penalties": (TEXT, SAMPLED | {"frequency_penalty": -5, "repetition_penalty": 1.3}),
    "echo": (TEXT, SAMPLED | {"echo": True, "logprobs": 1, "truncate_prompt_tokens": 9}),
    "ids": (TEXT, SAMPLED | {"prompt": [5, 6, 7], "detokenize": False, "echo": True}),
    "prompts-and-samples": (TEXT, SAMPLED | {"prompt": [PROMPT, "Hi"], "n": 2, "max_tokens": 3, "logprobs": 0}),
    "samples-that-end-apart": (TEXT, reciting("") | {"response_format": {"type": "regex", "regex": "1|2{6}"}, "n": 4}),
    "split-characters": (TEXT, reciting("é😀語")),
    "a-stop-string": (TEXT, reciting("1234567") | {"stop": ["3456"]}),
    "half-a-stop-string": (TEXT, reciting("1234567") | {"stop": ["2349", "679"]}),
    "a-stop-string-too-early": (TEXT, reciting("1201201") | {"stop": ["12"], "min_tokens": 3}),
    "token-ids": (TEXT, reciting("1234567") | {"return_token_ids": True, "logprobs": 0}),
    "a-schema-mismatch": (TEXT, {"prompt": PROMPT, "seed": 1, "guided_json": NEVER_UNIQUE}),
    "chat": (CHAT, {"messages": HELLO, "seed": 3, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}),
    "beams": (TEXT, SAMPLED | {"use_beam_search": True, "best_of": 3, "n": 2, "max_tokens": 20, "logprobs": 1}),
    "responses": (RESPONSES, {"input": "Hello", "seed": 3, "max_output_tokens": 5}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_stream_is_the_same_wherever_two_replicas_are_lost(fake_replicas, tiny_server, case):
    path, body = CASES[case][0], CASES[case][1] | {"stream": True}
    undisturbed = answer(tiny_server, path, body)
    for cut in range(100):
        fake_replicas.reset()
        fake_replicas.cuts += [cut, 1]
        assert answer(fake_replicas.gateway, path, body) == undisturbed, cut
        if len(fake_replicas.accepted) == 1:
            break
    assert 2 < cut < 99
    assert ("schema_mismatch" in str(undisturbed)) == (case == "a-schema-mismatch")


def test_a_tool_call_is_made_once(fake_replicas, tiny_server):
    tools = [{"type": "function", "function": {"name": "alarm", "parameters": ALARM, "strict": True}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    undisturbed = answer(tiny_server, CHAT, body | {"stream": True})
    (made,) = undisturbed[0][0]["delta"]["tool_calls"].values()
    assert (made["name"], list(json.loads(made["arguments"]))) == ("alarm", ["hour"])
    for cuts in ([3, 9], [14, 6]):
        fake_replicas.cuts += cuts
        assert answer(fake_replicas.gateway, CHAT, body | {"stream": True}) == undisturbed
    assert len(fake_replicas.accepted) == 6


@pytest.mark.parametrize("more", [{}, {"n": 2, "best_of": 3, "prompt": [PROMPT, "Hi"], "echo": True, "logprobs": 1}])
def test_an_unstreamed_answer_goes_on_too(fake_replicas, tiny_server, more):
    body = SAMPLED | more | {"stream": False}
    fake_replicas.cuts += [1]
    assert answer(fake_replicas.gateway, TEXT, body) == answer(tiny_server, TEXT, body)
    assert fake_replicas.accepted[1][1].prompts[0]["resumed_ids"]


def test_an_unstreamed_answer_costs_few_responses(fake_replicas):
    fake_replicas.cuts += [30]
    answer(fake_replicas.gateway, TEXT, SAMPLED | {"max_tokens": 60, "stream": False})
    assert len(fake_replicas.accepted) == 1


def test_a_request_without_a_seed_keeps_the_one_that_it_is_given(fake_replicas, tiny_server):
    body = SAMPLED | {"seed": None, "stream": True, "max_tokens": 12}
    fake_replicas.cuts += [4]
    resumed = answer(fake_replicas.gateway, TEXT, body)
    assert answer(fake_replicas.gateway, TEXT, body) != resumed
    assert answer(tiny_server, TEXT, body | {"seed": fake_replicas.accepted[0][1].prompts[0]["seed"]}) == resumed


def test_usage_counts_the_cache_as_the_first_replica_found_it(fake_replicas):
    body = SAMPLED | {"cache_salt": uuid.uuid4().hex}
    cold, warm = (call_gateway(fake_replicas.gateway, TEXT, body).json()["usage"] for _ in range(2))
    fake_replicas.cuts += [1]
    assert call_gateway(fake_replicas.gateway, TEXT, body).json()["usage"] == warm != cold


def test_the_pause_counts_towards_the_time_limit(fake_replicas):
    fake_replicas.cuts, fake_replicas.pause_s = [1], 2
    (choice,) = call_gateway(fake_replicas.gateway, TEXT, SAMPLED | {"max_tokens": 100, "time_limit_s": 2}).json()[
        "choices"
    ]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "timeout")


def test_a_request_that_has_seen_three_replicas_die_goes_no_further(fake_replicas):
    fake_replicas.cuts += [1, 1, 1]
    reply = call_gateway(fake_replicas.gateway, TEXT, SAMPLED | {"stream": True})
    assert "3 replicas were lost while they ran this request" in json.loads(reply.events()[-2])["error"]["message"]
    assert [name for name, _ in fake_replicas.accepted] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [
        (RequestError("Triton cannot be reached", ErrorCode.UNAVAILABLE), 200, 2),
        (RequestError("the server is down: The engine keeps failing.", ErrorCode.SERVER_FAILED), 200, 2),
        (RequestError("this request crashed or stalled the engine each time that it ran", ErrorCode.INTERNAL), 500, 1),
        (RequestError.overloaded("the queue is full"), 429, 1),
    ],
)
def test_only_a_replicas_own_failure_leads_to_another(fake_replicas, error, status, attempts):
    fake_replicas.cuts, fake_replicas.ending = [0], RequestFailed(error)
    assert (call_gateway(fake_replicas.gateway, TEXT, SAMPLED).status, len(fake_replicas.accepted)) == (
        status,
        attempts,
    )


def test_a_refusal_is_the_same_as_from_one_server(fake_replicas, tiny_server):
    body = {"prompt": [5] * 2000}
    assert call_gateway(fake_replicas.gateway, TEXT, body).json() == call_gateway(tiny_server, TEXT, body).json()
    assert len(fake_replicas.accepted) == 1


def test_replicas_that_differ_never_share_an_answer(fake_replicas):
    fake_replicas.workers[1].failover_key = "other"
    fake_replicas.cuts += [2]
    answer(fake_replicas.gateway, TEXT, SAMPLED | {"stream": True})
    assert [name for name, _ in fake_replicas.accepted] == ["a", "c"]

    fake_replicas.cuts += [0]  # nothing has been said yet, so any will do
    answer(fake_replicas.gateway, TEXT, SAMPLED | {"stream": True})
    assert [name for name, _ in fake_replicas.accepted[2:]] == ["a", "b"]


def test_a_request_that_no_replica_can_go_on_with_ends_with_the_reason(fake_replicas, monkeypatch):
    monkeypatch.setattr(failover, "MAX_WAIT_S", 1)
    run = fake_replicas.run

    def run_after_an_update(request):
        for worker in fake_replicas.workers:
            worker.failover_key = "new" if request.tried_replicas else "old"
        return run(request)

    monkeypatch.setattr(fake_replicas, "run", run_after_an_update)
    fake_replicas.cuts += [1]
    reply = call_gateway(fake_replicas.gateway, TEXT, SAMPLED)
    assert (reply.status, len(fake_replicas.accepted)) == (503, 1)
    assert "no other took it" in reply.text
    assert "model or settings differ" in reply.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_the_work_on_the_replica_that_has_taken_over(fake_replicas, tiny_server, stream):
    before = tiny_server.metrics()[CANCELLED]
    fake_replicas.cuts += [1]
    with send_without_reading(fake_replicas.gateway, TEXT, SAMPLED | {"max_tokens": 900, "n": 8, "stream": stream}):
        wait_until(lambda: len(fake_replicas.accepted) == 2 and tiny_server.metrics()[CANCELLED] == before + 1)
        wait_until(lambda: tiny_server.metrics()["steadylm_requests_live"])
    wait_until(lambda: is_idle(tiny_server))
    assert (tiny_server.metrics()[CANCELLED], len(fake_replicas.accepted)) == (before + 2, 2)


def test_tokenizing_goes_to_another_replica_too(fake_replicas, tiny_server):
    fake_replicas.cuts += [0]
    assert (
        call_gateway(fake_replicas.gateway, "/tokenize", {"prompt": PROMPT}).json()
        == call_gateway(tiny_server, "/tokenize", {"prompt": PROMPT}).json()
    )
    assert len(fake_replicas.accepted) == 2
