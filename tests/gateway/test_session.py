"""The gateway's session with `llm`, and the route through the ensemble that it falls back to."""

import asyncio
import contextlib
import json
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from steadylm.gateway.ensemble_client import EnsembleClient
from steadylm.gateway.generation import MAX_UNREAD_RESPONSES, GenerateRequest, Generation
from steadylm.gateway.session import DELTAS_PER_TURN
from steadylm.gateway.triton_client import ANONYMOUS, TritonClient
from steadylm.gateway.upstream import TritonUpstream
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.session import (
    MAX_UNACKNOWLEDGED,
    SequenceDelta,
    SessionInputs,
    SessionOutputs,
    Submission,
    decode,
    encode,
)
from steadylm.serving.repository import write_repository
from tests.support.openai import HELLO, call_gateway, send_without_reading
from tests.support.server import running_tritonserver
from tests.support.triton import post
from tests.support.waiting import is_idle, wait_until

ENDLESS = {"input_ids": [100, 200], "ignore_eos": True, "stream": True}


def num_calls(server, model):
    with urllib.request.urlopen(f"http://{server.http}/v2/models/{model}/stats") as response:
        (stats,) = json.load(response)["model_stats"]
    return stats["inference_stats"]["success"]["count"]


@contextlib.asynccontextmanager
async def connected(server, kind=TritonUpstream):
    client = kind(server.grpc)
    try:
        yield client
    finally:
        await client.close()


async def generate(upstream, *rows):
    deltas = []
    await upstream.generate(rows, ANONYMOUS, deltas.append)
    return deltas


async def start(upstream, row):
    """Returns the task of a request that has had its first delta."""
    started = asyncio.Event()
    task = asyncio.create_task(upstream.generate([row], ANONYMOUS, lambda delta: started.set()))
    await started.wait()
    return task


def test_each_token_of_sixteen_streams_is_a_chunk_and_none_passes_through_the_ensemble(server):
    body = {"messages": HELLO, "max_tokens": 24, "ignore_eos": True, "stream": True, "logprobs": True}
    before = [num_calls(server, model) for model in ("ensemble", "detokenizer")]
    with ThreadPoolExecutor(16) as threads:
        for answer in threads.map(lambda _: call_gateway(server, "/v1/chat/completions", body), range(16)):
            _, *chunks = (json.loads(event)["choices"][0] for event in answer.events()[:-1])
            assert [len(chunk["logprobs"]["content"]) for chunk in chunks] == [1] * 24
    assert [num_calls(server, model) for model in ("ensemble", "detokenizer")] == before


@pytest.mark.parametrize("stream", [True, False])
def test_both_routes_give_the_same_deltas(tiny_server, stream):
    shared = {"max_tokens": 9, "temperature": 0.7, "top_p": 0.9, "seed": 3, "num_return_sequences": 2, "stream": stream}
    shared |= dict.fromkeys(("return_token_scores", "return_prompt_scores", "return_output_ids"), True)
    shared |= {"return_seed": True, "return_system_fingerprint": True}  # which a session always gets
    rows = [shared | {"text_input": text, "prompt_text_tokens": 2, "stop_words": ["e"]} for text in ("Hé", "a b c d")]

    def by_sequence(deltas):
        sequences = {}
        for delta in deltas:
            whole = sequences.setdefault((delta.batch_index, delta.sequence_index), [])
            whole.append(msgspec.structs.replace(delta, ticket="", stop_reason=json.loads(delta.stop_reason or "null")))
        return sequences

    async def both():
        async with connected(tiny_server) as upstream, connected(tiny_server, TritonClient) as triton:
            return [by_sequence(await generate(each, *rows)) for each in (upstream, EnsembleClient(triton))]

    through_session, through_ensemble = asyncio.run(both())
    assert len(through_session) == 4
    assert through_session == through_ensemble


def test_a_burst_goes_in_batches_and_each_error_stays_with_its_request(tiny_server):
    good = {"text_input": "Hi", "max_tokens": 2, "ignore_eos": True}
    rows = [good, good | {"text_input": ""}, good | {"top_p": 2}, good | {"adapter": "none"}] * 32
    before = num_calls(tiny_server, "tokenizer")

    async def burst():
        async with connected(tiny_server) as upstream:
            await generate(upstream, good)
            return await asyncio.gather(*(generate(upstream, row) for row in rows), return_exceptions=True)

    outcomes = [getattr(each, "field", None) or each[0].num_output_tokens for each in asyncio.run(burst())]
    assert outcomes == [2, "text_input", "top_p", "adapter"] * 32
    assert num_calls(tiny_server, "tokenizer") - before == 1 + len(rows) // 32


def test_nothing_starts_for_a_client_that_leaves_while_it_waits_in_the_gateway(tiny_server):
    before = tiny_server.metrics()["steadylm_requests_accepted_total"]

    async def leave_at_once():
        async with connected(tiny_server) as upstream:
            await upstream.ask("llm", {"describe": True})
            tasks = [asyncio.create_task(generate(upstream, ENDLESS)) for _ in range(100)]
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await generate(upstream, ENDLESS | {"max_tokens": 1})

    asyncio.run(leave_at_once())
    wait_until(lambda: tiny_server.metrics()["steadylm_requests_accepted_total"] > before and is_idle(tiny_server))
    assert tiny_server.metrics()["steadylm_requests_accepted_total"] == before + 1


def test_a_flood_is_refused_before_it_is_tokenized(tiny_server):
    before = num_calls(tiny_server, "tokenizer")

    async def flood():
        async with connected(tiny_server) as upstream:
            await upstream.ask("llm", {"describe": True})
            tasks = (generate(upstream, ENDLESS | {"max_tokens": 1}) for _ in range(1000))
            return await asyncio.gather(*tasks, return_exceptions=True)

    refusals = [each for each in asyncio.run(flood()) if isinstance(each, RequestError)]
    assert len(refusals) == 1000 - (8 + 128)
    assert {(each.code, str(each)) for each in refusals} == {
        (ErrorCode.OVERLOADED, "the queue is full (max_queued_requests is 128); try again soon")
    }
    assert num_calls(tiny_server, "tokenizer") - before == 5


def test_a_stream_that_gives_way_in_a_full_queue_gets_429_and_is_counted_once(server):
    refused = "steadylm_requests_refused_total{overloaded}"
    before, flood = server.metrics()[refused], {"prompt": ["a"] * 8, "n": 128, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as connections:
        for count, fields in enumerate([{}] * 4 + [{"prompt": ["a"] * 2}], 1):  # 256 slots, and 4,096 in the queue
            last = connections.enter_context(send_without_reading(server, "/v1/completions", flood | fields))
            wait_until(lambda count=count: server.metrics()["steadylm_requests_live"] == count)
        assert call_gateway(server, "/v1/completions", {"prompt": "a", "max_tokens": 1, "user": "polite"}).status == 200
        assert last.recv(12) == b"HTTP/1.1 429"
    wait_until(lambda: server.metrics()[refused] > before)
    time.sleep(1.5)  # the gateway reports once a second
    assert server.metrics()[refused] == before + 1


def test_a_flood_of_generation_probes_shares_its_requests(tiny_server):
    before = tiny_server.metrics()["steadylm_requests_accepted_total"]
    assert {call_gateway(tiny_server, "/health_generate").status for _ in range(50)} == {200}
    wait_until(lambda: is_idle(tiny_server))
    assert tiny_server.metrics()["steadylm_requests_accepted_total"] - before < 10


def test_a_gateway_that_dies_takes_only_its_own_requests_along(server):
    async def lose_one_of_two():
        async with connected(server) as survivor, connected(server) as lost:
            kept = await start(survivor, ENDLESS)
            doomed = [await start(lost, ENDLESS) for _ in range(3)]
            await lost._triton.close()  # as when its process is killed, it sends no stop
            await asyncio.gather(*doomed, return_exceptions=True)
            await asyncio.to_thread(wait_until, lambda: server.metrics()["steadylm_requests_live"] == 1)
            assert not kept.done()
            kept.cancel()

    asyncio.run(lose_one_of_two())


def test_streams_outlive_a_reload_and_an_unload_of_llm(tiny_model, tmp_path):
    """Each stream is held open, by a frozen engine, until Triton sends the old `llm` nothing more."""
    write_repository(tmp_path, {"model": str(tiny_model), "kv_cache_max_tokens": "1024", "stream_interval": "1"})
    flags = (f"--model-repository={tmp_path}", "--model-control-mode=explicit", "--load-model=*")
    row = ENDLESS | {"max_tokens": 900}

    def control(server, verb):
        urllib.request.urlopen(f"http://{server.http}/v2/repository/models/llm/{verb}", b"{}").close()

    async def disturb(server, upstream, verb):
        deltas = []
        stream = asyncio.create_task(upstream.generate([row], ANONYMOUS, deltas.append))
        engine = max(server.ranks(), key=lambda process: process.create_time())
        while not deltas:
            await asyncio.sleep(0.001)
        engine.suspend()
        session = upstream._session._session
        (tmp_path / "llm/1/model.py").touch()
        await asyncio.to_thread(control, server, verb)
        await asyncio.to_thread(wait_until, lambda: not session.accepts_requests)
        assert not stream.done()
        engine.resume()
        await stream
        await asyncio.wait_for(session._reading, 60)  # the old `llm` ends the session, and so can be unloaded
        return [token for delta in deltas for token in delta.output_ids]

    async def reload_and_unload(server):
        async with connected(server) as upstream:
            return [await disturb(server, upstream, verb) for verb in ("load", "unload")]

    with running_tritonserver(*flags) as server:
        reloaded, unloaded = asyncio.run(reload_and_unload(server))
    assert len(reloaded) == 900
    assert reloaded == unloaded


def test_a_request_goes_to_a_new_session_if_llm_has_closed_the_last_one(tiny_server):
    async def freeze_between():
        async with connected(tiny_server) as upstream:
            await generate(upstream, ENDLESS | {"max_tokens": 1})
            time.sleep(4)  # the event loop stands still, so `llm` hears nothing
            return await generate(upstream, ENDLESS | {"max_tokens": 1})

    assert len(asyncio.run(freeze_between())) == 1


def test_a_request_with_most_of_the_deltas_keeps_up_with_its_session():
    class Busy:
        async def generate(self, rows, origin, on_delta):
            for count in range(1, total + 1):
                on_delta(SequenceDelta("", 0, 0, "a", "length" * (count == total), "", 1, 0, 1, (5,), "", "", ""))
                if count % DELTAS_PER_TURN == 0:
                    await asyncio.sleep(0)

    async def read():
        return len([output async for output in Generation(Busy(), GenerateRequest([{}], {}), ANONYMOUS)])

    total = 2 * MAX_UNREAD_RESPONSES
    assert asyncio.run(read()) == total


def test_an_idle_session_closes_and_the_next_request_opens_another(tiny_server):
    async def pause_between():
        async with connected(tiny_server) as upstream:
            first = await generate(upstream, ENDLESS | {"max_tokens": 3})
            await asyncio.wait_for(upstream._session._session._reading, 60)
            second = await generate(upstream, ENDLESS | {"max_tokens": 3})
            assert [each.output_ids for each in first] == [each.output_ids for each in second]

    asyncio.run(pause_between())


def test_a_gateway_that_acknowledges_nothing_is_sent_a_bounded_number_of_deltas_and_loses_no_token(tiny_server):
    session_id, tokenized = uuid.uuid4().hex, encode([{"input_ids": [5]}])
    row = {"max_tokens": [100], "ignore_eos": [True], "stream": [True]}
    submissions = [Submission(tokenized, [row], "", {}, "", uuid.uuid4().hex) for _ in range(128)]

    async def read_without_acknowledging():
        deltas, num_ended = [], 0
        async with connected(tiny_server, TritonClient) as triton:
            opening = SessionInputs(session_id, True, False, [], submissions, 0)
            async for data in triton.stream_batches("llm", encode(opening)):
                outputs = decode(data, SessionOutputs)
                deltas += outputs.deltas
                num_ended += len(outputs.ended)
                # It is not silent, for then it would get a chunk a second.
                heartbeat = SessionInputs(session_id, False, num_ended == len(submissions), [], [], 0)
                if outputs.ended:
                    await triton.ask_batch("llm", encode(heartbeat))
        return deltas

    deltas = asyncio.run(read_without_acknowledging())
    assert sum(delta.num_output_tokens for delta in deltas) == 12_800
    assert MAX_UNACKNOWLEDGED <= len(deltas) < MAX_UNACKNOWLEDGED + 1000


@pytest.mark.parametrize("route", ["llm/generate", "tokenizer/infer"])
def test_a_batch_from_anybody_else_is_refused_by_name(tiny_server, route):
    tensor = {"name": "batch", "datatype": "BYTES", "shape": [1, 1], "data": ["Hello"]}
    status, text = post(tiny_server, route, {"batch": "Hello"} if route == "llm/generate" else {"inputs": [tensor]})
    assert (status, "batch must come from steadylm's gateway" in text) == (400, True)
