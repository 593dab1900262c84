"""Validates each schema, regex or grammar in a sandbox before an engine sees it, and caches the results."""

import dataclasses
import json
import threading
from typing import NamedTuple

from cachetools import LRUCache, cached

from steadylm.protocol.errors import RequestError, Status
from steadylm.text.sandbox import Sandbox, SandboxJob
from steadylm.text.structured_output import TokenizerInfo

_MAX_CACHED = 256


class StructuredOutputSpec(NamedTuple):
    kind: str
    text: str


class _Result(NamedTuple):
    grammar: str = ""
    error_text: str = ""


class GrammarValidator:
    """Safe to use from several threads."""

    def __init__(self, tokenizer_info: TokenizerInfo) -> None:
        self._sandbox = Sandbox(_grammar_job, json.dumps(dataclasses.astuple(tokenizer_info)))
        self._results: LRUCache[StructuredOutputSpec, _Result] = LRUCache(_MAX_CACHED)
        self._cached_validate = cached(self._results, key=lambda spec: spec, lock=threading.Lock())(self._validate)

    def is_cached(self, spec: StructuredOutputSpec) -> bool:
        return spec in self._results

    def get_grammar(self, spec: StructuredOutputSpec) -> str:
        """Return the llguidance grammar, or raise RequestError. This blocks unless `is_cached`."""
        grammar, error_text = self._cached_validate(spec)
        if error_text:
            raise RequestError.from_wire(error_text)
        return grammar

    def close(self) -> None:
        self._sandbox.close()

    def _validate(self, spec: StructuredOutputSpec) -> _Result:
        try:
            return _Result(grammar=self._sandbox.run(json.dumps(spec), "guided_decoding_guide"))
        except RequestError as error:
            if error.code.status is not Status.INVALID_ARG:
                raise
            return _Result(error_text=error.to_wire())


def _grammar_job(tokenizer_info: str) -> SandboxJob:
    from steadylm.text.structured_output.grammar import GrammarCompiler, build_grammar

    tokenizer_json, num_tokens, eos_token_ids = json.loads(tokenizer_info)
    compiler = GrammarCompiler(TokenizerInfo(tokenizer_json, num_tokens, tuple(eos_token_ids)), max_compiled=0)
    return lambda spec: build_grammar(compiler, *json.loads(spec))
