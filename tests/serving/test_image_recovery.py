"""A server that takes images, across the loss of its engine and an update of its weights."""

import json

import pytest
from safetensors.torch import load_file

from tests.support.image_files import png
from tests.support.image_server import write_image_model
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, tokens_and_logprobs
from tests.support.updates import update_weights, write_trained
from tests.support.waiting import is_idle, wait_until

MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the fox"}]}]
REQUEST = {
    "messages": json.dumps(MESSAGES),
    "images": [png(90, 70)],
    "ignore_eos": True,
    "stream": True,
} | WITH_LOGPROBS


@pytest.mark.long
def test_a_restart_keeps_an_answer_and_new_weights_encode_the_image_again(tmp_path):
    folder, updates = write_image_model(tmp_path / "model"), tmp_path / "updates"

    def train_only_the_tower(tensors):
        base = load_file(folder / "model.safetensors")
        tensors.update({name: tensor for name, tensor in base.items() if "visual" not in name})

    trained = write_trained(updates / "trained", folder, seed=0, edit=train_only_the_tower)
    flags = [f"--tokenizer={folder / 'tokenizer'}", f"--weights_update_dir={updates}", "--stream_interval=1"]
    with running_server(folder, *flags, "--max_batch_size=4") as server:
        long = REQUEST | {"max_tokens": 1500, "detect_loops": False}
        survivor = Stream(server, **long)
        first = next(survivor)
        server.find_process("steadylm.engine.process").kill()
        assert tokens_and_logprobs([first, *survivor]) == tokens_and_logprobs(Stream(server, **long))
        wait_until(lambda: server.metrics()["steadylm_engine_restarts_total"] == 1 and is_idle(server))

        before = tokens_and_logprobs(Stream(server, **REQUEST, max_tokens=4))
        update_weights(server, trained)
        assert tokens_and_logprobs(Stream(server, **REQUEST, max_tokens=4)) != before
