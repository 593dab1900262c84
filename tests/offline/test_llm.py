"""`steadylm.LLM`."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadylm
from steadylm.offline import llm as offline_llm
from steadylm_client import Client, ClientError, Status
from tests.support.offline import descendants, wait_until_gone
from tests.support.waiting import wait_until

MESSAGES = [{"role": "user", "content": "The quick brown fox"}]


@pytest.fixture(scope="module")
def llm(tiny_model):
    """It is made on a thread that then ends, and under variables that are meant for a public server."""
    settings = {"kv_cache_config": {"max_tokens": 4096}, "max_num_seqs": 4, "max_queued_requests": 4}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setenv("STEADYLM_API_KEY", "secret")
        patch.setenv("STEADYLM_MODEL_REPOSITORY", "/absent")
        made = thread.submit(steadylm.LLM, tiny_model, **settings).result()
    with made:
        yield made


def test_importing_the_package_loads_nothing_else():
    code = "import sys, steadylm; print(*(name for name in sys.modules if name.startswith('steadylm')))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["steadylm"]


def test_more_prompts_than_the_server_holds_are_answered_in_order(llm, tiny_server):
    prompts, options = [f"The dog {index}" for index in range(30)], {"max_tokens": 6, "temperature": 1.0, "seed": 3}
    results = llm.generate(iter(prompts), num_return_sequences=3, **options)
    with Client(tiny_server.grpc) as client:
        assert [each.text for each in results] == [client.generate(prompt, **options).text for prompt in prompts]


def test_one_input_or_none_gives_a_list_too(llm):
    assert llm.generate([]) == []
    assert [len(llm.generate(prompts, max_tokens=1)) for prompts in ("Hi", [5, 6, 7], [[5], "Hi"])] == [1, 1, 2]
    (alone,), (first, _) = llm.chat(MESSAGES, max_tokens=4), llm.chat([MESSAGES, MESSAGES], max_tokens=4)
    assert alone.text == first.text


def test_a_result_has_its_fingerprint_and_the_seed_that_repeats_it(llm):
    (first,) = llm.generate("Hi", max_tokens=8, temperature=1.0)
    (again,) = llm.generate("Hi", max_tokens=8, temperature=1.0, seed=first.seed)
    assert (again.outputs[0].token_ids, again.system_fingerprint[:3]) == (first.outputs[0].token_ids, "fp_")


def test_beams_come_back_as_samples(llm):
    (result,) = llm.generate("Hello", beam_width=3, max_tokens=4)
    assert len({output.token_ids for output in result.outputs}) == 3


def test_an_option_that_is_an_iterator_applies_to_every_prompt(llm):
    results = llm.generate(["Hello"] * 2, max_tokens=3, allowed_token_ids=iter([7]), stop_words_list=[iter([7, 7])])
    assert [each.outputs[0].token_ids for each in results] == [(7, 7)] * 2


@pytest.mark.parametrize(("delay_s", "has_bar"), [(3600, False), (0, True)])
def test_only_a_slow_call_shows_a_bar_even_if_the_server_logs(llm, monkeypatch, capsys, delay_s, has_bar):
    generate = llm._client.generate

    async def logging_generate(prompt, **options):
        offline_llm._show("a line of the log")
        return await generate(prompt, **options)

    monkeypatch.setattr(llm._client, "generate", logging_generate)
    monkeypatch.setattr(offline_llm, "_BAR_DELAY_S", delay_s)
    llm.generate(["Hello"] * 2, max_tokens=1)
    log = capsys.readouterr().err
    assert ("generate:" in log, "2/2" in log) == (has_bar, has_bar)


def test_it_works_under_a_running_event_loop_and_from_threads(llm):
    async def notebook_cell():
        return llm.generate("Hello", max_tokens=4)[0].text

    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(lambda _: asyncio.run(notebook_cell()), range(3)))) == 1


def test_an_error_names_its_prompt(llm):
    prompts = ["Hello", "x " * 5000, "Hello"]
    with pytest.raises(ClientError, match=r"INVALID_ARG: prompts\[1\]: "):
        llm.generate(prompts, max_tokens=2)
    first, error, last = llm.generate(prompts, max_tokens=2, return_exceptions=True)
    assert (first.text, error.status) == (last.text, Status.INVALID_ARG)


def test_a_wrong_call_says_what_is_wrong(llm):
    with pytest.raises(TypeError, match="max_token"):
        llm.generate("Hello", max_token=1)
    with pytest.raises(TypeError, match="list of messages"):
        llm.chat("Hello")
    with pytest.raises(ClientError, match="task is `generate`"):
        llm.embed("Hello")


def test_the_gateway_needs_no_key(llm):
    with urllib.request.urlopen(f"{llm.openai_url}/models") as response:
        assert json.load(response)["data"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_batch_sise": 4}, "did you mean max_batch_size"), ({"tp_size": "two"}, "tp_size must be a whole number")],
)
def test_a_bad_setting_is_refused(tiny_model, settings, cause):
    with pytest.raises(steadylm.SetupError, match=cause):
        steadylm.LLM(tiny_model, **settings)


def test_a_bad_model_raises_the_servers_own_error(tiny_model, tmp_path):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "config.json").write_text("{")
    before = descendants(os.getpid(), "private_serve")
    with pytest.raises(steadylm.SetupError, match=r"^\S*config\.json"):
        steadylm.LLM(broken)
    assert descendants(os.getpid(), "private_serve") == before


PROGRAM = """
import os, signal, sys, steadylm
signal.signal(signal.SIGINT, signal.default_int_handler)
with steadylm.LLM(sys.argv[1], kv_cache_max_tokens=4096, max_batch_size=4) as llm:
    print(llm.openai_url, flush=True)
    try:
        llm.generate(["Hello"] * 100_000, max_tokens=2000, ignore_eos=True)
    except KeyboardInterrupt:
        print(llm.generate("Hello", max_tokens=1)[0].finish_reason, flush=True)
    llm.generate(["Hello"] * 100_000, max_tokens=2000, ignore_eos=True)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_ctrl_c_ends_a_call_and_the_server_ends_with_its_program(tiny_model, ending):
    command = [sys.executable, "-c", PROGRAM, tiny_model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as program:
        try:
            status_url = program.stdout.readline().strip().removesuffix("v1") + "status"
            wait_until(lambda: json.load(urllib.request.urlopen(status_url))["requests"])
            server = descendants(program.pid)
            os.killpg(program.pid, signal.SIGINT)
            assert program.stdout.readline() == "length\n"
            os.killpg(program.pid, ending)
            assert program.wait(60) == -ending
            wait_until_gone(server)
        finally:
            program.kill()


@pytest.mark.long
def test_a_restart_is_waited_for_and_a_lost_server_is_an_error(tiny_model):
    others = descendants(os.getpid(), "private_serve")
    with steadylm.LLM(tiny_model, kv_cache_max_tokens=4096) as llm:
        (launcher,) = (each for each in descendants(os.getpid(), "private_serve") if each not in others)
        (before,) = llm.generate("Hello", max_tokens=8)
        descendants(launcher.pid, "bin/tritonserver")[0].kill()
        assert llm.generate("Hello", max_tokens=8) == [before]
        server = [launcher, *descendants(launcher.pid)]
        launcher.kill()
        wait_until_gone(server)
        with pytest.raises(ClientError, match="killed by signal 9"):
            llm.generate("Hello")
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hello")
