"""`steadylm batch` as its users run it."""

import asyncio
import contextlib
import shutil
import signal
import subprocess

import psutil
import pytest
from openai import OpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from steadylm.offline import batch_runner
from steadylm.offline.batch_input import BadLine, BatchRequest
from steadylm.offline.retry import Retrier
from tests.support.offline import batch_command, descendants, read_outputs, run_batch, wait_until_gone, write_requests
from tests.support.waiting import wait_until

MESSAGES = [{"role": "user", "content": "The quick brown fox"}]
SEEDED = {"prompt": "The lazy dog", "max_tokens": 12, "seed": 5}


def without_ids(outputs):
    """Leaves out what differs between any two runs: a body's id and time, and how much of its prompt was cached."""
    for output in outputs:
        if not output["error"]:
            body = output["response"]["body"]
            del body["id"], body["created"], body["usage"]["prompt_tokens_details"]
    return outputs


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    """A finished job, on a server whose queue is too short for the samples in flight."""
    folder = tmp_path_factory.mktemp("job")
    requests = [
        ("/v1/chat/completions", {"model": "gpt-4o-mini", "messages": MESSAGES, "max_tokens": 300, "ignore_eos": True}),
        ("/v1/completions", SEEDED),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
        ("/v1/completions", {"prompt": "Hello", "temperature": -1}),
        ("/v1/embeddings", {"input": "Hello"}),
        ("/v1/moderations", {"input": "Hello"}),
        *[("/v1/completions", {"prompt": "Hello", "max_tokens": 20, "n": 4})] * 19,
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "use_beam_search": True, "best_of": 2}),
    ]
    paths = write_requests(folder / "in.jsonl", requests), folder / "out.jsonl"
    finished = run_batch(tiny_model, *paths, "--max_batch_size=4", "--max_queued_requests=4")
    assert finished.returncode == 0, finished.stderr
    return *paths, finished.stderr


def test_each_line_gets_its_apis_answer_in_order(job, tiny_server):
    outputs = read_outputs(job[1])
    assert [each["custom_id"] for each in outputs] == [f"line-{index}" for index in range(26)]
    assert all(each.keys() == {"id", "custom_id", "response", "error"} for each in outputs)
    chat, completion, response = (each["response"]["body"] for each in outputs[:3])
    assert ChatCompletion.model_validate(chat).usage.completion_tokens == 300
    assert Response.model_validate(response).output
    with OpenAI(base_url=tiny_server.openai_url, api_key="none") as client:
        served = client.completions.create(model="tiny", **SEEDED)
    assert Completion.model_validate(completion).choices[0].text == served.choices[0].text


def test_bad_lines_get_errors_that_name_them(job):
    refused, wrong_task, unknown = read_outputs(job[1])[3:6]
    assert refused["error"]["message"].startswith("Line 4: temperature")
    assert refused["response"]["status_code"] == 400
    assert refused["response"]["body"]["error"]["param"] == "temperature"
    assert wrong_task["error"]["message"].startswith("Line 5: ")
    assert (unknown["response"], unknown["error"]["code"]) == (None, "invalid_url")
    assert "26/26" in job[2]
    assert "23 answered, 3 failed" in job[2]


def test_overload_is_retried_and_equal_lines_get_different_samples(job):
    responses = [each["response"] for each in read_outputs(job[1])[6:]]
    assert {each["status_code"] for each in responses} == {200}
    assert len({each["body"]["choices"][0]["text"] for each in responses}) > 10


def test_a_finished_job_is_recognized_from_a_pipe_and_with_another_batch_size(job, tiny_model):
    before = job[1].read_bytes()
    finished = run_batch(tiny_model, "-", job[1], input=job[0].read_text())
    assert (finished.returncode, job[1].read_bytes()) == (0, before)
    assert "complete already" in finished.stderr


def test_other_settings_and_other_weights_are_refused(job, tiny_model, tmp_path):
    before = job[1].read_bytes()
    assert "the settings that affect answers" in run_batch(tiny_model, *job[:2], "--quantization=int8").stderr
    retrained = shutil.copytree(tiny_model, tmp_path / tiny_model.name)
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)
    refused = run_batch(retrained, *job[:2])
    assert (refused.returncode, job[1].read_bytes()) == (1, before)
    assert "another model" in refused.stderr


def test_the_lines_behind_a_slow_one_are_held_within_a_limit(tiny_server, monkeypatch):
    """A bad line is finished at once, so without the limit hundreds would pile up behind the first line."""
    monkeypatch.setattr(batch_runner, "MAX_HELD_BYTES", 50_000)
    written, num_taken = [], 0

    def lines():
        nonlocal num_taken
        for num_taken in range(1, 1001):
            assert num_taken - len(written) < 60
            is_slow = num_taken == 1
            yield (
                BatchRequest(1, "1", "/v1/completions", b'{"prompt": "Hi", "max_tokens": 5}')
                if is_slow
                else BadLine(num_taken, str(num_taken), "", "")
            )

    runner = batch_runner.BatchRunner(tiny_server.gateway, Retrier(None, print), 4, written.append, lambda: None)
    asyncio.run(runner.run(lines()))
    assert [each.custom_id for each in written] == [str(number) for number in range(1, 1001)]


@contextlib.contextmanager
def running_batch(*arguments):
    with subprocess.Popen(batch_command(*arguments)) as process:
        try:
            yield process
        finally:
            process.kill()


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(process, path, count):
    """Reads only what is new, to leave the CPU to the job."""
    size, num_lines = 0, 0

    def has_enough():
        nonlocal size, num_lines
        assert process.poll() is None
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(size)
            data = file.read()
            size, num_lines = size + len(data), num_lines + data.count(b"\n")
        return num_lines >= count

    wait_until(has_enough, timeout_s=250)


def unseeded_requests(count):
    for index in range(count):
        text, options = f"The dog {index} sleeps", {"max_tokens": 1 + index % 8}
        if index % 100 == 99:
            yield "/v1/completions", {"prompt": text, "top_p": 7}
        elif index % 2:
            yield "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **options}
        else:
            yield "/v1/completions", {"prompt": text, "logprobs": 1, **options}


@pytest.fixture(scope="module")
def undisturbed(tiny_model, tmp_path_factory):
    """The input and the outputs of 10,000 lines, and the memory of the command and of its server at two points."""
    folder = tmp_path_factory.mktemp("undisturbed")
    input_path, output_path = write_requests(folder / "in.jsonl", unseeded_requests(10_000)), folder / "out.jsonl"
    megabytes = []
    with running_batch(tiny_model, input_path, output_path) as process:
        for count in (3000, 9000):
            wait_for_lines(process, output_path, count)
            own, *server = (each.memory_info() for each in (psutil.Process(process.pid), *descendants(process.pid)))
            megabytes.append(((own.rss - own.shared) / 1e6, sum(each.rss - each.shared for each in server) / 1e6))
        assert process.wait() == 0
    return input_path, without_ids(read_outputs(output_path)), megabytes


@pytest.mark.long
@pytest.mark.timeout(900)
def test_10000_lines_killed_three_times_equal_an_undisturbed_run_in_flat_memory(undisturbed, tiny_model, tmp_path):
    input_path, expected, ((own_early, server_early), (own_late, server_late)) = undisturbed
    print(f"MB: batch {own_early:.1f}, {own_late:.1f}; server {server_early:.0f}, {server_late:.0f}")
    assert own_late - own_early < 4  # the 6,000 outputs between them take 4 MB as text, and far more as objects
    assert server_late - server_early < 60

    output_path, kept = tmp_path / "out.jsonl", b""
    for count in (1000, 4000, 7000):
        with running_batch(tiny_model, input_path, output_path) as process:
            wait_for_lines(process, output_path, count)
            server = descendants(process.pid)
        wait_until_gone(server)
        written = output_path.read_bytes()
        assert written.startswith(kept)
        output_path.write_bytes(written := written[: -count // 100])  # as if the kill had come in mid-write
        kept = written[: written.rindex(b"\n")]
    assert run_batch(tiny_model, input_path, output_path, "--max_batch_size=100").returncode == 0
    assert output_path.read_bytes().startswith(kept)
    assert without_ids(read_outputs(output_path)) == expected
    assert (len(expected), sum(bool(each["error"]) for each in expected)) == (10_000, 100)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_failure_of_the_server_becomes_a_lines_result(undisturbed, tiny_model, tmp_path):
    input_path, expected, _ = undisturbed
    output_path = tmp_path / "out.jsonl"
    with running_batch(tiny_model, input_path, output_path, "--max_batch_size=32") as process:
        for victim in ("steadylm.gateway.process", "llm/1/model.py", "steadylm.cli.private_serve"):
            wait_for_lines(process, output_path, count_lines(output_path) + 200)
            descendants(process.pid, victim)[0].send_signal(signal.SIGTERM if "serve" in victim else signal.SIGKILL)
        assert process.wait(120) == 1
    outputs = without_ids(read_outputs(output_path))
    assert outputs == expected[: len(outputs)]
