"""The `tokenizer` model: turns text or chat messages into token ids."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.config.settings import Settings
from steadylm.multimodal.prompt_encoder import MultimodalEncoder
from steadylm.protocol.fields import InputRow, check_request_size, pad_rows, parse_inputs, string_array
from steadylm.protocol.images import IMAGES, check_image_tensor, image_tensor_bytes
from steadylm.protocol.request import PromptInputs, TokenizedInputs, TokenSequences
from steadylm.protocol.session import (
    SHORT_PROMPTS,
    TOKENIZER_LANES,
    Rows,
    TokenizeBatch,
    TokenizedBatch,
    TokenizedPrompt,
    TokenizerLane,
    decode,
    encode,
    tokenizer_lane,
)
from steadylm.serving.base_model import (
    AuxiliaryModel,
    InferenceRequest,
    Responder,
    batch_output,
    check_parameters,
    columns_to_rows,
    read_batch,
    read_rows,
    to_request_error,
)
from steadylm.serving.model_config import DECODED, SIGNATURES
from steadylm.serving.triton_workarounds import only_requested
from steadylm.system.worker import BackgroundJob, BackgroundWorker
from steadylm.text.tokenizer import ModelTokenizer


class TritonPythonModel(AuxiliaryModel):
    def load(self, settings: Settings) -> None:
        tokenizer = ModelTokenizer.load(settings)
        self._vocabulary = tokenizer.vocabulary
        self._encoder = MultimodalEncoder(tokenizer, settings.add_special_tokens)
        self._max_bytes, self._max_image_bytes = settings.max_prompt_bytes, settings.max_image_bytes
        self._workers = {
            lane: BackgroundWorker(lane.max_queued, lane.max_wait_s, settings.max_queued_image_bytes)
            for lane in TOKENIZER_LANES
            if lane is not SHORT_PROMPTS
        }

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, SIGNATURES["ensemble"])  # as its first step, this model checks for the ensemble
        rows, requested = read_rows(request), set(request.requested_output_names())
        if (batch := read_batch(rows)) is not None:
            self._handle_batch(decode(batch, TokenizeBatch), responder)
            return

        def tokenize() -> None:
            prompts = self._tokenize(rows)
            arrays = _to_arrays(prompts)
            if DECODED.name in requested:
                texts = [self._vocabulary.decode(each.input_ids or (), skip_special_tokens=False) for each in prompts]
                arrays[DECODED.name] = string_array(texts)[:, None]
            responder.send(only_requested(arrays, requested))

        check_image_tensor(rows, self._max_image_bytes)
        lane = tokenizer_lane(rows, check_request_size(rows, self._max_bytes))
        self._run_in_lane(lane, tokenize, responder, image_tensor_bytes(rows))

    def _handle_batch(self, batch: TokenizeBatch, responder: Responder) -> None:
        """A gateway's prompts, which are all of one lane."""
        prompts = [decode(each, Rows) for each in batch.prompts]

        def tokenize() -> None:
            responder.send(batch_output(TokenizedBatch(list(map(self._tokenize_for_gateway, prompts)))))

        lane = tokenizer_lane(prompts[0], len(batch.prompts[0]))
        self._run_in_lane(lane, tokenize, responder, sum(map(image_tensor_bytes, prompts)))

    def _run_in_lane(self, lane: TokenizerLane, job: BackgroundJob, responder: Responder, image_bytes: int) -> None:
        """Short prompts are tokenized on Triton's thread. Each of the other lanes has a thread of its own."""
        if lane is SHORT_PROMPTS:
            job()
        else:
            responder.run_in_background(self._workers[lane], job, lane.name, image_bytes)

    def _tokenize(self, rows: Sequence[InputRow]) -> list[TokenizedInputs]:
        return self._encoder.encode([parse_inputs(PromptInputs, row, self._vocabulary.size) for row in rows])

    def _tokenize_for_gateway(self, rows: Rows) -> TokenizedPrompt:
        """An error is part of the result, so that it affects no other prompt of the batch."""
        try:
            check_request_size(rows, self._max_bytes)
            arrays = _to_arrays(self._tokenize(rows))
        except Exception as error:
            return TokenizedPrompt(error=to_request_error(error).to_wire())
        return TokenizedPrompt(encode(columns_to_rows({name: array.tolist() for name, array in arrays.items()})))


def _to_arrays(rows: list[TokenizedInputs]) -> dict[str, NDArray[Any]]:
    arrays = {
        "input_ids": pad_rows([row.input_ids or () for row in rows], np.int32, 0),
        "input_lengths": np.array([[row.input_lengths] for row in rows], np.int32),
        "prompt_source": string_array([row.prompt_source for row in rows])[:, None],
    }
    if width := max(len(row.images) for row in rows):
        arrays[IMAGES] = np.array([[*row.images, *[b""] * (width - len(row.images))] for row in rows], object)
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
