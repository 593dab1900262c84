"""Validates and tokenizes a request to a pooling model. Each text, or each pair of texts, becomes one sequence."""

import dataclasses
import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steadylm.checkpoint.pooling import PoolingConfig
from steadylm.config.settings import Settings
from steadylm.frontend.request_state import SequenceState
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import InputRow, input_fields, parse_inputs
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.pooling_request import (
    MAX_INPUTS,
    TO_MODEL_LIMIT,
    EmbedInputs,
    PoolingOptions,
    SchedulingOptions,
    ScoreInputs,
)
from steadylm.protocol.request import DEFAULT_PRIORITY, ResponseOptions, SamplingParams, SequenceRequest, strip_padding
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import short_repr
from steadylm.text.pooling_tokenizer import (
    NO_SPECIAL_TOKENS,
    PoolingTokenizer,
    SpecialTokens,
    TokenIds,
    cut,
    longest_first,
)

_NO_SAMPLING = SamplingParams(seed=0, detect_loops=False)
_FOREIGN_IDS_HINT = (
    "; the ids must be this model's. LangChain's OpenAIEmbeddings sends tiktoken's, unless it is given"
    " check_embedding_ctx_length=False"
)


class _Input(NamedTuple):
    """One text or one pair."""

    row_index: int
    token_ids: TokenIds
    params: PoolingParams
    cache_salt: str


class _Position(NamedTuple):
    """Where an input is in its request, for error messages."""

    field: str
    subscript: str

    def error(self, problem: str, code: ErrorCode = ErrorCode.INVALID_INPUT) -> RequestError:
        return RequestError(f"{self.field}{self.subscript} {problem}", code, self.field)


class PoolingProcessor:
    """The pooling models' counterpart of `InputProcessor`. Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: PoolingTokenizer,
        config: PoolingConfig,
        vocab_size: int,
        settings: Settings,
        capacity: Capacity,
    ) -> None:
        """`capacity` is that of all engines together."""
        self._tokenizer, self._config, self._vocab_size = tokenizer, config, vocab_size
        self._max_seq_len, self._add_special_tokens = capacity.max_seq_len, settings.add_special_tokens
        self._max_inputs = min(MAX_INPUTS, capacity.max_batch_size + settings.max_queued_requests)
        self._max_tokens = capacity.max_total_tokens + settings.max_queued_tokens
        self._prompt_lengths = {prompt: tokenizer.prompt_length(prompt) for prompt in config.prompts.values()}
        self._ids = itertools.count()

    def needs_grammar_compile(self, rows: Sequence[InputRow]) -> bool:
        return False

    def process(self, rows: Sequence[InputRow], user: str = "") -> tuple[ResponseOptions, list[SequenceState]]:
        """Raises a RequestError that names the input at fault, its index and its limit."""
        scheduling = _scheduling_options(rows)
        is_embedding = self._config.task == "embed"
        field = "documents" if not is_embedding else "input_ids" if "input_ids" in rows[0] else "text_input"
        count = len(rows) if is_embedding else sum(len(row.get("documents", ())) for row in rows)
        if count > self._max_inputs:
            setting = "" if self._max_inputs == MAX_INPUTS else " (max_batch_size plus max_queued_requests)"
            raise RequestError.invalid(field, f"has {count} items; the limit is {self._max_inputs}{setting}")

        sequences, num_tokens = [], 0
        for each in self._texts(rows) if is_embedding else self._pairs(rows):
            if (num_tokens := num_tokens + len(each.token_ids)) > self._max_tokens:
                problem = f"has more than {self._max_tokens} tokens in all, which is the limit (max_queued_tokens)"
                raise RequestError.invalid(field, problem, ErrorCode.REQUEST_TOO_LARGE)
            sequences.append(self._sequence(each, len(rows), scheduling.priority or DEFAULT_PRIORITY, user))
        ticket = scheduling.ticket or uuid.uuid4().hex
        options = ResponseOptions(priority=scheduling.priority, time_limit_s=scheduling.time_limit_s, ticket=ticket)
        return options, sequences

    def _sequence(self, each: _Input, num_rows: int, priority: int, user: str) -> SequenceState:
        sequence_id = next(self._ids)
        request = SequenceRequest(
            id=sequence_id,
            parent_id=sequence_id,
            sample_index=0,
            prompt_ids=each.token_ids,
            sampling=_NO_SAMPLING,
            priority=priority,
            cache_salt=each.cache_salt,
            user=user,
            pooling=each.params,
        )
        return SequenceState(request, each.row_index, None, (), len(each.token_ids), num_rows=num_rows)

    def _texts(self, rows: Sequence[InputRow]) -> Iterator[_Input]:
        parsed = [(self._embed_inputs(row, index), parse_inputs(PoolingOptions, row)) for index, row in enumerate(rows)]
        if len({inputs.dimensions for inputs, _ in parsed}) > 1:
            raise RequestError.invalid("dimensions", "must be the same in every batch row")
        texts = [self._prompt(options) + each.text_input for each, options in parsed if each.text_input is not None]
        encoded = iter(self._tokenizer.encode(texts))  # in one call, as each call has to win the GIL back
        for index, (inputs, options) in enumerate(parsed):
            if inputs.input_ids is None:
                position, prompt = _Position("text_input", f"[{index}]"), self._prompt(options)
                adds = self._add_special_tokens if inputs.add_special_tokens is None else inputs.add_special_tokens
                special, text = self._tokenizer.special_tokens if adds else NO_SPECIAL_TOKENS, next(encoded)
            else:
                position, prompt = _Position("input_ids", f"[{index}]"), ""
                special, text = self._split_token_ids(inputs, options)
            if options.truncate_prompt_tokens is not None:
                text = cut(text, self._room(options, special), self._side(options))
            token_ids = special.around(text)
            if not token_ids or inputs.input_ids == ():
                raise position.error("is empty; an input needs at least 1 token")
            self._check_length(token_ids, position)
            params = PoolingParams(
                dimensions=inputs.dimensions or self._config.default_dimensions,
                normalize=self._config.normalize if inputs.normalize is None else inputs.normalize,
                num_skipped_tokens=self._num_skipped_tokens(prompt),
            )
            yield _Input(index, token_ids, params, options.cache_salt)

    def _embed_inputs(self, row: InputRow, index: int) -> EmbedInputs:
        if ("text_input" in row) == ("input_ids" in row):
            given = "both" if "text_input" in row else "neither"
            raise RequestError(f"send exactly one of text_input and input_ids; this request has {given}")
        if "input_lengths" in row and "text_input" in row:
            raise RequestError.invalid("input_lengths", "goes with input_ids only")
        try:
            inputs = parse_inputs(EmbedInputs, row, self._vocab_size)
        except RequestError as error:
            if error.field not in ("text_input", "input_ids"):
                raise
            hint = _FOREIGN_IDS_HINT if error.field == "input_ids" else ""
            problem = str(error).removeprefix(f"{error.field} ") + hint
            raise _Position(error.field, f"[{index}]").error(problem) from None
        if (inputs.dimensions or 0) > (size := self._config.output_size):
            raise RequestError.invalid("dimensions", f"must be at most {size}, the model's, not {inputs.dimensions}")
        return inputs

    def _split_token_ids(self, inputs: EmbedInputs, options: PoolingOptions) -> tuple[SpecialTokens, TokenIds]:
        """Truncation keeps the special tokens that the client has sent, as it does for a text."""
        if options.prompt_name:
            raise RequestError.invalid("prompt_name", "goes with text only, as token ids are taken as they are")
        token_ids = strip_padding(inputs.input_ids or (), inputs.input_lengths)
        special = self._tokenizer.special_tokens
        return (special, token_ids) if inputs.add_special_tokens else special.found_in(token_ids)

    def _pairs(self, rows: Sequence[InputRow]) -> Iterator[_Input]:
        parsed = [(_score_inputs(row), parse_inputs(PoolingOptions, row)) for row in rows]
        texts = []
        for inputs, options in parsed:
            texts += [f"{self._prompt(options)}{inputs.query}", *inputs.documents]
        encoded, special = iter(self._tokenizer.encode(texts)), self._tokenizer.special_tokens
        for row_index, (inputs, options) in enumerate(parsed):
            query, side = next(encoded), self._side(options)
            if inputs.max_tokens_per_query:
                query = cut(query, inputs.max_tokens_per_query, side)
            row_params = PoolingParams(
                normalize=self._config.normalize,
                sigmoid=self._config.sigmoid if inputs.use_activation is None else inputs.use_activation,
                num_skipped_tokens=self._num_skipped_tokens(self._prompt(options)),
            )
            for index in range(len(inputs.documents)):
                first, second = self._truncate_pair(query, next(encoded), inputs, options)
                token_ids = special.around(first, second)
                position = _Position("documents", _pair_subscript(len(rows), row_index, len(inputs.documents), index))
                if not token_ids:
                    raise position.error("and its query are empty; a pair needs at least 1 token")
                self._check_length(token_ids, position, " together with its query")
                params = dataclasses.replace(row_params, second_segment_start=special.second_segment_start(first))
                yield _Input(row_index, token_ids, params, options.cache_salt)

    def _truncate_pair(
        self, query: TokenIds, document: TokenIds, inputs: ScoreInputs, options: PoolingOptions
    ) -> tuple[TokenIds, TokenIds]:
        query_len, document_len = len(query), min(len(document), inputs.max_tokens_per_doc or len(document))
        room = self._room(options, self._tokenizer.special_tokens)
        if options.truncate_prompt_tokens is not None:
            query_len, document_len = longest_first(query_len, document_len, room)
        elif inputs.max_tokens_per_doc and query_len < room:
            document_len = min(document_len, room - query_len)
        return cut(query, query_len, self._side(options)), cut(document, document_len, self._side(options))

    def _room(self, options: PoolingOptions, special: SpecialTokens) -> int:
        """How many tokens of text an input may keep."""
        asked = options.truncate_prompt_tokens
        if asked is None or asked == TO_MODEL_LIMIT:
            return max(self._max_seq_len - len(special), 0)
        if not len(special) < asked <= self._max_seq_len:
            problem = f"must be -1, or from {len(special) + 1} to {self._max_seq_len} (max_seq_len), not {asked}"
            raise RequestError.invalid("truncate_prompt_tokens", problem)
        return asked - len(special)

    def _side(self, options: PoolingOptions) -> str:
        return options.truncation_side or self._tokenizer.truncation_side

    def _check_length(self, token_ids: TokenIds, position: _Position, counted_with: str = "") -> None:
        if len(token_ids) > self._max_seq_len:
            problem = (
                f"has {len(token_ids)} tokens{counted_with}; the limit is {self._max_seq_len} (max_seq_len)."
                " Shorten it, or set truncate_prompt_tokens to -1 to have it cut"
            )
            raise position.error(problem, ErrorCode.CONTEXT_LENGTH_EXCEEDED)

    def _prompt(self, options: PoolingOptions) -> str:
        name = self._config.default_prompt_name if options.prompt_name is None else options.prompt_name
        if not name:
            return ""
        if name not in self._config.prompts:
            known = ", ".join(self._config.prompts) or "none, so put the prompt in the text itself"
            raise RequestError.invalid(
                "prompt_name", f"{short_repr(name)} is not a prompt of the model; it has {known}"
            )
        return self._config.prompts[name]

    def _num_skipped_tokens(self, prompt: str) -> int:
        return 0 if self._config.include_prompt or not prompt else self._prompt_lengths[prompt]


def _scheduling_options(rows: Sequence[InputRow]) -> SchedulingOptions:
    for name in input_fields(SchedulingOptions):
        if any(row.get(name) != rows[0].get(name) for row in rows[1:]):
            raise RequestError.invalid(name, "must be the same in every batch row")
    return parse_inputs(SchedulingOptions, rows[0])


def _score_inputs(row: InputRow) -> ScoreInputs:
    inputs = parse_inputs(ScoreInputs, row)
    if inputs.query is None:
        raise RequestError.invalid("query", "is required")
    if not inputs.documents:
        raise RequestError.invalid("documents", "is missing or empty; send at least one text")
    return inputs


def _pair_subscript(num_rows: int, row_index: int, num_documents: int, index: int) -> str:
    """The index of a pair in an error message, such as `[1][3]`.

    An axis of length 1 is left out. The index then also fits the flat list of documents in an HTTP request.
    """
    if num_rows == 1:
        return f"[{index}]"
    return f"[{row_index}]" if num_documents == 1 else f"[{row_index}][{index}]"
