"""Validates a request's tensors and resolves their defaults. No later stage looks at a tensor again."""

import dataclasses
import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from steadylm.checkpoint.lora import adapts_vision
from steadylm.config.settings import Settings, parse_lora_setting
from steadylm.frontend import beam_inputs, replay_inputs
from steadylm.frontend.image_inputs import ImageInputs
from steadylm.frontend.request_state import OutputCheck, SequenceState
from steadylm.multimodal.reader import CheckedImage
from steadylm.protocol.beam_search import NO_SAMPLING_VALUES, BeamSearchParams
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import InputRow, input_fields, parse_inputs
from steadylm.protocol.grammar import Grammar
from steadylm.protocol.request import (
    DEFAULT_PRIORITY,
    MAX_BIASES,
    GenerationOptions,
    ResponseOptions,
    SamplingParams,
    SequenceRequest,
    TokenizedInputs,
    random_seed,
    strip_padding,
)
from steadylm.protocol.unsupported import check_supported
from steadylm.system.errors import did_you_mean, short_repr
from steadylm.text.detokenizer import IncrementalDetokenizer, StopStrings
from steadylm.text.reasoning_counter import ReasoningCounter, reasoning_markers
from steadylm.text.structured_output.validator import GrammarValidator, StructuredOutputSpec
from steadylm.text.tokenizer import ModelTokenizer
from steadylm.text.tool_parsers.formats import REASONING_PARSERS
from steadylm.text.tool_parsers.turn import PROMPT_TAIL_TOKENS, ReasoningState

MAX_SEQUENCES = 1024
"""The limit on a request's batch rows times `num_return_sequences`, or times `beam_width`."""
MAX_STRUCTURED_OUTPUT_SPECS = 8
"""The limit on different schemas, regexes or grammars among a request's batch rows."""
MAX_LOGPROBS = 2**19
"""The limit on a request's prompt logprobs, and separately on its output logprobs. Top logprobs count."""
MAX_RETURNED_PROMPT_TOKENS = 2**22
"""The limit on `prompt_token_ids` in all of a request's samples."""


class InputProcessor:
    """Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        validator: GrammarValidator | None,
        settings: Settings,
        max_seq_len: int,
        sampling_defaults: Mapping[str, float] | None = None,
        images: ImageInputs | None = None,
        fingerprint_of: Callable[[str], str] | None = None,
    ) -> None:
        """`fingerprint_of` is described in `SequenceState`."""
        self._fingerprint_of = fingerprint_of
        self._images = images or ImageInputs(tokenizer.settings, max_tile_tokens=0)
        self._output_format, self._sampling_defaults = tokenizer.output_format, sampling_defaults or {}
        self._vocabulary, self._eos_token_ids = tokenizer.vocabulary, tokenizer.eos_token_ids
        self._validator, self._max_seq_len = validator, max_seq_len
        self._server_defaults = {
            "skip_special_tokens": [settings.skip_special_tokens],
            "exclude_input_in_output": [settings.exclude_input_in_output],
        }
        self._lora_keys = {name: name for name in parse_lora_setting(settings.lora)}
        self._settings = settings
        self._ids = itertools.count()

    def needs_grammar_compile(self, rows: Sequence[InputRow]) -> bool:
        """Whether `process` would block while a new grammar is validated."""
        structured_rows = (row for row in rows if "guided_decoding_guide_type" in row)
        specs = {
            self._structured_output_spec(self._generation_options(row), row.get("input_ids", ()))
            for row in structured_rows
        }
        if len(specs) > MAX_STRUCTURED_OUTPUT_SPECS:
            problem = f"has {len(specs)} different values; the limit is {MAX_STRUCTURED_OUTPUT_SPECS}"
            raise RequestError.invalid("guided_decoding_guide", problem)
        return any(spec and self._validator and not self._validator.is_cached(spec) for spec in specs)

    def process(
        self, rows: Sequence[InputRow], user: str = "", lora_keys: Mapping[str, str] | None = None
    ) -> tuple[ResponseOptions, list[SequenceState]]:
        """Raises a RequestError that names the field at fault and its limit. It blocks while a new image is decoded.

        `lora_keys` maps each adapter's name to its key in the engine. By default, those of `--lora` are their own keys.
        """
        lora_keys = self._lora_keys if lora_keys is None else lora_keys
        options = self._response_options(rows)
        sequences: list[SequenceState] = []
        for batch_index, (row, images) in enumerate(zip(rows, self._images.read(rows), strict=True)):
            sequences += self._sequences(row, images, batch_index, len(rows), options, user, lora_keys)
        if not sequences:
            raise RequestError.invalid("resumed_lengths", "says that every sample has ended")
        scored = (each.request for each in sequences if each.request.sampling.return_prompt_scores)
        num_logprobs = sum(len(each.prompt_ids) * (1 + each.sampling.num_top_tokens) for each in scored)
        if num_logprobs > MAX_LOGPROBS:
            problem = f"asks for {num_logprobs} log-probabilities; the limit is {MAX_LOGPROBS}"
            raise RequestError.invalid("return_prompt_scores", problem)
        num_returned = sum(len(each.request.prompt_ids) for each in sequences if each.returns_token_ids)
        if num_returned > MAX_RETURNED_PROMPT_TOKENS:
            problem = f"asks for {num_returned} prompt tokens in all samples; the limit is {MAX_RETURNED_PROMPT_TOKENS}"
            raise RequestError.invalid("return_token_ids", problem)
        return options, sequences

    def _response_options(self, rows: Sequence[InputRow]) -> ResponseOptions:
        first, *others = (parse_inputs(ResponseOptions, row) for row in rows)
        for name in input_fields(ResponseOptions):
            if any(getattr(other, name) != getattr(first, name) for other in others):
                raise RequestError.invalid(name, "must be the same in every batch row")
        if first.beam_width > 1:
            first = beam_inputs.response_options(first, rows[0], self._settings.max_beam_width)
        if (count := len(rows) * first.width) > MAX_SEQUENCES:
            problem = f"times the batch rows is {count}; the limit is {MAX_SEQUENCES}"
            raise RequestError.invalid(first.width_field, problem)
        skipped_tokenizer = "prompt_source" not in rows[0]  # a client that sends token ids gets token ids back
        return dataclasses.replace(
            first,
            ticket=first.ticket or uuid.uuid4().hex,
            return_output_ids=first.return_output_ids or skipped_tokenizer,
        )

    def _sequences(
        self,
        row: InputRow,
        images: Sequence[CheckedImage],
        batch_index: int,
        num_rows: int,
        options: ResponseOptions,
        user: str,
        lora_keys: Mapping[str, str],
    ) -> Iterator[SequenceState]:
        """One for each sample of a batch row, or for each beam that is returned."""
        check_supported(row)
        if options.beam_width > 1:
            beam_inputs.check_row(row)
        tokenized = parse_inputs(TokenizedInputs, row, self._vocabulary.size)
        generation = self._generation_options(row)
        prompt_ids = self._prompt_ids(tokenized)
        sampling = self._sampling_params(self._with_sampling_defaults(row, options), tokenized, generation)
        if sampling.return_token_scores:
            sampling = self._limit_output_logprobs(sampling, len(prompt_ids), num_rows * options.width)
        room = self._max_seq_len - len(prompt_ids)
        replay_ids = replay_inputs.claimed_ids(row, generation, options, sampling, room)
        grammar, check_output = self._structured_output(generation, prompt_ids, user)
        shared = SequenceRequest(
            id=0,
            parent_id=next(self._ids),
            sample_index=0,
            prompt_ids=prompt_ids,
            sampling=sampling,
            bad_words=tokenized.bad_words_list,
            priority=options.priority or DEFAULT_PRIORITY,
            lora_name=_lora_key(generation.adapter, lora_keys),
            grammar=grammar,
            cache_salt=generation.cache_salt,
            user=user,
            images=self._images.locate(prompt_ids, images),
            replay_ids=replay_ids,
        )
        if images and shared.lora_name and adapts_vision(shared.lora_name, self._settings):
            problem = "adapts the vision encoder, which steadylm cannot do, so it takes no images"
            advice = "merge it into the model with PEFT's merge_and_unload"
            raise RequestError.invalid("adapter", f"{generation.adapter} {problem}; {advice}")
        # These take memory too. The samples share them, so they count toward `max_queued_tokens` only once.
        shared_lists = (sampling.logit_bias_ids, *sampling.stop_words_list, *shared.bad_words, *generation.stop_words)
        shared_size = (
            sum(map(len, shared_lists)) + len(sampling.allowed_token_ids) + len(grammar.lark if grammar else "")
        )
        image_bytes = sum(len(image.data) for image in images)

        stops = StopStrings(generation.stop_words, generation.include_stop_str_in_output)
        special = self._vocabulary.special_tokens
        kept_ids = {special[token] for token in generation.kept_special_tokens if token in special}
        kept_ids.update((grammar and grammar.marker_ids) or ())
        if options.beam_width > 1:
            beam_inputs.check_end_tokens(sampling)
            beam_search = self._beam_search(options, generation, row, kept_ids)
            shared = dataclasses.replace(shared, beam_search=beam_search)
        echoed_ids = () if generation.exclude_input_in_output or options.stream else prompt_ids
        prompt_tail_ids = prompt_ids[max(len(prompt_ids) - generation.prompt_text_tokens, 0) :]
        client_stop_token_ids: dict[int, int | str] = {**self._spelled_stop_tokens(generation)}
        client_stop_token_ids.update((token, token) for token in row.get("stop_token_ids", ()))
        outputs = _resumed_outputs(generation, options, min(sampling.max_tokens or room, room))
        num_hidden_beams = options.beam_width - len(outputs) if shared.beam_search else 0
        for sample_index, resumed_ids in outputs.items():
            detokenizer = IncrementalDetokenizer(self._vocabulary, stops, generation.skip_special_tokens, kept_ids)
            detokenizer.echo(echoed_ids)
            sequence = SequenceState(
                dataclasses.replace(shared, id=next(self._ids), sample_index=sample_index),
                batch_index,
                detokenizer,
                echoed_ids,
                charged_tokens=len(prompt_ids) * (1 + num_hidden_beams) + len(resumed_ids or replay_ids) + shared_size,
                charged_samples=1 + num_hidden_beams,
                charged_image_bytes=image_bytes,
                prompt_tail_ids=prompt_tail_ids,
                client_stop_token_ids=client_stop_token_ids,
                ignores_eos=generation.ignores_eos,
                num_rows=num_rows,
                returns_token_ids=generation.return_token_ids,
                reasoning_counter=self._reasoning_counter(prompt_tail_ids, detokenizer),
                check_output=check_output,
                fingerprint_of=self._fingerprint_of,
            )
            shared_size = image_bytes = num_hidden_beams = 0
            if resumed_ids:
                sequence.resume_after(resumed_ids)
            yield sequence

    def _beam_search(
        self, options: ResponseOptions, generation: GenerationOptions, row: InputRow, kept_ids: set[int]
    ) -> BeamSearchParams:
        stop_words = tuple(filter(None, generation.stop_words))
        if stop_words and not self._eos_token_ids:  # the engine then has no `TokenizerInfo`
            raise RequestError.invalid("stop_words", "cannot go with a beam search, as the model has no end token")
        skips_special = stop_words and generation.skip_special_tokens
        return BeamSearchParams(
            sequence_ids=tuple(itertools.islice(self._ids, options.beam_width)),
            num_returned=options.num_return_sequences,
            length_penalty=generation.length_penalty,
            early_stopping=beam_inputs.early_stopping(generation, row),
            stop_words=stop_words,
            skipped_token_ids=tuple(self._vocabulary.special_ids - kept_ids) if skips_special else (),
        )

    def _generation_options(self, row: InputRow) -> GenerationOptions:
        row = beam_inputs.without_unused_inputs(row)
        return parse_inputs(GenerationOptions, {**self._server_defaults, **row}, self._vocabulary.size)

    def _with_sampling_defaults(self, row: InputRow, options: ResponseOptions) -> InputRow:
        if not self._sampling_defaults:
            return row
        fields = input_fields(SamplingParams)
        absent = {name: [value] for name, value in self._sampling_defaults.items() if not fields[name].spelling_in(row)}
        if options.beam_width > 1:
            absent = {name: value for name, value in absent.items() if name not in NO_SAMPLING_VALUES}
        return {**row, **absent}

    def _reasoning_counter(
        self, prompt_tail_ids: tuple[int, ...], detokenizer: IncrementalDetokenizer
    ) -> ReasoningCounter | None:
        """A caller that reads reasoning asks for the prompt's end. Other requests pay nothing for the count."""
        if not (prompt_tail_ids and self._output_format.has_reasoning):
            return None
        ending = self._vocabulary.decode(prompt_tail_ids[-PROMPT_TAIL_TOKENS:], skip_special_tokens=False)
        state = ReasoningState.after(ending, REASONING_PARSERS[self._output_format.reasoning_format])
        return ReasoningCounter(reasoning_markers(self._output_format, state), detokenizer.text_bytes)

    def _structured_output_spec(
        self, generation: GenerationOptions, prompt_ids: Sequence[int]
    ) -> StructuredOutputSpec | None:
        kind, text = generation.guided_decoding_guide_type, generation.guided_decoding_guide
        if text and not kind:
            raise RequestError.invalid("guided_decoding_guide", "needs a guided_decoding_guide_type")
        if not kind:
            return None
        if kind != "json" and not text:
            raise RequestError.invalid("guided_decoding_guide", f"is missing or empty, and a {kind} needs one")
        if self._validator is None:
            raise RequestError.invalid("guided_decoding_guide_type", "cannot be used, as the model has no end token")
        return self._validator.spec(kind, text, prompt_ids)

    def _structured_output(
        self, generation: GenerationOptions, prompt_ids: Sequence[int], user: str
    ) -> tuple[Grammar | None, OutputCheck | None]:
        if (spec := self._structured_output_spec(generation, prompt_ids)) is None:
            return None, None
        assert self._validator is not None
        if generation.ignores_eos:
            message = "ignore_eos, or an end_id of -1, cannot go with a grammar, which says where the output ends"
            raise RequestError(message, field="ignore_eos")
        grammar = self._validator.get_grammar(spec)
        return grammar, partial(self._validator.check_output, spec, user, prompt_ids) if grammar.needs_check else None

    def _prompt_ids(self, tokenized: TokenizedInputs) -> tuple[int, ...]:
        field = tokenized.prompt_source or "input_ids"
        prompt_ids = strip_padding(tokenized.input_ids or (), tokenized.input_lengths)
        if not prompt_ids:
            raise RequestError.invalid(field, "is missing or empty; a prompt needs at least 1 token")
        if len(prompt_ids) >= self._max_seq_len:
            problem = (
                f"has {len(prompt_ids)} tokens; the limit is {self._max_seq_len - 1},"
                f" as prompt and output together must fit in {self._max_seq_len} (max_seq_len)"
            )
            raise RequestError.invalid(field, problem, ErrorCode.CONTEXT_LENGTH_EXCEEDED)
        return prompt_ids

    def _sampling_params(
        self, row: InputRow, tokenized: TokenizedInputs, generation: GenerationOptions
    ) -> SamplingParams:
        """Resolve every default, the seed included, so that any engine gives the same answer from the result."""
        sampling = parse_inputs(SamplingParams, row, self._vocabulary.size)
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            fields = input_fields(SamplingParams)
            min_name, max_name = (str(fields[name].spelling_in(row)) for name in ("min_tokens", "max_tokens"))
            problem = f"must be at most {max_name}, which is {sampling.max_tokens}, not {sampling.min_tokens}"
            raise RequestError.invalid(min_name, problem)
        if sampling.min_tokens and len({*sampling.stop_token_ids, *self._eos_token_ids}) >= self._vocabulary.size:
            raise RequestError.invalid("stop_token_ids", "and min_tokens together ban every token")
        stop_token_ids = self._stop_token_ids(sampling, generation)
        if sampling.min_tokens and sampling.allowed_token_ids and stop_token_ids.issuperset(sampling.allowed_token_ids):
            raise RequestError.invalid("allowed_token_ids", "has only end tokens, which min_tokens bans")
        if sampling.num_top_tokens and not (sampling.return_token_scores or sampling.return_prompt_scores):
            raise RequestError.invalid("num_top_tokens", "goes with return_token_scores or return_prompt_scores")
        temperature = sampling.temperature
        if sampling.top_k == 1:
            temperature = 0.0
        elif "temperature" not in row and (sampling.top_k > 0 or sampling.top_p > 0 or sampling.min_p > 0):
            temperature = 1.0
        bias = self._logit_bias(sampling, tokenized)
        return dataclasses.replace(
            sampling,
            temperature=temperature,
            seed=random_seed() if sampling.seed is None else sampling.seed,
            detect_loops=sampling.detect_loops and not generation.ignores_eos,
            logit_bias_ids=tuple(bias),
            logit_bias_values=tuple(bias.values()),
            stop_token_ids=tuple(sorted(stop_token_ids)),
        )

    def _limit_output_logprobs(self, sampling: SamplingParams, prompt_len: int, num_sequences: int) -> SamplingParams:
        """Without `max_tokens`, the output ends where the request would exceed `MAX_LOGPROBS`."""
        logprobs_per_step = num_sequences * (1 + sampling.num_top_tokens)
        max_output_len = MAX_LOGPROBS // logprobs_per_step
        output_len = min(sampling.max_tokens or sampling.min_tokens, self._max_seq_len - prompt_len)
        if output_len > max_output_len:
            problem = (
                f"asks for {output_len * logprobs_per_step} log-probabilities; the limit is {MAX_LOGPROBS},"
                f" which allows outputs of {max_output_len} tokens"
            )
            raise RequestError.invalid("return_token_scores", problem)
        return dataclasses.replace(sampling, max_tokens=sampling.max_tokens or max_output_len)

    def _logit_bias(self, sampling: SamplingParams, tokenized: TokenizedInputs) -> dict[int, float]:
        """The sum of the sparse `logit_bias_*` inputs and TensorRT-LLM's dense `embedding_bias`."""
        ids, values, dense = sampling.logit_bias_ids, sampling.logit_bias_values, tokenized.embedding_bias
        if len(ids) != len(values):
            raise RequestError.invalid("logit_bias_ids", f"has {len(ids)} items, but logit_bias_values {len(values)}")
        if len(dense) not in (0, self._vocabulary.size):
            problem = f"must have {self._vocabulary.size} items, one for each token, not {len(dense)}"
            raise RequestError.invalid("embedding_bias", problem)
        bias: dict[int, float] = defaultdict(float)
        for token, value in itertools.chain(zip(ids, values, strict=True), enumerate(dense)):
            if value:
                bias[token] += value
        if len(bias) > MAX_BIASES:
            problem = f"brings the biased tokens to {len(bias)}; the limit is {MAX_BIASES}"
            raise RequestError.invalid("embedding_bias", problem)
        return bias

    def _spelled_stop_tokens(self, generation: GenerationOptions) -> dict[int, str]:
        """Special tokens are left out of the text, so a stop string that spells one has to become a stop token."""
        special = self._vocabulary.special_tokens
        return {special[word]: word for word in generation.stop_words if word in special}

    def _stop_token_ids(self, sampling: SamplingParams, generation: GenerationOptions) -> set[int]:
        token_ids = {*sampling.stop_token_ids, *self._spelled_stop_tokens(generation)}
        if not generation.ignores_eos:
            token_ids |= self._eos_token_ids
            if generation.end_id is not None:
                token_ids.add(generation.end_id)
        return token_ids


def _lora_key(name: str, lora_keys: Mapping[str, str]) -> str:
    if not name:
        return ""
    if name not in lora_keys:
        hint = did_you_mean(name, tuple(lora_keys)) if lora_keys else ", as the server has no adapters; see --lora"
        raise RequestError.invalid("adapter", f"{short_repr(name)} is not served here{hint}")
    return lora_keys[name]


def _resumed_outputs(
    generation: GenerationOptions, options: ResponseOptions, max_len: int
) -> dict[int, tuple[int, ...]]:
    """The output so far of each unfinished sample, by sample index. For a new request, all are empty."""
    ids, lengths, count = generation.resumed_ids, generation.resumed_lengths, options.num_return_sequences
    if not ids and not lengths:
        first = generation.replay_sample_index
        return dict.fromkeys(range(first, first + count), ())
    if not options.stream:
        raise RequestError.invalid("resumed_ids", "and resumed_lengths need stream to be true")
    if not lengths:
        raise RequestError.invalid("resumed_ids", f"needs resumed_lengths, with an item for each of {count} samples")
    ends = list(itertools.accumulate(max(length, 0) for length in lengths))
    if len(lengths) != count:
        problem = f"must have {count} items, one for each sample, not {len(lengths)}"
    elif max(lengths) >= max_len:
        problem = f"must be below {max_len}, where the output ends, not {max(lengths)}"
    elif ends[-1] > len(ids):
        problem = f"adds up to {ends[-1]}, and resumed_ids has {len(ids)} items"
    else:
        return {index: ids[ends[index] - length : ends[index]] for index, length in enumerate(lengths) if length >= 0}
    raise RequestError.invalid("resumed_lengths", problem)
