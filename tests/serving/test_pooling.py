"""Two embedding models, a reranker and a chat model in one server, with the ensemble of examples/rag beside them."""

import base64
import contextlib
import functools
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc
import tritonclient.http as http
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoTokenizer
from tritonclient.utils import InferenceServerException

from steadylm.config.settings import DEFAULT_MODEL
from tests.docs.test_examples import examples, run
from tests.support.openai import call_gateway, openai_client, send_without_reading
from tests.support.server import running_server
from tests.support.triton import make_inputs
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "chat": DEFAULT_MODEL,
}
E5_MAX_SEQUENCES = 16
FLAGS = {"e5": ["--max_batch_size=4", "--max_queued_requests=12"], "chat": ["--kv_cache_max_tokens=1024"]}
QUERY = "How many people live in Berlin?"
TOO_LONG = "Berlin is well known for its many museums, and for its lakes. " * 50
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "  The cat sits OUTSIDE.\n",
    "",
    "Ünïcödé, 日本語 and 🙂 [SEP] too",
    "a",
    "New York City is famous for the Metropolitan Museum of Art. " * 9,
    TOO_LONG,
]
TRUNCATE = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("rag")
    for name, model in MODELS.items():
        command = [sys.executable, "-m", "steadylm", "init", repository, model, "--name", name, *FLAGS.get(name, ())]
        subprocess.run(command, check=True)
    shutil.copytree(ROOT / "examples" / "rag", repository, dirs_exist_ok=True)
    with running_server("--model-repository", repository) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    print(shared_server.log())  # shown if the test has failed
    wait_until(lambda: not any(metric(shared_server, name, "steadylm_requests_live") for name in MODELS))


@functools.cache
def reference(name):
    return (CrossEncoder if name == "reranker" else SentenceTransformer)(MODELS[name], device="cpu")


def metric(server, model, name, label=""):
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics", timeout=30) as response:
        series = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", response.read().decode(), re.MULTILINE)
    return sum(float(value) for labels, value in series if f'model="{model}"' in labels and label in labels)


def post(server, path, **body):
    response = call_gateway(server, path, body)
    assert response.status == 200, response.text
    return response.json()


def embed(server, texts, model="embedder", **fields):
    data = post(server, "/v1/embeddings", model=model, input=texts, **fields)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def score(server, queries, documents, model="reranker", **fields):
    data = post(server, "/v1/score", model=model, queries=queries, documents=documents, **fields)["data"]
    return np.array([item["score"] for item in data], np.float32)


def strings(rows):
    return np.array([[text.encode() for text in row] for row in rows], dtype=object)


def column(value, num_rows):
    return np.full((num_rows, 1), value, np.int32)


def infer(server, model, protocol=grpc, **inputs):
    with protocol.InferenceServerClient(server.grpc if protocol is grpc else server.http) as client:
        return client.infer(model, make_inputs(inputs, protocol))


@contextlib.contextmanager
def frozen_engine(server, model):
    """The model accepts requests meanwhile, and finishes none."""
    children = server.find_process(f"/{model}/1/model.py").children(recursive=True)
    (engine,) = (child for child in children if "steadylm.engine.process" in child.cmdline())
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


def wait_for_live(server, model, count):
    wait_until(lambda: metric(server, model, "steadylm_requests_live") == count)


@pytest.mark.parametrize("model", ["embedder", "e5"])
def test_embeddings_equal_sentence_transformers_with_the_same_bits_alone_and_in_a_batch(server, model):
    batched = embed(server, TEXTS, model, **TRUNCATE)
    np.testing.assert_allclose(batched, reference(model).encode(TEXTS), rtol=0, atol=1e-5)
    alone = np.concatenate([embed(server, text, model, **TRUNCATE) for text in TEXTS])
    assert alone.tobytes() == batched.tobytes()
    assert embed(server, TEXTS[::-1], model, **TRUNCATE)[::-1].tobytes() == batched.tobytes()


def test_scores_equal_sentence_transformers_with_the_same_bits_alone_and_in_a_batch(server):
    pairs = [*((QUERY, text) for text in TEXTS), (TOO_LONG, TOO_LONG + "!"), (TOO_LONG, "a")]
    queries, documents = map(list, zip(*pairs, strict=True))
    batched = score(server, queries, documents, **TRUNCATE)
    np.testing.assert_allclose(batched, reference("reranker").predict(pairs), rtol=0, atol=1e-5)
    alone = np.concatenate([score(server, *pair, **TRUNCATE) for pair in pairs])
    assert alone.tobytes() == batched.tobytes()
    assert score(server, QUERY, TEXTS, **TRUNCATE).tobytes() == batched[: len(TEXTS)].tobytes()


def test_openais_client_gets_embeddings_and_usage(server):
    texts = TEXTS[:2]
    response = openai_client(server).embeddings.create(model="embedder", input=texts)  # it asks for base64
    assert np.array([item.embedding for item in response.data], np.float32).tobytes() == embed(server, texts).tobytes()
    num_tokens = int(reference("embedder").preprocess(texts)["attention_mask"].sum())
    assert response.model == "embedder"
    assert response.usage.prompt_tokens == response.usage.total_tokens == num_tokens
    (item,) = post(server, "/v1/embeddings", model="embedder", input="a", encoding_format="base64")["data"]
    assert base64.b64decode(item["embedding"]) == embed(server, "a").astype("<f4").tobytes()


def test_dimensions_cut_an_embedding_before_it_is_normalized(server):
    expected = reference("embedder").encode([QUERY], truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, QUERY, dimensions=32), expected, rtol=0, atol=1e-5)
    raw = embed(server, QUERY, normalize=False)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), embed(server, QUERY), atol=1e-6)


def test_the_ids_from_tokenize_embed_as_their_text_does(server):
    tokenized = post(server, "/tokenize", model="embedder", prompt=QUERY)
    ids = reference("embedder").preprocess([QUERY])["input_ids"][0].tolist()
    assert tokenized == {"tokens": ids, "count": len(ids), "max_model_len": 256}
    assert post(server, "/detokenize", model="embedder", tokens=ids[1:4]) == {"prompt": "how many people"}
    assert embed(server, ids).tobytes() == embed(server, QUERY).tobytes()
    assert embed(server, [ids, [101, 102]]).tobytes() == embed(server, [QUERY, ""]).tobytes()


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(server, path):
    documents = [TEXTS[1], {"text": TEXTS[0], "title": "Berlin"}, TEXTS[4]]
    scores = score(server, QUERY, [TEXTS[1], TEXTS[0], TEXTS[4]]).tolist()
    response = post(server, path, model="reranker", query=QUERY, documents=documents)
    assert [result["relevance_score"] for result in response["results"]] == sorted(scores, reverse=True)
    assert response["results"][0] == {"index": 1, "relevance_score": scores[1], "document": documents[1]}
    assert {"index": 0, "relevance_score": scores[0], "document": {"text": TEXTS[1]}} in response["results"]
    assert response["usage"]["total_tokens"] > 0
    best = post(server, path, query=QUERY, documents=documents, top_n=1, return_documents=False)  # the only reranker
    assert best["results"] == [{"index": 1, "relevance_score": scores[1]}]


def test_score_takes_vllms_older_names_and_can_give_a_sigmoid(server):
    logits = score(server, QUERY, TEXTS[:2])
    response = post(server, "/score", model="reranker", text_1=QUERY, text_2=TEXTS[:2], use_activation=True)
    np.testing.assert_allclose([item["score"] for item in response["data"]], 1 / (1 + np.exp(-logits)), rtol=1e-5)


def test_an_embedding_model_scores_by_cosine(server):
    expected = embed(server, TEXTS[:2]) @ embed(server, QUERY)[0]
    np.testing.assert_allclose(score(server, QUERY, TEXTS[:2], "embedder"), expected, atol=1e-6)


EMBED, RERANK = {"model": "embedder"}, {"model": "reranker", "query": "a"}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", EMBED | {"input": ["a", TOO_LONG]}, 400, r"input\[1\] has 702 tokens; .* is 256.*cut$"),
        ("/v1/embeddings", EMBED | {"input": []}, 400, "input is an empty list"),
        ("/v1/embeddings", EMBED | {"input": [[1], []]}, 400, r"input\[1\] is empty"),
        ("/v1/embeddings", EMBED | {"input": ["a", 1]}, 400, r"input\[1\] must be a valid string"),
        ("/v1/embeddings", EMBED | {"input": [[99999]]}, 400, r"input\[0\] must be.*check_embedding_ctx_length"),
        ("/v1/embeddings", EMBED | {"input": ["a"] * 2049}, 400, "input has 2049 items; the limit is 2048"),
        ("/v1/embeddings", EMBED | {"input": "a" * (2**21 + 1)}, 413, "input brings this request to"),
        ("/v1/embeddings", EMBED | {"input": "a", "dimensions": 385}, 400, "dimensions must be at most 384"),
        ("/v1/embeddings", EMBED | {"input": "a", "encoding_format": "bytes"}, 400, "encoding_format must be"),
        ("/v1/embeddings", EMBED | {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype cannot be honoured"),
        ("/v1/embeddings", EMBED | {"input": "a", "prompt_name": "x"}, 400, "prompt_name 'x' is not a prompt"),
        ("/v1/embeddings", {"model": "e5", "input": ["a"] * 17}, 400, "input has 17 items; the limit is 16"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, 400, "it generates text"),
        ("/v1/embeddings", {"model": "nobody", "input": "a"}, 404, "is not served here"),
        ("/v1/completions", EMBED | {"prompt": "a"}, 400, "it embeds text"),
        ("/v1/rerank", RERANK | {"documents": ["a", TOO_LONG]}, 400, r"documents\[1\] has 704 tokens.* limit is 512"),
        ("/v1/rerank", RERANK | {"documents": []}, 400, "documents is an empty list"),
        ("/v1/rerank", RERANK | {"documents": [{"image": "a"}]}, 400, r"documents\[0\].text is required"),
        ("/v1/rerank", RERANK | {"documents": ["a"], "rank_fields": ["title"]}, 400, "rank_fields cannot be"),
        ("/v1/rerank", RERANK | EMBED | {"documents": ["a"], "use_activation": False}, 400, "is for rerankers"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", TOO_LONG]}, 400, r"text_2\[1\] has 704 tokens"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a"]}, 400, "text_1 has 2 items; it must have 1"),
        ("/v1/score", {"text_1": "a", "queries": "a", "items": "b"}, 400, "text_1 is another name for queries"),
        ("/v1/score", {"queries": "a"}, 400, "documents is required"),
        ("/tokenize", EMBED | {"messages": [{"role": "user", "content": "a"}]}, 400, "messages is for chats"),
        ("/detokenize", EMBED | {"tokens": [99999]}, 400, "tokens must be from 0 to 30521"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(server, path, body, status, message):
    response = call_gateway(server, path, body)
    assert response.status == status, response.text
    assert re.search(message, response.json()["error"]["message"])


@pytest.mark.parametrize("protocol", [http, grpc], ids=["http", "grpc"])
def test_tritons_own_ports_give_the_gateways_bits(server, protocol):
    texts = strings([text] for text in TEXTS)
    result = infer(server, "embedder", protocol, text_input=texts, truncate_prompt_tokens=column(-1, len(TEXTS)))
    assert np.array_equal(result.as_numpy("embedding"), embed(server, TEXTS, **TRUNCATE))
    assert result.as_numpy("num_input_tokens")[[2, -1]].tolist() == [[2], [256]]

    ids, lengths = np.array([[101, 1037, 102], [101, 102, 0]], np.int32), np.array([[3], [2]], np.int32)
    result = infer(server, "embedder", protocol, input_ids=ids, input_lengths=lengths, dimensions=column(8, 2))
    assert np.array_equal(result.as_numpy("embedding"), embed(server, ["a", ""], dimensions=8))

    result = infer(server, "reranker", protocol, query=strings([[QUERY], ["a"]]), documents=strings([TEXTS[:3]] * 2))
    assert np.array_equal(result.as_numpy("score"), [score(server, query, TEXTS[:3]) for query in (QUERY, "a")])


def test_refusals_are_counted_once_on_either_port(server):
    def num_refused():
        return metric(server, "e5", "steadylm_requests_refused_total", "context_length_exceeded")

    before = num_refused()
    with pytest.raises(InferenceServerException, match=r"INVALID_ARG: text_input\[1\] has 702 tokens.* is 512"):
        infer(server, "e5", text_input=strings([["a"], [TOO_LONG]]))
    error = call_gateway(server, "/v1/embeddings", {"model": "e5", "input": TOO_LONG}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    wait_until(lambda: num_refused() == before + 2)


def test_a_full_model_refuses_at_once_and_frees_the_requests_of_clients_that_leave(server):
    body = {"model": "e5", "input": ["a"] * (E5_MAX_SEQUENCES // 2)}
    with frozen_engine(server, "e5"), grpc.InferenceServerClient(server.grpc) as client:
        with send_without_reading(server, "/v1/embeddings", body):
            inputs = make_inputs({"text_input": strings([text] for text in body["input"])})
            call = client.async_infer("e5", inputs, lambda result, error: None)
            wait_for_live(server, "e5", 2)
            refusal = call_gateway(server, "/v1/embeddings", body)
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
            assert call_gateway(server, "/health").status == 200
            assert embed(server, "another model").shape == (1, 384)
        wait_for_live(server, "e5", 1)
        call.cancel()
        wait_for_live(server, "e5", 0)


def test_a_user_who_fills_a_model_is_refused_by_the_gateway_alone(server):
    body = {"model": "e5", "input": "a"}
    with frozen_engine(server, "e5"), contextlib.ExitStack() as stack:
        for _ in range(E5_MAX_SEQUENCES):
            stack.enter_context(send_without_reading(server, "/v1/embeddings", body))
        wait_for_live(server, "e5", E5_MAX_SEQUENCES)
        host = server.find_process("/e5/1/model.py")
        host.suspend()
        try:
            assert [call_gateway(server, "/v1/embeddings", body).status for _ in range(3)] == [429] * 3
        finally:
            host.resume()


def test_top_shows_every_model(server):
    command = [sys.executable, "-m", "steadylm", "top", "--once", "--url", f"http://{server.gateway}"]
    shown = subprocess.check_output(command, text=True)
    assert set(re.findall(r"^(\S+) +up ", shown, re.MULTILINE)) == set(MODELS)


def test_health_generate_runs_a_step_of_each_model(server):
    assert call_gateway(server, "/health_generate").status == 200


@pytest.mark.parametrize("fields", [{"priority": 1}, {"user": "another"}], ids=["priority", "user"])
def test_an_urgent_request_or_another_users_displaces_one_that_fills_the_queue(server, fields):
    body = {"model": "e5", "input": ["a"] * E5_MAX_SEQUENCES}
    with ThreadPoolExecutor() as threads:
        with frozen_engine(server, "e5"):
            waiting = threads.submit(call_gateway, server, "/v1/embeddings", body)
            wait_for_live(server, "e5", 1)
            urgent = threads.submit(embed, server, "a", "e5", **fields)
            assert waiting.result().status == 429
        assert urgent.result().shape == (1, 384)


def test_a_request_that_is_ended_early_gets_an_error_and_no_values(server):
    body = {"model": "e5", "input": "a"}
    with ThreadPoolExecutor() as threads, frozen_engine(server, "e5"):
        assert call_gateway(server, "/v1/embeddings", body | {"time_limit_s": 0.01}).status == 408
        for protocol, status in ((grpc, "StatusCode.CANCELLED"), (http, "400")):  # neither invites a retry
            with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED: the request ran out") as caught:
                infer(server, "e5", protocol, text_input="a", time_limit_s=np.full((1, 1), 0.01, np.float32))
            assert caught.value.status() == status
        wait_for_live(server, "e5", 0)

        stopped = threads.submit(infer, server, "e5", text_input="a", ticket="mine")
        wait_for_live(server, "e5", 1)
        infer(server, "e5", stop=True, ticket="mine")
        with pytest.raises(InferenceServerException, match="was cancelled before all of its inputs were done"):
            stopped.result()
        wait_for_live(server, "e5", 0)

        cancelled = threads.submit(call_gateway, server, "/v1/embeddings", body)
        wait_for_live(server, "e5", 1)
        (request,) = json.loads(infer(server, "e5", inspect="status").as_numpy("description").item())["requests"]
        infer(server, "e5", cancel=request["id"])
        assert cancelled.result().status == 410


def test_the_rag_ensemble_answers_from_the_best_passage(server):
    result = infer(server, "rag", question=strings([["What is the name of the library's cat?"]]))
    assert b"named Biscuit" in result.as_numpy("sources")[0, 0]
    assert b"Biscuit" in result.as_numpy("answer").item()
    with pytest.raises(InferenceServerException, match="the limit is 256"):
        infer(server, "rag", question=strings([[TOO_LONG]]))


@pytest.mark.parametrize("page", ["docs/embeddings.md", "docs/rag.md"])
def test_the_examples_in_the_docs_run(server, page):
    """`perf/clients/langchain` runs the one that needs LangChain."""
    for example in examples(page):
        if "langchain" not in example[-1]:
            assert run(example, server)


def test_a_lone_decoder_embeds_behind_an_api_key_and_as_the_triton_model_pooling(tiny_model):
    texts = ["Once upon a time", "Once upon a time there was a cat. " * 4]
    model, tokenizer = AutoModel.from_pretrained(tiny_model).float(), AutoTokenizer.from_pretrained(tiny_model)
    with torch.no_grad():
        expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1].numpy() for text in texts]
    with running_server(tiny_model, "--convert=embed", "--api-key=secret", "--kv_cache_max_tokens=1024") as server:
        status = call_gateway(server, "/status", None, Authorization="Bearer secret").json()
        assert status["fingerprint_parts"]["max_seq_len"] == "1024"  # the KV cache's limit, and not the model's 2,048
        assert call_gateway(server, "/v1/embeddings", {"input": "a"}).status == 401
        response = openai_client(server, api_key="secret").embeddings.create(model="any", input=texts)
        np.testing.assert_allclose([item.embedding for item in response.data], expected, atol=1e-4)
        result = infer(server, "pooling", text_input=strings([text] for text in texts))
        assert result.as_numpy("embedding").tolist() == [item.embedding for item in response.data]


def test_every_response_has_its_models_fingerprint(server):
    pair = {"query": QUERY, "documents": TEXTS[:2]}
    embedder = post(server, "/v1/embeddings", model="embedder", input=QUERY)["system_fingerprint"]
    assert post(server, "/v1/rerank", model="embedder", **pair)["system_fingerprint"] == embedder
    tensor = infer(server, "embedder", text_input=strings([["a"], ["b"]])).as_numpy("system_fingerprint")
    assert tensor.tolist() == [[embedder.encode()]] * 2
    reranker = post(server, "/v1/rerank", model="reranker", **pair)["system_fingerprint"]
    scored = post(server, "/v1/score", model="reranker", queries=QUERY, documents=TEXTS[:2])
    assert scored["system_fingerprint"] == reranker != embedder
