"""The /v1/chat/completions API."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from steadylm.gateway.choices import ChoicesBody, choice, full_response, response_header, stream_chunks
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
from steadylm.gateway.logprobs import chat_logprobs, output_logprobs
from steadylm.gateway.messages import ChatMessage, TemplateFields
from steadylm.gateway.request_body import FailFastList, JsonObject, RequestPart, TokenId, bounded_like, unsupported
from steadylm.protocol.response import ServerInfo
from steadylm.text.tool_parsers.base import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart


class FunctionTool(RequestPart):
    type: Literal["function"] = "function"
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
    echo: bool = Field(False, description="Begin with the last message, if it is the assistant's.")
    prompt_token_ids: FailFastList[TokenId] = Field([], description="Used instead of `messages`.")

    modalities: Annotated[FailFastList[str], unsupported("any output but text", ["text"])] = []
    audio: Annotated[Any, unsupported("audio")] = None
    web_search_options: Annotated[Any, unsupported("web search")] = None
    functions: Annotated[Any, unsupported("this older form of tools")] = None
    function_call: Annotated[Any, unsupported("this older form of tool_choice", "none")] = None
    # These configure OpenAI's own service. They are accepted and have no effect.
    store: bool | None = None
    metadata: JsonObject | None = None
    prediction: JsonObject | None = None
    service_tier: str | None = None
    verbosity: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None

    def chosen_tools(self) -> tuple[list[Function], ToolMode, str | None]:
        """The functions that the model may call, the mode, and the name of the function that it must call."""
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


class ChatHandler:
    def __init__(self, body: ChatRequest, server_info: ServerInfo) -> None:
        self._body, self._adapter = body, body.chosen_adapter(server_info)
        self._header = response_header("chatcmpl", "chat.completion", self._adapter or server_info.model_name)
        self.id: str = self._header["id"]
        functions, mode, name = body.chosen_tools()
        self._conversation = Conversation(
            messages=[message.for_template() for message in body.messages],
            functions=functions,
            mode=mode,
            name=name,
            parallel=body.parallel_tool_calls,
            output_spec=body.output_spec(),
            server_info=server_info,
        )
        self._turns: dict[int, AssistantTurn] = {}
        self._num_calls: dict[int, int] = {}

    def generate_request(self) -> GenerateRequest:
        body, conversation = self._body, self._conversation
        if body.top_logprobs and not body.logprobs:
            raise ApiError.invalid("top_logprobs", "needs logprobs to be true")
        body.check_echo(len(self._echo().get("content", "")), "characters")
        prompt = conversation.prompt_inputs() | body.template_inputs(reasoning_effort=body.reasoning_effort)
        inputs = body.choices_inputs(body.top_logprobs if body.logprobs else None) | conversation.output_inputs()
        inputs |= {"input_ids": body.prompt_token_ids} if body.prompt_token_ids else prompt
        inputs |= {"max_tokens": body.max_completion_tokens or body.max_tokens, "adapter": self._adapter}
        return GenerateRequest(
            [inputs], body.field_names() | conversation.field_names() | {"input_ids": "prompt_token_ids"}
        )

    async def full_response(self, generation: Generation) -> JsonObject:
        return await full_response(generation, self._body, self._header, self._full_choice)

    def stream_events(self, generation: Generation) -> AsyncIterator[JsonObject | str]:
        header = self._header | {"object": "chat.completion.chunk"}
        return stream_chunks(generation, self._body, header, self._streamed_choices)

    def _full_choice(self, output: OutputDelta) -> JsonObject:
        message: JsonObject = {"role": "assistant"} | self._message_delta(output)
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if "tool_calls" in message else "")
        return self._choice(output, message=message)

    def _streamed_choices(self, output: OutputDelta) -> Iterator[JsonObject]:
        if output.index not in self._turns:
            opening = {"role": "assistant", "content": ""}
            yield {"index": output.index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = self._message_delta(output)
        if delta or output.finish_reason or self._body.logprobs:
            yield self._choice(output, delta=delta)

    def _choice(self, output: OutputDelta, **contents: JsonObject) -> JsonObject:
        logprobs = {"content": chat_logprobs(output_logprobs(output))} if self._body.logprobs else None
        called = (
            output.finish_reason == "stop"
            and self._num_calls[output.index]
            and not self._turns[output.index].was_cut_in_call
        )
        return choice(output, logprobs=logprobs, **contents) | ({"finish_reason": "tool_calls"} if called else {})

    def _message_delta(self, output: OutputDelta) -> JsonObject:
        """What the output adds to its choice's message."""
        index, delta = output.index, {}
        if index not in self._turns:
            self._turns[index], self._num_calls[index] = AssistantTurn(self._conversation, output), 0
            delta = self._echo()
        for event in self._turns[index].read(output):
            match event:
                case ContentDelta(text):
                    delta["content"] = delta.get("content", "") + text
                case ReasoningDelta(text):
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case ToolCallStart(name):
                    call_id = self._conversation.new_call_id(name, self._num_calls[index])
                    call = {"index": self._num_calls[index], "id": call_id, "type": "function"}
                    delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})
                    self._num_calls[index] += 1
                case ArgumentsDelta(text):
                    continued = {"index": self._num_calls[index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta

    def _echo(self) -> JsonObject:
        last = self._conversation.messages[-1:] if self._body.echo else []
        return {"content": last[0]["content"]} if last and last[0]["role"] == "assistant" and last[0]["content"] else {}
