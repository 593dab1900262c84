"""Turns a request and its conversation into a prompt, and truncates that."""

from collections.abc import Sequence

from steadylm.gateway.backend import Backend
from steadylm.gateway.chat_prompt import ChatPrompt, SourcedMessage
from steadylm.gateway.conversation import Conversation
from steadylm.gateway.errors import ApiError
from steadylm.gateway.images import TOO_MANY_IMAGES
from steadylm.gateway.responses.input_items import (
    InputItem,
    ReasoningItem,
    SourcedItem,
    chat_messages,
    loaded_tools,
    without_earlier_reasoning,
)
from steadylm.gateway.responses.request import ResponsesRequest
from steadylm.gateway.responses.tools import Toolset
from steadylm.protocol.response import ServerInfo
from steadylm.system.errors import short_repr

_FIELD_NAMES = {
    "messages": "input",
    "return_token_scores": "top_logprobs",
    "guided_decoding_guide": "text.format",
    "guided_decoding_guide_type": "text.format",
}
_TOO_LONG_CODES = ("context_length_exceeded", "request_too_large", TOO_MANY_IMAGES)


class ResponsesPrompt(ChatPrompt):
    def __init__(self, body: ResponsesRequest, items: Sequence[InputItem], server_info: ServerInfo) -> None:
        """`items` is the whole conversation, from `History`. It ends with the request's own items."""
        self._body = body
        self.toolset = Toolset(body.tools, loaded_tools(items), body.tool_choice)
        sourced = _with_sources(items, body)
        if body.reasoning.context != "all_turns":
            sourced = without_earlier_reasoning(sourced)
        self.unreadable_reasoning = [
            item.id or "" for _, item in sourced if isinstance(item, ReasoningItem) and not item.text
        ]
        """The ids of reasoning items that belong in the prompt but have no text, such as OpenAI's encrypted ones."""
        self._all_messages = chat_messages(sourced, self.toolset)
        if body.instructions:
            instructions = {"role": "system", "content": body.instructions}
            self._all_messages.insert(0, SourcedMessage("instructions", instructions))
        conversation = Conversation(
            messages=[each.message for each in self._all_messages],
            functions=self.toolset.functions(),
            mode=self.toolset.mode,
            name=self.toolset.forced_name,
            parallel=body.parallel_tool_calls,
            output_spec=body.text.format.to_spec("text.format") if body.text.format else None,
            server_info=server_info,
            thinking_budget=None if body.thinking_token_budget == -1 else body.thinking_token_budget,
        )
        template_inputs = body.template_inputs(reasoning_effort=body.reasoning.effort)
        names = body.field_names() | _FIELD_NAMES | conversation.field_names()
        super().__init__(conversation, self._all_messages, template_inputs, names)

    @property
    def num_truncated_messages(self) -> int:
        return len(self._all_messages) - len(self.shown)

    async def truncate(self, backend: Backend) -> None:
        """Drop the fewest of the oldest turns that leave room for the answer. A turn begins with a user message.

        The last turn always stays. If it is too long by itself, the server refuses the prompt as usual.
        """
        starts = [index for index, each in enumerate(self._all_messages) if each.message["role"] == "user"]
        if len(starts) <= 1 or await self._fits(backend):
            return
        low, high = 1, len(starts) - 1  # a binary search for the first turn to keep
        while low < high:
            middle = (low + high) // 2
            self._show_from(starts[middle])
            if await self._fits(backend):
                high = middle
            else:
                low = middle + 1
        self._show_from(starts[low])

    def _show_from(self, start: int) -> None:
        instructions = [each for each in self._all_messages[:start] if each.message["role"] in ("system", "developer")]
        self.shown = instructions + self._all_messages[start:]

    async def _fits(self, backend: Backend) -> bool:
        max_seq_len = self.conversation.server_info.max_seq_len
        answer_tokens = min(self._body.max_output_tokens or max_seq_len, max_seq_len // 4)
        try:
            return await self.count_tokens(backend) + answer_tokens <= max_seq_len
        except ApiError as error:
            if error.code in _TOO_LONG_CODES:
                return False
            raise


def _with_sources(items: Sequence[InputItem], body: ResponsesRequest) -> list[SourcedItem]:
    own = ["input"] if isinstance(body.input, str) else [f"input[{index}]" for index in range(len(body.input))]
    stored = [f"the stored item {short_repr(item.id or '')}" for item in items[: len(items) - len(own)]]
    return list(zip(stored + own, items, strict=True))
