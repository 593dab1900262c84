"""Weights that are replaced while the server runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.lora import load_base_model
from tests.support.models import write_tiny_model
from tests.support.openai import call_gateway
from tests.support.updates import PROMPT, answer, fingerprint, full_batch, live_requests, update_weights, write_trained
from tests.support.waiting import wait_until


def weights_version(server):
    return call_gateway(server, "/status").json()["weights_version"]


def answer_on(server, folder):
    update_weights(server, folder)
    return answer(server)


def beam_search(server):
    body = {"prompt": PROMPT, "max_tokens": 6, "use_beam_search": True, "best_of": 2, "detokenize": False}
    return call_gateway(server, "/v1/completions", body).json()["choices"][0]["token_ids"]


def submit_until_held(server, pool, ask=answer):
    """Submits requests until the update holds one back. Returns the answers to come, of which that is the last."""
    answers, count = [], len(live_requests(server))
    while not answers or live_requests(server)[-1]["waiting_for"] != "engine":
        answers.append(pool.submit(ask, server))
        wait_until(lambda: len(live_requests(server)) == count + len(answers))
    return answers


def test_new_weights_are_served_and_reported(server, files):
    engine, before = server.find_process("steadylm.engine.process"), answer_on(server, files.weights[0])
    number = int(weights_version(server))
    assert update_weights(server, files.weights[1], weights_version="step-7").json() == {"weights_version": "step-7"}
    token_ids, logprobs = answer(server)
    logits = load_base_model(files.weights[1])(torch.tensor([PROMPT + token_ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(1).max(1)
    assert (token_ids, logprobs) == (expected.indices.tolist(), pytest.approx(expected.values.tolist(), abs=1e-4))
    assert (weights_version(server), engine.is_running()) == ("step-7", True)
    assert server.metrics()["steadylm_weights_version"] == number + 1
    assert (answer_on(server, files.weights[0]), weights_version(server)) == (before, str(number + 2))


def test_a_checkpoint_as_a_trainer_saves_it_is_accepted(server, files):
    """It is sharded, and has no tokenizer at first. Then it has one that transformers has written anew."""
    expected, folder = answer_on(server, files.weights[2]), files.allowed / "saved"
    load_base_model(files.weights[2]).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    assert answer_on(server, folder) == expected
    AutoTokenizer.from_pretrained(files.weights[2]).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text())))
    assert answer_on(server, folder) == expected


def test_requests_finish_on_their_weights_although_the_folder_is_overwritten_and_the_engine_dies(server, files):
    folder, new = files.allowed / "overwritten", answer_on(server, files.weights[1])
    old = answer_on(server, shutil.copytree(files.weights[0], folder))
    old_beams = beam_search(server)
    with ThreadPoolExecutor(400) as pool:
        with full_batch(server):
            earlier, beams = [pool.submit(answer, server)], pool.submit(beam_search, server)
            wait_until(lambda: len(live_requests(server)) == 3)
            shutil.copytree(files.weights[1], folder, dirs_exist_ok=True)
            update = pool.submit(update_weights, server, folder)
            *in_between, held = submit_until_held(server, pool)
            shutil.rmtree(folder)
            server.find_process("steadylm.engine.process").kill()
        update.result()
        assert [each.result() == old for each in earlier + in_between] == [True] * (1 + len(in_between))
        assert held.result() == new != old
        assert beams.result() == old_beams != beam_search(server)


def test_a_response_has_the_fingerprint_of_the_weights_that_served_it(server, files):
    def status_after(folder):
        update_weights(server, folder)
        return call_gateway(server, "/status").json()

    new, old = status_after(files.weights[1]), status_after(files.weights[0])
    assert [name for name, _ in new["fingerprint_parts"].items() - old["fingerprint_parts"].items()] == ["weights"]
    assert f"The system_fingerprint is {old['system_fingerprint']}\n" in server.log()  # it started on these weights
    with ThreadPoolExecutor(400) as pool:
        with full_batch(server):
            earlier = [pool.submit(fingerprint, server)]
            wait_until(lambda: len(live_requests(server)) == 2)
            update = pool.submit(update_weights, server, files.weights[1])
            *in_between, held = submit_until_held(server, pool, fingerprint)
        update.result()
        assert {each.result() for each in earlier + in_between} == {old["system_fingerprint"]}
        assert held.result() == new["system_fingerprint"] != old["system_fingerprint"]


def test_an_update_that_times_out_changes_nothing(server, files):
    old, version = answer_on(server, files.weights[0]), weights_version(server)
    with full_batch(server):
        assert "raise timeout_s" in update_weights(server, files.weights[1], 503, timeout_s=0).text
    assert (answer(server), weights_version(server)) == (old, version)


def test_a_bad_checkpoint_is_refused_and_the_old_weights_go_on(server, files, tiny_model, tmp_path):
    def trained(name, edit=lambda tensors: None):
        return write_trained(files.allowed / name, tiny_model, 9, edit)

    def with_file(name, file, rewrite):
        path = trained(name) / file
        path.write_bytes(rewrite(path.read_bytes()))
        return path.parent

    linked = trained("linked") / "model.safetensors"
    linked.symlink_to(linked.rename(tmp_path / linked.name))
    causes = {
        trained("nan", lambda tensors: tensors["lm_head.weight"][-1, -1:].fill_(torch.nan)): "holds NaN or infinity",
        trained("lacking", lambda tensors: tensors.pop("model.norm.weight")): "lacks the tensor model.norm.weight",
        with_file("cut", "model.safetensors", lambda data: data[:-9]): "cut/model.safetensors is damaged or cut short",
        with_file("garbled", "config.json", lambda data: data[:9]): "garbled/config.json is not valid JSON",
        with_file("words", "tokenizer.json", lambda data: data.replace(b"<turn>", b"<other>")): "Its vocabulary is not",
        with_file("template", "chat_template.jinja", lambda data: data + b"!"): "Its chat template is not",
        with_file("eos", "generation_config.json", lambda data: b'{"eos_token_id": 7}'): "It has the EOS token 7",
        with_file("nested", "generation_config.json", lambda data: b'{"eos_token_id": [[7]]}'): "must be a token id",
        with_file("deep", "config.json", lambda data: b"[" * 100_000): "deep/config.json is not valid JSON",
        write_tiny_model(files.allowed / "deeper", num_hidden_layers=3): "number of layers is 3, and the served",
        write_tiny_model(files.allowed / "float32", torch.float32): "in the served model's dtype",
        files.adapters[0]: "adapter0/config.json cannot be read",
        linked.parent: "leads outside of weights_update_dir",
        tiny_model: "leads outside of weights_update_dir",
    }
    old, version = answer_on(server, files.weights[0]), weights_version(server)
    engine = server.find_process("steadylm.engine.process")
    for folder, cause in causes.items():
        assert cause in update_weights(server, folder, 400).text
    assert "ASCII" in update_weights(server, files.weights[1], 400, weights_version='a"\n').text
    assert (answer(server), weights_version(server), engine.is_running()) == (old, version, True)


def test_the_engine_gives_back_the_memory_of_old_weights(server, files):
    def mapped_bytes():
        answer_on(server, files.weights[0])
        return server.find_process("steadylm.engine.process").memory_info().vms

    before = mapped_bytes()
    *_, after = (mapped_bytes() for _ in range(5))
    assert after - before < 2**28  # any tensor that stayed would keep a region of this size mapped
