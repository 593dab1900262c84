"""The `tokenizer` model: turns text or chat messages into token ids."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.config.settings import Settings
from steadylm.protocol.fields import pad_rows, parse_inputs, string_array
from steadylm.protocol.request import PromptInputs, TokenizedInputs, TokenSequences
from steadylm.serving.base_model import (
    InferenceRequest,
    Model,
    Responder,
    check_parameters,
    check_request_size,
    read_rows,
)
from steadylm.serving.model_config import DECODED, SIGNATURES
from steadylm.serving.triton_workarounds import only_requested
from steadylm.system.worker import BackgroundWorker
from steadylm.text.sandbox import MAX_QUEUE_WAIT_S
from steadylm.text.tokenizer import ModelTokenizer, PromptEncoder

# Short, medium and long prompts are tokenized on different threads, so that none waits behind a much longer one.
# A client's own chat template can be slow at any size, so those requests have a fourth thread.
_MAX_SHORT_BYTES = 4 * 1024
_MAX_MEDIUM_BYTES = 64 * 1024
_MAX_QUEUED_MEDIUM = 2048
_MAX_QUEUED_LONG = 128
_MAX_QUEUED_TEMPLATES = 128


class TritonPythonModel(Model):
    def load(self, settings: Settings) -> None:
        tokenizer = ModelTokenizer.load(settings)
        self._vocabulary, self._encoder = tokenizer.vocabulary, PromptEncoder(tokenizer, settings.add_special_tokens)
        self._max_bytes = settings.max_prompt_bytes
        self._medium_worker = BackgroundWorker(_MAX_QUEUED_MEDIUM)
        self._long_worker = BackgroundWorker(_MAX_QUEUED_LONG)
        self._template_worker = BackgroundWorker(_MAX_QUEUED_TEMPLATES, MAX_QUEUE_WAIT_S)

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, SIGNATURES["ensemble"])  # as its first step, this model checks for the ensemble
        rows, requested = read_rows(request), set(request.requested_output_names())
        size = check_request_size(rows, self._max_bytes)

        def tokenize() -> None:
            prompts = [self._encoder.encode(parse_inputs(PromptInputs, row, self._vocabulary.size)) for row in rows]
            arrays = _to_arrays(prompts)
            if DECODED.name in requested:
                texts = [self._vocabulary.decode(each.input_ids or (), skip_special_tokens=False) for each in prompts]
                arrays[DECODED.name] = string_array(texts)[:, None]
            responder.send(only_requested(arrays, requested))

        if any(any(row.get("chat_template", ())) for row in rows):
            responder.run_in_background(self._template_worker, tokenize, "requests with a chat_template")
        elif size <= _MAX_SHORT_BYTES:
            tokenize()
        else:
            worker = self._medium_worker if size <= _MAX_MEDIUM_BYTES else self._long_worker
            responder.run_in_background(worker, tokenize, "long prompts")


def _to_arrays(rows: list[TokenizedInputs]) -> dict[str, NDArray[Any]]:
    arrays = {
        "input_ids": pad_rows([row.input_ids or () for row in rows], np.int32, 0),
        "input_lengths": np.array([[row.input_lengths] for row in rows], np.int32),
        "prompt_source": string_array([row.prompt_source for row in rows])[:, None],
    }
    if any(row.bad_words_list for row in rows):
        arrays["bad_words_list"] = _pack_words([row.bad_words_list for row in rows])
    if any(row.embedding_bias for row in rows):
        arrays["embedding_bias"] = pad_rows([row.embedding_bias for row in rows], np.float32, 0)
    return arrays


def _pack_words(rows: list[TokenSequences]) -> NDArray[np.int32]:
    """Lay the rows out as `Shape.WORDS`."""
    ids_and_ends = []
    for words in rows:
        ids_and_ends += [list(itertools.chain(*words)), list(itertools.accumulate(map(len, words)))]
    return pad_rows(ids_and_ends, np.int32, -1).reshape(len(rows), 2, -1)
