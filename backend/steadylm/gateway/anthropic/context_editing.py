"""`context_management`: edits that clear old thoughts and tool results from a chat before it is rendered."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from pydantic import Discriminator, Field, NonNegativeInt

from steadylm.gateway.anthropic.validation import ClosedPart, one_of
from steadylm.gateway.request_body import FailFastList, JsonObject

MAX_EDITS = 4
"""Edits are limited because each one that finds something to clear tokenizes the chat up to twice."""
CLEARED_RESULT = "[This result was cleared to save space.]"
Messages = list[JsonObject]


class _ThinkingTurns(ClosedPart):
    type: Literal["thinking_turns", "all"]
    value: NonNegativeInt = 1


class _ToolUses(ClosedPart):
    type: Literal["tool_uses"]
    value: NonNegativeInt


class _InputTokens(ClosedPart):
    type: Literal["input_tokens"]
    value: NonNegativeInt


class _Trigger(ClosedPart):
    type: Literal["input_tokens", "tool_uses"]
    value: NonNegativeInt


class ClearThinking(ClosedPart):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | _ThinkingTurns = _ThinkingTurns(type="thinking_turns")

    @property
    def count_field(self) -> str:
        return "cleared_thinking_turns"

    @property
    def trigger_tokens(self) -> int:
        return 0

    @property
    def min_cleared_tokens(self) -> int:
        return 0

    def clear(self, messages: Messages) -> tuple[Messages, int]:
        """Return the edited messages, and the number of turns cleared. A turn lasts until the user speaks again."""
        if isinstance(self.keep, str) or self.keep.type == "all":
            return messages, 0
        turn, turn_of = 0, {}  # by the index of a message that has thoughts
        for index, message in enumerate(messages):
            if message["role"] == "user":
                turn += 1
            elif "reasoning_content" in message:
                turn_of[index] = turn
        old_turns = set(sorted(set(turn_of.values()), reverse=True)[self.keep.value :])
        edited = [dict(message) for message in messages]
        for index, turn in turn_of.items():
            if turn in old_turns:
                del edited[index]["reasoning_content"]
        return edited, len(old_turns)


class ClearToolUses(ClosedPart):
    type: Literal["clear_tool_uses_20250919"]
    trigger: _Trigger = _Trigger(type="input_tokens", value=100_000)
    keep: _ToolUses = _ToolUses(type="tool_uses", value=3)
    clear_at_least: _InputTokens = _InputTokens(type="input_tokens", value=0)
    exclude_tools: FailFastList[str] = []
    clear_tool_inputs: bool | FailFastList[str] = False

    @property
    def count_field(self) -> str:
        return "cleared_tool_uses"

    @property
    def trigger_tokens(self) -> int:
        return self.trigger.value if self.trigger.type == "input_tokens" else 0

    @property
    def min_cleared_tokens(self) -> int:
        return self.clear_at_least.value

    def clear(self, messages: Messages) -> tuple[Messages, int]:
        """Return the edited messages, and the number of tool uses cleared."""
        names = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
        if self.trigger.type == "tool_uses" and len(names) <= self.trigger.value:
            return messages, 0
        excluded, inputs = set(self.exclude_tools), self.clear_tool_inputs
        without_input = set(names if inputs is True else inputs or ())
        old = {number for number in range(len(names) - self.keep.value) if names[number] not in excluded}
        edited, number, number_of = [], 0, {}  # a result belongs to the latest call that has its id
        for message in messages:
            calls = []
            for call in message.get("tool_calls", ()):
                if number in old and names[number] in without_input:
                    call = call | {"function": {"name": names[number], "arguments": "{}"}}
                calls.append(call)
                number_of[call["id"]] = number
                number += 1
            if calls:
                message = message | {"tool_calls": calls}
            elif number_of.get(message.get("tool_call_id")) in old:
                message = message | {"content": CLEARED_RESULT}
            edited.append(message)
        return edited, len(old)


_Edit = Annotated[
    ClearThinking | ClearToolUses, Discriminator("type"), one_of("clear_thinking_20251015", "clear_tool_uses_20250919")
]


class ContextManagement(ClosedPart):
    edits: FailFastList[_Edit] = Field([], max_length=MAX_EDITS)

    async def apply(
        self, messages: Messages, count_tokens: Callable[[Messages], Awaitable[int]]
    ) -> tuple[Messages, list[JsonObject]]:
        """Return the edited messages, and the response's `applied_edits`. No edit adds or removes a message."""
        applied = []
        for edit in self.edits:
            edited, num_cleared = edit.clear(messages)
            if not num_cleared or (num_tokens := await count_tokens(messages)) <= edit.trigger_tokens:
                continue
            if (cleared_tokens := num_tokens - await count_tokens(edited)) >= edit.min_cleared_tokens:
                messages = edited
                applied.append(
                    {"type": edit.type, edit.count_field: num_cleared, "cleared_input_tokens": cleared_tokens}
                )
        return messages, applied
