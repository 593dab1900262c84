"""Adapters that are loaded and unloaded while the server runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.utils import InferenceServerException

from steadylm.protocol.response import ServerInfo
from tests.support.lora import peft_logits, write_lora_adapter
from tests.support.models import write_tiny_model
from tests.support.openai import call_gateway
from tests.support.triton import get_response, post
from tests.support.updates import (
    PROMPT,
    answer,
    fingerprint,
    full_batch,
    live_requests,
    load_adapter,
    model_names,
    post_update,
    update_weights,
)
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _unload_adapters(server):
    yield
    for name in model_names(server)[1:]:
        post_update(server, "unload_lora_adapter", lora_name=name)


def test_an_adapter_is_served_from_its_loading_to_its_unloading(server, files):
    update_weights(server, files.weights[0])
    base = answer(server)
    assert load_adapter(server, "sql", files.adapters[1]).text == "Success: LoRA adapter 'sql' added successfully."
    assert model_names(server) == ["base", "sql"]
    token_ids, logprobs = answer(server, "sql")
    expected = peft_logits(files.weights[0], files.adapters[1], PROMPT, token_ids).log_softmax(1).max(1)
    assert (token_ids, logprobs) == (expected.indices.tolist(), pytest.approx(expected.values.tolist(), abs=1e-4))
    assert answer(server) == base
    wait_until(lambda: server.metrics()["steadylm_adapter_requests_total{sql}"] == 1)

    unloaded = post_update(server, "unload_lora_adapter", lora_name="sql")
    assert unloaded.text == "Success: LoRA adapter 'sql' removed successfully."
    assert model_names(server) == ["base"]
    assert call_gateway(server, "/v1/completions", {"model": "sql", "prompt": "Hi"}).status == 404
    post_update(server, "unload_lora_adapter", 404, lora_name="sql")
    post_update(server, "unload_lora_adapter", 404, lora_name="base")


def test_requests_keep_their_adapter_when_it_is_replaced_and_unloaded_and_the_engine_dies(server, files):
    folder, expected = files.allowed / "overwritten-adapter", []
    for number in (0, 1):
        load_adapter(server, f"reference{number}", files.adapters[number])
        expected.append(answer(server, f"reference{number}"))
    with ThreadPoolExecutor() as pool:
        with full_batch(server):
            answers = []
            for number in (0, 1):
                shutil.copytree(files.adapters[number], folder, dirs_exist_ok=True)
                load_adapter(server, "policy", folder, load_inplace=True)
                answers.append(pool.submit(answer, server, "policy"))
                wait_until(lambda: len(live_requests(server)) == 1 + len(answers))
            post_update(server, "unload_lora_adapter", lora_name="policy")
            shutil.rmtree(folder)
            server.find_process("steadylm.engine.process").kill()
        assert [each.result() for each in answers] == expected
    assert expected[0] != expected[1]


def test_a_response_has_the_fingerprint_of_the_adapter_that_served_it(server, files):
    base = fingerprint(server)
    load_adapter(server, "policy", files.adapters[0])
    load_adapter(server, "other", files.adapters[1])
    first, second = fingerprint(server, "policy"), fingerprint(server, "other")
    assert (fingerprint(server), len({base, first, second})) == (base, 3)
    with ThreadPoolExecutor() as pool:
        with full_batch(server):
            waiting = pool.submit(fingerprint, server, "policy")
            wait_until(lambda: len(live_requests(server)) == 2)
            load_adapter(server, "policy", files.adapters[1], load_inplace=True)
        assert (waiting.result(), fingerprint(server, "policy")) == (first, second)
    info = ServerInfo.from_json(json.loads(post(server, "llm/generate", {"describe": True})[1])["description"])
    assert [info.find_fingerprint(digest, "policy").digest for digest in (first, second)] == [first, second]


def test_replaced_adapters_leave_nothing_open(server, files):
    llm = server.find_process("steadylm.engine.process").parent()
    load_adapter(server, "policy", files.adapters[0])
    before = llm.num_fds()
    for number in range(9):
        load_adapter(server, "policy", files.adapters[number % 3], load_inplace=True)
        answer(server, "policy", max_tokens=1)
    assert llm.num_fds() <= before + 1


def test_an_update_through_triton_reaches_the_gateway_at_once(server, files):
    update = {"action": "load_lora_adapter", "lora_name": "direct", "lora_path": str(files.adapters[0])}
    status, text = post(server, "llm/generate", {"update": json.dumps(update)})
    assert (status, json.loads(json.loads(text)["description"])) == (200, {"loaded": True})
    assert answer(server, "direct") != answer(server)
    for fields, cause in (({"lora_path": "/"}, "outside of lora_update_dir"), ({"action": "other"}, "update must be")):
        with pytest.raises(InferenceServerException, match=f"INVALID_ARG: .*{cause}"):
            get_response(server, "llm", update=json.dumps(update | {"lora_name": "other"} | fields))


def test_only_files_within_the_allowed_folder_are_read(server, files, tmp_path):
    outside = shutil.copytree(files.adapters[0], tmp_path / "adapter")
    neighbour = shutil.copytree(outside, f"{files.allowed}-neighbour")
    (files.allowed / "linked-folder").symlink_to(outside)
    paths = [outside, neighbour, files.allowed / "linked-folder", files.allowed / ".." / tmp_path.name / "adapter"]
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        paths.append(folder := shutil.copytree(outside, files.allowed / f"linked-{name}"))
        (folder / name).unlink()
        (folder / name).symlink_to(outside / name)
    for path in (*paths, "someone/hub-adapter", "a\0b"):
        assert "leads outside of lora_update_dir" in load_adapter(server, "new", path, 400).text
    (files.allowed / "latest").symlink_to(files.adapters[0])
    load_adapter(server, "new", files.allowed / "latest")


def test_a_bad_adapter_is_refused_and_replaces_nothing(server, files, tiny_model):
    load_adapter(server, "old", files.adapters[0])
    before, engine = answer(server, "old"), server.find_process("steadylm.engine.process")
    wider = write_tiny_model(files.allowed / "wider", hidden_size=72)
    cut = shutil.copytree(files.adapters[1], files.allowed / "cut-adapter")
    (cut / "adapter_model.safetensors").write_bytes((cut / "adapter_model.safetensors").read_bytes()[:-9])
    causes = {
        write_lora_adapter(files.allowed / "rank9", tiny_model, r=9): "Its rank is 9, and max_lora_rank is 8",
        write_lora_adapter(files.allowed / "for-wider", wider): "and this model's takes",
        cut: "damaged or cut short",
        files.weights[0]: "adapter_config.json cannot be read",
        files.allowed / "absent": "is not a folder",
    }
    for path, cause in causes.items():
        assert cause in load_adapter(server, "old", path, 400, load_inplace=True).text
    names = {
        "old": "set load_inplace",
        "base": "the model's own name",
        "a b": "ASCII",
        "a=b": "ASCII",
        "x" * 129: "128",
    }
    for name, cause in names.items():
        assert cause in load_adapter(server, name, files.adapters[1], 400).text
    assert (model_names(server), answer(server, "old"), engine.is_running()) == (["base", "old"], before, True)


def test_an_update_for_another_model_changes_nothing(server, files):
    load_adapter(server, "sql", files.adapters[0], model="base")
    before = answer(server)
    for model in ("other", "sql"):
        assert "is not a base model" in update_weights(server, files.weights[2], 404, model=model).text
        load_adapter(server, "new", files.adapters[0], 404, model=model)
        post_update(server, "unload_lora_adapter", 404, lora_name="sql", model=model)
    assert (model_names(server), answer(server)) == (["base", "sql"], before)


def test_updates_are_off_by_default(tiny_server, files):
    assert "--lora-update-dir" in load_adapter(tiny_server, "sql", files.adapters[0], 400).text
    assert "--lora-update-dir" in post_update(tiny_server, "unload_lora_adapter", 400, lora_name="sql").text
    assert "--weights-update-dir" in update_weights(tiny_server, files.weights[0], 400).text
