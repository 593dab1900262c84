"""Structured output, from a grammar to the tokens that it allows."""

import json
import pathlib
import random
import re
import time

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from tokenizers import Tokenizer

from steadylm.protocol.errors import RequestError
from steadylm.text.structured_output import TokenizerInfo
from steadylm.text.structured_output.grammar import build_grammar
from steadylm.text.structured_output.matcher import GrammarCompiler
from steadylm.text.tool_parsers.tool_choice import ToolDefinition, build_tool_choice_schema

SQL = r"""
root ::= select ";"
select ::= "SELECT " columns " FROM " (name | "(" select ")") (" WHERE " expression)?
columns ::= "*" | expression (" AS " name)? ("," space expression)*
expression ::= term (space ("=" | "<" | "+" | "AND" | "OR") space term)*
term ::= name ("." name)? | [0-9]+ | "'" [^']* "'" | name "(" columns ")" | "(" expression ")"
name ::= [a-zA-Z_] [a-zA-Z0-9_]*
space ::= [ \n]*
"""
NAMES = ["".join(random.Random(seed).choices("abcdefgh", k=12)) for seed in range(5000)]
TOOLS = [ToolDefinition(name, {"properties": {name: {"type": "string"}}}, False) for name in NAMES[:512]]


class Grammars:
    def __init__(self, tokenizer, vocabulary):
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.add_tokens(["<think>", "</think>"])
        self.token_bytes = vocabulary.token_bytes
        self._bytes = {vocabulary.token_bytes(token): token for token in range(vocabulary.size)}
        self._compiler = GrammarCompiler(
            TokenizerInfo(backend.to_str(), backend.get_vocab_size(), (tokenizer.eos_token_id,))
        )

    def matcher(self, kind, spec):
        text = spec if isinstance(spec, str) else json.dumps(spec)
        return self._compiler.create_matcher(build_grammar(self._compiler, kind, text))

    def allows(self, kind, spec, text):
        """Whether the grammar accepts `text`. The text is consumed byte by byte, with a mask for each."""
        matcher = self.matcher(kind, spec)
        for token in (self._bytes[bytes([byte])] for byte in text.encode()):
            if not matcher.allowed_tokens()[0][token]:
                return False
            matcher.consume([token])
        return matcher.allowed_tokens()[1]


@pytest.fixture(scope="module")
def grammars(tokenizer, vocabulary):
    return Grammars(tokenizer, vocabulary)


@pytest.mark.parametrize(
    ("kind", "spec", "pattern"),
    [
        ("regex", "<think>[a-z]{3}</think>(yes|no)", "<think>[a-z]{3}</think>(yes|no)"),
        ("json_schema", {"enum": ["<think>"]}, '"<think>"'),
        ("ebnf_grammar", 'root ::= "<think>"', "<think>"),
        ("choice", ["a▁b"], "a▁b"),
        ("choice", ["</s><|im_end|>🙂\x7f"], r"</s><\|im_end\|>🙂\x7f"),
    ],
)
def test_a_grammar_may_spell_what_the_tokenizer_would_change(grammars, kind, spec, pattern):
    matcher, output = grammars.matcher(kind, spec), b""
    while len(allowed := matcher.allowed_tokens()[0].nonzero()[0]):
        matcher.consume([int(allowed[-1])])
        output += grammars.token_bytes(allowed[-1])
    assert (matcher.error, matcher.allowed_tokens()[1]) == ("", True)
    assert re.fullmatch(pattern, output.decode())


@pytest.mark.parametrize("letters", ["a-z ", "a"])
def test_an_ambiguous_grammar_fails_before_it_has_cost_much(grammars, letters):
    grammar, began_at_s = f'start: s "!"\ns: s s | C\nC: /[{letters}]/', time.thread_time()
    assert not grammars.allows("ebnf_grammar", grammar, "a" * 250 + "!")
    assert time.thread_time() - began_at_s < 2


@pytest.mark.parametrize(
    ("kind", "spec", "text"),
    [
        ("ebnf_grammar", SQL, "SELECT count(a.b) AS n, c FROM (SELECT * FROM t) WHERE (x + 1) < y AND z = 'w';"),
        ("choice", NAMES, NAMES[-1]),
        ("json_schema", {"enum": NAMES}, json.dumps(NAMES[-1])),
        (
            "json_schema",
            build_tool_choice_schema(TOOLS, None, True),
            json.dumps([{"name": NAMES[9], "arguments": {}}] * 8),
        ),
        (
            "json_schema",
            ChatCompletion.model_json_schema() | {"x-guidance": {"coerce_one_of": True}},
            json.dumps({"id": "a", "choices": [], "created": 1, "model": "b", "object": "chat.completion"}),
        ),
    ],
    ids=["sql", "choices", "enum", "tools", "pydantic"],
)
def test_large_honest_grammars_are_within_the_limits(grammars, kind, spec, text):
    assert grammars.allows(kind, spec, text)


def test_a_format_is_enforced_if_it_can_be_and_is_otherwise_an_annotation(grammars):
    for kind in (pydantic.UUID4, pathlib.Path, bytes, pydantic.SecretStr):
        assert grammars.allows("json_schema", pydantic.TypeAdapter(list[kind]).json_schema(), '["x"]')
    assert not grammars.allows("json_schema", {"type": "string", "format": "date"}, '"x"')

    properties = {"format": {"const": {"format": "a"}}, "enum": {"type": "string", "format": "b"}}
    schema = {"properties": properties, "required": list(properties)}
    assert grammars.allows("json_schema", schema, '{"format": {"format": "a"}, "enum": "x"}')
    assert not grammars.allows("json_schema", schema, '{"format": {}, "enum": "x"}')


def test_a_schemas_refusal_tells_of_the_schema_alone(grammars):
    with pytest.raises(RequestError, match=r"json_schema: 'Invalid type: nothing'$"):
        grammars.matcher("json_schema", {"type": "nothing"})
