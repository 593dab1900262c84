"""A server's answer, read from an OpenAI response, and how two answers differ."""

from typing import Any, NamedTuple

import msgspec

from steadylm.system.sequences import common_prefix_length


class Token(msgspec.Struct, frozen=True):
    token: str
    logprob: float | None = None


class Answer(NamedTuple):
    text: str
    """The reasoning if the server separates it, then the content, and then any tool calls without their random ids."""
    finish_reason: str | None
    tokens: tuple[Token, ...]
    """Empty if the server returned no logprobs."""
    cached_tokens: int
    system_fingerprint: str | None


class Difference(NamedTuple):
    """How a second answer differs from the first. Positions count from 0, and are None if nothing differs there."""

    first_logprob: int | None
    """The first token whose logprob differs, before the tokens themselves do."""
    max_logprob_gap: float
    """The largest such difference."""
    first_token: int | None
    first_character: int | None
    continuations: tuple[str, str]
    """What follows in each text from `first_character` on, or else the two finish reasons."""

    @property
    def changes_output(self) -> bool:
        """Whether more than the logprobs has changed."""
        return self.first_token is not None or self.first_character is not None


_SHOWN_CHARACTERS = 40


def compare(first: Answer, second: Answer) -> Difference | None:
    """Returns None if the answers are equal. Logprobs after the tokens part are not comparable, and are left out."""
    names = [[each.token for each in answer.tokens] for answer in (first, second)]
    shared = common_prefix_length(*names)
    gaps = {
        position: abs((ours.logprob or 0.0) - (theirs.logprob or 0.0))
        for position, (ours, theirs) in enumerate(zip(first.tokens[:shared], second.tokens[:shared], strict=True))
        if ours.logprob != theirs.logprob
    }
    first_character, continuations = None, ("", "")
    if first.text != second.text:
        first_character = common_prefix_length(first.text, second.text)
        shown = slice(first_character, first_character + _SHOWN_CHARACTERS)
        continuations = first.text[shown], second.text[shown]
    elif first.finish_reason != second.finish_reason:
        first_character, continuations = len(first.text), (f"<{first.finish_reason}>", f"<{second.finish_reason}>")
    first_token = shared if names[0] != names[1] else None
    difference = Difference(
        min(gaps, default=None), max(gaps.values(), default=0.0), first_token, first_character, continuations
    )
    return difference if gaps or difference.changes_output else None


class _Logprobs(msgspec.Struct):
    """Chats have `content`, and completions have the other two. llama.cpp uses `content` for both."""

    content: list[Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = ""


class _ToolCall(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Response(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None
    system_fingerprint: str | None = None


def read_answer(body: bytes) -> Answer:
    """Reads a chat completion or a completion. Raises ValueError if `body` is neither."""
    try:
        response = msgspec.json.decode(body, type=_Response)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    (choice,), details = response.choices, response.usage and response.usage.prompt_tokens_details
    message, logprobs = choice.message, choice.logprobs or _Logprobs()
    text = (message.reasoning_content or message.reasoning or "") + (message.content or choice.text or "")
    text += "".join(f"{call.function.name}({call.function.arguments})" for call in message.tool_calls or ())
    tokens = logprobs.content or map(Token, logprobs.tokens or (), logprobs.token_logprobs or ())
    cached_tokens = (details.cached_tokens if details else None) or 0
    return Answer(text, choice.finish_reason, tuple(tokens), cached_tokens, response.system_fingerprint)
