"""The /v1/chat/completions API."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from steadylm.gateway.choices import ChoicesBody, choice, full_response, stream_chunks, token_usage
from steadylm.gateway.conversation import (
    MAX_TOOLS,
    AssistantTurn,
    Conversation,
    Function,
    ToolMode,
    ToolName,
)
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest, Generation, OutputDelta
from steadylm.gateway.images import images_in
from steadylm.gateway.logprobs import LogprobOptions, chat_logprobs
from steadylm.gateway.messages import ChatMessage, TemplateFields
from steadylm.gateway.request_body import (
    INT32_MAX,
    FailFastList,
    JsonObject,
    RequestPart,
    TokenId,
    bounded_like,
    unsupported,
)
from steadylm.protocol.response import ServerInfo
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart

_TEMPLATE_DEFAULTS: JsonObject = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "add_special_tokens": False,
    "enable_thinking": None,
    "reasoning_effort": None,
    "chat_template": "",
    "chat_template_kwargs": {},
    "documents": [],
}
"""The fields that shape the prompt, each with the value that asks for nothing."""


def _check_not_custom(kind: Any) -> Any:
    if kind == "custom":
        raise ValueError("is custom, but a chat has only function tools; use a function, or /v1/responses")
    return kind


class FunctionTool(RequestPart):
    type: Annotated[Literal["function"], BeforeValidator(_check_not_custom)] = "function"
    function: Function


class _Named(RequestPart):
    name: ToolName


class _NamedTool(RequestPart):
    type: Literal["function"] = "function"
    function: _Named


class _AllowedTools(RequestPart):
    mode: Literal["auto", "required"]
    tools: FailFastList[_NamedTool] = Field(max_length=MAX_TOOLS)


class ToolChoice(RequestPart):
    """`type` names the field that is required. With a union of two classes, an error would blame the `type`."""

    type: Literal["function", "allowed_tools"] = "function"
    function: _Named | None = None
    allowed_tools: _AllowedTools | None = None


class ChatRequest(ChoicesBody, TemplateFields):
    messages: FailFastList[ChatMessage]
    max_tokens: int | None = bounded_like("max_tokens")
    max_completion_tokens: int | None = bounded_like("max_tokens")
    logprobs: bool = False
    top_logprobs: int = bounded_like("num_top_tokens", 0)
    tools: FailFastList[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="A variable for the chat template.")
    include_reasoning: bool = Field(True, description="False leaves `reasoning_content` out of the answer.")
    thinking_token_budget: int | None = Field(None, ge=-1, le=INT32_MAX, description="-1 means no limit.")
    functions: FailFastList[Function] = Field([], max_length=MAX_TOOLS, description="The older form of `tools`.")
    function_call: Literal["none", "auto"] | _Named | None = Field(None, description="The older form of `tool_choice`.")
    echo: bool = Field(False, description="Begin with the last message, if it is the assistant's.")
    prompt_token_ids: FailFastList[TokenId] = Field([], description="Used instead of `messages`.")

    modalities: Annotated[FailFastList[str], unsupported("any output but text", ["text"])] = []
    audio: Annotated[Any, unsupported("audio")] = None
    web_search_options: Annotated[Any, unsupported("web search")] = None
    moderation: Annotated[Any, unsupported("moderation")] = None
    return_prompt_text: Annotated[bool, unsupported("returning the prompt", advice="use /tokenize")] = False
    # vLLM's options for images, audio and video. They are refused in a request that has an image.
    media_io_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None
    # These configure OpenAI's own service. They are accepted and have no effect.
    store: bool | None = None
    metadata: JsonObject | None = None
    prediction: JsonObject | None = None
    service_tier: str | None = None
    verbosity: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    def chosen_tools(self) -> tuple[list[Function], ToolMode, str | None]:
        """The functions that the model may call, the mode, and the name of the function that it must call."""
        if self.functions or self.function_call not in (None, "none"):
            return self._chosen_functions()
        functions, tool_choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(tool_choice, str):
            return functions, tool_choice, None
        if tool_choice.type == "function" and tool_choice.function:
            return functions, "required", tool_choice.function.name
        if tool_choice.type == "function" or not tool_choice.allowed_tools:
            raise ApiError.invalid(f"tool_choice.{tool_choice.type}", "is required")
        allowed = {tool.function.name for tool in tool_choice.allowed_tools.tools}
        if not allowed <= {function.name for function in functions}:
            raise ApiError.invalid("tool_choice", "allows a function that is not in tools")
        return [function for function in functions if function.name in allowed], tool_choice.allowed_tools.mode, None

    def check_no_template_fields(self) -> None:
        for name, neutral in _TEMPLATE_DEFAULTS.items():
            if getattr(self, name) not in (None, neutral):
                raise ApiError.invalid(name, "cannot go with prompt_token_ids, as no chat template is then applied")

    def check_goes_with_images(self) -> None:
        if self.prompt_token_ids:
            raise ApiError.invalid("prompt_token_ids", "cannot go with images, as the messages are then not read")
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(self, name):
                raise ApiError.invalid(name, "cannot be set for one request; the server's settings size the images")

    def _chosen_functions(self) -> tuple[list[Function], ToolMode, str | None]:
        """`chosen_tools` for the older fields."""
        if self.tools or self.tool_choice != "auto":
            field = "functions" if self.functions else "function_call"
            raise ApiError.invalid(field, "is an older form, and cannot go with tools or tool_choice; send only those")
        names = [function.name for function in self.functions]
        if len(set(names)) < len(names):
            raise ApiError.invalid("functions", "has two functions of one name")
        if not isinstance(self.function_call, _Named):
            return self.functions, self.function_call or "auto", None
        if self.function_call.name not in names:
            raise ApiError.invalid("function_call", "asks for a function that is not in functions")
        return self.functions, "required", self.function_call.name


class ChatHandler:
    def __init__(self, body: ChatRequest, server_info: ServerInfo) -> None:
        self._body, self._server_info, self._adapter = body, server_info, body.chosen_adapter(server_info)
        self._header = body.response_header("chatcmpl", "chat.completion", self._adapter or server_info.model_name)
        self.id: str = self._header["id"]
        functions, mode, name = body.chosen_tools()
        self.conversation = Conversation(
            messages=[message.for_template(index) for index, message in enumerate(body.messages)],
            functions=functions,
            mode=mode,
            name=name,
            parallel=body.parallel_tool_calls and not body.functions,
            output_spec=body.output_spec(),
            server_info=server_info,
            thinking_budget=None if body.thinking_token_budget == -1 else body.thinking_token_budget,
        )
        self.echoes = bool(self._echo())
        self._logprob_options = LogprobOptions(body.top_logprobs, body.return_tokens_as_token_ids)
        self._turns: dict[int, AssistantTurn] = {}
        self._num_calls: dict[int, int] = {}

    def generate_request(self) -> GenerateRequest:
        body, conversation = self._body, self.conversation
        if body.top_logprobs and not body.logprobs:
            raise ApiError.invalid("top_logprobs", "needs logprobs to be true")
        if images_in(conversation.messages):
            body.check_goes_with_images()
        body.check_echo(len(self._echo().get("content", "")), "characters")
        inputs = body.choices_inputs(body.top_logprobs if body.logprobs else None, self._server_info)
        inputs |= conversation.output_inputs()
        if body.prompt_token_ids:
            body.check_no_template_fields()
            if self.echoes and body.return_receipt:
                raise ApiError.invalid("return_receipt", "cannot cover an echo of messages that the model never reads")
            inputs |= {"input_ids": body.prompt_token_ids}
        else:
            inputs |= conversation.prompt_inputs() | body.template_inputs(reasoning_effort=body.reasoning_effort)
        inputs |= {"max_tokens": body.max_completion_tokens or body.max_tokens, "adapter": self._adapter}
        names = body.field_names() | conversation.field_names() | {"input_ids": "prompt_token_ids"}
        if body.functions:
            names |= {tensor: "functions" for tensor, field in names.items() if field == "tools"}
        return GenerateRequest([inputs], names)

    async def full_response(self, generation: Generation) -> JsonObject:
        return await full_response(
            generation, self._body, self._header, self._full_choice, _usage, self._body.prompt_fields
        )

    def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject | str]:
        header = self._header | {"object": "chat.completion.chunk"}
        return stream_chunks(generation, self._body, header, self._streamed_choices, _usage, self._body.prompt_fields)

    def _full_choice(self, output: OutputDelta) -> JsonObject:
        message: JsonObject = {"role": "assistant"} | self._message_delta(output)
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if self._num_calls[output.index] else "")
        return self._choice(output, message=message)

    def _streamed_choices(self, output: OutputDelta) -> Iterator[JsonObject]:
        if output.index not in self._turns:
            opening = {"role": "assistant", "content": ""}
            yield {"index": output.index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = self._message_delta(output)
        if delta or output.finish_reason or self._body.logprobs or self._body.return_token_ids:
            yield self._choice(output, delta=delta)

    def _choice(self, output: OutputDelta, **contents: JsonObject) -> JsonObject:
        body, fields = self._body, choice(output, logprobs=None, **contents)
        if body.logprobs:
            fields["logprobs"] = {"content": chat_logprobs(body.shown_logprobs(output), self._logprob_options)}
        if body.return_token_ids:
            fields["token_ids"] = output.sampled_ids
        if output.finish_reason == "stop":
            turn = self._turns[output.index]
            fields["stop_reason"] = turn.schema_mismatch or output.stop_reason
            if self._num_calls[output.index] and (turn.schema_mismatch or not turn.was_cut_in_call):
                fields["finish_reason"] = "function_call" if body.functions else "tool_calls"
        return fields

    def _message_delta(self, output: OutputDelta) -> JsonObject:
        """What the output adds to its choice's message."""
        index, delta = output.index, {}
        if index not in self._turns:
            self._turns[index], self._num_calls[index] = AssistantTurn(self.conversation, output), 0
            delta = self._echo()
        for event in self._turns[index].read(output):
            match event:
                case ContentDelta(text):
                    delta["content"] = delta.get("content", "") + text
                case ReasoningDelta(text) if self._body.include_reasoning:
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case ToolCallStart(name):
                    call_id = self.conversation.new_call_id(name, self._num_calls[index])
                    call = {"index": self._num_calls[index], "id": call_id, "type": "function"}
                    delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})
                    self._num_calls[index] += 1
                case ArgumentsDelta(text):
                    continued = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        if self._body.functions and "tool_calls" in delta:  # the older form has at most one call, and no id
            delta["function_call"] = delta.pop("tool_calls")[0]["function"]
        return delta

    def _echo(self) -> JsonObject:
        last = self.conversation.messages[-1:] if self._body.echo else []
        return {"content": last[0]["content"]} if last and last[0]["role"] == "assistant" and last[0]["content"] else {}


def _usage(generation: Generation) -> JsonObject:
    return token_usage(generation) | {"completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens}}
