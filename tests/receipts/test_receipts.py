"""Receipts of many kinds of request verify, and fail after any edit that matters."""

import base64
import copy
import json
from dataclasses import replace

import pytest

from steadylm.config.api_keys import ApiKeys
from steadylm.gateway.app import create_app
from steadylm.gateway.receipts import recorder
from steadylm.gateway.upstream import TritonUpstream
from steadylm.protocol.fingerprint import GRAMMAR_LIBRARY_PART, Fingerprint
from steadylm.protocol.response import ServerInfo
from steadylm.replicas.pool import ReplicaPool
from tests.support.fake_replicas import FakeReplicas
from tests.support.openai import HELLO, call_gateway, serving_app
from tests.support.receipts import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    assert_verifies,
    difference_kinds,
    get_receipt,
    get_verdict,
    run_verify,
    saved_response,
)

SEEDED = {"max_tokens": 12, "seed": 7}
STORY = {"messages": HELLO, "ignore_eos": True, **SEEDED}
ONLY_A = {"logit_bias": {str(3 + ord("a")): 100}}  # a token of the byte fallback
TOOL = {"name": "alarm", "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}}, "strict": True}
ECHOED_IDS = {"prompt": [300, 301, 302], "echo": True, "detokenize": False}
CLOCK = "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}{{ messages[0].content }}"

REQUESTS = {
    "no seed": (CHAT, {"messages": HELLO, "max_tokens": 12}),
    "samples and logprobs": (CHAT, STORY | {"n": 3, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}),
    "every sampling field": (
        CHAT,
        STORY
        | {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "min_tokens": 4}
        | {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {"300": 4}, "bad_words": ["dog"]}
        | {"allowed_token_ids": list(range(200, 380)), "skip_special_tokens": False, "seed": 2**64 - 1},
    ),
    "end token": (CHAT, SEEDED | {"messages": HELLO, "min_tokens": 3, "logit_bias": {"2": 100}, "logprobs": True}),
    "only an end token": (CHAT, SEEDED | {"messages": HELLO, "stop_token_ids": [9], "logit_bias": {"9": 100}}),
    "stop string": (CHAT, STORY | ONLY_A | {"stop": "aaa"}),
    "stop string with ids": (CHAT, STORY | ONLY_A | {"stop": "aaa", "logprobs": True, "return_token_ids": True}),
    "stop string with logprobs": (COMPLETIONS, SEEDED | ONLY_A | {"prompt": "Hi", "stop": "aaa", "logprobs": 0}),
    "echo up to an end token": (
        COMPLETIONS,
        SEEDED | {"prompt": "Hi", "echo": True, "logprobs": 0, "min_tokens": 3, "logit_bias": {"2": 100}},
    ),
    "loop": (COMPLETIONS, ONLY_A | {"prompt": "Hi", "max_tokens": 600, "temperature": 0}),
    "grammar": (CHAT, SEEDED | {"messages": HELLO, "response_format": {"type": "regex", "regex": "[a-z]{5}"}}),
    "forced call": (CHAT, SEEDED | {"messages": HELLO, "tools": [{"function": TOOL}], "tool_choice": "required"}),
    "clock": (CHAT, STORY | {"chat_template": CLOCK}),
    "chat's echo": (
        CHAT,
        STORY | {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "echo": True, "logprobs": True},
    ),
    "chat of token ids": (CHAT, STORY | {"messages": [], "prompt_token_ids": [5, 6, 7]}),
    "several prompts": (COMPLETIONS, {"prompt": ["Hi", "The dog", "Hi"], "n": 4, "max_tokens": 6}),
    "echo of ids": (COMPLETIONS, SEEDED | {"prompt": [[300, 301], [302]], "echo": True, "logprobs": 1}),
    "truncated echo": (
        COMPLETIONS,
        SEEDED | {"prompt": "The quick brown fox", "truncate_prompt_tokens": 2, "echo": True},
    ),
    "no text": (COMPLETIONS, SEEDED | {"prompt": [300], "detokenize": False}),
    "no text up to an end token": (COMPLETIONS, SEEDED | ECHOED_IDS | {"min_tokens": 3, "logit_bias": {"2": 100}}),
    "echo of ids with text and ids": (
        COMPLETIONS,
        SEEDED | ECHOED_IDS | {"detokenize": True, "return_token_ids": True},
    ),
    "truncated echo without text": (
        COMPLETIONS,
        SEEDED | ECHOED_IDS | {"truncate_prompt_tokens": 2, "logprobs": 0, "return_token_ids": True, "n": 2},
    ),
    "full context": (COMPLETIONS, {"prompt": [300] * 1015, "min_tokens": 50, "max_tokens": 60, "seed": 1}),
    "responses": (RESPONSES, {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 12}),
    "messages": (MESSAGES, STORY | ONLY_A | {"system": "Be brief.", "stop_sequences": ["aaaa"]}),
}


@pytest.mark.parametrize(("path", "body"), REQUESTS.values(), ids=REQUESTS)
def test_a_response_verifies_whole_and_streamed(tiny_server, tmp_path, path, body):
    assert_verifies(tiny_server, tmp_path, path, body)


def test_the_choices_of_best_of_must_be_the_best_samples_in_order(tiny_server, tmp_path):
    saved = saved_response(tiny_server, COMPLETIONS, SEEDED | {"prompt": ["Hi", "Ho"], "n": 2, "best_of": 3})
    response = json.loads(saved)
    assert [len(prompt["samples"]) for prompt in response["receipt"]["prompts"]] == [3, 3]
    assert run_verify(tiny_server, tmp_path, saved)[0] == 0
    for kept, status in (((0, 2), 0), ((0, 3), 1)):  # the first is a true response to `n: 1`
        choices = [response["choices"][old] | {"index": new} for new, old in enumerate(kept)]
        assert run_verify(tiny_server, tmp_path, json.dumps(response | {"choices": choices}))[0] == status
    assert run_verify(tiny_server, tmp_path, json.dumps(response | {"choices": response["choices"][::-1]}))[0] == 1


def test_the_ids_of_an_echoed_prompt_are_compared(tiny_server, tmp_path):
    response = json.loads(saved_response(tiny_server, COMPLETIONS, SEEDED | ECHOED_IDS))
    response["choices"][0]["token_ids"][1] = 7
    status, output = run_verify(tiny_server, tmp_path, json.dumps(response))
    assert (status, "the response's token_ids" in output) == (1, True), output


@pytest.mark.parametrize(("path", "body"), [(CHAT, STORY), (COMPLETIONS, SEEDED | {"prompt": "Hi"})])
def test_asking_for_a_receipt_changes_nothing_else(tiny_server, path, body):
    plain, with_receipt = (
        call_gateway(tiny_server, path, body).json(),
        json.loads(saved_response(tiny_server, path, body)),
    )
    assert (with_receipt.keys() - plain.keys(), with_receipt["choices"]) == ({"receipt"}, plain["choices"])


@pytest.fixture(scope="module")
def original(shared_tiny_server):
    return get_receipt(shared_tiny_server, CHAT, STORY)


@pytest.fixture
def receipt(original):
    return copy.deepcopy(original)


def sample_of(receipt):
    return receipt["prompts"][0]["samples"][0]


def edit_logprobs(sample, edit):
    sample["logprobs"] = base64.b64encode(edit(base64.b64decode(sample["logprobs"]))).decode()


def test_the_first_token_that_differs_is_named(tiny_server, receipt):
    logprobs = call_gateway(tiny_server, CHAT, STORY | {"logprobs": True}).json()["choices"][0]["logprobs"]["content"]
    token = sample_of(receipt)["token_ids"][5]
    sample_of(receipt)["token_ids"][5] = other = token ^ 1
    (difference,) = get_verdict(tiny_server, receipt)["differences"]
    assert (difference["kind"], difference["token_index"]) == ("token", 5)
    assert (difference["in_receipt"]["id"], difference["computed"]["id"]) == (other, token)
    assert difference["computed"]["logprob"] == logprobs[5]["logprob"]


def test_the_last_bit_of_a_logprob_counts(tiny_server, receipt):
    edit_logprobs(sample_of(receipt), lambda data: data[:8] + bytes([data[8] ^ 1]) + data[9:])
    (difference,) = get_verdict(tiny_server, receipt)["differences"]
    assert (difference["kind"], difference["token_index"]) == ("logprob", 2)


EDITS = {
    "text": (lambda receipt: sample_of(receipt).update(text="I agree."), "text"),
    "finish reason": (lambda receipt: sample_of(receipt).update(finish_reason="stop"), "ending"),
    "limit": (lambda receipt: receipt["prompts"][0].update(max_tokens=50), "ending"),
    "lower limit": (lambda receipt: receipt["prompts"][0].update(max_tokens=5), "ending"),
    "messages": (lambda receipt: receipt["prompts"][0].update(messages='[{"role":"user","content":"Bye"}]'), "prompt"),
    "seed": (lambda receipt: receipt["prompts"][0].update(seed="8"), "token"),
    "temperature": (lambda receipt: receipt["inputs"].update(temperature=0), "token"),
    "fingerprint": (lambda receipt: receipt.update(system_fingerprint="fp_other"), "fingerprint"),
    "part": (lambda receipt: receipt["fingerprint_parts"].update(weights="other"), "fingerprint"),
}


@pytest.mark.parametrize(("edit", "kind"), EDITS.values(), ids=EDITS)
def test_an_edited_receipt_fails(tiny_server, receipt, edit, kind):
    edit(receipt)
    assert difference_kinds(tiny_server, receipt)[0] == kind


def test_a_clock_in_the_template_is_covered(tiny_server):
    receipt = get_receipt(tiny_server, CHAT, STORY | {"chat_template": CLOCK})
    receipt["inputs"]["template_time"] = "2001-02-03T04:05:06+00:00"
    assert difference_kinds(tiny_server, receipt)[0] == "prompt"


def test_an_answer_that_ran_out_of_time_verifies_as_far_as_it_got_and_says_so(tiny_server, receipt):
    sample_of(receipt)["finish_reason"], receipt["prompts"][0]["max_tokens"] = "timeout", 50
    late = get_receipt(tiny_server, COMPLETIONS, {"prompt": [300] * 200, "ignore_eos": True, "time_limit_s": 1e-6})
    for each in (receipt, late):
        verdict = get_verdict(tiny_server, each)
        assert verdict["verified"]
        assert "time limit" in verdict["notes"][0]


def test_a_reader_is_told_that_the_request_forced_the_answer(tiny_server):
    assert "logit bias" in get_verdict(tiny_server, get_receipt(tiny_server, CHAT, STORY | ONLY_A))["notes"][0]


def test_another_release_of_the_grammar_library_fails_only_receipts_with_a_grammar(tiny_server, receipt):
    with_grammar = get_receipt(tiny_server, *REQUESTS["grammar"])
    for each, expected in ((receipt, []), (with_grammar, ["fingerprint"])):
        each["fingerprint_parts"][GRAMMAR_LIBRARY_PART] = "0.0.1"
        each["system_fingerprint"] = Fingerprint(each["fingerprint_parts"]).digest
        assert difference_kinds(tiny_server, each) == expected


MALFORMED = {
    "newer": (lambda receipt: receipt.update(version=2, more=1), "has the version 2"),
    "not a number": (lambda receipt: receipt.update(version=True), "has the version True"),
    "tool choice": (lambda receipt: receipt["chat"].update(tool_choice="required"), "receipt.chat is not"),
    "command": (lambda receipt: receipt["inputs"].update(update="{}"), "receipt.inputs.update is not a known field"),
    "logprobs": (lambda receipt: edit_logprobs(sample_of(receipt), lambda data: data[4:]), "but 11 logprobs"),
    "not base64": (lambda receipt: sample_of(receipt).update(logprobs="é"), "not the base64"),
    "token": (lambda receipt: sample_of(receipt)["token_ids"].__setitem__(0, 10**6), "samples[0].token_ids must be"),
    "no samples": (lambda receipt: receipt["prompts"][0].update(samples=[]), "receipt.prompts[0].samples"),
    "two prompts in one": (lambda receipt: receipt["prompts"][0].update(text_input="Hi"), "exactly one of"),
    "functions": (lambda receipt: receipt["chat"].update(functions="{"), "receipt.chat.functions"),
    "adapter": (lambda receipt: receipt["inputs"].update(adapter="absent"), "'absent' is not served here"),
}


@pytest.mark.parametrize(("edit", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_receipt_is_refused_by_name(tiny_server, receipt, edit, cause):
    edit(receipt)
    refusal = call_gateway(tiny_server, "/v1/verify", {"receipt": receipt})
    assert refusal.status in (400, 404), refusal.text
    assert cause in refusal.json()["error"]["message"], refusal.text


def test_the_route_says_how_to_wrap_a_receipt(tiny_server, receipt):
    for body in (receipt, json.loads(saved_response(tiny_server, CHAT, STORY))):
        refusal = call_gateway(tiny_server, "/v1/verify", body)
        assert (refusal.status, '{"receipt": ...}' in refusal.json()["error"]["message"]) == (400, True)


def assert_no_receipt(server, fields, status, cause):
    refusal = call_gateway(server, COMPLETIONS, {"prompt": "Hi", "max_tokens": 2, "return_receipt": True} | fields)
    assert (refusal.status, refusal.json()["error"]["param"]) == (status, "return_receipt")
    assert cause in refusal.text


def test_a_request_that_can_have_no_receipt_is_refused(tiny_server):
    assert_no_receipt(tiny_server, {"use_beam_search": True, "n": 2}, 400, "beam search")
    assert_no_receipt(tiny_server, {"max_tokens": 0, "echo": True}, 400, "max_tokens of 0")


def test_a_server_that_is_not_reproducible_gives_no_receipt(tiny_server, monkeypatch):
    from_json = ServerInfo.from_json
    monkeypatch.setattr(ServerInfo, "from_json", lambda text: replace(from_json(text), why_not_reproducible="a GPU"))
    with serving_app(create_app(lambda: TritonUpstream(tiny_server.grpc))) as gateway:
        assert_no_receipt(gateway, {}, 400, "not reproducible: a GPU")


def test_a_receipt_is_bounded_and_has_no_secret_and_its_route_needs_the_key(tiny_server, monkeypatch):
    keys, with_key = ApiKeys.collect("secret-key", (), None, None), {"Authorization": "Bearer secret-key"}
    body = STORY | {"return_receipt": True, "cache_salt": "secret-salt", "user": "secret-user"}
    with serving_app(create_app(lambda: TritonUpstream(tiny_server.grpc), keys)) as gateway:
        receipt = call_gateway(gateway, CHAT, body, **with_key).json()["receipt"]
        assert "secret" not in json.dumps(receipt)
        assert call_gateway(gateway, "/v1/verify", {"receipt": receipt}).status == 401
        assert call_gateway(gateway, "/v1/verify", {"receipt": receipt}, **with_key).json()["verified"]
        monkeypatch.setattr(recorder, "MAX_RECEIPT_BYTES", 100)
        assert call_gateway(gateway, CHAT, body, **with_key).status == 413


def test_receipts_work_through_the_ensemble_too(tiny_server, receipt, monkeypatch):
    monkeypatch.setattr("steadylm.gateway.upstream.SESSION_VERSION", -1)
    with serving_app(create_app(lambda: TritonUpstream(tiny_server.grpc))) as gateway:
        assert get_receipt(gateway, CHAT, STORY)["prompts"] == receipt["prompts"]
        assert difference_kinds(gateway, get_receipt(gateway, CHAT, STORY | {"n": 2})) == []


def test_a_receipt_is_whole_after_a_replica_is_lost(tiny_server):
    replicas = FakeReplicas(tiny_server)
    with serving_app(create_app(lambda: ReplicaPool(replicas.connect()))) as gateway:
        replicas.reset()
        replicas.cuts = [3]
        receipt = get_receipt(gateway, CHAT, STORY | {"n": 2, "chat_template": CLOCK})
        assert "resumed_ids" in replicas.accepted[1][1].prompts[0]
        replicas.cuts = [1, 0]  # a replay starts again
        assert difference_kinds(gateway, receipt) == difference_kinds(tiny_server, receipt) == []
