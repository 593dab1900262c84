"""The `preprocessing` model: text to TensorRT-LLM's tensors. As the one step of `postprocessing`, it also decodes."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.config.settings import Settings
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import (
    InputField,
    InputRow,
    Shape,
    check_request_size,
    pad_rows,
    parse_inputs,
    string_array,
)
from steadylm.protocol.request import GenerationOptions, PromptInputs, SamplingParams, TokenSequences
from steadylm.protocol.unsupported import check_supported
from steadylm.serving.base_model import (
    AuxiliaryModel,
    InferenceRequest,
    Responder,
    check_parameters,
    read_rows,
)
from steadylm.serving.model_config import PREPROCESSING_NAMES, TRTLLM_CONFIGS
from steadylm.serving.triton_workarounds import only_requested
from steadylm.system.worker import BackgroundWorker
from steadylm.text.tokenizer import ModelTokenizer, PromptEncoder

_MAX_INLINE_SIZE = 4 * 1024
"""In bytes or tokens. Larger requests go to another thread, so that they do not delay the decoding of streams."""
_MAX_QUEUED = 128
_TOKEN_LIST = InputField("INT32", "", Shape.LIST, tokens=True)


class _Prompt(NamedTuple):
    token_ids: tuple[int, ...]
    bad_words: TokenSequences
    stop_words: TokenSequences
    bias: tuple[float, ...]
    max_tokens: int | None
    end_id: int
    pad_id: int


class TritonPythonModel(AuxiliaryModel):
    def load(self, settings: Settings) -> None:
        tokenizer = ModelTokenizer.load(settings)
        self._vocabulary, self._encoder = tokenizer.vocabulary, PromptEncoder(tokenizer, settings.add_special_tokens)
        hf_tokenizer = tokenizer.hf_tokenizer
        self._backend, self._bos_id = hf_tokenizer.backend_tokenizer, hf_tokenizer.bos_token_id
        self._end_id = _first_not_none(hf_tokenizer.eos_token_id, *sorted(tokenizer.eos_token_ids), -1)
        self._pad_id = _first_not_none(hf_tokenizer.pad_token_id, self._end_id)
        self._max_bytes, self._skip_special_tokens = settings.max_prompt_bytes, settings.skip_special_tokens
        self._worker = BackgroundWorker(_MAX_QUEUED)

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        rows, requested = read_rows(request), set(request.requested_output_names())
        check_parameters(request, TRTLLM_CONFIGS["preprocessing"].signature)
        for row in rows:
            check_supported(row)

        def answer() -> None:
            arrays = self._postprocess(rows) if "TOKENS_BATCH" in rows[0] else self._preprocess(rows)
            responder.send(only_requested(arrays, requested))

        if check_request_size(rows, self._max_bytes) <= _MAX_INLINE_SIZE:
            answer()
        else:
            responder.run_in_background(self._worker, answer, "long requests")

    def _preprocess(self, rows: list[InputRow]) -> dict[str, NDArray[Any]]:
        for name in ("QUERY", "REQUEST_OUTPUT_LEN"):
            if name not in rows[0]:
                raise RequestError.invalid(name, "is missing")
        num_words, num_weights = (len(rows[0].get(f"EMBEDDING_BIAS_{each}", ())) for each in ("WORDS", "WEIGHTS"))
        if num_words != num_weights:  # the encoder checks this too, but under the ensemble's names
            problem = f"has {num_words} items, but EMBEDDING_BIAS_WEIGHTS {num_weights}"
            raise RequestError.invalid("EMBEDDING_BIAS_WORDS", problem)
        try:
            prompts = list(map(self._encode, rows))
        except RequestError as error:
            if error.field not in PREPROCESSING_NAMES:
                raise
            raise error.with_field_name(PREPROCESSING_NAMES[error.field]) from None
        lengths = [len(prompt.token_ids) for prompt in prompts]
        padded_ids = [each.token_ids + (each.pad_id,) * (max(lengths) - len(each.token_ids)) for each in prompts]
        return {
            "INPUT_ID": np.array(padded_ids, np.int32),
            "REQUEST_INPUT_LEN": _column(lengths),
            "BAD_WORDS_IDS": _pack_words([prompt.bad_words for prompt in prompts]),
            "STOP_WORDS_IDS": _pack_words([prompt.stop_words for prompt in prompts]),
            "EMBEDDING_BIAS": pad_rows([prompt.bias for prompt in prompts], np.float32, 0),
            "REQUEST_OUTPUT_LEN": _column([prompt.max_tokens for prompt in prompts]),
            "OUT_END_ID": _column([prompt.end_id for prompt in prompts]),
            "OUT_PAD_ID": _column([prompt.pad_id for prompt in prompts]),
            # Clients pass these on unchanged, and `tensorrt_llm` accepts them when they are empty.
            "DECODER_INPUT_ID": np.empty((len(rows), 0), np.int32),
            "REQUEST_DECODER_INPUT_LEN": _column([0] * len(rows)),
            "OUT_PROMPT_TABLE_EXTRA_IDS": np.empty((len(rows), 0), np.uint64),
        }

    def _postprocess(self, rows: list[InputRow]) -> dict[str, NDArray[Any]]:
        """`OUTPUT` has one string for each sample of each row, and no batch axis."""
        texts = []
        for row in rows:
            samples, lengths = row.get("TOKENS_BATCH", []), row.get("SEQUENCE_LENGTH", [])
            if len(samples) != len(lengths):
                problem = f"has {len(samples)} sequences, but SEQUENCE_LENGTH {len(lengths)}"
                raise RequestError.invalid("TOKENS_BATCH", problem)
            texts += [self._decode(sample, length) for sample, length in zip(samples, lengths, strict=True)]
        return {"OUTPUT": string_array(texts)}

    def _encode(self, trtllm_row: InputRow) -> _Prompt:
        row = {ours: trtllm_row[theirs] for ours, theirs in PREPROCESSING_NAMES.items() if theirs in trtllm_row}
        vocab_size = self._vocabulary.size
        tokenized = self._encoder.encode(parse_inputs(PromptInputs, row, vocab_size))
        options = parse_inputs(GenerationOptions, row, vocab_size)
        stops = self._backend.encode_batch([word for word in options.stop_words if word], add_special_tokens=False)
        return _Prompt(
            tokenized.input_ids or (),
            tokenized.bad_words_list,
            tuple(tuple(stop.ids) for stop in stops),
            tokenized.embedding_bias,
            parse_inputs(SamplingParams, row, vocab_size).max_tokens,
            _first_not_none(options.end_id, self._end_id),
            _first_not_none(options.pad_id, self._pad_id),
        )

    def _decode(self, padded_ids: list[int], length: int) -> str:
        if not 0 <= length <= len(padded_ids):
            problem = f"must be from 0 to {len(padded_ids)}, the length of TOKENS_BATCH, not {length}"
            raise RequestError.invalid("SEQUENCE_LENGTH", problem)
        token_ids = _TOKEN_LIST.parse("TOKENS_BATCH", padded_ids[:length], self._vocabulary.size)
        data = b"".join(self._vocabulary.token_bytes(token_id, self._skip_special_tokens) for token_id in token_ids)
        # The tokenizer adds a leading space only after BOS. Any other separates this response from the previous one.
        if self._vocabulary.drops_first_space and token_ids[:1] == (self._bos_id,):
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")


def _first_not_none(*token_ids: Any) -> int:
    return int(next(token_id for token_id in token_ids if token_id is not None))


def _column(values: list[Any]) -> NDArray[np.int32]:
    return np.array(values, np.int32)[:, None]


def _pack_words(rows: list[TokenSequences]) -> NDArray[np.int32]:
    """Lay the rows out as `Shape.WORDS`. Like TensorRT-LLM, this pads the token ids with 0."""
    rows = [tuple(filter(None, words)) for words in rows]
    token_ids = pad_rows([list(itertools.chain(*words)) for words in rows], np.int32, 0)
    ends = np.full_like(token_ids, -1)
    for target, words in zip(ends, rows, strict=True):
        target[: len(words)] = list(itertools.accumulate(map(len, words)))
    return np.stack([token_ids, ends], axis=1)
