"""Checkpoints to update a server with, and the requests that show which weights and adapter it serves."""

import contextlib
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.openai import call_gateway, send_without_reading
from tests.support.waiting import wait_until

PROMPT = list(range(20, 60))
FLAGS = [
    "--served_model_name=base",
    "--kv_cache_max_tokens=4096",
    "--kv_cache_tokens_per_block=8",
    "--max_batch_size=4",
]
"""With these, `PROMPT` fills several blocks, so a prefix that crossed versions would change the answer."""


def write_trained(folder, base, seed, edit=lambda tensors: None):
    """Copies `base` over `folder`, with every weight changed a little. `edit` may change the tensors further."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: tensor + (0.05 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
        for name, tensor in sorted(load_file(base / "model.safetensors").items())
    }
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def answer(server, model="base", **fields):
    """The tokens and the logprobs of a greedy completion. JSON keeps every bit of a logprob."""
    body = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 0} | fields
    response = call_gateway(server, "/v1/completions", body | {"ignore_eos": True, "detokenize": False})
    assert response.status == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def fingerprint(server, model="base", **fields):
    response = call_gateway(server, "/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 1} | fields)
    assert response.status == 200, response.text
    return response.json()["system_fingerprint"]


def post_update(server, route, status=200, **body):
    fields = {name: value if isinstance(value, bool | int) else str(value) for name, value in body.items()}
    response = call_gateway(server, f"/v1/{route}", fields)
    assert response.status == status, response.text
    return response


def load_adapter(server, name, path, status=200, **body):
    return post_update(server, "load_lora_adapter", status, lora_name=name, lora_path=path, **body)


def update_weights(server, path, status=200, **body):
    return post_update(server, "update_weights", status, model_path=path, **body)


def model_names(server):
    return [card["id"] for card in call_gateway(server, "/v1/models").json()["data"]]


def live_requests(server):
    return call_gateway(server, "/status").json()["requests"]


@contextlib.contextmanager
def full_batch(server):
    """Within this block, one request takes every batch slot, for 100,000 steps, so later ones cannot finish."""
    body = {"prompt": [[5]] * 4, "n": 128, "max_tokens": 900, "ignore_eos": True, "priority": 1}
    with send_without_reading(server, "/v1/completions", body):
        wait_until(lambda: any(request["output_tokens"] for request in live_requests(server)))
        yield
