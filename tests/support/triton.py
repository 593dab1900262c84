"""Requests made with plain tritonclient and HTTP, as users make them."""

import json
import queue
import urllib.error
import urllib.request

import numpy as np
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from steadylm.serving.model_config import SIGNATURES

_DTYPES = {spec.name: spec.dtype for model in SIGNATURES.values() for spec in model.inputs}


def make_inputs(fields, protocol=grpc):
    """Builds Triton inputs. A NumPy array is sent unchanged, and any other value becomes one row."""
    inputs = []
    for name, value in fields.items():
        if not isinstance(value, np.ndarray):
            dtype = triton_to_np_dtype(_DTYPES[name].replace("STRING", "BYTES"))
            value = np.array([value if isinstance(value, list) else [value]], dtype)
        inputs.append(protocol.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)))
        inputs[-1].set_data_from_numpy(value)
    return inputs


class Stream:
    """One request on a gRPC stream of its own. Iterating gives each response's arrays, and raises its error."""

    def __init__(self, server, model="ensemble", options=None, **fields):
        self._responses = queue.Queue()
        self._client = grpc.InferenceServerClient(server.grpc)
        self._client.start_stream(lambda result, error: self._responses.put(error or result))
        self._client.async_stream_infer(model, make_inputs(fields), **(options or {}))
        self._ended = False

    def __iter__(self):
        return self

    def __next__(self):
        if self._ended:
            raise StopIteration
        result = self._responses.get(timeout=120)
        if isinstance(result, Exception):
            self._ended = True
            self._client.close()
            raise result
        response = result.get_response()
        if response.parameters["triton_final_response"].bool_param:
            self._ended = True
            self._client.close()
        return {output.name: result.as_numpy(output.name) for output in response.outputs}

    def cancel(self):
        self._ended = True
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


def get_response(server, model="ensemble", **fields):
    """Sends an unstreamed request and returns its only response."""
    (response,) = Stream(server, model, **fields)
    return response


def text_of(*responses):
    return "".join(response["text_output"][0].decode() for response in responses)


def concatenate(responses, name):
    return [value for response in responses for value in response[name].ravel().tolist()]


def tokens_and_logprobs(responses):
    """Returns the output tokens and their logprobs. The logprobs are in hex, so that comparisons are bit-exact."""
    responses = list(responses)
    return concatenate(responses, "output_ids"), [value.hex() for value in concatenate(responses, "output_log_probs")]


WITH_LOGPROBS = {"return_output_ids": True, "return_log_probs": True}


def infer(server, protocol=http, **fields):
    with protocol.InferenceServerClient(server.http if protocol is http else server.grpc) as client:
        return client.infer("unary", make_inputs(fields, protocol))


def post(server, route, body):
    """Posts JSON to a model's HTTP route on Triton. Returns the status code and the response's text."""
    request = urllib.request.Request(f"http://{server.http}/v2/models/{route}", json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def generate(server, **body):
    status, text = post(server, "ensemble/generate", body)
    assert status == 200, text
    return json.loads(text)


def generate_stream(server, **body):
    status, text = post(server, "ensemble/generate_stream", body | {"stream": True})
    assert status == 200, text
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]
