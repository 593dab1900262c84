import asyncio
import socket

import pytest

from steadylm_client import AsyncClient, Client, ClientError, Status


def errors_of(client, prompt, **options):
    with pytest.raises(ClientError) as unary:
        client.generate(prompt, **options)
    with pytest.raises(ClientError) as streamed:
        list(client.stream(prompt, **options))
    return unary.value, streamed.value


def test_a_refusal_carries_the_servers_status_and_message(tiny_client):
    for error in errors_of(tiny_client, "Hi", max_tokens=0):
        assert (error.status, error.message) == (Status.INVALID_ARG, "max_tokens must be at least 1, not 0")
    assert tiny_client.generate("Hi", max_tokens=1).finish_reason


def test_the_async_client_raises_the_same_error(tiny_url):
    async def refused():
        async with AsyncClient(tiny_url) as client:
            await client.generate("Hi", top_p=2)

    with pytest.raises(ClientError, match=r"^INVALID_ARG: top_p must be from 0 to 1, not 2$"):
        asyncio.run(refused())


def test_a_full_queue_is_unavailable_and_not_taken_for_a_lost_server(tiny_client):
    with tiny_client.stream("Hi", num_return_sequences=128, ignore_eos=True) as hog:
        next(hog)
        for error in errors_of(tiny_client, "Hi", num_return_sequences=128):
            assert error.status is Status.UNAVAILABLE
            assert error.message.startswith("the queue is full")


def test_a_stream_that_fails_after_acceptance_names_the_cause(tiny_client):
    grammar = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "!"}
    with pytest.raises(ClientError, match=r"^INVALID_ARG: no token could be chosen: .*the grammar needs"):
        next(tiny_client.stream("Hi", stop_token_ids=[3 + ord("!")], **grammar))


@pytest.mark.parametrize(
    ("prompt", "options", "name"),
    [
        ("Hi", {"max_tokens": 2**31}, "max_tokens"),
        ("Hi", {"max_tokens": 1.5}, "max_tokens"),
        ("Hi", {"seed": -1}, "seed"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"ignore_eos": "no"}, "ignore_eos"),
        ("Hi", {"stop_words_list": [1, 2]}, "stop_words_list"),
        ("\ud800", {}, "text_input"),
        ([], {}, "prompt"),
        (b"Hi", {}, "prompt"),
        (["Hi"], {}, "input_ids"),
        ([{"role": "user", "content": b"Hi"}], {}, "messages"),
    ],
)
def test_a_value_that_no_tensor_can_hold_is_refused_by_name(tiny_server, prompt, options, name):
    with Client(tiny_server.grpc) as client:
        for error in errors_of(client, prompt, **options):
            assert error.status is Status.INVALID_ARG
            assert error.message.startswith(f"{name} must be")


def test_a_misspelt_keyword_and_a_closed_client_are_programming_errors(tiny_client):
    with pytest.raises(TypeError, match="max_token"):
        tiny_client.generate("Hi", max_token=1)
    tiny_client.close()
    with pytest.raises(RuntimeError, match="closed"):
        tiny_client.generate("Hi")


def test_an_unreachable_server_is_named(scheme):
    with socket.socket() as reserved:  # bound, so that the port is ours, but not listening
        reserved.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}"
        with Client(url) as client:
            for error in errors_of(client, "Hi"):
                assert error.status is Status.UNAVAILABLE
                assert error.message.startswith(f"cannot reach a server at {url};")


def test_the_other_protocols_port_is_unreachable(tiny_server, scheme):
    with Client(f"{scheme}://{tiny_server.http if scheme == 'grpc' else tiny_server.grpc}") as client:
        for error in errors_of(client, "Hi"):
            assert error.message.startswith("cannot reach a server at")


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1:1", "127.0.0.1:port", "http://127.0.0.1:1/v2", "http://[::1"])
def test_a_malformed_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="the URL must be"):
        Client(url)
