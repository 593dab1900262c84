"""Triton's explicit model control under `steadylm serve`."""

import os
import signal
import time

import pytest

from tests.support.named_models import (
    command_line,
    complete,
    control_model,
    ids_from_ensemble,
    ids_from_gateway,
    triton_of,
)
from tests.support.observing import run_cli
from tests.support.openai import call_gateway
from tests.support.server import running_server
from tests.support.waiting import wait_until


def listed(server):
    return [card["id"] for card in call_gateway(server, "/v1/models").json()["data"]]


@pytest.mark.long
def test_models_are_added_changed_and_unloaded_and_stay_so_through_a_restart(checkpoints, expected_ids, tmp_path):
    run_cli("init", tmp_path, checkpoints["ant"], "--served-model-name=first")
    flags = ("--model-repository", tmp_path, "--model-control-mode=explicit", "--kv_cache_max_tokens=1024")
    with running_server(*flags) as server:
        assert complete(server, "second").status == 404

        run_cli("init", tmp_path, checkpoints["bee"], "--name=second")
        assert control_model(server, "second", "load")[0] == 200
        assert ids_from_gateway(server, "second") == expected_ids["bee"]
        assert ids_from_gateway(server, "first") == expected_ids["ant"]

        run_cli("init", tmp_path, checkpoints["bee"], "--name=third", "--served-model-name=first")
        status, error = control_model(server, "third_llm", "load")
        assert (status, "llm is served as first already" in error) == (400, True)
        assert ids_from_gateway(server, "first") == expected_ids["ant"]

        config = tmp_path / "second_llm/config.pbtxt"
        config.write_text(config.read_text().replace(str(checkpoints["bee"]), str(checkpoints["ant"])))
        (tmp_path / "second_llm/1/model.py").touch()
        status, error = control_model(server, "second_llm", "load")
        assert (status, "first unload second_tokenizer" in error) == (400, True)
        assert ids_from_gateway(server, "second") == expected_ids["bee"]

        for model in ("second", "second_tokenizer", "second_llm", "second_detokenizer"):
            assert control_model(server, model, "unload")[0] == 200
        wait_until(lambda: listed(server) == ["first"])
        assert complete(server, "second").status == 503
        wait_until(lambda: control_model(server, "second", "load")[0] == 200, timeout_s=120)
        assert ids_from_gateway(server, "second") == ids_from_ensemble(server, "second") == expected_ids["ant"]

        for model in ("unary", "ensemble", "tokenizer", "detokenizer", "llm"):
            assert control_model(server, model, "unload")[0] == 200
        wait_until(lambda: sum("model.py" in command_line(each) for each in triton_of(server).children()) == 3)
        assert "has died" not in server.log()
        time.sleep(3)  # the launcher asks once a second what is loaded, and shows nothing of it

        config.write_text(config.read_text().replace(str(checkpoints["ant"]), str(checkpoints["bee"])))
        os.kill(triton_of(server).pid, signal.SIGKILL)
        wait_until(lambda: server.log().count("steadylm is ready") == 2, timeout_s=200)
        assert listed(server) == ["second"]
        assert ids_from_gateway(server, "second") == expected_ids["ant"]  # nobody has loaded the last edit
