"""Validates each guide in a sandbox before an engine sees it, and each finished output against its schemas."""

import dataclasses
import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
from cachetools import LRUCache, cached

from steadylm.protocol.errors import RequestError, Status
from steadylm.protocol.grammar import Grammar
from steadylm.text.sandbox import Sandbox, SandboxJob
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.structured_output.output_checker import FinishedOutput, OutputChecker
from steadylm.text.tool_parsers.formats import REASONING_PARSERS
from steadylm.text.tool_parsers.output_format import OutputFormat
from steadylm.text.tool_parsers.turn import PROMPT_TAIL_TOKENS, TURN_GUIDE_TYPE, ReasoningState
from steadylm.text.vocabulary import Vocabulary

_MAX_CACHED = 256


class StructuredOutputSpec(NamedTuple):
    kind: str
    text: str
    reasoning_state: ReasoningState = ReasoningState.CLOSED


class _Result(NamedTuple):
    grammar: Grammar | None = None
    error_text: str = ""


class GrammarValidator:
    """Safe to use from several threads."""

    def __init__(self, tokenizer_info: TokenizerInfo, vocabulary: Vocabulary, output_format: OutputFormat) -> None:
        self._vocabulary = vocabulary
        self._reasoning = REASONING_PARSERS[output_format.reasoning_format] if output_format.has_reasoning else None
        format_json = msgspec.json.encode(output_format).decode()
        for_grammars = tokenizer_info.tokenizer_json, tokenizer_info.num_tokens, tokenizer_info.eos_token_ids
        self._sandbox = Sandbox(_grammar_job, json.dumps([for_grammars, format_json]))
        self._results: LRUCache[StructuredOutputSpec, _Result] = LRUCache(_MAX_CACHED)
        self._cached_validate = cached(self._results, key=lambda spec: spec, lock=threading.Lock())(self._validate)
        self._checker = OutputChecker(output_format)

    def spec(self, kind: str, text: str, prompt_ids: Sequence[int]) -> StructuredOutputSpec:
        """The grammar of an assistant's turn also depends on whether the prompt has opened or closed the reasoning."""
        if kind != TURN_GUIDE_TYPE:
            return StructuredOutputSpec(kind, text)
        return StructuredOutputSpec(kind, text, ReasoningState.after(self._ending(prompt_ids), self._reasoning))

    def is_cached(self, spec: StructuredOutputSpec) -> bool:
        return spec in self._results

    def get_grammar(self, spec: StructuredOutputSpec) -> Grammar:
        """Raises RequestError. This blocks unless `is_cached`."""
        grammar, error_text = self._cached_validate(spec)
        if grammar is None:
            raise RequestError.from_wire(error_text)
        return grammar

    def check_output(
        self, spec: StructuredOutputSpec, user: str, prompt_ids: Sequence[int], output_ids: Sequence[int]
    ) -> Future[str | None]:
        """Start to validate a finished output. Without a `user`, the requests with one guide share their turns."""

        def read_output() -> FinishedOutput:
            text = self._vocabulary.join_bytes(output_ids, skip_special_tokens=False).decode(errors="replace")
            return FinishedOutput(spec.kind, spec.text, text, self._ending(prompt_ids))

        return self._checker.start(user or spec, read_output)

    def close(self) -> None:
        self._sandbox.close()
        self._checker.close()

    def _ending(self, prompt_ids: Sequence[int]) -> str:
        known_ids = (token for token in prompt_ids[-PROMPT_TAIL_TOKENS:] if 0 <= token < self._vocabulary.size)
        return self._vocabulary.decode(known_ids, skip_special_tokens=False)

    def _validate(self, spec: StructuredOutputSpec) -> _Result:
        try:
            grammar = self._sandbox.run(json.dumps(spec), "guided_decoding_guide")
        except RequestError as error:
            if error.code.status is not Status.INVALID_ARG:
                raise
            return _Result(error_text=error.to_wire())
        return _Result(msgspec.convert(json.loads(grammar), Grammar))


def _grammar_job(setup: str) -> SandboxJob[str]:
    from steadylm.text.structured_output.grammar import build_grammar
    from steadylm.text.structured_output.matcher import GrammarCompiler

    (tokenizer_json, num_tokens, eos_token_ids), format_json = json.loads(setup)
    compiler = GrammarCompiler(TokenizerInfo(tokenizer_json, num_tokens, tuple(eos_token_ids)), max_compiled=0)
    output_format = msgspec.json.decode(format_json, type=OutputFormat)

    def job(spec: str) -> str:
        kind, text, state = json.loads(spec)
        return json.dumps(dataclasses.asdict(build_grammar(compiler, kind, text, output_format, ReasoningState(state))))

    return job
