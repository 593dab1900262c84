"""SmolLM2-135M-Instruct through the committed repository, against transformers."""

import json

import pytest
import torch
import tritonclient.grpc as grpc
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.triton import (
    WITH_LOGPROBS,
    Stream,
    concatenate,
    generate,
    generate_stream,
    get_response,
    infer,
    text_of,
    tokens_and_logprobs,
)
from tests.support.waiting import wait_until

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n <  2:\n\treturn n\n",
    "I love these emoji: 🙂🎉👨‍👩‍👧 🙂🎉",
    "请用中文回答：𠮷野家の牛丼は",
    "  odd\u00a0 \r\n\r\n   1.  white\u2003space\t\t",
]


@pytest.fixture(scope="module")
def transformers_greedy(real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)

    def greedy(prompt, max_tokens):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(output, skip_special_tokens=True)

    return greedy


@pytest.mark.parametrize("prompt", PROMPTS, ids=["prose", "code", "emoji", "cjk", "whitespace"])
def test_greedy_text_equals_transformers_on_every_route(server, transformers_greedy, prompt):
    fields = {"text_input": prompt, "max_tokens": 24}
    texts = {
        "gRPC stream": text_of(*Stream(server, stream=True, **fields)),
        "gRPC, not streamed": text_of(get_response(server, **fields)),
        "/generate": generate(server, **fields)["text_output"],
        "/generate_stream": "".join(event["text_output"] for event in generate_stream(server, **fields)),
        "/infer": infer(server, **fields).as_numpy("text_output")[0].decode(),
        "unary gRPC": infer(server, grpc, **fields).as_numpy("text_output")[0].decode(),
    }
    assert texts == dict.fromkeys(texts, transformers_greedy(prompt, 24))


def test_a_chat_without_max_tokens_ends_at_its_end_token(server, transformers_greedy):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = generate(server, messages=json.dumps(messages))
    assert (reply["text_output"], reply["finish_reason"]) == (transformers_greedy(messages, 100), "stop")


def test_end_tokens_yield_to_ignore_eos_and_min_tokens(server):
    fields = {"messages": '[{"role": "user", "content": "What is the capital of France?"}]', "max_tokens": 20}

    def tokens(**more):
        return generate(server, return_output_ids=True, **fields, **more)["output_ids"]

    usual, ignoring = tokens(), tokens(ignore_eos=True)
    assert ignoring[: len(usual) + 1] == [*usual, 2]
    assert tokens(end_id=-1) == ignoring
    assert tokens(ignore_eos=True, stop_words="<|im_end|>") == usual
    assert "<|im_end|>" in generate(server, ignore_eos=True, skip_special_tokens=False, **fields)["text_output"]
    assert len(tokens(min_length=20)) == 20
    assert 2 not in tokens(min_tokens=20)


def test_a_stop_string_is_cut_and_usage_ends_with_it(server):
    fields = {
        "text_input": "Counting to 100: 1, 2, 3, 4,",
        "max_tokens": 30,
        "return_num_output_tokens": True,
        **WITH_LOGPROBS,
    }
    responses = list(Stream(server, stream=True, stop_words=[", 7", "6; x"], **fields))
    assert text_of(*responses) == " 5, 6"
    assert responses[-1]["finish_reason"].tolist() == [b"stop"]
    assert sum(concatenate(responses, "num_output_tokens")) == len(concatenate(responses, "output_log_probs")) == 8
    assert text_of(get_response(server, stop_words=[", 7"], **fields | {"max_tokens": 7})) == " 5, 6, "
    assert text_of(get_response(server, stop_words=[","], min_tokens=4, **fields)) == " 5, 6"


def test_words_can_be_banned_and_favoured(server):
    fields = {"text_input": "The capital of France is", "max_tokens": 8}
    assert "Paris" in text_of(get_response(server, **fields))
    assert "Paris" not in text_of(get_response(server, bad_words=["Paris", "two words"], **fields))
    favoured = get_response(server, embedding_bias_words=[" cheese"], embedding_bias_weights=[100], **fields)
    assert text_of(favoured) == " cheese" * 8


def test_the_bits_are_the_same_cold_warm_and_among_others(server):
    fields = {
        "text_input": "A tale of a lighthouse. " * 20,
        "max_tokens": 20,
        "temperature": 0.9,
        "seed": 5,
        **WITH_LOGPROBS,
    }
    cold = get_response(server, return_num_input_tokens=True, **fields)
    others = [Stream(server, text_input=prompt, max_tokens=30) for prompt in PROMPTS]
    warm = list(Stream(server, stream=True, return_num_input_tokens=True, **fields))
    assert all(map(list, others))
    assert (cold["num_cached_tokens"].item(), warm[0]["num_cached_tokens"].item()) == (0, 96)
    assert tokens_and_logprobs(warm) == tokens_and_logprobs([cold])


def test_an_arrival_joins_a_running_generation_at_the_next_step(server):
    started, generating = "steadylm_queue_steps_count", "nv_trt_llm_inflight_batcher_metrics{generation_requests}"
    at_first = server.metrics()[started]

    def published(num_started, num_generating):
        """A busy server publishes its metrics a little late."""
        metrics = server.metrics()
        return (metrics[started] - at_first, metrics[generating]) == (num_started, num_generating) and metrics

    endless = {"stream": True, "ignore_eos": True}
    first = Stream(server, text_input="Once upon a time", **endless)
    next(first)
    before = wait_until(lambda: published(1, 1))
    for _ in range(8):
        get_response(server, text_input="In a far land", max_tokens=2)
    second = Stream(server, text_input="In a far land", **endless)
    for _ in range(4):
        next(second)
    after = wait_until(lambda: published(10, 2))
    first.cancel()
    second.cancel()
    missed = {
        steps: after[f"steadylm_queue_steps_bucket{{{steps}}}"] - before[f"steadylm_queue_steps_bucket{{{steps}}}"]
        for steps in (0, 1)
    }
    assert missed[1] == 9  # a step can begin while a request is still being checked
    assert missed[0] >= 5
    assert after["nv_trt_llm_request_metrics{scheduled}"] == 2
