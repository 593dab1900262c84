"""The tensor contract, on the tiny model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from transformers import AutoTokenizer

from tests.support.triton import (
    WITH_LOGPROBS,
    Stream,
    concatenate,
    get_response,
    infer,
    make_inputs,
    text_of,
    tokens_and_logprobs,
)

PROMPT = {"input_ids": [1, 300, 310, 320], "ignore_eos": True}
TENSORRT_LLM_INPUTS = {
    "ensemble": {
        "STRING [1]": "text_input",
        "STRING [-1]": "stop_words bad_words embedding_bias_words",
        "INT32 [1]": "max_tokens end_id pad_id top_k min_tokens min_length beam_width num_return_sequences",
        "FP32 [1]": "top_p temperature repetition_penalty presence_penalty frequency_penalty length_penalty",
        "FP32 [-1]": "embedding_bias_weights",
        "UINT64 [1]": "seed random_seed",
        "BOOL [1]": "stream exclude_input_in_output return_log_probs return_num_input_tokens return_num_output_tokens",
    },
    "llm": {
        "INT32 [-1]": "input_ids",
        "INT32 [1]": "input_lengths request_output_len runtime_top_k",
        "INT32 [2, -1]": "stop_words_list bad_words_list",
        "FP32 [1]": "runtime_top_p len_penalty",
        "FP32 [-1]": "embedding_bias",
        "BOOL [1]": "streaming stop",
    },
}


@pytest.mark.parametrize("model", TENSORRT_LLM_INPUTS)
def test_inputs_have_tensorrt_llms_names_types_and_shapes(tiny_server, model):
    with grpc.InferenceServerClient(tiny_server.grpc) as client:
        config = client.get_model_config(model, as_json=True)["config"]
    declared = {spec["name"]: f"{spec['data_type'][5:]} {list(map(int, spec['dims']))}" for spec in config["input"]}
    expected = {name: kind for kind, names in TENSORRT_LLM_INPUTS[model].items() for name in names.split()}
    assert config["max_batch_size"] > 0
    assert expected.items() <= declared.items()


def test_llm_takes_token_ids_in_tensorrt_llms_spelling(tiny_server):
    through_ensemble = get_response(tiny_server, max_tokens=9, top_k=20, top_p=0.9, seed=4, **PROMPT, **WITH_LOGPROBS)
    old = {"request_output_len": 9, "runtime_top_k": 20, "runtime_top_p": 0.9, "random_seed": 4, "end_id": -1}
    padded = {"input_ids": [*PROMPT["input_ids"], -1], "input_lengths": 4, "return_log_probs": True}
    direct = get_response(tiny_server, "llm", beam_width=1, len_penalty=1.0, **old, **padded)
    assert {name: array.shape for name, array in direct.items()} == {
        "output_ids": (1, 1, 9),
        "sequence_length": (1, 1),
        "output_log_probs": (1, 1, 9),
        "cum_log_probs": (1, 1),
        "finish_reason": (1,),
    }
    assert direct["cum_log_probs"].item() == pytest.approx(direct["output_log_probs"].sum())
    streamed = list(Stream(tiny_server, "llm", streaming=True, **old, **padded))
    assert len(streamed) == 9
    assert tokens_and_logprobs([direct]) == tokens_and_logprobs(streamed) == tokens_and_logprobs([through_ensemble])


def test_token_level_stops_bans_and_biases(tiny_server):
    def tokens(**fields):
        return concatenate([get_response(tiny_server, "llm", max_tokens=8, **PROMPT, **fields)], "output_ids")

    usual = tokens()
    assert tokens(stop_words_list=[[9, *usual[2:4]], [1, 3, -1]]) == usual[:4]
    assert tokens(stop_token_ids=[usual[3]]) == usual[: usual.index(usual[3])]
    assert tokens(stop_token_ids=[usual[0]]) == []
    banned = tokens(bad_words_list=[usual[2:4], [2, -1]])
    assert (banned[:3] == usual[:3], banned[3] != usual[3]) == (True, True)
    assert tokens(logit_bias_ids=[77, 78, 77], logit_bias_values=[60, 100, 60]) == [77] * 8


def test_requests_are_greedy_unless_asked_and_unseeded_ones_differ(tiny_server):
    def tokens(**fields):
        return tuple(concatenate([get_response(tiny_server, "llm", max_tokens=20, **PROMPT, **fields)], "output_ids"))

    assert (
        tokens()
        == tokens(seed=1)
        == tokens(top_k=-1)
        == tokens(top_k=1, temperature=2)
        == tokens(top_p=1, temperature=0)
    )
    assert tokens(temperature=1, seed=1) == tokens(top_p=1, seed=1) != tokens(temperature=1, seed=2)
    assert len({tokens(), tokens(temperature=1), tokens(temperature=1)}) == 3


def test_rows_and_samples_come_in_one_response_or_as_tagged_streams(tiny_server):
    prompts = ["The quick brown fox jumps over the lazy dog", "你好"]
    shared = {"num_return_sequences": 3, "temperature": 1.0, "seed": 9, "ignore_eos": True, "return_output_ids": True}
    types = {int: np.int32, float: np.float32, bool: bool}
    batch = {
        name: np.full((2, 1), value, np.uint64 if name == "seed" else types[type(value)])
        for name, value in shared.items()
    }
    batch |= {"text_input": np.array(prompts, object)[:, None], "max_tokens": np.array([[12], [5]], np.int32)}

    whole = get_response(tiny_server, **batch)
    assert whole["sequence_length"].tolist() == [[12] * 3, [5] * 3]
    assert (whole["output_ids"][1, :, 5:] == -1).all()
    assert len(set(whole["text_output"])) == 6
    alone = get_response(tiny_server, text_input=prompts[1], max_tokens=5, **shared)
    assert whole["text_output"][3:].tolist() == alone["text_output"].tolist()
    assert infer(tiny_server, **batch).as_numpy("text_output").tolist() == whole["text_output"].tolist()

    texts = [b""] * 6
    for response in Stream(tiny_server, stream=np.full((2, 1), True), **batch):
        texts[3 * response["batch_index"].item() + response["sequence_index"].item()] += response["text_output"].item()
    assert texts == whole["text_output"].tolist()


def test_the_prompt_is_echoed_only_on_request_and_never_in_a_stream(tiny_server, tiny_model):
    fields = {"text_input": "naïve café", "max_tokens": 6, "ignore_eos": True, "return_output_ids": True}
    plain, echoed = (
        get_response(tiny_server, **fields),
        get_response(tiny_server, exclude_input_in_output=False, **fields),
    )
    assert text_of(echoed) == "naïve café" + text_of(plain)
    prompt_ids = AutoTokenizer.from_pretrained(tiny_model).encode("naïve café")
    assert concatenate([echoed], "output_ids") == prompt_ids + concatenate([plain], "output_ids")
    assert text_of(*Stream(tiny_server, stream=True, exclude_input_in_output=False, **fields)) == text_of(plain)


def test_only_requested_outputs_come_and_the_final_flag_rides_on_data(tiny_server):
    options = {"outputs": [grpc.InferRequestedOutput("text_output")]}
    for _ in range(20):
        responses = list(Stream(tiny_server, options=options, stream=True, max_tokens=3, **PROMPT, **WITH_LOGPROBS))
        assert [set(response) for response in responses] == [{"text_output"}] * 3


def test_the_bits_are_the_same_after_queueing_and_preemption(tiny_server):
    requests = [
        {"input_ids": [5 + index] * 30, "max_tokens": 300, "ignore_eos": True, "temperature": index % 2, "seed": index}
        for index in range(12)
    ]
    alone = [tokens_and_logprobs([get_response(tiny_server, **fields, **WITH_LOGPROBS)]) for fields in requests]
    before = tiny_server.metrics()["steadylm_preemptions_total"]
    crowd = [Stream(tiny_server, **fields, **WITH_LOGPROBS) for fields in requests]
    assert list(map(tokens_and_logprobs, crowd)) == alone
    assert tiny_server.metrics()["steadylm_preemptions_total"] > before


def test_unary_requests_outnumbering_tritons_threads_run_together(server):
    def call(index):
        return infer(server, grpc, input_ids=[index + 100], max_tokens=40, ignore_eos=True)

    with ThreadPoolExecutor(48) as pool:
        calls, most = [pool.submit(call, index) for index in range(48)], 0
        while not all(each.done() for each in calls):
            most = max(most, server.metrics()["steadylm_requests_live"])
    assert [each.result().as_numpy("finish_reason").item() for each in calls] == [b"length"] * 48
    assert most == 48


@pytest.mark.long
def test_a_rush_of_unary_requests_does_not_corrupt_its_stub(tiny_server):
    """Freeing a finished request's tensors without the GIL crashes the stub within a few hundred requests."""

    def calls(_):
        with grpc.InferenceServerClient(tiny_server.grpc) as client:
            inputs = make_inputs({"max_tokens": 2, **PROMPT, **WITH_LOGPROBS})
            return {client.infer("unary", inputs).as_numpy("output_ids").tobytes() for _ in range(100)}

    with ThreadPoolExecutor(16) as pool:
        assert len(set().union(*pool.map(calls, range(16)))) == 1
