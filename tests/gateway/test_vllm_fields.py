"""The fields that vLLM's clients send, and those of OpenAI's older and newer SDKs."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from steadylm.gateway.app import create_app
from steadylm.gateway.chat import ChatHandler, ChatRequest
from steadylm.gateway.completions import CompletionRequest
from steadylm.gateway.ensemble_client import EnsembleClient
from steadylm.gateway.generation import OutputDelta
from steadylm.gateway.triton_client import ANONYMOUS, TritonClient
from steadylm.protocol.response import ServerInfo
from steadylm.replicas.pool import ReplicaPool
from tests.support.fake_replicas import FakeReplicas
from tests.support.models import write_scripted_model
from tests.support.openai import HELLO, call_gateway, serving_app
from tests.support.server import running_server
from tests.support.triton import generate

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hi"}}
EOS, A, B, C = 2, *(3 + ord(letter) for letter in "abc")
ENDS_AFTER_TWO = {"allowed_token_ids": [A, EOS], "min_tokens": 2, "logit_bias": {EOS: 99}}
ALARM = {"name": "alarm", "parameters": {"type": "object"}}
SCRIPT = ["<think>", "Hm, ", "seven.", "</think>", "On it.", "<tool_call>", '{"name": "alarm"}', "</tool_call>"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.reasoning_content }}{{ m.content }}{% endfor %}{% if opened %}<think>{% endif %}"
)
DEFAULTS = {"temperature": 100, "min_p": 0.9, "max_new_tokens": 12}


def ask(server, path, **fields):
    answer = call_gateway(server, path, VALID[path] | fields)
    assert answer.status == 200, answer.text
    return list(map(json.loads, answer.events()[:-1])) if fields.get("stream") else answer.json()


def prompt_ids(server, **body):
    return call_gateway(server, "/tokenize", body).json()["tokens"]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """Its model thinks and then calls a tool. Without its default `min_p`, its temperature turns that into noise."""
    model = write_scripted_model(tmp_path_factory.mktemp("reciter"), SCRIPT)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / "generation_config.json").write_text(json.dumps(DEFAULTS))
    with running_server(model, "--generation_config=auto", "--skip_special_tokens=false") as server:
        yield server


@pytest.mark.parametrize(("params", "body"), [(ChatParams, ChatRequest), (CompletionParams, CompletionRequest)])
def test_every_field_of_the_openai_package_is_known(params, body):
    assert params.__annotations__.keys() - body.model_fields.keys() == set()


def test_hints_change_no_answer(tiny_server):
    hints = {"session_id": "s", "stream_interval": 4, "mm_processor_kwargs": {"fps": 1}, "truncation_side": "left"}
    hints |= {"prompt_cache_options": {"mode": "explicit"}, "watermarking": False, "thinking_token_budget": -1}
    plain = {"seed": 1, "max_tokens": 6}
    hinted = ask(tiny_server, CHAT, **plain, **hints, request_id="mine")
    assert (hinted["id"], hinted["choices"]) == ("chatcmpl-mine", ask(tiny_server, CHAT, **plain)["choices"])


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (CHAT, {"allowed_token_ids": []}, "allowed_token_ids", "is empty"),
        (CHAT, {"allowed_token_ids": [99999]}, "allowed_token_ids", "from 0 to"),
        (CHAT, {"allowed_token_ids": [5] * 65537}, "allowed_token_ids", "the limit is 65536"),
        (CHAT, {"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids", "only end tokens"),
        (CHAT, {"bad_words": ["x" * 300]}, "bad_words", "the limit is 256"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "stream"),
        (TEXT, {"prompt": [5] * 1000, "prompt_logprobs": 20, "n": 30}, "prompt_logprobs", "the limit is 524288"),
        (CHAT, {"truncation_side": "right"}, "truncation_side", "not supported"),
        (CHAT, {"logprob_token_ids": [5]}, "logprob_token_ids", "ask for top logprobs"),
        (CHAT, {"moderation": {"model": "x"}}, "moderation", "not supported"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type", "/v1/responses"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio", "not supported"),
        (CHAT, {"functions": [ALARM], "tools": [{"function": ALARM}]}, "functions", "cannot go with tools"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call", "not in functions"),
        (CHAT, {"prompt_token_ids": [5], "chat_template": "x"}, "chat_template", "prompt_token_ids"),
        (CHAT, {"prompt_token_ids": [5], "enable_thinking": False}, "enable_thinking", "prompt_token_ids"),
        (TEXT, {"prompt": None, "prompt_embeds": "AAAA"}, "prompt_embeds", "send text or token ids"),
        (TEXT, {"thinking_token_budget": 0}, "thinking_token_budget", "/v1/chat/completions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_server, path, fields, param, cause):
    answer = call_gateway(tiny_server, path, VALID[path] | fields)
    error = answer.json()["error"]
    assert (answer.status, error["param"]) == (400, param)
    assert cause in error["message"]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_ids_and_their_logprobs_end_with_the_end_token(tiny_server, path):
    fields = ENDS_AFTER_TWO | {"n": 2, "logprobs": True if path == CHAT else 0}
    prompt = prompt_ids(tiny_server, **VALID[path])

    def tokens(choice):
        logprobs = choice["logprobs"] or {"content": []}
        return logprobs["tokens"] if path == TEXT else [each["token"] for each in logprobs["content"]]

    plain = ask(tiny_server, path, **fields)
    assert tokens(plain["choices"][0]) == ["a", "a"]
    assert not {"token_ids", "prompt_token_ids"} & {*plain, *plain["choices"][0]}
    named = ask(tiny_server, path, **fields, return_tokens_as_token_ids=True)
    assert tokens(named["choices"][0]) == [f"token_id:{token}" for token in (A, A, EOS)]

    whole = ask(tiny_server, path, **fields, return_token_ids=True)
    chunks = ask(tiny_server, path, **fields, return_token_ids=True, stream=True)
    assert whole["usage"]["completion_tokens"] == 4
    for choice in whole["choices"]:
        deltas = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert choice["token_ids"] == [token for each in deltas for token in each.get("token_ids", ())] == [A, A, EOS]
        assert tokens(choice) == [token for each in deltas for token in tokens(each)] == ["a", "a", "</s>"]
        first, *later = chunks if path == CHAT else deltas
        assert first["prompt_token_ids"] == (whole if path == CHAT else choice)["prompt_token_ids"] == prompt
        assert not any("prompt_token_ids" in each for each in later)


def test_prompt_logprobs_are_those_of_an_echo_in_vllms_shape(tiny_server):
    ids = prompt_ids(tiny_server, messages=HELLO)
    by_id = {"prompt": ids, "return_tokens_as_token_ids": True, "max_tokens": 1, "ignore_eos": True}
    echoed = ask(tiny_server, TEXT, **by_id, echo=True, logprobs=3)["choices"][0]["logprobs"]
    (choice,) = ask(tiny_server, TEXT, **by_id, prompt_logprobs=3, logprobs=0)["choices"]
    first, *positions = choice["prompt_logprobs"]
    assert first is None
    for token, position, expected in zip(ids[1:], positions, echoed["top_logprobs"][1:-1], strict=True):
        assert next(iter(position)) == str(token)
        assert {f"token_id:{key}": each["logprob"] for key, each in position.items()} == expected
        ranks = [each["rank"] for each in sorted(position.values(), key=lambda each: -each["logprob"])]
        assert ranks in ([1, 2, 3], [1, 2, 3, None])
    assert list(map(len, choice["logprobs"]["top_logprobs"])) == [1]

    chat = ask(tiny_server, CHAT, prompt_logprobs=3, logprobs=True, top_logprobs=1, max_tokens=1, ignore_eos=True)
    assert chat["prompt_logprobs"] == choice["prompt_logprobs"]
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


def test_only_allowed_tokens_are_generated_alone_or_in_a_full_batch(tiny_server):
    def generated(seed):
        fields = {"allowed_token_ids": [A, B, C], "max_tokens": 200, "seed": seed, "temperature": 5}
        return ask(tiny_server, TEXT, **fields, return_token_ids=True)["choices"][0]["token_ids"]

    alone = [generated(seed) for seed in range(2)]
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(generated, [0, 1] * 6)) == alone * 6
    assert (set(alone[0]), len(alone[0])) == ({A, B, C}, 200)


def test_allowed_tokens_narrow_a_grammar_which_still_ends(tiny_server):
    fields = {"response_format": {"type": "regex", "regex": "[a-z]{3}"}, "allowed_token_ids": [B], "min_tokens": 9}
    (choice,) = ask(tiny_server, CHAT, **fields)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("bbb", "stop")
    assert call_gateway(tiny_server, CHAT, VALID[CHAT] | fields | {"allowed_token_ids": [3 + ord("7")]}).status == 400


def test_a_bad_word_is_never_completed(tiny_server):
    word = prompt_ids(tiny_server, prompt="dog", add_special_tokens=False)
    fields = {"allowed_token_ids": [*word, A], "logit_bias": dict.fromkeys(word, 50), "max_tokens": 20, "seed": 1}
    free, banned = (ask(tiny_server, TEXT, **fields, bad_words=words)["choices"][0]["text"] for words in ([], ["dog"]))
    assert (" dog" in free, " dog" in banned) == (True, False)


@pytest.mark.parametrize(
    ("options", "has_usage"),
    [
        ({}, False),
        ({"include_obfuscation": False}, False),
        ({"include_usage": False, "continuous_usage_stats": True}, False),
        ({"continuous_usage_stats": True}, True),
        ({"include_usage": True}, True),
    ],
)
def test_a_stream_has_usage_only_if_it_asks(tiny_server, options, has_usage):
    chunks = ask(tiny_server, CHAT, stream=True, stream_options=options, max_tokens=2)
    assert {"usage" in chunk for chunk in chunks} == {has_usage}


def test_a_stop_string_that_spells_a_special_token_is_the_stop_reason(tiny_server):
    fields = {"allowed_token_ids": [1], "stop": ["<s>"]}
    assert ask(tiny_server, TEXT, **fields)["choices"][0]["stop_reason"] == "<s>"
    assert ask(tiny_server, TEXT, **fields, stop_token_ids=[1])["choices"][0]["stop_reason"] == 1


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_counted_in_every_choice_even_if_it_is_left_out(reciter, opened):
    fields = {"temperature": 0, "n": 2, "chat_template_kwargs": {"opened": opened}, "include_reasoning": False}
    whole = ask(reciter, CHAT, **fields)
    chunks = ask(reciter, CHAT, **fields, stream=True, stream_options={"include_usage": True})
    for answer in (whole, chunks[-1]):
        assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    assert "seven" not in json.dumps([whole, chunks])
    assert whole["choices"][0]["message"]["content"].startswith("On it.")


def test_ids_cover_reasoning_and_calls_on_both_routes(reciter):
    fields = {"temperature": 0, "tools": [{"function": ALARM}], "return_token_ids": True}
    whole = ask(reciter, CHAT, **fields)
    (choice,) = whole["choices"]
    recital = [*prompt_ids(reciter, prompt="".join(SCRIPT), add_special_tokens=False), EOS]
    assert (choice["token_ids"], choice["finish_reason"]) == (recital, "tool_calls")
    chunks = ask(reciter, CHAT, **fields, stream=True)
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())] == recital

    async def through_the_ensemble():
        body, deltas = ChatRequest.model_validate(VALID[CHAT] | fields | {"n": 2}), []
        triton = TritonClient(reciter.grpc)
        info = ServerInfo.from_json((await triton.ask("llm", {"describe": True}))["description"][0])
        await EnsembleClient(triton).generate(ChatHandler(body, info).generate_request().rows, ANONYMOUS, deltas.append)
        await triton.close()
        return [([*d.output_ids, d.end_token_id], [*d.prompt_token_ids], d.num_reasoning_tokens) for d in deltas]

    assert asyncio.run(through_the_ensemble()) == [(recital, whole["prompt_token_ids"], 2)] * 2


def test_ids_and_the_reasoning_count_are_the_same_wherever_a_replica_is_lost(reciter):
    def ids_and_count(gateway):
        fields = {"temperature": 0, "return_token_ids": True, "stream_options": {"include_usage": True}}
        *chunks, last = ask(gateway, CHAT, **fields, stream=True)
        prompts = [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk]
        ids = [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())]
        return prompts, ids, last["usage"]["completion_tokens_details"]["reasoning_tokens"]

    undisturbed, replicas = ids_and_count(reciter), FakeReplicas(reciter)
    assert undisturbed[2] == 2
    with serving_app(create_app(lambda: ReplicaPool(replicas.connect()))) as gateway:
        for cut in range(len(SCRIPT) + 1):
            replicas.reset()
            replicas.cuts.append(cut)
            assert ids_and_count(gateway) == undisturbed, cut
            assert len(replicas.accepted) == 2


def test_the_older_functions_get_the_older_answer(reciter):
    call = {"name": "alarm", "arguments": "{}"}
    (choice,) = ask(reciter, CHAT, temperature=0, functions=[ALARM])["choices"]
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (call, "function_call")
    assert "tool_calls" not in choice["message"]
    deltas = [each["choices"][0]["delta"] for each in ask(reciter, CHAT, temperature=0, functions=[ALARM], stream=True)]
    pieces = [delta["function_call"] for delta in deltas if "function_call" in delta]
    assert {key: "".join(piece.get(key, "") for piece in pieces) for key in call} == call


def test_a_messages_reasoning_reaches_the_template_under_either_name(reciter):
    by_name = [
        prompt_ids(reciter, messages=[*HELLO, {"role": "assistant", "content": "Hi", key: "dog"}, *HELLO])
        for key in ("reasoning", "reasoning_content", "other")
    ]
    assert by_name[0] == by_name[1] != by_name[2]


def test_the_servers_skip_special_tokens_is_the_default(reciter):
    texts = [ask(reciter, TEXT, temperature=0, skip_special_tokens=skip)["choices"][0]["text"] for skip in (None, True)]
    assert ["<tool_call>" in text for text in texts] == [True, False]


def test_the_checkpoints_defaults_stand_in_for_absent_fields_in_every_api(reciter):
    assert "temperature 100.0, min_p 0.9, max_tokens 12." in reciter.log()

    def text(**fields):
        return ask(reciter, TEXT, seed=1, **fields)["choices"][0]["text"]

    def triton_text(**inputs):
        return generate(reciter, text_input="Hi", seed=1, **inputs)["text_output"]

    assert text() == text(min_p=0, temperature=1) == triton_text() == "".join(SCRIPT)
    assert text(min_p=0) == text(min_p=0, temperature=100) == triton_text(min_p=0) != "".join(SCRIPT)
    assert triton_text(request_output_len=2) == "".join(SCRIPT[:2])
    assert ask(reciter, CHAT, ignore_eos=True)["usage"]["completion_tokens"] == 12
    assert "On it." not in ask(reciter, CHAT, seed=1, min_p=0)["choices"][0]["message"]["content"]


def test_a_call_that_misses_its_schema_is_still_a_call():
    body = ChatRequest.model_validate(VALID[CHAT] | {"tools": [{"function": ALARM}]})
    mismatch = "schema_mismatch: 'hour' is a required property"
    output = OutputDelta(0, '<tool_call>{"name": "alarm", "arguments": {}}', "stop", mismatch, 1, [], [], [], "")
    choice = ChatHandler(body, ServerInfo("model", 100, 1000, "hermes", False))._full_choice(output)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("tool_calls", mismatch)


def test_a_request_sends_no_newer_tensor_than_it_needs():
    """A repository that an earlier release wrote refuses any input that it does not declare."""
    (row,) = (
        ChatHandler(ChatRequest(messages=HELLO), ServerInfo("model", 100, 1000, "hermes", True)).generate_request().rows
    )
    assert (row["allowed_token_ids"], row["return_token_ids"], row["temperature"]) == (None, None, 1)
