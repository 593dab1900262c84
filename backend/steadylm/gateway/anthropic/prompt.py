"""The prompt of a request. Both routes build it here, so the token count is that of the prompt which the model gets."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from steadylm.gateway.anthropic.content import chat_messages, referenced_tools
from steadylm.gateway.anthropic.context_editing import Messages
from steadylm.gateway.anthropic.request import PromptBody
from steadylm.gateway.anthropic.tools import offered_tools
from steadylm.gateway.backend import Backend
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest
from steadylm.gateway.request_body import JsonObject
from steadylm.protocol.response import ServerInfo

_MESSAGE_PATH = re.compile(r"messages\[(\d+)\](\.tool_calls\[\d+\])?")
_TOO_LONG = "prompt is too long"
"""Anthropic's errors have no code. Claude Code, LiteLLM and pydantic-ai look for these words instead."""


class Prompt:
    def __init__(self, body: PromptBody, server_info: ServerInfo) -> None:
        self._body, choice = body, body.tool_choice
        sourced = list(chat_messages(body.system, body.messages))
        if not sourced or sourced[-1].source == "system":
            raise ApiError.invalid("messages", "must have at least one message")
        self._sources = [each.source for each in sourced]
        self.tools = offered_tools(body.tools, choice, referenced_tools(body.messages))
        self.conversation = Conversation(
            messages=[each.message for each in sourced],
            functions=self.tools.functions,
            mode=choice.mode,
            name=choice.name,
            parallel=not choice.disable_parallel_tool_use,
            output_spec=body.output_spec(),
            server_info=server_info,
            thinking_budget=None if body.thinking.type == "disabled" else body.thinking.budget_tokens,
        )
        switches = {"enable_thinking": body.thinking_switch(), "continue_final_message": self._is_prefill()}
        self._template_inputs = body.model_copy(update=switches).template_inputs(reasoning_effort=body.effort())
        self.applied_edits: list[JsonObject] = []

    def inputs(self) -> dict[str, Any]:
        return self.conversation.prompt_inputs() | self._template_inputs

    def field_names(self) -> dict[str, str]:
        """From a tensor's name to the field that it came from."""
        names = {name: name for name in type(self._body).model_fields}
        names |= dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type"), self._body.format_field)
        names |= self.conversation.field_names()
        return names | {"continue_final_message": self._sources[-1]}

    async def edit_context(self, backend: Backend) -> None:
        if self._body.context_management:
            messages, self.applied_edits = await self._body.context_management.apply(
                self.conversation.messages, lambda messages: self.count_tokens(backend, messages)
            )
            self.conversation = replace(self.conversation, messages=messages)

    async def count_tokens(self, backend: Backend, messages: Messages | None = None) -> int:
        """`messages` take the place of the prompt's own."""
        conversation = replace(self.conversation, messages=messages or self.conversation.messages)
        request = GenerateRequest([conversation.prompt_inputs() | self._template_inputs], self.field_names())
        return len((await backend.tokenize(request, "input_ids"))["input_ids"])

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """The server counts the chat's messages, which the system prompt and tool results have renumbered."""
        try:
            yield
        except ApiError as error:
            message = str(error)
            if error.code == "context_length_exceeded":
                message = f"{_TOO_LONG}: {message}"
            elif error.param == "messages" and (path := _MESSAGE_PATH.match(message)):
                message = self._sources[int(path[1])] + message[path.end() :]
            else:
                raise
            raise ApiError(error.status, message, error.param, error.code) from None

    def _is_prefill(self) -> bool:
        """The model continues a final message of the assistant's, unless a template field says otherwise."""
        body, last = self._body, self.conversation.messages[-1]
        is_prefill = body.continue_final_message
        if is_prefill is None:
            is_prefill = last["role"] == "assistant" and not body.add_generation_prompt
        if is_prefill and "tool_calls" in last:
            problem = "ends the chat with a tool_use block; add a user message with its tool_result"
            raise ApiError.invalid(self._sources[-1], problem)
        if is_prefill and self.conversation.output_spec:
            problem = (
                f"cannot be used with a prefill, as the schema covers the whole answer; remove {self._sources[-1]}"
            )
            raise ApiError.invalid(body.format_field, problem)
        return is_prefill
