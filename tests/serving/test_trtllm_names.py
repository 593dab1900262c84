"""Clients of TensorRT-LLM's model names, on a repository from the first release that has been given those names."""

import json
import queue
import shutil
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from transformers import AutoTokenizer
from tritonclient.utils import InferenceServerException

from steadylm.serving.model_config import SIGNATURES
from tests.support.repositories import copy_released_repository, read_files
from tests.support.server import running_server
from tests.support.triton import Stream, concatenate, generate, get_response, infer, make_inputs, post, text_of
from tests.support.waiting import is_idle, wait_until

NAMES = ("preprocessing", "tensorrt_llm", "postprocessing", "tensorrt_llm_bls")
PROMPT = "The quick brown fox"
PREPROCESSED = {
    "input_ids": "INPUT_ID",
    "input_lengths": "REQUEST_INPUT_LEN",
    "request_output_len": "REQUEST_OUTPUT_LEN",
    "decoder_input_ids": "DECODER_INPUT_ID",
    "prompt_table_extra_ids": "OUT_PROMPT_TABLE_EXTRA_IDS",
    "bad_words_list": "BAD_WORDS_IDS",
    "stop_words_list": "STOP_WORDS_IDS",
    "embedding_bias": "EMBEDDING_BIAS",
    "end_id": "OUT_END_ID",
    "pad_id": "OUT_PAD_ID",
}
ENDLESS = {"input_ids": [5], "num_return_sequences": 128, "end_id": -1}


@pytest.fixture(scope="module")
def repository(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trtllm")
    subprocess.run([sys.executable, "-m", "steadylm", "init", folder / "new", tiny_model, "--trtllm-names"], check=True)
    repository = copy_released_repository(folder)
    for name in NAMES:
        shutil.copytree(folder / "new" / name, repository / name)
    theirs = shutil.copytree(repository / "ensemble", repository / "theirs") / "config.pbtxt"
    theirs.write_text(theirs.read_text().replace('name: "ensemble"', 'name: "theirs"'))
    return repository


@pytest.fixture(scope="module")
def module_server(repository, tiny_model):
    before = read_files(repository)
    flags = ["--kv_cache_max_tokens=4096", "--max_batch_size=2", "--max_prompt_bytes=20000"]
    with running_server(tiny_model, "--model-repository", repository, *flags) as server:
        yield server
        log = server.log_file.open()
    with log:
        assert "Exit timeout expired" not in log.read(), "Triton has leaked a request"
    assert read_files(repository) == before


@pytest.fixture
def server(module_server):
    yield module_server
    wait_until(lambda: is_idle(module_server))


def call(server, model, protocol=http, **arrays):
    with protocol.InferenceServerClient(server.http if protocol is http else server.grpc) as client:
        return client.infer(model, make_inputs(arrays, protocol))


def rows(*values, dtype=object):
    return np.array([value if isinstance(value, list) else [value] for value in values], dtype)


def preprocess(server, *prompts, max_tokens=12, protocol=http, **arrays):
    """Runs the `preprocessing` model, and returns the inputs for `tensorrt_llm`."""
    lengths = rows(*[max_tokens] * len(prompts), dtype=np.int32)
    result = call(server, "preprocessing", protocol, QUERY=rows(*prompts), REQUEST_OUTPUT_LEN=lengths, **arrays)
    return {name: result.as_numpy(output) for name, output in PREPROCESSED.items()}


def postprocess(server, response, protocol=http):
    arrays = {"TOKENS_BATCH": response["output_ids"], "SEQUENCE_LENGTH": response["sequence_length"]}
    return [text.decode() for text in call(server, "postprocessing", protocol, **arrays).as_numpy("OUTPUT")]


def metadata(server, model):
    with urllib.request.urlopen(f"http://{server.http}/v2/models/{model}") as response:
        return json.load(response)


def test_the_released_repository_is_served_in_full_with_the_operators_own_models(server):
    for name, spec in SIGNATURES.items():
        served = metadata(server, name)
        assert {tensor["name"] for tensor in served["inputs"]} >= {tensor.name for tensor in spec.inputs}
        assert {tensor["name"] for tensor in served["outputs"]} >= {tensor.name for tensor in spec.outputs}
    request = {"text_input": PROMPT, "max_tokens": 8}
    text = text_of(get_response(server, "theirs", **request))
    assert generate(server, **request, cache_salt="a later input")["text_output"] == text
    assert infer(server, **request, cache_salt="a later input").as_numpy("text_output")[0].decode() == text
    assert get_response(server, "llm", input_ids=[5], max_tokens=3, end_id=-1)["output_ids"].shape == (1, 1, 3)


def test_the_four_names_cost_one_process(server):
    commands = [" ".join(process.cmdline()) for process in server.processes()]
    assert [name for name in NAMES if any(f"/{name}/1/model.py" in command for command in commands)] == [NAMES[0]]


@pytest.mark.parametrize("protocol", [http, grpc])
@pytest.mark.parametrize("echo", [False, True])
def test_the_chain_by_hand_gives_the_ensembles_answer(server, protocol, echo):
    none = rows("")
    inputs = preprocess(server, PROMPT, protocol=protocol, BAD_WORDS_DICT=none, STOP_WORDS_DICT=none)
    options = {"return_log_probs": True, "exclude_input_in_output": not echo}
    response = get_response(server, "tensorrt_llm", **inputs, **options)
    expected = get_response(server, text_input=PROMPT, max_tokens=12, **options)
    assert postprocess(server, response, protocol) == [text_of(expected)]
    assert response["output_log_probs"].tolist() == expected["output_log_probs"].tolist()


def test_the_beams_of_a_batch_row_come_in_one_response(server):
    widths = rows(3, 3, dtype=np.int32)
    inputs = preprocess(server, PROMPT, "Hi") | {"beam_width": widths, "return_log_probs": rows(1, 1, dtype=bool)}
    responses = list(Stream(server, "tensorrt_llm", **inputs))
    for row, (prompt, response) in enumerate(zip((PROMPT, "Hi"), responses, strict=True)):
        assert response["output_ids"].shape == response["output_log_probs"].shape == (1, 3, 12)
        assert response["sequence_length"].shape == response["cum_log_probs"].shape == (1, 3)
        assert response["batch_index"].tolist() == [[row] * 3]
        texts = get_response(server, "tensorrt_llm_bls", text_input=prompt, max_tokens=12, beam_width=3)["text_output"]
        assert postprocess(server, response) == [text.decode() for text in texts]


def test_preprocessing_gives_tensorrt_llms_layout(server, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    long, short = (tokenizer.encode(text) for text in (PROMPT, "The"))
    lazy, dog = (tokenizer.encode(text, add_special_tokens=False) for text in ("lazy", "dog"))
    inputs = preprocess(server, PROMPT, "The", STOP_WORDS_DICT=rows(["lazy", "dog"], ["", ""]))
    assert inputs["input_ids"].tolist() == [long, short + [tokenizer.eos_token_id] * (len(long) - len(short))]
    assert inputs["input_lengths"].tolist() == [[len(long)], [len(short)]]
    width = len(lazy + dog)
    ends = [len(lazy), width] + [-1] * (width - 2)
    assert inputs["stop_words_list"].tolist() == [[lazy + dog, ends], [[0] * width, [-1] * width]]
    assert (inputs["bad_words_list"].shape, inputs["embedding_bias"].shape) == ((2, 2, 0), (2, 0))
    assert inputs["end_id"].tolist() == [[tokenizer.eos_token_id]] * 2


def test_each_sample_of_each_row_has_a_response_of_its_own(server):
    options = {"num_return_sequences": rows(2, 2, dtype=np.int32), "seed": rows(1, 1, dtype=np.uint64)}
    options["temperature"] = rows(1, 1, dtype=np.float32)
    request = {"text_input": rows(PROMPT, "The"), "max_tokens": rows(12, 12, dtype=np.int32), **options}
    together = get_response(server, **request, return_output_ids=rows(True, True, dtype=bool))
    texts = [text.decode() for text in together["text_output"]]
    assert postprocess(server, together) == texts

    of_bls = list(Stream(server, "tensorrt_llm_bls", **request))
    of_llm = list(Stream(server, "tensorrt_llm", **preprocess(server, PROMPT, "The"), **options))
    assert [text_of(response) for response in of_bls] == texts
    assert [postprocess(server, response) for response in of_llm] == [[text] for text in texts]
    for responses in (of_bls, of_llm):
        assert (concatenate(responses, "batch_index"), concatenate(responses, "sequence_index")) == (
            [0, 0, 1, 1],
            [0, 1, 0, 1],
        )


def test_words_go_through_the_chain_and_a_stream_keeps_its_spaces(server):
    bias = {"EMBEDDING_BIAS_WORDS": rows("the"), "EMBEDDING_BIAS_WEIGHTS": rows(100, dtype=np.float32)}

    def texts(**words):
        stream = Stream(server, "tensorrt_llm", **preprocess(server, PROMPT, max_tokens=3, **words), streaming=True)
        return [text for response in stream for text in postprocess(server, response)]

    first, *others = texts(**bias)
    assert (first, "".join(others)) == (" the", " the the")
    assert texts(**bias, STOP_WORDS_DICT=rows("the")) == [" the"]
    assert texts(**bias, BAD_WORDS_DICT=rows("the"))[0] != " the"


def test_a_long_prompt_is_preprocessed_and_comes_back_whole(server):
    text = " ".join([PROMPT, "你好"] * 300)
    inputs = preprocess(server, text)
    response = {"output_ids": inputs["input_ids"][None], "sequence_length": inputs["input_lengths"]}
    assert postprocess(server, response) == [text]


def test_a_stop_with_its_request_id_ends_a_request(server):
    """The stop is sent as by TensorRT-LLM's example client: on the same stream, with dummy inputs and a parameter."""
    results = queue.Queue()
    stop = make_inputs({"input_ids": [-7], "input_lengths": 0, "request_output_len": 0, "stop": True})
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("tensorrt_llm", make_inputs(ENDLESS), request_id="7")
        wait_until(lambda: not is_idle(server))
        for request_id in ("unknown", "7"):
            client.async_stream_infer("tensorrt_llm", stop, request_id=request_id, parameters={"Streaming": False})
        client.stop_stream()
    reasons = [results.get().as_numpy("finish_reason").item() for _ in range(results.qsize())]
    assert (len(reasons), reasons[-1]) == (128, b"cancelled")


def test_a_stop_reaches_a_request_that_was_given_its_id_over_http(server):
    with ThreadPoolExecutor() as pool:
        posted = pool.submit(post, server, "tensorrt_llm_bls/generate_stream", ENDLESS | {"id": "8"})
        wait_until(lambda: not is_idle(server))
        assert post(server, "tensorrt_llm/generate_stream", {"id": "8", "stop": True}) == (200, "")
        assert '"finish_reason":"cancelled"' in posted.result()[1]


def test_a_stop_is_answered_with_the_final_flag_alone(server):
    options = {"request_id": "unknown", "enable_empty_final_response": True}
    assert list(Stream(server, "tensorrt_llm", options, stop=True)) == [{}]


@pytest.mark.parametrize("model", ["tensorrt_llm", "tensorrt_llm_bls"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_cancel_stops_the_work(server, model, streaming):
    stream = Stream(server, model, **ENDLESS, streaming=streaming)
    wait_until(lambda: not is_idle(server))
    stream.cancel()
    wait_until(lambda: is_idle(server), timeout_s=15)  # left alone, it has 260,000 tokens to go


def test_a_failure_in_mid_stream_comes_with_its_cause(server, tiny_model):
    size = json.loads((tiny_model / "config.json").read_text())["vocab_size"]
    pairs = [token for follower in range(size) for token in (7, follower)]
    nothing_after_7 = np.array([[pairs, [*range(2, 2 * size + 1, 2), *[-1] * size]]], np.int32)
    first_7 = {"logit_bias_ids": [7], "logit_bias_values": [100]}
    stream = Stream(server, "tensorrt_llm", input_ids=[5], streaming=True, bad_words_list=nothing_after_7, **first_7)
    assert next(stream)["output_ids"].tolist() == [[[7]]]
    with pytest.raises(InferenceServerException, match="no token could be chosen"):
        next(stream)


def test_bls_answers_as_the_ensemble_does(server):
    request = {"text_input": PROMPT, "max_tokens": 12, "temperature": 0.9, "random_seed": 3, "beam_width": 1}
    expected = generate(server, **request)["text_output"]
    assert text_of(get_response(server, "tensorrt_llm_bls", **request)) == expected
    responses = list(Stream(server, "tensorrt_llm_bls", **request, stream=True))
    assert (text_of(*responses), concatenate(responses, "finish_reason")[-1]) == (expected, b"length")

    request |= {"num_draft_tokens": 0, "use_draft_logits": False}
    assert json.loads(post(server, "tensorrt_llm_bls/generate", request)[1])["text_output"] == expected
    events = post(server, "tensorrt_llm_bls/generate_stream", request | {"stream": True})[1].split("\n\n")
    assert "".join(json.loads(event.removeprefix("data: "))["text_output"] for event in events if event) == expected


@pytest.mark.parametrize(
    ("model", "body", "cause"),
    [
        ("tensorrt_llm_bls", {"text_input": "a", "num_draft_tokens": 4}, "num_draft_tokens cannot be honoured"),
        ("tensorrt_llm_bls", {"text_input": "a", "image_url_input": "a.png"}, "image_url_input cannot be honoured"),
        ("tensorrt_llm_bls", {"text_input": "a", "max_token": 4}, "did you mean max_tokens"),
        ("tensorrt_llm", {"input_ids": [5], "lookahead_window_size": 7}, "lookahead decoding is not supported"),
        ("tensorrt_llm", {"input_ids": [5], "request_output_len": 0}, "request_output_len must be at least 1"),
        ("tensorrt_llm", {"stop": True}, "stop needs the ticket or the request id"),
        ("preprocessing", {"REQUEST_OUTPUT_LEN": 1}, "QUERY is missing"),
        ("preprocessing", {"QUERY": "", "REQUEST_OUTPUT_LEN": 1}, "QUERY is empty"),
        ("preprocessing", {"QUERY": "a" * 20001, "REQUEST_OUTPUT_LEN": 1}, "QUERY brings this request to"),
        ("preprocessing", {"QUERY": "a", "REQUEST_OUTPUT_LEN": 1, "END_ID": 10**6}, "END_ID must be from -1 to"),
        ("preprocessing", {"QUERY": "a", "REQUEST_OUTPUT_LEN": 1, "DECODER_QUERY": "b"}, "DECODER_QUERY cannot be"),
        ("preprocessing", {"QUERY": "a", "REQUEST_OUTPUT_LEN": 1, "ENDID": 2}, "did you mean END_ID"),
        ("postprocessing", {"TOKENS_BATCH": [5], "SEQUENCE_LENGTH": 2}, "SEQUENCE_LENGTH must be from 0 to 1"),
        ("postprocessing", {"TOKENS_BATCH": [-1], "SEQUENCE_LENGTH": 1}, "TOKENS_BATCH must be from 0 to"),
    ],
)
def test_a_refusal_names_the_input(server, model, body, cause):
    status, text = post(server, f"{model}/generate", body)
    assert (status, cause in text) == (400, True), text
