"""A chat's messages, and the request fields that control how the chat template renders them."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from steadylm.gateway.images import ChatContent, ImageSource, chat_content
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, json_text, unsupported


class _ImageUrl(RequestPart):
    url: str


class ContentPart(RequestPart):
    """A text or an image, in the form of either of OpenAI's APIs."""

    type: Literal["text", "input_text", "output_text", "refusal", "image_url", "input_image"] = Field(
        description="Audio, video and files are refused."
    )
    text: str = ""
    refusal: str = ""
    image_url: str | _ImageUrl | None = Field(default=None, description="A `data:` URL, or one on an allowed host.")
    file_id: Annotated[str | None, unsupported("an uploaded file", advice="send a data: URL in image_url")] = None
    detail: str | None = Field(default=None, description="No effect: the server's settings decide an image's size.")

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        key = "image_url" if self.is_image else "refusal" if self.type == "refusal" else "text"
        if key not in self.model_fields_set:
            raise ValueError(f"has the type {self.type}, but no {key}")
        if self.url and not self.is_image:
            raise ValueError(f"has the type {self.type}, and an image_url; give the image a part of its own")
        if self.text and self.is_image:
            raise ValueError(f"has the type {self.type}, and a text; give the text a part of its own")
        return self

    @property
    def is_image(self) -> bool:
        return self.type in ("image_url", "input_image")

    @property
    def url(self) -> str:
        return self.image_url.url if isinstance(self.image_url, _ImageUrl) else self.image_url or ""


def content_for_template(content: str | list[ContentPart], place: str) -> ChatContent:
    """`place` is where the content is in the request, such as `messages[2].content`."""
    if isinstance(content, str):
        return content
    return chat_content(
        ImageSource(f"{place}[{index}]", url=part.url) if part.is_image else part.text or part.refusal
        for index, part in enumerate(content)
    )


class ChatMessage(RequestPart):
    """Any other key, such as `tool_calls`, goes to the chat template as it is."""

    model_config = ConfigDict(extra="allow")

    role: Annotated[str, Field(pattern=r"^\w{1,64}$")]
    content: str | FailFastList[ContentPart] | None = None
    audio: Annotated[Any, unsupported("audio")] = None

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        """Null content is empty. Only the assistant may leave the key out, so that a misspelled key is noticed."""
        if not isinstance(given, dict):
            return given
        fields = {key: value for key, value in given.items() if value is not None}
        return {"content": ""} | fields if "content" in given or given.get("role") == "assistant" else fields

    def for_template(self, index: int) -> JsonObject:
        message = {**(self.model_extra or {}), "role": self.role}
        if self.content is None:
            return message
        return message | {"content": content_for_template(self.content, f"messages[{index}].content")}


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
