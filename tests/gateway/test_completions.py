"""/v1/completions and the small routes, through the openai package."""

import urllib.request

import pytest
import torch
from openai.types import Completion
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.openai import HELLO, call_gateway
from tests.support.triton import generate

FRANCE = "The capital of France is"
LONG = "The quick brown fox jumps over the lazy dog. " * 4


def complete(client, prompt, *, extra=None, **fields):
    fields = {"model": "any", "max_tokens": 8, "temperature": 0} | fields
    return client.completions.create(prompt=prompt, extra_body={"ignore_eos": True} | (extra or {}), **fields)


def test_the_answer_is_tritons_and_has_openais_shape(server, client):
    body = call_gateway(server, "/v1/completions", {"prompt": FRANCE, "max_tokens": 8, "temperature": 0}).json()
    answer = Completion.model_validate(body)
    assert answer.choices[0].text == generate(server, text_input=FRANCE, max_tokens=8)["text_output"]
    assert answer.choices[0].text.startswith(" Paris")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (5, 8, 13)
    assert [answer.model] == [each.id for each in client.models.list()] == ["HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_any_name_reaches_the_model_whose_own_is_its_folders(tiny_client, tiny_model):
    names = {complete(tiny_client, "Hi", model=name).model for name in ("model", "a/b", "")}
    assert names == {tiny_client.models.retrieve("google/gemma").id} == {tiny_model.name}


def test_text_ids_and_lists_of_either_agree(tiny_server, tiny_client):
    texts = ["Hi", "The lazy dog sleeps"]
    ids = [call_gateway(tiny_server, "/tokenize", {"prompt": text}).json()["tokens"] for text in texts]
    alone = [complete(tiny_client, text).choices[0].text for text in texts]
    assert [complete(tiny_client, each).choices[0].text for each in ids] == alone
    for prompts in (texts, ids):
        answer = complete(tiny_client, prompts, n=2)
        assert [(each.index, each.text) for each in answer.choices] == list(
            enumerate(sorted(alone * 2, key=alone.index))
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 32)


def test_a_stream_joins_to_the_whole_answer(tiny_client):
    fields = {"n": 2, "seed": -5, "temperature": 1, "echo": True, "logprobs": 2, "extra": {"cache_salt": "stream"}}
    whole = complete(tiny_client, ["Hi", "naïve 你好"], **fields)
    *chunks, last = complete(
        tiny_client, ["Hi", "naïve 你好"], stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
        for name, values in choice.logprobs:
            assert [value for delta in deltas for value in getattr(delta.logprobs, name)] == values
    assert len({choice.text for choice in whole.choices}) == 4


def test_it_samples_by_default_and_a_top_p_of_0_is_greedy(tiny_client):
    def texts(**fields):
        return {each.text for each in complete(tiny_client, "Hi", n=4, temperature=None, **fields).choices}

    assert len(texts()) > 1
    assert texts(top_p=0) == texts(top_p=1e-60) == {complete(tiny_client, "Hi").choices[0].text}


def test_echoed_log_probabilities_equal_transformers_cached_or_not(tiny_server, tiny_client, tiny_model):
    ids = call_gateway(tiny_server, "/tokenize", {"prompt": LONG * 2}).json()["tokens"]
    assert len(ids) > 80  # several steps
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    cold, warm = (complete(tiny_client, ids, echo=True, logprobs=3, max_tokens=0) for _ in range(2))
    logprobs = cold.choices[0].logprobs
    assert logprobs == warm.choices[0].logprobs
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0], cold.usage.completion_tokens) == (None, None, 0)
    assert logprobs.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=1e-4
    )
    assert cold.choices[0].text == LONG * 2


def test_offsets_point_at_their_tokens(tiny_client):
    choice = complete(tiny_client, "The lazy dog", echo=True, logprobs=0, max_tokens=3, logit_bias={325: 99}).choices[0]
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[2:]:
        assert choice.text[offset:].startswith(token)


def test_offsets_count_a_special_token_that_the_prompt_spells(client):
    choice = complete(client, "<|im_start|>user hi there", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert choice.logprobs.text_offset == [0, 12, 16, 19]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_prompt_logprobs_that_run_out_of_time_are_an_error(server, stream, max_tokens):
    body = {"prompt": [9] * 600, "echo": True, "logprobs": 0, "time_limit_s": 1e-3}
    answer = call_gateway(server, "/v1/completions", body | {"max_tokens": max_tokens, "stream": stream})
    assert (answer.status, answer.json()["error"]["code"]) == (408, "timeout")


def test_with_an_echo_the_last_entry_is_never_the_prompts(tiny_client):
    """lm-evaluation-harness drops it unseen, even if the one token that it asked for was the end token."""
    answer = complete(
        tiny_client, [5, 6], echo=True, logprobs=1, max_tokens=1, logit_bias={2: 99}, extra={"ignore_eos": False}
    )
    assert (answer.choices[0].logprobs.tokens[2:], answer.choices[0].finish_reason) == (["</s>"], "stop")


def test_stops_say_which(client):
    def stopped(**fields):
        choice = complete(client, FRANCE, **fields).choices[0]
        return choice.text, choice.finish_reason, choice.stop_reason

    assert stopped(stop="ris") == (" Pa", "stop", "ris")
    assert stopped(stop=["ari", "x"], extra={"include_stop_str_in_output": True}) == (" Pari", "stop", "ari")
    assert stopped(extra={"stop_token_ids": [30]}) == (" Paris", "stop", 30)
    assert stopped(max_tokens=None, extra={"time_limit_s": 0.05})[1:] == ("length", "timeout")


def test_cached_tokens_are_counted_within_one_salt_only(tiny_client):
    def cached(salt, **fields):
        usage = complete(tiny_client, list(range(20, 45)), extra={"cache_salt": salt}, **fields).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a", n=3), cached("a"), cached("b"), cached(None), cached("b")] == [0, 24, 0, 0, 24]


def test_best_of_keeps_the_likeliest(tiny_client):
    fields = {"temperature": 1, "seed": 1, "logprobs": 0}
    drawn = complete(tiny_client, "Hi", n=5, **fields).choices
    best = max(drawn, key=lambda choice: sum(choice.logprobs.token_logprobs))
    assert [(each.index, each.text) for each in complete(tiny_client, "Hi", best_of=5, **fields).choices] == [
        (0, best.text)
    ]


def test_truncating_keeps_the_end_and_ids_come_on_request(tiny_client):
    raw = {"detokenize": False}
    truncated = complete(tiny_client, [9, 8, 7, 6], extra=raw | {"truncate_prompt_tokens": 2})
    assert truncated.choices[0].token_ids == complete(tiny_client, [7, 6], extra=raw).choices[0].token_ids
    assert (truncated.usage.prompt_tokens, len(truncated.choices[0].token_ids)) == (2, 8)
    echoed = complete(tiny_client, [9, 8, 7, 6], echo=True, extra=raw | {"truncate_prompt_tokens": 2})
    assert echoed.choices[0].token_ids == [7, 6, *truncated.choices[0].token_ids]


def test_tokens_are_those_of_transformers(server, real_model):
    tokenizer, text = AutoTokenizer.from_pretrained(real_model), "naïve 你好 🙂<|im_end|>"
    ids = tokenizer.encode(text)
    assert call_gateway(server, "/tokenize", {"prompt": text}).json() == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 8192,
    }
    assert call_gateway(server, "/detokenize", {"tokens": ids}).json() == {"prompt": text}
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert call_gateway(server, "/tokenize", {"messages": HELLO}).json()["tokens"] == expected


def test_the_probes_answer(tiny_server):
    assert [call_gateway(tiny_server, path).status for path in ("/health", "/health_generate", "/version")] == [200] * 3
    with urllib.request.urlopen(urllib.request.Request(f"http://{tiny_server.gateway}/health", method="HEAD")) as head:
        assert head.status == 200
