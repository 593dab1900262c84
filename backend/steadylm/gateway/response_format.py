"""The request fields that ask for structured output, and the input tensors that they become."""

import re
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from steadylm.gateway.errors import ApiError
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text, unsupported
from steadylm.text.tool_parsers.formats import REASONING_PARSERS

OutputSpec = tuple[str, str]
"""The kind of structured output, and its text."""

_ANY_OBJECT = ("json", "")
_FREE_WHITESPACE = unsupported("a choice of white space")
# In a GBNF or Lark grammar: a string, a regex, a class of characters or a comment, or else a token such as `<think>`.
_GRAMMAR_PIECE = re.compile(
    r'"(?:\\.|[^"\\\n])*+"?|(?:#|//).*|/(?:\\.|[^/\\\n])*+/?|\[(?:\\.|[^\]\\\n])*+\]?|(?P<token><[^\s<>]++>)'
)


class ResponseFormat(RequestPart):
    type: Literal["text", "json_object", "json", "json_schema", "regex", "ebnf", "grammar", "choice", "structural_tag"]
    schema_: JsonObject | None = Field(None, alias="schema")
    json_schema: JsonObject | None = None
    strict: bool = False
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    choice: FailFastList[str] | None = None
    choices: FailFastList[str] | None = None
    format: JsonObject | None = Field(default=None, description="For a structural tag.")
    structures: FailFastList[JsonObject] | None = Field(
        default=None, description="For a structural tag in the older form."
    )
    triggers: FailFastList[str] | None = Field(default=None, description="For a structural tag in the older form.")

    def to_spec(self, param: str) -> OutputSpec | None:
        """The kind of structured output and its text, or None for plain text."""
        schema, choices = self._schema(), self.choice or self.choices
        match self.type:
            case "text":
                return None
            case "json_object" | "json" if schema is None:
                return _ANY_OBJECT
            case "json_object" | "json" | "json_schema":
                key, kind, text = "schema", "json_schema", None if schema is None else json_text(schema)
            case "regex":
                key, kind, text = "regex", "regex", self.regex
            case "choice":
                key, kind, text = "choice", "choice", json_text(choices) if choices else None
            case "structural_tag":
                tag = {name: value for name in ("format", "structures", "triggers") if (value := getattr(self, name))}
                key, kind, text = "format", "structural_tag", json_text(tag) if tag else None
            case _:
                key, kind, text = self.type, "ebnf_grammar", self.ebnf or self.grammar
        if not text:
            raise ApiError.invalid(param, f"has the type {self.type}, but no {key}")
        return kind, text

    def _schema(self) -> Any:
        """The schema, with `strict` in the form in which Triton's own clients give it."""
        schema, strict = self.schema_, self.strict
        if self.json_schema is not None:  # OpenAI wraps the schema with a name, and trtllm-serve also takes it bare
            wrapped = "schema" in self.json_schema or self.json_schema.keys() <= {"name", "description", "strict"}
            schema = self.json_schema.get("schema") if wrapped else self.json_schema
            strict |= wrapped and bool(self.json_schema.get("strict"))
        if strict and isinstance(schema, dict) and isinstance(options := schema.get("x-guidance", {}), dict):
            return schema | {"x-guidance": {"lenient": False} | options}
        return schema


class StructuredOutputs(RequestPart):
    """vLLM's `structured_outputs`."""

    model_config = ConfigDict(extra="forbid")

    json_: JsonObject | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: JsonObject | str | None = None
    whitespace_pattern: Annotated[str, _FREE_WHITESPACE] = ""
    disable_additional_properties: Annotated[bool, unsupported("changing the schema")] = False
    disable_any_whitespace: bool | None = Field(None, description="No effect: JSON always comes on one line.")
    disable_fallback: bool | None = Field(None, description="No effect: there is one backend.")


class StructuredOutputFields(RequestPart):
    """For completions and chat completions."""

    model_config = ConfigDict(extra="forbid")

    response_format: ResponseFormat | None = None

    # vLLM's extensions, new and old
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    structural_tag: JsonObject | str | None = None
    guided_whitespace_pattern: Annotated[str, _FREE_WHITESPACE] = ""
    guided_decoding_backend: str | None = Field(None, description="No effect: there is one backend.")

    @property
    def output_field(self) -> str:
        """The field that asks for structured output, for error messages."""
        return next(iter(self._output_specs()), "response_format")

    def output_spec(self) -> OutputSpec | None:
        specs = self._output_specs()
        if len(set(specs.values())) > 1:
            first, *others = specs
            raise ApiError.invalid(first, f"cannot go with {' and '.join(others)}; give one format")
        return next(iter(specs.values()), None)

    def _output_specs(self) -> dict[str, OutputSpec]:
        """By the name of the field."""
        guides: list[tuple[str, str, Any]] = [
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "ebnf_grammar", self.guided_grammar),
            ("structural_tag", "structural_tag", self.structural_tag),
        ]
        if outputs := self.structured_outputs:
            guides += [
                ("structured_outputs.json", "json_schema", outputs.json_),
                ("structured_outputs.regex", "regex", outputs.regex),
                ("structured_outputs.choice", "choice", outputs.choice),
                ("structured_outputs.grammar", "ebnf_grammar", outputs.grammar),
                ("structured_outputs.structural_tag", "structural_tag", outputs.structural_tag),
                ("structured_outputs.json_object", "json", "" if outputs.json_object else None),
            ]
        specs = {
            name: (kind, guide if isinstance(guide, str) else json_text(guide))
            for name, kind, guide in guides
            if guide is not None
        }
        spec = self.response_format.to_spec("response_format") if self.response_format else None
        # Clients that send a schema in vLLM's fields often ask for a JSON object as well.
        if spec and not (spec == _ANY_OBJECT and any(kind == "json_schema" for kind, _ in specs.values())):
            specs["response_format"] = spec
        return specs


def structured_output_inputs(spec: OutputSpec | None) -> dict[str, Any]:
    return {"guided_decoding_guide_type": spec[0], "guided_decoding_guide": spec[1]} if spec else {}


def describes_whole_output(spec: OutputSpec, reasoning_format: str | None) -> bool:
    """Whether the format has to apply from the first token: it has a place for the reasoning, or it names a token."""
    kind, text = spec
    if kind in ("json", "json_schema"):
        return False
    if reasoning_format and REASONING_PARSERS[reasoning_format].end in text.replace("\\", ""):
        return True
    return kind == "ebnf_grammar" and "<" in text and any(each["token"] for each in _GRAMMAR_PIECE.finditer(text))
