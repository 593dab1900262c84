"""The `tokenizer` model: text or chat messages to token ids."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.core.fields import Row, parse
from steadylm.core.request import Prompting, Tokenized, Words
from steadylm.core.sandbox import MAX_QUEUE_WAIT_S
from steadylm.core.settings import Settings
from steadylm.serving.contract import DECODED
from steadylm.serving.model import Model, answer_later
from steadylm.serving.reply import padded, strings
from steadylm.serving.tensors import Request, Sender, prompt_bytes, read_rows, refuse_parameters, send_arrays
from steadylm.serving.worker import Worker
from steadylm.text.language import Language
from steadylm.text.prompt import PromptEncoder

# Prompts go by size into three lanes, so that none waits behind a much longer one.
_INLINE_BYTES = 4 * 1024
_MEDIUM_BYTES = 64 * 1024
_MAX_QUEUED_MEDIUM, _MAX_QUEUED_LONG = 2048, 128
_MAX_QUEUED_TEMPLATES = 128  # a client's own template can be slow at any size, so those have a fourth


class TritonPythonModel(Model):
    def load(self, settings: Settings) -> None:
        language = Language.load(settings)
        self._vocabulary, self._encoder = language.vocabulary, PromptEncoder(language, settings.add_special_tokens)
        self._max_bytes = settings.max_prompt_bytes
        self._medium_lane, self._long_lane = Worker(_MAX_QUEUED_MEDIUM), Worker(_MAX_QUEUED_LONG)
        self._template_lane = Worker(_MAX_QUEUED_TEMPLATES, MAX_QUEUE_WAIT_S)

    def handle(self, request: Request, sender: Sender) -> None:
        refuse_parameters(request, "ensemble")
        rows, requested = read_rows(request), set(request.requested_output_names())
        size = prompt_bytes(rows, self._max_bytes)

        def tokenize() -> None:
            prompts = [self._encode(row) for row in rows]
            arrays = _arrays(prompts)
            if DECODED.name in requested:
                texts = [self._vocabulary.decode(prompt.input_ids or (), False) for prompt in prompts]
                arrays[DECODED.name] = strings(texts)[:, None]
            send_arrays(sender, {name: array for name, array in arrays.items() if name in requested})

        if any(any(row.get("chat_template", ())) for row in rows):
            answer_later(self._template_lane, sender, tokenize, "requests with a chat_template")
        elif size <= _INLINE_BYTES:
            tokenize()
        else:
            lane = self._medium_lane if size <= _MEDIUM_BYTES else self._long_lane
            answer_later(lane, sender, tokenize, "long prompts")

    def _encode(self, row: Row) -> Tokenized:
        return self._encoder.encode(parse(Prompting, row, self._vocabulary.size))


def _arrays(rows: list[Tokenized]) -> dict[str, NDArray[Any]]:
    arrays = {
        "input_ids": padded([row.input_ids or () for row in rows], np.int32, 0),
        "input_lengths": np.array([[row.input_lengths] for row in rows], np.int32),
        "prompt_source": strings([row.prompt_source for row in rows])[:, None],
    }
    if any(row.bad_words_list for row in rows):
        arrays["bad_words_list"] = _pack_words([row.bad_words_list for row in rows])
    if any(row.embedding_bias for row in rows):
        arrays["embedding_bias"] = padded([row.embedding_bias for row in rows], np.float32, 0)
    return arrays


def _pack_words(rows: list[Words]) -> NDArray[np.int32]:
    halves = [
        half for words in rows for half in (list(itertools.chain(*words)), list(itertools.accumulate(map(len, words))))
    ]
    return padded(halves, np.int32, -1).reshape(len(rows), 2, -1)
