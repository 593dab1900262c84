"""A chat's messages, and the request fields that control how the chat template renders them."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text, unsupported


class TextPart(RequestPart):
    type: Literal["text", "input_text", "output_text", "refusal"] = Field(description="Images and audio are refused.")
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if (key := "refusal" if self.type == "refusal" else "text") not in self.model_fields_set:
            raise ValueError(f"has the type {self.type}, but no {key}")
        return self


def content_text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)


class ChatMessage(RequestPart):
    """Any other key, such as `tool_calls`, goes to the chat template as it is."""

    model_config = ConfigDict(extra="allow")

    role: Annotated[str, Field(pattern=r"^\w{1,64}$")]
    content: str | FailFastList[TextPart] | None = None
    audio: Annotated[Any, unsupported("audio")] = None

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        """Null content is empty. Only the assistant may leave the key out, so that a misspelled key is noticed."""
        if not isinstance(given, dict):
            return given
        fields = {key: value for key, value in given.items() if value is not None}
        return {"content": ""} | fields if "content" in given or given.get("role") == "assistant" else fields

    def for_template(self) -> JsonObject:
        message = {**(self.model_extra or {}), "role": self.role}
        return message if self.content is None else message | {"content": content_text(self.content)}


class TemplateFields(RequestPart):
    """trtllm-serve's and vLLM's fields for controlling the chat template."""

    model_config = ConfigDict(extra="forbid")

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = Field(None, description="Leave the last message open, and continue it.")
    enable_thinking: bool | None = Field(None, description="A variable for the chat template.")
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject = {}
    documents: FailFastList[JsonObject] | None = None

    def template_inputs(self, **variables: Any) -> dict[str, Any]:
        # DeepSeek's and Granite's templates call the switch `thinking`.
        variables |= dict.fromkeys(("enable_thinking", "thinking"), self.enable_thinking)
        given = {name: value for name, value in {"documents": self.documents, **variables}.items() if value is not None}
        given |= self.chat_template_kwargs
        return {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message or None,
            "add_special_tokens": self.add_special_tokens,
            "chat_template": self.chat_template or None,
            "chat_template_kwargs": json_text(given) if given else None,
        }
