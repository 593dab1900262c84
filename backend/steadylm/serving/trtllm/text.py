"""What TensorRT-LLM's `preprocessing` and `postprocessing` do: text to its tensors, and its tensors to text."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.core.errors import RequestError
from steadylm.core.fields import Field, Row, Shape, parse
from steadylm.core.request import Completion, Prompting, Sampling, Words
from steadylm.core.settings import Settings
from steadylm.serving.reply import padded, strings
from steadylm.serving.trtllm.blueprints import SPELLINGS
from steadylm.text.language import Language
from steadylm.text.prompt import PromptEncoder

_NEW_SPELLING = re.compile(rf"\b({'|'.join(SPELLINGS)})\b")
_TOKENS = Field("INT32", "", Shape.LIST, tokens=True)


class _Prompt(NamedTuple):
    token_ids: tuple[int, ...]
    bad_words: Words
    stop_words: Words
    bias: tuple[float, ...]
    max_tokens: int | None
    end_id: int
    pad_id: int


class TextProcessor:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        language = Language.load(settings)
        tokenizer = language.tokenizer
        self._vocabulary, self._encoder = language.vocabulary, PromptEncoder(language, settings.add_special_tokens)
        self._backend, self._skip_special_tokens = tokenizer.backend_tokenizer, settings.skip_special_tokens
        self._begin_id = tokenizer.bos_token_id
        self._end_id = _first(tokenizer.eos_token_id, *sorted(language.end_tokens), -1)
        self._pad_id = _first(tokenizer.pad_token_id, self._end_id)

    def preprocess(self, rows: list[Row]) -> dict[str, NDArray[Any]]:
        if missing := [name for name in ("QUERY", "REQUEST_OUTPUT_LEN") if name not in rows[0]]:
            raise RequestError(f"{missing[0]} is missing")
        try:
            prompts = [self._prompt({new: row[old] for new, old in SPELLINGS.items() if old in row}) for row in rows]
        except RequestError as error:
            raise RequestError(_NEW_SPELLING.sub(lambda name: SPELLINGS[name[0]], str(error))) from None
        lengths = [len(prompt.token_ids) for prompt in prompts]
        token_ids = [prompt.token_ids + (prompt.pad_id,) * (max(lengths) - len(prompt.token_ids)) for prompt in prompts]
        return {
            "INPUT_ID": np.array(token_ids, np.int32),
            "REQUEST_INPUT_LEN": _column(lengths),
            "BAD_WORDS_IDS": _pack_words([prompt.bad_words for prompt in prompts]),
            "STOP_WORDS_IDS": _pack_words([prompt.stop_words for prompt in prompts]),
            "EMBEDDING_BIAS": padded([prompt.bias for prompt in prompts], np.float32, 0),
            "REQUEST_OUTPUT_LEN": _column([prompt.max_tokens for prompt in prompts]),
            "OUT_END_ID": _column([prompt.end_id for prompt in prompts]),
            "OUT_PAD_ID": _column([prompt.pad_id for prompt in prompts]),
            # Clients pass these on as they are, and `tensorrt_llm` accepts them when they are empty.
            "DECODER_INPUT_ID": np.empty((len(rows), 0), np.int32),
            "REQUEST_DECODER_INPUT_LEN": _column([0] * len(rows)),
            "OUT_PROMPT_TABLE_EXTRA_IDS": np.empty((len(rows), 0), np.uint64),
        }

    def postprocess(self, rows: list[Row]) -> dict[str, NDArray[Any]]:
        """One string for each sample of each row, with no batch axis."""
        texts = []
        for row in rows:
            samples, lengths = row.get("TOKENS_BATCH", []), row.get("SEQUENCE_LENGTH", [])
            if len(samples) != len(lengths):
                raise RequestError(f"TOKENS_BATCH has {len(samples)} sequences, but SEQUENCE_LENGTH {len(lengths)}")
            texts += [self._text(sample, length) for sample, length in zip(samples, lengths, strict=True)]
        return {"OUTPUT": strings(texts)}

    def _prompt(self, row: Row) -> _Prompt:
        size = self._vocabulary.size
        tokenized, completion = self._encoder.encode(parse(Prompting, row, size)), parse(Completion, row, size)
        stops = self._backend.encode_batch([word for word in completion.stop_words if word], add_special_tokens=False)
        return _Prompt(
            tokenized.input_ids or (),
            tokenized.bad_words_list,
            tuple(tuple(stop.ids) for stop in stops),
            tokenized.embedding_bias,
            parse(Sampling, row, size).max_tokens,
            _first(completion.end_id, self._end_id),
            _first(completion.pad_id, self._pad_id),
        )

    def _text(self, sample: list[int], length: int) -> str:
        if not 0 <= length <= len(sample):
            raise RequestError(
                f"SEQUENCE_LENGTH must be from 0 to {len(sample)}, the length of TOKENS_BATCH, not {length}"
            )
        token_ids = _TOKENS.read("TOKENS_BATCH", sample[:length], self._vocabulary.size)
        text = b"".join(self._vocabulary.piece(token_id, self._skip_special_tokens) for token_id in token_ids)
        # Only after BOS is a first space the tokenizer's own. Elsewhere it parts this response from the one before.
        begins_text = self._vocabulary.drops_first_space and token_ids[:1] == (self._begin_id,)
        return (text.removeprefix(b" ") if begins_text else text).decode(errors="replace")


def _first(*token_ids: Any) -> int:
    return int(next(token_id for token_id in token_ids if token_id is not None))


def _column(values: list[Any]) -> NDArray[np.int32]:
    return np.array(values, np.int32)[:, None]


def _pack_words(rows: list[Words]) -> NDArray[np.int32]:
    """[row, 2, n]: the token ids joined and padded with 0, then each word's end offset, padded with -1."""
    rows = [tuple(filter(None, words)) for words in rows]
    token_ids = padded([list(itertools.chain(*words)) for words in rows], np.int32, 0)
    ends = np.full_like(token_ids, -1)
    for target, words in zip(ends, rows, strict=True):
        target[: len(words)] = list(itertools.accumulate(map(len, words)))
    return np.stack([token_ids, ends], axis=1)
