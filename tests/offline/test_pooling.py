"""Embeddings and scores through the client, `LLM` and `steadylm batch`, against the gateway of a server of three."""

import asyncio
from array import array

import pytest
import requests

import steadylm
from steadylm_client import AsyncClient, Client, ClientError, Status
from tests.support.offline import SMALL_CACHE, read_outputs, run_batch, write_requests, write_tiny_bert
from tests.support.server import running_server

QUERY = "The lazy dog"
TEXTS = [f"The fox {index} " + "jumps " * (index % 7) for index in range(70)]
TOO_LONG = "fox " * 200


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("embedder"), is_reranker=False)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("reranker"), is_reranker=True)


@pytest.fixture(scope="module")
def named_server(tiny_model, embedder, reranker, tmp_path_factory):
    (config := tmp_path_factory.mktemp("config") / "embedder.yaml").write_text("pooling_type: mean")
    flags = [f"--named-model={each}" for each in (f"chat={tiny_model}", f"embedder={embedder}", f"reranker={reranker}")]
    with running_server(*flags, f"--named-config=embedder={config}", SMALL_CACHE) as server:
        yield server


@pytest.fixture(scope="module")
def embeddings(named_server):
    answer = requests.post(f"{named_server.openai_url}/embeddings", json={"model": "embedder", "input": TEXTS})
    return [array("f", each["embedding"]) for each in answer.json()["data"]]


@pytest.fixture(scope="module")
def scores(named_server):
    body = {"model": "reranker", "text_1": QUERY, "text_2": TEXTS, "use_activation": False}
    answer = requests.post(f"{named_server.openai_url}/score", json=body)
    return list(array("f", [each["score"] for each in answer.json()["data"]]))


@pytest.fixture(params=["grpc", "http"])
def url(request, named_server):
    return f"{request.param}://{getattr(named_server, request.param)}"


def test_the_client_embeds_and_scores(url, embeddings, scores):
    with Client(url) as client:
        assert [each.values for each in client.embed(TEXTS, model="embedder")] == embeddings
        scored = client.score(QUERY, TEXTS, model="reranker", use_activation=False)
        assert [(each.index, each.value) for each in scored] == list(enumerate(scores))
        short, long = client.embed([[1, 300], [1, 301, 302]], model="embedder", dimensions=4)
        assert (len(short.values), short.input_tokens, long.input_tokens) == (4, 2, 3)
        assert client.embed([[1, 300]], model="embedder", dimensions=4) == [short]
        assert client.embed(TOO_LONG, model="embedder", truncate_prompt_tokens=-1)[0].input_tokens == 64


def test_the_async_client_does_the_same(url, embeddings, scores):
    async def main():
        async with AsyncClient(url) as client:
            (embedding,) = await client.embed(TEXTS[0], model="embedder")
            (score,) = await client.score(QUERY, TEXTS[0], model="reranker", use_activation=False)
            return embedding.values, score.value

    assert asyncio.run(main()) == (embeddings[0], scores[0])


def test_the_client_generates_with_a_named_model_and_cancels(url):
    with Client(url) as client:
        whole = client.generate(QUERY, model="chat", max_tokens=8)
        assert "".join(each.text for each in client.stream(QUERY, model="chat", max_tokens=8)) == whole.text
        with client.stream(QUERY, model="chat", ignore_eos=True, detect_loops=False, num_return_sequences=64) as stream:
            next(stream)
            stream.cancel()
            assert "cancelled" in {each.finish_reason for each in stream}


def test_the_client_names_what_is_wrong(url):
    with Client(url) as client:
        for call, problem in (
            (lambda: client.embed("a", model="../x"), "model must be"),
            (lambda: client.embed("a", model="absent"), "absent"),
            (lambda: client.embed([], model="embedder"), "at least one"),
            (lambda: client.embed(["a", [1]], model="embedder"), "all texts or all lists"),
            (lambda: client.embed(TOO_LONG, model="embedder"), "INVALID_ARG: text_input.* the limit is 64"),
            (lambda: list(client.stream("a", model="chat", max_tokens=0)), "INVALID_ARG: max_tokens"),
        ):
            with pytest.raises(ClientError, match=problem):
                call()
        with pytest.raises(TypeError, match="ScoreOptions"):
            client.score("a", "b", dimensions=4)


def test_llm_embeds_in_order_and_finds_the_text_at_fault(embedder, embeddings):
    with steadylm.LLM(embedder, pooling_type="mean") as llm:
        assert [each.values for each in llm.embed(TEXTS)] == embeddings
        results = llm.embed([*TEXTS[:40], TOO_LONG, *TEXTS[40:]], return_exceptions=True)
        assert results.pop(40).message.startswith("texts[40]: ")
        assert [each.values for each in results] == embeddings
        with pytest.raises(ClientError, match="task is `embed`"):
            llm.score(QUERY, TEXTS)
        for result in llm.embed(TEXTS, time_limit_s=1e-6, return_exceptions=True):  # a fast one may still finish
            assert getattr(result, "status", Status.DEADLINE_EXCEEDED) is Status.DEADLINE_EXCEEDED


@pytest.mark.long
def test_llm_scores_and_reranks(reranker, scores):
    with steadylm.LLM(reranker) as llm:
        assert [(each.index, each.value) for each in llm.score(QUERY, TEXTS, use_activation=False)] == [
            *enumerate(scores)
        ]
        best = [each.index for each in llm.rerank(QUERY, TEXTS, top_n=3, use_activation=False)]
    assert best == sorted(range(len(TEXTS)), key=lambda index: -scores[index])[:3]


@pytest.mark.long
def test_a_batch_embeds_scores_and_reranks(embedder, reranker, embeddings, scores, tmp_path):
    def bodies(model, lines, *flags):
        paths = write_requests(tmp_path / "in.jsonl", lines), tmp_path / f"{model.name}.jsonl"
        finished = run_batch(model, *paths, *flags)
        assert finished.returncode == 0, finished.stderr
        return [each["response"]["body"] for each in read_outputs(paths[1])]

    embedded = bodies(embedder, [("/v1/embeddings", {"input": text}) for text in TEXTS], "--pooling_type=mean")
    assert [array("f", each["data"][0]["embedding"]) for each in embedded] == embeddings
    scored, reranked = bodies(
        reranker,
        [
            ("/score", {"text_1": QUERY, "text_2": TEXTS, "use_activation": False}),
            ("/v1/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1}),
        ],
    )
    assert list(array("f", [each["score"] for each in scored["data"]])) == scores
    assert scores[reranked["results"][0]["index"]] == max(scores)
