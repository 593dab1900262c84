"""Images through a real server, from every API and client. Its model is a tiny Qwen3-VL with random weights."""

import base64
import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
import requests
from PIL import ExifTags, Image
from tritonclient.utils import InferenceServerException

import steadylm
from steadylm.gateway.app import create_app
from steadylm.gateway.upstream import TritonUpstream
from steadylm.replicas.failover import prompt_keys
from steadylm.replicas.pool import ReplicaPool
from steadylm_client import Client, ClientError, Status
from tests.released.interfaces import run_steadylm
from tests.support.fake_replicas import FakeReplicas
from tests.support.image_files import base64_of, data_url, noise, png, saved
from tests.support.image_server import MAX_IMAGE_BYTES, SETTINGS, write_image_model
from tests.support.openai import call_gateway, openai_client, serving_app
from tests.support.receipts import difference_kinds
from tests.support.server import flags_for, running_server, running_tritonserver
from tests.support.triton import Stream, get_response

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FIRST, SECOND = png(50, 40), png(50, 40, seed=1)
"""Each becomes 20 image tokens."""
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


class ImageHost(ThreadingHTTPServer):
    """Serves images on loopback, and records the paths that it is asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ImageHandler)
        self.address, self.paths, self.closing = f"127.0.0.1:{self.server_port}", [], threading.Event()


class ImageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, target = self.path.partition("?")
        status = {"/redirect": 302, "/loop": 302, "/missing": 404}.get(route, 200)
        self.send_response(status)
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"<html>" if route == "/page" else FIRST)
            while route == "/endless":
                self.wfile.write(bytes(2**16))
            if route == "/stalled":
                self.server.closing.wait()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def image_host():
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.closing.set()
        host.shutdown()


@pytest.fixture(scope="module")
def hosts():
    """The first is in `allowed_media_domains`. The second differs only in its port."""
    with image_host() as listed, image_host() as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def server(folder, hosts):
    flags = [f"--allowed_media_domains={hosts[0].address}", "--log_requests=true", "--show_text=true"]
    with running_server(folder, f"--tokenizer={folder / 'tokenizer'}", *flags_for(SETTINGS), *flags) as server:
        yield server
        assert "Traceback" not in server.log()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image_url(source):
    return {"type": "image_url", "image_url": {"url": data_url(source) if isinstance(source, bytes) else source}}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "high"}


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(data)}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def chat(server, *parts, **fields):
    body = {"messages": [user(*parts)], "max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}
    return call_gateway(server, CHAT, body | fields)


def logprobs(response):
    assert response.status == 200, response.text
    return [each["logprob"] for each in response.json()["choices"][0]["logprobs"]["content"]]


def refusal(response):
    error = response.json()["error"]
    return response.status, error["message"]


def anthropic_client(server):
    return anthropic.Anthropic(base_url=f"http://{server.gateway}", api_key="unused", max_retries=0)


def test_every_api_gives_the_same_answer_and_counts_the_images_tokens(server):
    greedy = {"model": "m", "extra_body": {"temperature": 0, "ignore_eos": True}}
    chat_messages = [user(text("the dog"), image_url(FIRST), image_url(SECOND))]
    items = [user(text("the dog", "input_text"), input_image(FIRST), input_image(SECOND))]
    messages = [user(text("the dog"), image_block(FIRST), image_block(SECOND))]
    with openai_client(server) as client, anthropic_client(server) as claude:
        completion = client.chat.completions.create(messages=chat_messages, max_tokens=8, **greedy)
        chunks = client.chat.completions.create(messages=chat_messages, max_tokens=8, stream=True, **greedy)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        response = client.responses.create(input=items, max_output_tokens=8, **greedy)
        message = claude.messages.create(messages=messages, max_tokens=8, **greedy)
        counts = {
            completion.usage.prompt_tokens,
            response.usage.input_tokens,
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
            client.responses.input_tokens.count(model="m", input=items).input_tokens,
            claude.messages.count_tokens(model="m", messages=messages).input_tokens,
            call_gateway(server, "/tokenize", {"messages": chat_messages}).json()["count"],
        }
    assert completion.choices[0].message.content == streamed == response.output_text == message.content[0].text
    without_images = call_gateway(server, "/tokenize", {"messages": [user(text("the dog"))]}).json()["count"]
    assert counts == {without_images + 2 * (20 + 2)}


def test_a_repeated_image_hits_the_prefix_cache_and_another_does_not(server):
    first, again, other = (
        chat(server, image_url(each), text("the fox"), cache_salt="a") for each in (FIRST, FIRST, SECOND)
    )
    assert logprobs(first) == logprobs(again) != logprobs(other)
    cached = [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (first, again, other)]
    assert cached[0] == 0
    assert cached[2] < 8 < 20 < cached[1]


def test_answers_are_the_same_in_a_batch_with_text_and_damaged_images(server):
    prompts = [[image_url(png(30 + 7 * seed, 40, seed)), text("the sun")] for seed in range(4)] + [[text("the dog")]]
    alone = [logprobs(chat(server, *parts, cache_salt="alone")) for parts in prompts]
    with ThreadPoolExecutor(8) as pool:
        damaged = [pool.submit(chat, server, image_url(FIRST[:length])) for length in (50, 500, 5000)]
        together = list(pool.map(lambda parts: logprobs(chat(server, *parts, cache_salt="together")), prompts))
    assert together == alone
    assert [each.result().status for each in damaged] == [400] * 3


def test_the_same_picture_gives_the_same_answer_however_it_is_saved_and_sent(server):
    picture, exif = noise(50, 40), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    urls = [
        data_url(saved(picture, "WEBP", lossless=True), "image/jpeg"),
        data_url(saved(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)),
        "data:image/png;base64," + base64.encodebytes(saved(picture.convert("RGBA"))).decode(),
    ]
    expected = logprobs(chat(server, image_url(FIRST)))
    assert [logprobs(chat(server, image_url(url))) for url in urls] == [expected] * 3
    assert logprobs(chat(server, {"type": "image_url", "image_url": data_url(FIRST)})) == expected


def test_a_tools_result_may_have_images_in_every_api(server):
    question = {"role": "user", "content": "Look"}
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    bodies = {
        CHAT: [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": [text("a dog"), image_url(FIRST)]},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": [text("a dog"), input_image(FIRST)]},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]},
            user({"type": "tool_result", "tool_use_id": "c1", "content": [text("a dog"), image_block(FIRST)]}),
        ],
    }
    answers = {}
    for path, turns in bodies.items():
        prompt, limit = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
        body = {"model": "m", prompt: [question, *turns], limit: 8, "temperature": 0, "ignore_eos": True}
        answers[path] = call_gateway(server, path, body).json()
    assert (
        answers[CHAT]["choices"][0]["message"]["content"]
        == answers[RESPONSES]["output"][0]["content"][0]["text"]
        == answers[MESSAGES]["content"][0]["text"]
    )
    tokens = call_gateway(server, "/tokenize", {"messages": [question, *bodies[CHAT]]}).json()["tokens"]
    prompt = call_gateway(server, "/detokenize", {"tokens": tokens}).json()["prompt"]
    assert f"<turn>tool\na dog<|vision_start|>{'<|image_pad|>' * 20}<|vision_end|>" in prompt


def test_a_stored_response_keeps_its_image_and_truncation_drops_old_ones(server):
    limit, short = int(SETTINGS["max_images_per_request"]), {"model": "m", "max_output_tokens": 2}
    with openai_client(server) as client:
        first = client.responses.create(input=[user(*[input_image(FIRST)] * limit)], **short)
        (item,) = client.responses.input_items.list(first.id)
        assert [part.image_url for part in item.content] == [data_url(FIRST)] * limit
        later = short | {"previous_response_id": first.id}
        assert client.responses.create(input="More", **later).usage.input_tokens > first.usage.input_tokens
        with pytest.raises(openai.BadRequestError, match=f"input has {limit + 1} images; the limit is {limit}"):
            client.responses.create(input=[user(input_image(SECOND))], **later)
        truncated = client.responses.create(input=[user(input_image(SECOND))], truncation="auto", **later)
        assert 20 < truncated.usage.input_tokens < 2 * 20


def test_a_truncated_prompt_is_counted_as_it_is_run(server):
    body = {"input": [user(input_image(FIRST), input_image(SECOND))], "truncate_prompt_tokens": 40}
    used = call_gateway(server, RESPONSES, body | {"max_output_tokens": 1}).json()["usage"]["input_tokens"]
    assert call_gateway(server, f"{RESPONSES}/input_tokens", body).json()["input_tokens"] == used < 40


PART = "messages[0].content[1]"
REFUSED_PARTS = {
    "cut short": (image_url(FIRST[:-100]), 400, f"{PART} is damaged or cut short"),
    "another format": (image_url(saved(noise(9, 9), "BMP")), 400, f"{PART} is not a PNG, JPEG, WebP or GIF file"),
    "a format of text": (image_url(data_url(b"<svg/>", "image/svg+xml")), 400, f"{PART} is not a PNG, JPEG"),
    "too many pixels": (image_url(saved(Image.new("1", (3000, 3000)))), 400, f"{PART} has 3000 by 3000 pixels"),
    "too many bytes": (image_url(FIRST + bytes(MAX_IMAGE_BYTES)), 413, "messages has image files of"),
    "not base64": (image_url("data:image/png;base64,#"), 400, f"{PART} is not valid base64"),
    "empty": (image_url(b""), 400, f"{PART} is empty"),
    "no URL": ({"type": "image_url"}, 400, f"{PART} has the type image_url, but no image_url"),
    "an upload": ({"type": "input_image", "file_id": "f"}, 400, f"{PART}.file_id cannot be honoured"),
    "audio": ({"type": "input_audio", "input_audio": {}}, 400, f"{PART}.type must be"),
}


@pytest.mark.parametrize("name", REFUSED_PARTS)
def test_a_bad_image_is_refused_by_its_place(server, name):
    part, expected_status, beginning = REFUSED_PARTS[name]
    status, message = refusal(chat(server, image_url(FIRST), part))
    assert (status, message[: len(beginning)]) == (expected_status, beginning)


def test_the_other_apis_name_a_bad_image_in_their_own_terms(server):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("a"), image_block(FIRST[:99])]}
    messages = {"model": "m", "messages": [user(text("a")), user(image_block(FIRST), result)]}
    items = {"input": [user(text("a")), user(input_image(FIRST), input_image(FIRST[:99]))]}
    for path, body, place in (
        (MESSAGES, messages | {"max_tokens": 1}, "messages[1].content[1].content[1]"),
        (f"{MESSAGES}/count_tokens", messages, "messages[1].content[1].content[1]"),
        (RESPONSES, items, "input[1].content[1]"),
        (f"{RESPONSES}/input_tokens", items, "input[1].content[1]"),
    ):
        status, message = refusal(call_gateway(server, path, body))
        assert (status, message.partition(" is damaged")[0]) == (400, place)


def test_an_images_tokens_count_toward_the_context(server):
    words = text("\N{SNOWMAN}" * 640)
    assert chat(server, words).status == 200
    assert chat(server, words, image_url(png(140, 140))).json()["error"]["code"] == "context_length_exceeded"


def test_no_field_or_image_is_dropped_in_silence(server):
    for fields in ({"mm_processor_kwargs": {"max_pixels": 9}}, {"prompt_token_ids": [5]}):
        status, message = refusal(chat(server, image_url(FIRST), **fields))
        assert (status, message.split()[0]) == (400, *fields)


def test_a_text_part_may_have_an_empty_image_url(server):
    """Some clients have one struct for all parts, and send each of its fields."""
    with_empty_url = chat(server, text("the fox") | {"image_url": {"url": ""}})
    assert logprobs(with_empty_url) == logprobs(chat(server, text("the fox")))
    assert chat(server, image_url(FIRST) | text("the fox")).status == 400


def test_a_text_model_refuses_images(tiny_server):
    assert refusal(chat(tiny_server, text("a"), image_url(FIRST))) == (
        400,
        f"{PART} is an image, but the model reads only text",
    )
    for model, prompt in (("ensemble", {"text_input": "a"}), ("llm", {"input_ids": [5]})):
        with pytest.raises(InferenceServerException, match="INVALID_ARG: images cannot be used, as the model reads"):
            list(Stream(tiny_server, model, images=[FIRST], **prompt))


def test_files_up_to_the_limit_pass_the_gateway_and_triton(server):
    """The body is larger than that of any text, and than gRPC's default limit on a message."""
    large = FIRST.ljust(MAX_IMAGE_BYTES, b"\0")
    url = "data:image/png;base64," + base64.encodebytes(large).decode().replace("\n", "\r\n")
    assert logprobs(chat(server, image_url(url))) == logprobs(chat(server, image_url(FIRST)))
    with serving_app(create_app(lambda: TritonUpstream(server.grpc))) as new_gateway:
        assert chat(new_gateway, image_url(url)).status == 200
    with serving_app(create_app(lambda: TritonUpstream(server.grpc))) as new_gateway:
        chunks = iter([json.dumps({"max_tokens": 1, "messages": [user(image_url(url))]}).encode()])
        assert call_gateway(new_gateway, CHAT, chunks).status == 200  # it has no Content-Length
    with Client(f"grpc://{server.grpc}") as client:
        assert client.generate(PLACEHOLDER, images=[large], max_tokens=1).usage.output_tokens == 1
        for size in (MAX_IMAGE_BYTES + 1, 2 * MAX_IMAGE_BYTES):
            with pytest.raises(ClientError, match=r"\(max_image_bytes\)"):
                client.generate(PLACEHOLDER, images=[FIRST.ljust(size, b"\0")])


def test_an_image_is_fetched_from_a_listed_host(server, hosts):
    base, expected = f"http://{hosts[0].address}", logprobs(chat(server, image_url(FIRST)))
    for path in ("/cat.png", "/redirect?/cat.png"):
        assert logprobs(chat(server, image_url(base + path))) == expected
    signed = "/a%2Fb.png?signature=x%2Fy%3A%7E"
    assert chat(server, image_url(base + signed)).status == 200
    assert hosts[0].paths[-1] == signed
    block = {"type": "image", "source": {"type": "url", "url": f"{base}/cat.png"}}
    assert call_gateway(server, MESSAGES, {"model": "m", "max_tokens": 1, "messages": [user(block)]}).status == 200


def test_no_other_host_is_called_and_no_file_is_read(server, hosts, tmp_path):
    listed, unlisted = hosts
    (file := tmp_path / "cat.png").write_bytes(FIRST)
    for url, cause in {
        f"http://{unlisted.address}/cat.png": "not in this server's allowed_media_domains",
        f"http://{listed.address}@{unlisted.address}/cat.png": "not in this server's allowed_media_domains",
        f"http://{listed.address}/redirect?http://{unlisted.address}/cat.png": "is redirected to a host that is not",
        f"http://{listed.address}/redirect?{file.as_uri()}": "is redirected to a host that is not",
        f"http://{listed.address}99999/cat.png": "is not a valid URL",
        file.as_uri(): "the server reads no files",
        str(file): "the server reads no files",
    }.items():
        status, message = refusal(chat(server, image_url(url)))
        assert status == 400
        assert cause in message
    assert unlisted.paths == []


def test_a_fetch_has_limits(server, hosts, monkeypatch):
    base = f"http://{hosts[0].address}"
    for path, expected_status, cause in (
        ("/endless", 413, "(max_image_bytes)"),
        ("/loop", 400, "redirected more than 3 times"),
        ("/missing", 400, "answered with HTTP 404"),
        ("/page", 400, "is not a PNG, JPEG, WebP or GIF file"),
    ):
        status, message = refusal(chat(server, image_url(base + path)))
        assert status == expected_status
        assert cause in message
    monkeypatch.setattr("steadylm.gateway.images.FETCH_TIMEOUT_S", 0.2)
    with serving_app(create_app(lambda: TritonUpstream(server.grpc))) as gateway:
        assert "could not be fetched in time" in refusal(chat(gateway, image_url(f"{base}/stalled")))[1]


def test_fetches_at_once_are_capped_and_each_frees_its_slot(server, hosts, monkeypatch):
    base, free_fetches = f"http://{hosts[0].address}", threading.Semaphore(1)
    monkeypatch.setattr("steadylm.gateway.image_fetch._free_fetches", free_fetches)
    with serving_app(create_app(lambda: TritonUpstream(server.grpc))) as gateway:
        with free_fetches:
            assert chat(gateway, image_url(f"{base}/refused.png")).status == 429
            assert chat(gateway, image_url(FIRST)).status == 200
        statuses = [chat(gateway, image_url(base + path)).status for path in ("/missing", "/cat.png", "/cat.png")]
    assert statuses == [400, 200, 200]
    assert "/refused.png" not in hosts[0].paths


def test_tritons_clients_send_images_in_a_tensor(server, tmp_path):
    greedy = {"max_tokens": 6, "ignore_eos": True, "return_log_probs": True}
    messages = [user({"type": "image"}, text("the fox"))]
    expected = logprobs(chat(server, image_url(FIRST), text("the fox")))
    response = get_response(server, messages=json.dumps(messages), images=[FIRST], **greedy)
    assert response["output_log_probs"].ravel().tolist() == pytest.approx(expected, rel=1e-6)
    expected = response["output_log_probs"].ravel().tolist()

    body = {"messages": json.dumps(messages), "images": [base64_of(FIRST)], "return_output_ids": True} | greedy
    generated = requests.post(f"http://{server.http}/v2/models/ensemble/generate", json=body, timeout=120).json()
    assert generated["text_output"] == response["text_output"][0].decode()

    tokens = call_gateway(server, "/tokenize", {"messages": [user(image_url(FIRST), text("the fox"))]}).json()["tokens"]
    direct = get_response(server, "llm", input_ids=tokens, images=[FIRST], **greedy)
    assert direct["output_log_probs"].ravel().tolist() == expected
    with pytest.raises(InferenceServerException, match=r"INVALID_ARG: images\[0\] is damaged"):
        get_response(server, "llm", input_ids=tokens, images=[FIRST[:-100]])

    (file := tmp_path / "cat.png").write_bytes(FIRST)
    for url in (f"grpc://{server.grpc}", f"http://{server.http}"):
        with Client(url) as client:
            results = [
                client.generate(messages, images=[FIRST], **greedy),
                client.generate([user({"type": "image", "image": file}, text("the fox"))], **greedy),
                client.generate([user(image_url(FIRST), text("the fox"))], **greedy),
            ]
            assert [list(result.outputs[0].token_ids) for result in results] == [generated["output_ids"]] * 3
            streamed = "".join(each.text for each in client.stream(messages, images=file, **greedy))
            assert streamed == generated["text_output"]
            with pytest.raises(ClientError, match=r"each image must be a file's bytes, a pathlib\.Path") as refused:
                client.generate(messages, images=[str(file)])
            assert refused.value.status is Status.INVALID_ARG


def test_batch_rows_may_have_different_numbers_of_images(server):
    """The WebP file ends with a zero byte, which a NumPy array of fixed-width strings would lose."""
    webp = next(data for seed in range(99) if (data := saved(noise(20, 20, seed), "WEBP")).endswith(b"\0"))
    rows = [(f"a{PLACEHOLDER}b{PLACEHOLDER}", [webp, SECOND]), ("c", [b"", b""]), (PLACEHOLDER, [FIRST, b""])]

    def output_ids(rows):
        texts, images = np.array([[each] for each, _ in rows], object), np.array([each for _, each in rows], object)
        options = {"max_tokens": np.int32(4), "ignore_eos": True, "return_output_ids": True}
        columns = {name: np.full((len(rows), 1), value) for name, value in options.items()}
        return get_response(server, text_input=texts, images=images, **columns)["output_ids"].tolist()

    assert output_ids(rows) == [output_ids([row])[0] for row in rows]


def test_a_request_with_an_image_outlives_its_replica_and_is_routed_by_that_image(server):
    expected, replicas = logprobs(chat(server, image_url(FIRST), max_tokens=20)), FakeReplicas(server)
    with serving_app(create_app(lambda: ReplicaPool(replicas.connect()))) as gateway:
        replicas.reset()
        replicas.cuts = [3]
        chunks = map(json.loads, chat(gateway, image_url(FIRST), max_tokens=20, stream=True).events()[:-1])
        scored = (chunk["choices"][0]["logprobs"] or {"content": []} for chunk in chunks)
        assert [each["logprob"] for part in scored for each in part["content"]] == expected
        assert call_gateway(gateway, "/tokenize", {"messages": [user(image_url(FIRST))]}).json()["count"] > 20
    (_, first), (_, resumed), _ = replicas.accepted
    assert resumed.prompts[0]["resumed_ids"]
    assert first.prefix_keys
    assert set(first.prefix_keys).isdisjoint(prompt_keys(first.prompts[0] | {"images": [SECOND]}))


def test_no_log_or_report_has_an_images_bytes(server):
    assert chat(server, image_url(FIRST)).status == 200
    assert chat(server, image_url(FIRST[:-100])).status == 400
    reports = [call_gateway(server, path).text for path in ("/status", "/trace", "/perf_metrics")]
    for report in (server.log(), *reports):
        assert base64_of(FIRST)[:16] not in report
        assert "IHDR" not in report


@pytest.mark.long
def test_a_repository_of_an_earlier_release_serves_text_and_says_how_to_get_images(folder, tmp_path):
    repository = shutil.copytree(Path(__file__).parents[1] / "released/0a32116/repository", tmp_path / "repository")
    environment = {"STEADYLM_MODEL": str(folder), "STEADYLM_TOKENIZER": str(folder / "tokenizer")}

    @contextlib.contextmanager
    def plain_tritonserver():
        """`steadylm serve` would serve an upgraded copy."""
        with (
            running_tritonserver(f"--model-repository={repository}", environment=environment) as triton,
            serving_app(create_app(lambda: TritonUpstream(triton.grpc))) as gateway,
        ):
            yield replace(triton, gateway=gateway.gateway)

    with plain_tritonserver() as server:
        assert chat(server, text("the dog")).status == 200
        status, message = refusal(chat(server, image_url(FIRST)))
        assert status == 400
        assert message.endswith("the model repository predates images; run `steadylm upgrade` on it")
        for url in (f"grpc://{server.grpc}", f"http://{server.http}"):
            with Client(url) as client:
                with pytest.raises(ClientError, match="steadylm upgrade"):
                    client.generate(PLACEHOLDER, images=[FIRST])
                with pytest.raises(ClientError, match="steadylm upgrade"):
                    list(client.stream(PLACEHOLDER, images=[FIRST]))
    run_steadylm("upgrade", repository)
    with plain_tritonserver() as server:
        assert chat(server, image_url(FIRST)).status == 200
        assert "this server fetches none" in refusal(chat(server, image_url(f"http://{server.http}/cat.png")))[1]
        assert get_response(server, text_input=PLACEHOLDER, images=[FIRST], max_tokens=1)


@pytest.mark.long
def test_offline_jobs_take_images(server, folder, tmp_path):
    chats = [[user(image_url(data), text("the fox"))] for data in (FIRST, SECOND)]
    body = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    expected = [call_gateway(server, CHAT, body | {"messages": each}).json()["choices"][0]["message"] for each in chats]
    with steadylm.LLM(folder, tokenizer=folder / "tokenizer", **SETTINGS) as llm:
        assert [result.text for result in llm.chat(chats, **body)] == [each["content"] for each in expected]

    chats[1] = [user(image_url(SECOND.ljust(MAX_IMAGE_BYTES, b"\0")), text("the fox"))]
    lines = [{"custom_id": str(n), "url": CHAT, "body": body | {"messages": each}} for n, each in enumerate(chats)]
    (requests_file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = [f"--tokenizer={folder / 'tokenizer'}", *flags_for(SETTINGS)]
    run_steadylm("batch", folder, "--input", requests_file, "--output", tmp_path / "out.jsonl", *flags)
    outcomes = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [each["response"]["body"]["choices"][0]["message"] for each in outcomes] == expected


def test_a_receipt_holds_a_fetched_image_and_covers_its_pixels(server, hosts):
    receipt = chat(server, image_url(f"http://{hosts[0].address}/first"), return_receipt=True).json()["receipt"]
    num_fetches = len(hosts[0].paths)
    assert (difference_kinds(server, receipt), len(hosts[0].paths)) == ([], num_fetches)
    receipt["prompts"][0]["images"] = [base64_of(SECOND)]
    assert difference_kinds(server, receipt)[0] in ("logprob", "token")
