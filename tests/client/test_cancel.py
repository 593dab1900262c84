"""Cancellation through the Python client. Each request here would run for minutes if it were not cancelled."""

import asyncio
import signal
import threading

import pytest

from steadylm_client import AsyncClient, Client, ClientError, Options, Status
from tests.support.waiting import is_idle, wait_until

PROMPT = "Once upon a time"
ENDLESS = Options(max_tokens=8000, ignore_eos=True)


def wait_until_busy(server):
    wait_until(lambda: not is_idle(server))


def assert_freed(server):
    wait_until(lambda: is_idle(server), timeout_s=3)


def test_cancel_ends_the_stream_with_its_reason_and_usage(server, client):
    stream = client.stream(PROMPT, **ENDLESS)
    chunks = [next(stream)]
    stream.cancel()
    stream.cancel()
    chunks += stream
    assert chunks[-1].finish_reason == "cancelled"
    assert chunks[-1].usage.output_tokens == sum(len(chunk.token_ids) for chunk in chunks)
    assert_freed(server)


def test_a_cancel_that_overtakes_its_request_still_ends_it(server, client):
    stream = client.stream("word " * 5000, **ENDLESS)  # still in the tokenizer when the first stop reaches `llm`
    stream.cancel()
    assert list(stream)[-1].finish_reason == "cancelled"
    assert_freed(server)


def test_leaving_a_with_block_cancels_that_stream_only(server, client):
    neighbour = client.stream(PROMPT, max_tokens=8, ignore_eos=True)
    with client.stream(PROMPT, **ENDLESS) as stream:
        next(stream)
    assert list(neighbour)[-1].finish_reason == "length"
    assert_freed(server)


def test_a_dropped_stream_is_cancelled(server, client):
    for _ in client.stream(PROMPT, **ENDLESS):
        break
    assert_freed(server)


def test_closing_the_client_cancels_its_requests(server, client):
    stream = client.stream(PROMPT, **ENDLESS)
    client.close()
    assert list(stream)[-1].finish_reason == "cancelled"
    assert_freed(server)


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_ctrl_c_cancels(server, client, method):
    def interrupt():
        wait_until_busy(server)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            list(getattr(client, method)(PROMPT, **ENDLESS))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_freed(server)


def test_a_timeout_cancels(server, url):
    with Client(url, timeout_s=0.2) as client:
        with pytest.raises(ClientError) as raised:
            client.generate(PROMPT, **ENDLESS)
        assert raised.value.status is Status.DEADLINE_EXCEEDED
        assert_freed(server)


async def generate(client):
    await client.generate(PROMPT, **ENDLESS)


async def read_stream(client):
    async for _ in client.stream(PROMPT, **ENDLESS):
        pass


@pytest.mark.parametrize("work", [generate, read_stream])
def test_cancelling_a_task_cancels_its_request(server, url, work):
    async def scenario():
        async with AsyncClient(url) as client:
            task = asyncio.create_task(work(client))
            await asyncio.to_thread(wait_until_busy, server)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert_freed(server)  # with the loop blocked: the stop has been sent by now

    asyncio.run(scenario())


def test_leaving_an_async_with_block_cancels(server, url):
    async def scenario():
        async with AsyncClient(url) as client:
            async with client.stream(PROMPT, **ENDLESS) as stream:
                await anext(stream)
            assert_freed(server)
            assert [chunk async for chunk in stream][-1].finish_reason == "cancelled"

    asyncio.run(scenario())
