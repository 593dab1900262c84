"""The edge: tensors become frozen, checked values here, and nothing further in looks at them again."""

import dataclasses
import itertools
import secrets
import uuid
from collections import defaultdict
from collections.abc import Iterator

from steadylm.core.errors import RequestError
from steadylm.core.fields import Row, fields_of, parse
from steadylm.core.request import (
    DEFAULT_PRIORITY,
    MAX_BIASES,
    Completion,
    Delivery,
    Sampling,
    SequenceRequest,
    Tokenized,
    unpadded,
)
from steadylm.core.unsupported import refuse_unsupported
from steadylm.serving.call import Sample
from steadylm.text.stream import StopStrings, TextStream
from steadylm.text.vocabulary import Vocabulary

MAX_SAMPLES = 1024
"""Batch rows times `num_return_sequences`."""


class Intake:
    def __init__(self, vocabulary: Vocabulary, end_tokens: set[int], max_seq_len: int) -> None:
        self._vocabulary, self._max_seq_len = vocabulary, max_seq_len
        self._end_tokens = {token for token in end_tokens if 0 <= token < vocabulary.size}
        self._ids = itertools.count()

    def read(self, rows: list[Row]) -> tuple[Delivery, list[Sample]]:
        """Raises RequestError, naming the field and its limit."""
        delivery = self._delivery(rows)
        samples = [sample for index, row in enumerate(rows) for sample in self._samples(row, index, delivery)]
        return delivery, samples

    def _delivery(self, rows: list[Row]) -> Delivery:
        first, *others = (parse(Delivery, row, self._vocabulary.size) for row in rows)
        for name in fields_of(Delivery):
            if any(getattr(other, name) != getattr(first, name) for other in others):
                raise RequestError(f"{name} must be the same in every batch row")
        if (count := len(rows) * first.num_return_sequences) > MAX_SAMPLES:
            raise RequestError(f"num_return_sequences times the batch rows is {count}; the limit is {MAX_SAMPLES}")
        return dataclasses.replace(
            first,
            ticket=first.ticket or uuid.uuid4().hex,
            return_output_ids=first.return_output_ids or "prompt_source" not in rows[0],
        )

    def _samples(self, row: Row, batch_index: int, delivery: Delivery) -> Iterator[Sample]:
        refuse_unsupported(row)
        tokenized = parse(Tokenized, row, self._vocabulary.size)
        completion = parse(Completion, row, self._vocabulary.size)
        prompt_ids, sampling = self._prompt(tokenized), self._sampling(row, tokenized, completion)
        stops, group = StopStrings(completion.stop_words), next(self._ids)
        priority = delivery.priority or DEFAULT_PRIORITY
        echoed_ids = () if completion.exclude_input_in_output or delivery.stream else prompt_ids
        lists = (sampling.logit_bias_ids, *sampling.stop_words_list, *tokenized.bad_words_list, *completion.stop_words)
        shared_size = sum(map(len, lists))
        for index in range(delivery.num_return_sequences):
            text = TextStream(self._vocabulary, stops, completion.skip_special_tokens)
            text.echo(echoed_ids)
            request = SequenceRequest(
                next(self._ids), group, index, prompt_ids, sampling, tokenized.bad_words_list, priority
            )
            yield Sample(request, batch_index, text, echoed_ids, size=len(prompt_ids) + shared_size * (index == 0))

    def _prompt(self, tokenized: Tokenized) -> tuple[int, ...]:
        name = tokenized.prompt_source or "input_ids"
        prompt_ids = unpadded(tokenized.input_ids or (), tokenized.input_lengths)
        if not prompt_ids:
            raise RequestError(f"{name} is missing or empty; a prompt needs at least 1 token")
        if len(prompt_ids) >= self._max_seq_len:
            raise RequestError(
                f"{name} has {len(prompt_ids)} tokens; the limit is {self._max_seq_len - 1},"
                f" as prompt and output together must fit in {self._max_seq_len} (max_seq_len)"
            )
        return prompt_ids

    def _sampling(self, row: Row, tokenized: Tokenized, completion: Completion) -> Sampling:
        """The row's sampling parameters with every default resolved, so that they alone decide the answer."""
        sampling = parse(Sampling, row, self._vocabulary.size)
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            least, most = (fields_of(Sampling)[name].spelling_in(row) for name in ("min_tokens", "max_tokens"))
            raise RequestError(
                f"{least} must be at most {most}, which is {sampling.max_tokens}, not {sampling.min_tokens}"
            )
        narrowed = sampling.top_k > 0 or sampling.top_p > 0 or sampling.min_p > 0
        temperature = sampling.temperature if "temperature" in row else float(narrowed)
        bias = self._bias(sampling, tokenized)
        return dataclasses.replace(
            sampling,
            temperature=0.0 if sampling.top_k == 1 else temperature,
            seed=secrets.randbits(64) if sampling.seed is None else sampling.seed,
            detect_loops=sampling.detect_loops and not completion.ignores_eos,
            logit_bias_ids=tuple(bias),
            logit_bias_values=tuple(bias.values()),
            stop_token_ids=tuple(sorted(self._stop_tokens(sampling, completion))),
        )

    def _bias(self, sampling: Sampling, tokenized: Tokenized) -> dict[int, float]:
        ids, values, dense = sampling.logit_bias_ids, sampling.logit_bias_values, tokenized.embedding_bias
        if len(ids) != len(values):
            raise RequestError(f"logit_bias_ids has {len(ids)} items, but logit_bias_values {len(values)}")
        if len(dense) not in (0, self._vocabulary.size):
            raise RequestError(
                f"embedding_bias must have {self._vocabulary.size} items, one for each token, not {len(dense)}"
            )
        bias: dict[int, float] = defaultdict(float)
        for token, value in itertools.chain(zip(ids, values, strict=True), enumerate(dense)):
            if value:
                bias[token] += value
        if len(bias) > MAX_BIASES:
            raise RequestError(f"embedding_bias brings the biased tokens to {len(bias)}; the limit is {MAX_BIASES}")
        return bias

    def _stop_tokens(self, sampling: Sampling, completion: Completion) -> set[int]:
        special = self._vocabulary.special  # left out of the text, so a stop string would never match them there
        tokens = {*sampling.stop_token_ids, *(special[word] for word in completion.stop_words if word in special)}
        if completion.ignores_eos:
            return tokens
        return tokens | self._end_tokens | ({completion.end_id} if completion.end_id is not None else set())
