"""The request fields that ask for structured output, and the input tensors that they become."""

from typing import Literal

from pydantic import ConfigDict, Field

from steadylm.gateway.errors import ApiError
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text

OutputSpec = tuple[str, str]
"""The kind of structured output, and its text."""


class ResponseFormat(RequestPart):
    type: Literal["text", "json_object", "json", "json_schema", "regex", "ebnf", "grammar", "choice"]
    schema_: JsonObject | None = Field(None, alias="schema")
    json_schema: JsonObject | None = None
    strict: bool = False
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    choice: FailFastList[str] | None = None
    choices: FailFastList[str] | None = None

    def to_spec(self, param: str) -> OutputSpec | None:
        """The kind of structured output and its text, or None for plain text."""
        schema = self.schema_
        if self.json_schema is not None:  # OpenAI wraps the schema with a name, and trtllm-serve also takes it bare
            wrapped = "schema" in self.json_schema or self.json_schema.keys() <= {"name", "description", "strict"}
            schema = self.json_schema.get("schema") if wrapped else self.json_schema
        choices = self.choice or self.choices
        match self.type:
            case "text":
                return None
            case "json_object" | "json" if schema is None:
                return "json", ""
            case "json_object" | "json" | "json_schema":
                key, kind, text = "schema", "json_schema", None if schema is None else json_text(schema)
            case "regex":
                key, kind, text = "regex", "regex", self.regex
            case "choice":
                key, kind, text = "choice", "choice", json_text(choices) if choices else None
            case _:
                key, kind, text = self.type, "ebnf_grammar", self.ebnf or self.grammar
        if not text:
            raise ApiError.invalid(param, f"has the type {self.type}, but no {key}")
        return kind, text


class StructuredOutputFields(RequestPart):
    """For completions and chat completions."""

    model_config = ConfigDict(extra="forbid")

    response_format: ResponseFormat | None = None

    @property
    def output_field(self) -> str:
        """The field that asks for structured output, for error messages."""
        return "response_format"

    def output_spec(self) -> OutputSpec | None:
        return self.response_format.to_spec("response_format") if self.response_format else None


def structured_output_inputs(spec: OutputSpec | None) -> dict[str, str]:
    return {"guided_decoding_guide_type": spec[0], "guided_decoding_guide": spec[1]} if spec else {}
