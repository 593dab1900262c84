"""Turns a request and its conversation into the tensors of a prompt, counts their tokens, and truncates them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steadylm.gateway.backend import Backend
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import GenerateRequest
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.input_items import (
    InputItem,
    ReasoningItem,
    chat_messages,
    loaded_tools,
    without_earlier_reasoning,
)
from steadylm.gateway.responses.request import ResponsesRequest
from steadylm.gateway.responses.tools import Toolset
from steadylm.protocol.response import ServerInfo

_FIELD_NAMES = {
    "messages": "input",
    "return_token_scores": "top_logprobs",
    "guided_decoding_guide": "text.format",
    "guided_decoding_guide_type": "text.format",
}
_TOO_LONG_CODES = ("context_length_exceeded", "request_too_large")


class Prompt:
    def __init__(self, body: ResponsesRequest, items: Sequence[InputItem], server_info: ServerInfo) -> None:
        """`items` is the whole conversation, from `History`."""
        self._body = body
        self.toolset = Toolset(body.tools, loaded_tools(items), body.tool_choice)
        if body.reasoning.context != "all_turns":
            items = without_earlier_reasoning(items)
        self.unreadable_reasoning = [
            item.id or "" for item in items if isinstance(item, ReasoningItem) and not item.text
        ]
        """The ids of reasoning items that belong in the prompt but have no text, such as OpenAI's encrypted ones."""
        instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self.conversation = Conversation(
            messages=[*instructions, *chat_messages(items, self.toolset)],
            functions=self.toolset.functions(),
            mode=self.toolset.mode,
            name=self.toolset.forced_name,
            parallel=body.parallel_tool_calls,
            output_spec=body.text.format.to_spec("text.format") if body.text.format else None,
            server_info=server_info,
            thinking_budget=None if body.thinking_token_budget == -1 else body.thinking_token_budget,
        )
        self._shown = self.conversation  # what truncation leaves

    @property
    def num_truncated_messages(self) -> int:
        return len(self.conversation.messages) - len(self._shown.messages)

    def inputs(self) -> dict[str, Any]:
        return self._shown.prompt_inputs() | self._body.template_inputs(reasoning_effort=self._body.reasoning.effort)

    def field_names(self) -> dict[str, str]:
        return self._body.field_names() | _FIELD_NAMES | self.conversation.field_names()

    async def count_tokens(self, backend: Backend) -> int:
        outputs = await backend.tokenize(GenerateRequest([self.inputs()], self.field_names()), "input_ids")
        return len(outputs["input_ids"])

    async def truncate(self, backend: Backend) -> None:
        """Drop the fewest of the oldest turns that leave room for the answer. A turn begins with a user message.

        The last turn always stays. If it is too long by itself, the server refuses the prompt as usual.
        """
        starts = [index for index, message in enumerate(self.conversation.messages) if message["role"] == "user"]
        cuts = [0, *starts[1:]]
        if len(cuts) == 1 or await self._fits(backend):
            return
        low, high = 1, len(cuts) - 1
        while low < high:
            middle = (low + high) // 2
            self._show_from(cuts[middle])
            low, high = (low, middle) if await self._fits(backend) else (middle + 1, high)
        self._show_from(cuts[low])

    def _show_from(self, start: int) -> None:
        messages = self.conversation.messages
        instructions: list[JsonObject] = [each for each in messages[:start] if each["role"] in ("system", "developer")]
        self._shown = replace(self.conversation, messages=instructions + messages[start:])

    async def _fits(self, backend: Backend) -> bool:
        max_seq_len = self.conversation.server_info.max_seq_len
        answer_tokens = min(self._body.max_output_tokens or max_seq_len, max_seq_len // 4)
        try:
            return await self.count_tokens(backend) + answer_tokens <= max_seq_len
        except ApiError as error:
            if error.code in _TOO_LONG_CODES:
                return False
            raise
