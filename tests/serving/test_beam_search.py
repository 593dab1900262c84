"""Beam search through a server: against transformers on real weights, in every API, and whatever else happens."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer
from tritonclient.utils import InferenceServerException

from tests.docs.test_examples import examples, run
from tests.support.beams import transformers_beams
from tests.support.lora import load_base_model
from tests.support.openai import HELLO, call_gateway, openai_client, send_without_reading
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, concatenate, get_response, infer, post, tokens_and_logprobs
from tests.support.waiting import is_idle, wait_until

PROMPT = "The quick brown fox"
CAPITAL = "What is the capital of France?"
SEARCH = {"text_input": PROMPT, "max_tokens": 12, "beam_width": 3}
ENDLESS = {"text_input": PROMPT, "beam_width": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def reference(real_model):
    return load_base_model(real_model), AutoTokenizer.from_pretrained(real_model)


def texts(response):
    return [text.decode() for text in response["text_output"]]


def as_lists(response):
    return {name: array.tolist() for name, array in response.items()}


def compare_with_transformers(server, reference, question, width, length_penalty, early_stopping, stop_tokens=""):
    """Returns each beam's tokens. Each character of `stop_tokens` is an end token besides EOS."""
    (model, tokenizer), messages = reference, [{"role": "user", "content": question}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    end_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stop_tokens))]
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    wanted, scores = transformers_beams(model, prompt_ids, width, 20, end_ids, **options)

    body = {"messages": messages, "max_tokens": 20, "use_beam_search": True, "n": width, **options}
    body |= {"stop_token_ids": end_ids[1:], "logprobs": True, "return_token_ids": True}
    choices = call_gateway(server, "/v1/chat/completions", body).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == wanted
    shown = [[token for token in ids if token not in end_ids] for ids in wanted]
    assert [choice["message"]["content"] for choice in choices] == tokenizer.batch_decode(shown)
    logprobs = [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in choices]
    assert [sum(each) / len(each) ** length_penalty for each in logprobs] == pytest.approx(scores, rel=1e-4)
    reasons = ["stop" if ids[-1] in end_ids else "length" for ids in wanted]
    assert [choice["finish_reason"] for choice in choices] == reasons
    return wanted


@pytest.mark.parametrize(
    ("question", "width", "length_penalty", "early_stopping", "num_ending_in_eos"),
    [
        (CAPITAL, 4, 1.0, False, 1),
        pytest.param(CAPITAL, 2, 0.0, True, 1, marks=pytest.mark.long),
        pytest.param("Say hello.", 8, -1.0, False, 4, marks=pytest.mark.long),
        pytest.param("Say hello.", 5, 0.6, "never", 2, marks=pytest.mark.long),
        pytest.param("Is ice cold? Answer yes or no.", 12, 2.0, True, 0, marks=pytest.mark.long),
    ],
)
def test_beams_equal_transformers(
    server, reference, question, width, length_penalty, early_stopping, num_ending_in_eos
):
    beams = compare_with_transformers(server, reference, question, width, length_penalty, early_stopping)
    assert [ids[-1] for ids in beams].count(reference[1].eos_token_id) == num_ending_in_eos


def test_each_kind_of_early_stopping_finds_its_own_beams_as_in_transformers(server, reference):
    found = [
        compare_with_transformers(server, reference, CAPITAL, 3, 2.0, each, ".!,") for each in (True, False, "never")
    ]
    assert found[0] != found[1] != found[2] != found[0]


def test_stop_strings_end_beams_as_in_transformers(server, reference):
    (model, tokenizer), prompt, stops = reference, "My favourite colours are", ["d gr", ". "]
    options = {"stop_strings": stops, "tokenizer": tokenizer, "length_penalty": 1.0}
    wanted, _ = transformers_beams(model, tokenizer.encode(prompt), 4, 12, [tokenizer.eos_token_id], **options)
    body = {"prompt": prompt, "max_tokens": 12, "use_beam_search": True, "n": 4, "stop": stops}
    choices = call_gateway(server, "/v1/completions", body | {"return_token_ids": True}).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == wanted
    stopped = [choice for choice in choices if choice["stop_reason"] in stops]
    assert stopped
    for choice in stopped:
        assert choice["text"] == tokenizer.decode(choice["token_ids"]).split(choice["stop_reason"])[0]


def test_the_example_in_the_docs(server):
    (example,) = examples("docs/beam-search.md")
    beams = json.loads(run(example, server))["text_output"]
    assert len(beams) == 2
    assert "Paris" in beams[0]


def test_every_model_and_route_gives_the_same_beams(tiny_server):
    response = get_response(tiny_server, **SEARCH, **WITH_LOGPROBS, return_token_ids=True)
    assert len(set(texts(response))) == 3
    assert response["output_ids"].shape == response["output_log_probs"].shape == (1, 3, 12)
    assert response["cum_log_probs"][0].tolist() == sorted(response["cum_log_probs"][0], reverse=True)
    assert infer(tiny_server, **SEARCH).as_numpy("text_output").tolist() == response["text_output"].tolist()
    direct = get_response(
        tiny_server, "llm", input_ids=response["prompt_token_ids"][0, :1], max_tokens=12, beam_width=3
    )
    assert direct["output_ids"].tolist() == response["output_ids"].tolist()
    assert texts(get_response(tiny_server, **SEARCH, num_return_sequences=2)) == texts(response)[:2]

    beams = {"use_beam_search": True, "length_penalty": 0, "early_stopping": True}
    create = openai_client(tiny_server).completions.create
    answer = create(model="", prompt=[PROMPT, "Hi"], max_tokens=12, n=2, best_of=3, extra_body=beams)
    other = get_response(tiny_server, **SEARCH | {"text_input": "Hi"})
    assert [choice.text for choice in answer.choices] == texts(response)[:2] + texts(other)[:2]
    assert answer.usage.completion_tokens == 4 * 12
    greedy, narrowest = (create(model="", prompt=PROMPT, max_tokens=9, extra_body=b) for b in ({"top_k": 1}, beams))
    assert narrowest.choices == greedy.choices


def test_a_stream_gives_settled_tokens_early_and_takes_none_back(tiny_server):
    search = SEARCH | WITH_LOGPROBS | {"max_tokens": 200, "ignore_eos": True}
    best = get_response(tiny_server, **search, num_return_sequences=1)
    responses = list(Stream(tiny_server, **search, stream=True))
    assert len(responses) > 1
    assert tokens_and_logprobs(responses) == tokens_and_logprobs([best])

    request = {"model": "", "messages": HELLO, "max_tokens": 30, "n": 2}
    request["extra_body"] = {"use_beam_search": True, "best_of": 4}
    create, streamed = openai_client(tiny_server).chat.completions.create, ["", ""]
    for chunk in create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == [choice.message.content for choice in create(**request).choices]


def test_the_options_of_beams_do_nothing_without_them(tiny_server):
    plain = {"text_input": PROMPT, "max_tokens": 8}
    unused = {"beam_width": 1, "length_penalty": 50.0, "len_penalty": 0.0, "early_stopping": False}
    assert texts(get_response(tiny_server, **plain, **unused)) == texts(get_response(tiny_server, **plain))
    body = {"prompt": PROMPT, "max_tokens": 2, "length_penalty": 1e60, "early_stopping": True}
    assert call_gateway(tiny_server, "/v1/completions", body).status == 200


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"beam_width": 0}, "beam_width must be from 1 to 128, not 0"),
        ({"beam_width": 33}, r"beam_width must be at most 32 \(max_beam_width\), not 33"),
        ({"num_return_sequences": 4}, "num_return_sequences must be at most beam_width, which is 3, not 4"),
        ({"len_penalty": 11}, "len_penalty must be from -10 to 10, not 11"),
        ({"early_stopping": True, "never_stop_early": True}, "never_stop_early cannot go with"),
        ({"stop_token_ids": list(range(3, 67))}, "stop_token_ids brings the end tokens to 65; the limit in a beam"),
        ({"temperature": 0.7}, "temperature cannot be 0.7 in a beam search.*send 0 or 1"),
        ({"runtime_top_k": 5}, "runtime_top_k cannot be 5 in a beam search"),
        ({"guided_decoding_guide_type": "json"}, "guided_decoding_guide_type cannot go with a beam search"),
        ({"return_prompt_scores": True}, "return_prompt_scores cannot score the prompt of a beam search"),
        ({"beam_search_diversity_rate": 0.5}, "diverse beam search is not supported"),
    ],
)
def test_tensors_are_refused_by_name(tiny_server, fields, message):
    with pytest.raises(InferenceServerException, match=message):
        get_response(tiny_server, **SEARCH | fields)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 33}, "best_of"),
        ({"n": 33}, "n"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"top_p": 0.9}, "top_p"),
        ({"length_penalty": 1e60}, "length_penalty"),
        ({"early_stopping": "sometimes"}, "early_stopping"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}, "tools"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
    ],
)
def test_fields_are_refused_by_name(tiny_server, fields, param):
    body = {"use_beam_search": True, "n": 2} | fields
    with pytest.raises(openai.BadRequestError) as refusal:
        openai_client(tiny_server).chat.completions.create(model="", messages=HELLO, extra_body=body)
    assert refusal.value.param == param


def test_admission_counts_the_beams_that_are_not_returned(tiny_server):
    """The server has room for 136 sequences."""
    prompts = np.array([[PROMPT]] * 5, object)
    rows = {name: np.full((5, 1), value, np.int32) for name, value in (("beam_width", 32), ("num_return_sequences", 1))}
    message = "beam_width and the batch rows make 160 samples; the limit is 136. .* raise max_queued_requests from"
    with pytest.raises(InferenceServerException, match=message):
        get_response(tiny_server, text_input=prompts, **rows)


def test_metrics_count_one_request_and_the_tokens_that_it_returns(tiny_server):
    names = ("requests_accepted_total", "requests_ended_total{length}", "prompt_tokens_total", "output_tokens_total")

    def counts():
        metrics = tiny_server.metrics()
        return np.array([metrics[f"steadylm_{name}"] for name in names])

    body = {"prompt": [5] * 9, "max_tokens": 10, "ignore_eos": True, "use_beam_search": True, "best_of": 5, "n": 2}
    heartbeat = tiny_server.metrics()["steadylm_heartbeat_seconds"]
    wait_until(
        lambda: tiny_server.metrics()["steadylm_heartbeat_seconds"] > heartbeat + 2
    )  # earlier tokens are counted
    before = counts()
    usage = call_gateway(tiny_server, "/v1/completions", body | {"cache_salt": uuid.uuid4().hex}).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (9, 20)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 0}
    wait_until(lambda: (counts() - before).tolist() == [1, 1, 9, 20])


def test_the_same_bits_under_load(tiny_server):
    searches = [SEARCH | WITH_LOGPROBS | {"beam_width": width, "max_tokens": 60} for width in (2, 5, 11)]
    alone = [as_lists(get_response(tiny_server, **each)) for each in searches]
    load = [{"text_input": "x " * count, "max_tokens": 200, "ignore_eos": True} for count in range(20, 50, 3)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda fields: as_lists(get_response(tiny_server, **fields)), searches + load))
    assert answers[:3] == alone


def test_a_stop_a_timeout_and_a_hang_up_end_the_search(server):
    stream = Stream(server, **ENDLESS, ticket=(ticket := uuid.uuid4().hex), acknowledge=True)
    next(stream)
    post(server, "llm/generate_stream", {"stop": True, "ticket": ticket})
    assert concatenate(stream, "finish_reason") == [b"cancelled"] * 8
    assert get_response(server, **ENDLESS, time_limit_s=0.3)["finish_reason"].tolist() == [b"timeout"] * 8
    body = {"prompt": PROMPT, "ignore_eos": True, "use_beam_search": True, "best_of": 8}
    with send_without_reading(server, "/v1/completions", body):
        wait_until(lambda: server.metrics()["nv_trt_llm_request_metrics{active}"])
    wait_until(lambda: is_idle(server))


@pytest.mark.long
def test_the_same_bits_after_an_engine_kill_and_with_the_prefix_cache_off(real_model, server):
    search = SEARCH | WITH_LOGPROBS | {"max_tokens": 100, "ignore_eos": True, "stream": True}
    with running_server(real_model, "--kv_cache_max_tokens=1024", "--kv_cache_enable_block_reuse=false") as own:
        stream = Stream(own, **search)
        first = next(stream)
        own.find_process("steadylm.engine.process").kill()
        assert tokens_and_logprobs([first, *stream]) == tokens_and_logprobs(Stream(server, **search))
        wait_until(lambda: own.metrics()["steadylm_engine_restarts_total"] == 1 and is_idle(own))
