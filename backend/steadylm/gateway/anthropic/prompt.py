"""Turns the body of either route into a prompt."""

from steadylm.gateway.anthropic.content import chat_messages, referenced_tools
from steadylm.gateway.anthropic.context_editing import Messages
from steadylm.gateway.anthropic.request import PromptBody
from steadylm.gateway.anthropic.tools import offered_tools
from steadylm.gateway.backend import Backend
from steadylm.gateway.chat_prompt import ChatPrompt, SourcedMessage
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.request_body import JsonObject
from steadylm.protocol.response import ServerInfo

_TOO_LONG = "prompt is too long"
"""Anthropic's errors have no code. Claude Code, LiteLLM and pydantic-ai look for these words instead."""


class MessagesPrompt(ChatPrompt):
    def __init__(self, body: PromptBody, server_info: ServerInfo) -> None:
        self._body, choice = body, body.tool_choice
        sourced = list(chat_messages(body.system, body.messages))
        if not sourced or sourced[-1].source == "system":
            raise ApiError.invalid("messages", "must have at least one message")
        self.tools = offered_tools(body.tools, choice, referenced_tools(body.messages))
        self.applied_edits: list[JsonObject] = []
        conversation = Conversation(
            messages=[each.message for each in sourced],
            functions=self.tools.functions,
            mode=choice.mode,
            name=choice.name,
            parallel=not choice.disable_parallel_tool_use,
            output_spec=body.output_spec(),
            server_info=server_info,
            thinking_budget=None if body.thinking.type == "disabled" else body.thinking.budget_tokens,
        )
        switches = {"enable_thinking": body.thinking_switch(), "continue_final_message": _is_prefill(body, sourced[-1])}
        template_inputs = body.model_copy(update=switches).template_inputs(reasoning_effort=body.effort())
        names = {name: name for name in type(body).model_fields} | {"continue_final_message": sourced[-1].source}
        names |= dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type"), body.format_field)
        super().__init__(conversation, sourced, template_inputs, names | conversation.field_names())

    async def edit_context(self, backend: Backend) -> None:
        async def count_tokens_of(messages: Messages) -> int:
            self._show(messages)
            return await self.count_tokens(backend)

        if editing := self._body.context_management:
            messages, self.applied_edits = await editing.apply(self.conversation.messages, count_tokens_of)
            self._show(messages)

    def _show(self, edited: Messages) -> None:
        self.shown = [each._replace(message=message) for each, message in zip(self.shown, edited, strict=True)]

    def _error_message(self, error: ApiError) -> str:
        if error.code == "context_length_exceeded":
            return f"{_TOO_LONG}: {error}"
        return super()._error_message(error)


def _is_prefill(body: PromptBody, last: SourcedMessage) -> bool:
    """The model continues a final message of the assistant's, unless a template field says otherwise."""
    is_prefill = body.continue_final_message
    if is_prefill is None:
        is_prefill = last.message["role"] == "assistant" and not body.add_generation_prompt
    if is_prefill and "tool_calls" in last.message:
        raise ApiError.invalid(
            last.source, "ends the chat with a tool_use block; add a user message with its tool_result"
        )
    if is_prefill and body.output_spec():
        problem = f"cannot be used with a prefill, as the schema covers the whole answer; remove {last.source}"
        raise ApiError.invalid(body.format_field, problem)
    return is_prefill
