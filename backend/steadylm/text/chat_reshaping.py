"""Rewrites a chat into a shape that its template can render, such as by merging its two system messages.

A `Reshaping` is one such rewrite, and `reshapings` lists them, mildest first. None of them drops a text or a call.
`chat_traits.py` has the rewrites that a template needs for every chat.
"""

from collections.abc import Iterator
from enum import IntEnum, auto
from itertools import groupby, product
from typing import Any, NamedTuple

from steadylm.text.chat_messages import ANSWER_IN_JSON, ROLE_SYNONYMS, Chat, Document, Message, Tool
from steadylm.text.chat_traits import TemplateTraits, template_variables
from steadylm.text.tool_parsers.formats import ToolCall, to_json
from steadylm.text.tool_parsers.output_format import OutputFormat

_EXAMPLE_CALL = ToolCall("function_name", {"argument_name": "value"})
_AFTER_RESULTS = "Use this result to answer the question in your own words."
_ASK_FOR_JSON = "Write only the answer, as JSON."
_BEFORE_DOCUMENTS = "You can use these documents to answer:"


class _PreambleSyntax(NamedTuple):
    """How a model writes the text that it addresses to the user before a call."""

    begin: str
    end: str
    call_start: str
    """How the template starts each call."""


# gpt-oss's template cannot write a preamble. It takes such text for reasoning, and drops it once an answer follows.
_PREAMBLE_SYNTAXES = {
    "harmony": _PreambleSyntax(
        "<|start|>assistant<|channel|>commentary<|message|>", "<|end|>", "<|start|>assistant to=functions."
    )
}


class Turns(IntEnum):
    """Each level includes those before it."""

    AS_SENT = auto()
    MERGED = auto()
    """Synonyms become the standard roles, and neighbors of one role become one message."""
    SYSTEM_FIRST = auto()
    """A system message that does not open the chat becomes a user's."""
    USER_FIRST = auto()
    """If the user does not speak first, an empty user turn is added."""
    NO_SYSTEM = auto()


class Calls(IntEnum):
    AS_SENT = auto()
    ONE_PER_TURN = auto()
    WITH_PREAMBLES = auto()
    """One call a turn. The text that came with the calls bypasses the template, and `with_preambles` writes it."""
    APART_FROM_TEXT = auto()
    """One call a turn, and the text that came with the calls has its own turn before them."""
    AS_TEXT = auto()


class Reshaping(NamedTuple):
    tools_as_text: bool
    calls: Calls
    turns: Turns
    documents_as_text: bool


class Reshaped(NamedTuple):
    variables: dict[str, Any]
    """For the template."""
    preambles: list[str]
    """For `with_preambles`: the text that came with each call. Empty if the template writes those texts."""


def reshapings(chat: Chat, traits: TemplateTraits, output_format: OutputFormat) -> Iterator[Reshaping]:
    """All changes to the turns are tried before a change to the calls, as a model calls best in its own syntax."""
    tools_as_text = [False]
    if chat.tools:
        tools_as_text = [True] if traits.ignores_tools else [False, True]
    if not any("tool_calls" in message for message in chat.messages):
        calls = [Calls.AS_SENT, Calls.AS_TEXT]  # the chat may still have results
    elif traits.ignores_calls:
        calls = [Calls.AS_TEXT]
    else:
        has_preambles = output_format.tool_format in _PREAMBLE_SYNTAXES
        calls = [each for each in Calls if has_preambles or each is not Calls.WITH_PREAMBLES]
    documents_as_text = [False, True] if chat.documents else [False]
    return map(Reshaping._make, product(tools_as_text, calls, Turns, documents_as_text))


def reshape(chat: Chat, reshaping: Reshaping, traits: TemplateTraits, output_format: OutputFormat) -> Reshaped:
    messages, tools, documents = chat
    if reshaping.turns >= Turns.MERGED:
        messages = _with_roles(messages, ROLE_SYNONYMS)
    elif not traits.knows_developer:
        messages = _with_roles(messages, {"developer": "system"})
    if reshaping.documents_as_text:
        messages, documents = _with_documents_as_text(messages, documents), []
    if reshaping.tools_as_text:
        messages, tools = with_tools_as_text(messages, tools, output_format), []
    if reshaping.calls is Calls.AS_TEXT:
        messages = with_calls_as_text(messages, output_format)
    # Some templates print a whole result as JSON, so they must not see this key.
    messages = [{key: value for key, value in each.items() if key != ANSWER_IN_JSON} for each in messages]
    if reshaping.turns >= Turns.MERGED:
        messages = _with_regular_turns(messages, reshaping.turns)
    if reshaping.calls in (Calls.ONE_PER_TURN, Calls.WITH_PREAMBLES, Calls.APART_FROM_TEXT):
        messages = _with_one_call_per_turn(messages, text_apart=reshaping.calls is Calls.APART_FROM_TEXT)
    preambles = []
    if reshaping.calls is Calls.WITH_PREAMBLES:
        preambles = [each["content"] for each in messages if "tool_calls" in each]
        messages = [each | {"content": ""} if "tool_calls" in each else each for each in messages]
    return Reshaped(template_variables(Chat(messages, tools, documents), traits), preambles)


def with_preambles(prompt: str, preambles: list[str], output_format: OutputFormat) -> str:
    """Write each call's text before that call in a rendered prompt.

    If the prompt does not have one call for each preamble, it stays as it is. The outline then shows the loss.
    """
    if not preambles:
        return prompt
    syntax = _PREAMBLE_SYNTAXES[output_format.tool_format]
    start, *calls = prompt.split(syntax.call_start)
    if len(calls) != len(preambles):
        return prompt
    written = (syntax.begin + text + syntax.end if text else "" for text in preambles)
    return start + "".join(preamble + syntax.call_start + call for preamble, call in zip(written, calls, strict=True))


def with_reasoning_apart(messages: list[Message], traits: TemplateTraits, markers: tuple[str, str]) -> list[Message]:
    """Move an earlier answer's `<think>` part to `reasoning_content`.

    Templates do this themselves, but cannot find the tag once it is masked. Those that show the reasoning, such as
    Qwen3's, also trim the line breaks after it.
    """
    begin, end = markers

    def split(message: Message) -> Message:
        if message["role"] != "assistant" or end not in message["content"]:
            return message
        reasoning, *_, content = message["content"].split(end)  # as templates do, so the prompt is the one they make
        content = content.lstrip("\n") if traits.shows_reasoning else content
        return {"reasoning_content": reasoning.split(begin)[-1].strip("\n")} | message | {"content": content}

    return list(map(split, messages)) if traits.separates_reasoning else messages


def with_tools_as_text(messages: list[Message], tools: list[Tool], output_format: OutputFormat) -> list[Message]:
    return _with_instructions(messages, _tool_instructions(tools, output_format)) if tools else messages


def _with_documents_as_text(messages: list[Message], documents: list[Document]) -> list[Message]:
    return _with_instructions(messages, "\n".join([_BEFORE_DOCUMENTS, *map(to_json, documents)]))


def _with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    """Add text to the system message, or else to the first user message. Some templates refuse a new message."""
    roles = [message["role"] for message in messages]
    if "system" in roles:
        index = roles.index("system")
        content = _paragraphs(messages[index]["content"], instructions)
    elif "user" in roles:
        index = roles.index("user")
        content = _paragraphs(instructions, messages[index]["content"])
    else:
        return [{"role": "user", "content": instructions}, *messages]
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def with_calls_as_text(messages: list[Message], output_format: OutputFormat) -> list[Message]:
    """Turn tool calls into text and tool results into user turns. Neighbors are merged, so roles still alternate."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: "user" if message["role"] == "tool" else message["role"]):
        turn = list(group)
        if any(message["role"] == "tool" or "tool_calls" in message for message in turn):
            texts = [_as_text(message, output_format) for message in turn]
            if turn[-1]["role"] == "tool":
                texts.append(_request_for_answer(turn[-1]))
            turn = [{"role": role, "content": _paragraphs(*texts)} | _merged_reasoning(turn)]
        result += turn
    return result


def _request_for_answer(last_result: Message) -> str:
    """The wording was chosen on SmolLM2-1.7B-Instruct. Run `perf/clients/agents` after changing it.

    Without this text, or if it mentions functions, the model calls again. Without "in your own words", it may copy the
    result with its tags. If it is not asked for JSON, it wants to write prose. A grammar that forbids prose then leaves
    another call as the likeliest output.
    """
    return f"{_AFTER_RESULTS} {_ASK_FOR_JSON}" if last_result.get(ANSWER_IN_JSON) else _AFTER_RESULTS


def _tool_instructions(tools: list[Tool], output_format: OutputFormat) -> str:
    functions = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in tools
    ]
    example = output_format.write_calls([_EXAMPLE_CALL])
    return _paragraphs(
        "\n".join(["You can call these functions:", *map(to_json, functions)]),
        f"To call one, write this, with its name and arguments:\n{example}",
        "If you need no function, just answer.",
    )


def _as_text(message: Message, output_format: OutputFormat) -> str:
    text = (
        f"<tool_response>\n{message['content']}\n</tool_response>" if message["role"] == "tool" else message["content"]
    )
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    return _paragraphs(text, output_format.write_calls(calls) if calls else "")


def _with_roles(messages: list[Message], roles: dict[str, str]) -> list[Message]:
    return [each | {"role": roles[each["role"]]} if each["role"] in roles else each for each in messages]


def _with_regular_turns(messages: list[Message], level: Turns) -> list[Message]:
    messages = [each for each in messages if not _is_empty_answer(each)] or messages
    num_system = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    opening, rest = messages[:num_system], messages[num_system:]
    if level >= Turns.SYSTEM_FIRST:
        rest = _with_roles(rest, {"system": "user"})
    if level >= Turns.USER_FIRST and not (rest and rest[0]["role"] == "user"):
        rest = [{"role": "user", "content": ""}, *rest]
    if level >= Turns.NO_SYSTEM:
        opening = _with_roles(opening, {"system": "user"})
    return list(map(_merged, _runs([*opening, *rest])))


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _runs(messages: list[Message]) -> list[list[Message]]:
    """Group the neighbors that can be one message. Calls end a message, and each result answers its own call."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs


def _merged(run: list[Message]) -> Message:
    """A `name` is kept only if the whole run has it, so that no text is put in another speaker's mouth."""
    fields = {key: value for message in run for key, value in message.items()}
    if any(message.get("name") != fields.get("name") for message in run):
        del fields["name"]
    return fields | _merged_reasoning(run) | {"content": _paragraphs(*(message["content"] for message in run))}


def _merged_reasoning(run: list[Message]) -> Message:
    texts = [text for message in run if isinstance(text := message.get("reasoning_content"), str)]
    return {"reasoning_content": _paragraphs(*texts)} if texts else {}


def _with_one_call_per_turn(messages: list[Message], text_apart: bool) -> list[Message]:
    """Each call is followed by its own result, because such templates take a result to be of the latest call."""
    turns: list[list[Message]] = []
    unanswered: dict[str, list[list[Message]]] = {}  # the turns of the latest calls, by id and in reverse order
    for message in messages:
        if message["role"] == "tool" and (waiting := unanswered.get(str(message.get("tool_call_id", "")))):
            waiting.pop().append(message)
        elif calls := message.get("tool_calls"):
            blank = {"role": message["role"], "content": ""}
            if text_apart and message["content"]:
                turns.append([blank | {"content": message["content"]}])
                message = message | blank
            split = [[(blank if index else message) | {"tool_calls": [call]}] for index, call in enumerate(calls)]
            turns += split
            unanswered = {}
            for call, turn in zip(reversed(calls), reversed(split), strict=True):
                unanswered.setdefault(str(call["id"]), []).append(turn)
        else:
            turns.append([message])
            if message["role"] != "tool":
                unanswered = {}
    return [message for turn in turns for message in turn]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
