"""A bad request is refused by name, and its neighbours are untouched."""

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from steadylm.config.settings import Settings
from tests.support.openai import call_gateway
from tests.support.triton import WITH_LOGPROBS, Stream, get_response, infer, make_inputs, post, tokens_and_logprobs

CANARY = {"text_input": "The quick brown fox", "max_tokens": 30, "ignore_eos": True, **WITH_LOGPROBS}
REFUSALS = [
    ({"max_tokens": 0}, "max_tokens must be at least 1, not 0"),
    ({"request_output_len": -5}, "request_output_len must be at least 1, not -5"),
    ({"max_tokens": 4, "min_length": 5}, "min_length must be at most max_tokens, which is 4, not 5"),
    ({"temperature": np.nan}, "temperature must be from 0 to 100, not nan"),
    ({"temperature": np.inf}, "temperature must be from 0 to 100, not inf"),
    ({"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
    ({"top_k": -2}, "top_k must be at least -1, not -2"),
    ({"repetition_penalty": 0}, "repetition_penalty must be above 0 and at most 100, not 0"),
    ({"num_return_sequences": 129}, "num_return_sequences must be from 1 to 128, not 129"),
    ({"seed": 1, "random_seed": 1}, "seed and random_seed are spellings of one input"),
    ({"stop_token_ids": [10**6]}, r"stop_token_ids must be from 0 to \d+, not 1000000"),
    ({"end_id": 10**6}, r"end_id must be from -1 to \d+, not 1000000"),
    ({"logit_bias_ids": [-1], "logit_bias_values": [1]}, r"logit_bias_ids must be from 0 to \d+, not -1"),
    ({"logit_bias_ids": [1, 2], "logit_bias_values": [1]}, "logit_bias_ids has 2 items, but logit_bias_values 1"),
    ({"embedding_bias_words": ["a"]}, "embedding_bias_words has 1 items, but embedding_bias_weights 0"),
    ({"stop_words": ["x"] * 1025}, "stop_words has 1025 items; the limit is 1024"),
    ({"stop_words_list": [[1, 2], [3, -1]]}, "stop_words_list has the end offset 3"),
    ({"runtime_top_p_decay": 0.5}, "runtime_top_p_decay cannot be honoured, as top-p decay is not supported"),
    ({"lora_task_id": 1}, "lora_task_id cannot be honoured"),
    ({"return_context_logits": True}, "return_context_logits cannot be honoured"),
    ({"lora_config": np.empty((1, 10**9, 0), np.int32)}, "lora_config has the shape"),
    ({"add_generation_prompt": False}, "add_generation_prompt goes with messages only"),
    ({"time_limit_s": 0}, "time_limit_s must be above 0"),
    ({"text_input": ""}, "text_input is empty"),
    ({"text_input": b"caf\xe9"}, "text_input must be UTF-8"),
    ({"text_input": "x y " * 600}, r"text_input has \d+ tokens; the limit is 1023"),
    ({"text_input": "x" * 3_000_000}, "text_input brings this request to 3000000 bytes; the limit is 2097152"),
    ({"text_input": None, "max_tokens": 1}, "send exactly one of text_input, messages, input_ids"),
    ({"input_ids": [1]}, "this request has text_input and input_ids"),
    ({"text_input": None, "input_ids": []}, "input_ids is empty"),
    ({"text_input": None, "input_ids": [5, -1]}, "input_ids must be at least 0, not -1"),
    ({"text_input": None, "input_ids": [10**6]}, r"input_ids must be from 0 to \d+, not 1000000"),
    ({"text_input": None, "input_ids": [5], "input_lengths": 2}, "input_lengths must be at most 1"),
    ({"text_input": None, "messages": '[{"role": "user"}]'}, r"messages\[0\].content must be a string"),
]


@pytest.fixture(scope="module")
def canary(shared_tiny_server):
    return tokens_and_logprobs([get_response(shared_tiny_server, **CANARY)])


@pytest.mark.parametrize(("fields", "message"), REFUSALS, ids=[message[:40] for _, message in REFUSALS])
def test_a_bad_field_gets_invalid_arg_with_its_name_and_limit(tiny_server, canary, fields, message):
    fields = {name: value for name, value in ({"text_input": "Hello"} | fields).items() if value is not None}
    neighbour = Stream(tiny_server, stream=True, **CANARY)
    with pytest.raises(InferenceServerException, match=f"INVALID_ARG: .*{message}"):
        get_response(tiny_server, **fields)
    with pytest.raises(InferenceServerException, match=message) as over_grpc:
        infer(tiny_server, grpc, **fields)
    with pytest.raises(InferenceServerException, match=message) as over_http:
        infer(tiny_server, **fields)
    assert (over_grpc.value.status(), over_http.value.status()) == ("StatusCode.INVALID_ARGUMENT", "400")
    assert tokens_and_logprobs(neighbour) == canary


@pytest.mark.parametrize("route", ["ensemble/generate", "ensemble/generate_stream", "unary/generate", "llm/generate"])
@pytest.mark.parametrize("body", [{"max_token": 5}, {"parameters": {"max_token": 5}}])
def test_a_misspelt_key_is_refused_with_a_suggestion(tiny_server, route, body):
    status, text = post(tiny_server, route, {"input_ids": [5, 6]} | body)
    assert status == 400
    assert "'max_token' is not an input of this model (did you mean max_tokens?)" in text


def test_a_field_sent_as_a_parameter_is_refused(tiny_server):
    with pytest.raises(InferenceServerException, match="max_tokens is an input tensor"):
        list(Stream(tiny_server, options={"parameters": {"max_tokens": 5}}, text_input="Hello"))


def test_an_undeclared_tensor_is_refused_by_name(tiny_server):
    with pytest.raises(InferenceServerException, match="mrope_position_deltas"):
        get_response(tiny_server, "llm", input_ids=[5], mrope_position_deltas=np.zeros((1, 1), np.int64))


def test_unary_refuses_to_stream(tiny_server):
    with pytest.raises(InferenceServerException, match="stream must be false"):
        infer(tiny_server, text_input="Hello", stream=True)


@pytest.mark.parametrize("model", ["ensemble", "llm", "unary"])
def test_a_request_left_with_no_token_to_choose_fails_alone(tiny_server, canary, model):
    grammar = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "!"}
    neighbour = Stream(tiny_server, stream=True, **CANARY)
    with pytest.raises(InferenceServerException, match="no token could be chosen"):
        get_response(
            tiny_server, model, input_ids=[5], stop_token_ids=[3 + ord("!")], num_return_sequences=2, **grammar
        )
    assert tokens_and_logprobs(neighbour) == canary


def test_a_prompt_of_exactly_max_prompt_bytes_is_tokenized(tiny_server):
    body = {"prompt": "a " * (Settings.max_prompt_bytes // 2), "truncate_prompt_tokens": 4, "max_tokens": 1}
    assert call_gateway(tiny_server, "/v1/completions", body).status == 200
    assert call_gateway(tiny_server, "/v1/completions", body | {"prompt": body["prompt"] + "a"}).status == 413


def test_tensors_of_unequal_row_counts_are_refused_by_name(tiny_server):
    inputs = make_inputs({"text_input": np.array([[b"a"], [b"b"]], object), "add_special_tokens": True})
    with grpc.InferenceServerClient(tiny_server.grpc) as client, pytest.raises(InferenceServerException) as refusal:
        client.infer("tokenizer", inputs)
    assert "INVALID_ARG" in refusal.value.message()
    assert "batch rows, but" in refusal.value.message()
