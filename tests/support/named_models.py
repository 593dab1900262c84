"""Asks one of a server's several models for the same few tokens, by each route."""

import urllib.error
import urllib.request

import psutil
import tritonclient.http

from tests.support.openai import call_gateway
from tests.support.triton import concatenate, get_response, make_inputs

PROMPT, NUM_TOKENS = "The capital of France is", 8
REQUEST = {"prompt": PROMPT, "max_tokens": NUM_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
_TENSORS = {"text_input": PROMPT, "max_tokens": NUM_TOKENS, "ignore_eos": True, "return_output_ids": True}


def complete(server, model):
    return call_gateway(server, "/v1/completions", REQUEST | {"model": model})


def ids_from_gateway(server, model):
    response = complete(server, model)
    assert response.status == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def ids_from_ensemble(server, ensemble):
    return concatenate([get_response(server, ensemble, **_TENSORS)], "output_ids")


def ids_from_unary(server, unary):
    with tritonclient.http.InferenceServerClient(server.http) as client:
        return client.infer(unary, make_inputs(_TENSORS, tritonclient.http)).as_numpy("output_ids").ravel().tolist()


def control_model(server, model, verb):
    """Loads or unloads a Triton model. Returns the status and the body."""
    url = f"http://{server.http}/v2/repository/models/{model}/{verb}"
    try:
        with urllib.request.urlopen(url, b"{}", timeout=240) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # Triton does not reap a model that has died
        return ""


def triton_of(server):
    children = psutil.Process(server.process.pid).children()
    (triton,) = (child for child in children if command_line(child).partition(" ")[0].endswith("/tritonserver"))
    return triton


def stub_of(server, model):
    """The process that runs a Python model."""
    (stub,) = (each for each in triton_of(server).children() if f"/{model}/1/model.py" in command_line(each))
    return stub


def engine_of(server, model):
    (engine,) = (each for each in stub_of(server, model).children() if "steadylm.engine.process" in command_line(each))
    return engine
