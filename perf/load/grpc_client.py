"""One request at a time on a gRPC stream to `ensemble`, with nothing but tritonclient."""

import queue
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from perf.load.prompts import TokenIds

_SILENCE_TIMEOUT_S = 300
_OUTPUTS = ("text_output", "num_input_tokens", "num_cached_tokens", "num_output_tokens")


class RequestFailed(Exception):
    """The stream may still hold that request's responses, so it must not be used again."""


class Chunk(NamedTuple):
    """One response. Under load it carries several tokens, so counting responses would understate the rate."""

    input_tokens: int
    cached_tokens: int
    output_tokens: int


class Stream:
    def __init__(self, address: str) -> None:
        self._responses: queue.Queue[tuple[Any, Exception | None]] = queue.Queue()
        self._client = triton.InferenceServerClient(address)
        self._client.start_stream(lambda result, error: self._responses.put((result, error)))

    def generate(self, prompt: str | TokenIds, output_tokens: int) -> Iterator[Chunk]:
        """Greedy and streamed. Raises RequestFailed unless exactly `output_tokens` arrive."""
        outputs = [triton.InferRequestedOutput(name) for name in _OUTPUTS]
        inputs = _inputs(prompt, output_tokens)
        try:
            self._client.async_stream_infer("ensemble", inputs, outputs=outputs, enable_empty_final_response=True)
        except triton.InferenceServerException as error:
            raise RequestFailed(str(error)) from None
        received, final = 0, False
        while not final:
            result = self._next_result()
            final = result.get_response().parameters["triton_final_response"].bool_param
            if result.get_response().outputs:
                chunk = Chunk(*(result.as_numpy(f"num_{field}").item() for field in Chunk._fields))
                received += chunk.output_tokens
                yield chunk
        if received != output_tokens:
            raise RequestFailed(f"asked for {output_tokens} tokens and got {received}")

    def close(self) -> None:
        self._client.stop_stream(cancel_requests=True)
        self._client.close()

    def _next_result(self) -> Any:
        try:
            result, error = self._responses.get(timeout=_SILENCE_TIMEOUT_S)
        except queue.Empty:
            raise RequestFailed(f"no response for {_SILENCE_TIMEOUT_S} s") from None
        if error:
            raise RequestFailed(str(error))
        return result


def _inputs(prompt: str | TokenIds, output_tokens: int) -> list[Any]:
    arrays = {"max_tokens": np.array([[output_tokens]], np.int32)}
    for switch in ("stream", "ignore_eos", "return_num_input_tokens", "return_num_output_tokens"):
        arrays[switch] = np.array([[True]])
    if isinstance(prompt, str):
        arrays["text_input"] = np.array([[prompt]], object)
    else:
        arrays["input_ids"] = np.array([prompt], np.int32)
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
