"""Reads the answers that a saved response shows, whole or streamed, in the format of any of the gateway's APIs.

The first document's `object` or `type` decides the format. If a response has its answer twice, the two copies must
agree. Answer fields of another API's format are refused. Otherwise a person could trust a field that was never checked.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.tools import qualified_name
from steadylm.system.errors import short_repr

ANSWER_KEYS = ("choices", "content", "output", "message", "response")
"""The keys under which a response or an event of any API has an answer."""
_CHOICE_KEYS = {"text_completion": "text", "chat.completion": "message", "chat.completion.chunk": "delta"}
"""Maps a response's `object` to the key of each choice's text."""


class MalformedResponse(Exception):
    """The gateway cannot have sent this response. The message completes "the response ..."."""


@dataclass
class ShownCall:
    name: str
    arguments: Any = ""
    """A string of JSON for a function call, parsed JSON for `tool_use` or a tool search, or a custom tool's input."""
    is_custom: bool = False
    is_in_namespace: bool = False


@dataclass
class ShownAnswer:
    """Only chats and completions have `token_ids`, `logprobs`, `prompt_token_ids` and a `finish_reason`."""

    content: str = ""
    reasoning: str = ""
    calls: list[ShownCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


class ShownResponse(NamedTuple):
    headers: Sequence[JsonObject]
    """The objects that may have a `seed` and a `system_fingerprint`."""
    answers: dict[int, ShownAnswer]
    """Maps each choice's index to its answer."""


def read_response(documents: Sequence[JsonObject]) -> ShownResponse:
    """`documents` are a whole response or the events of a stream.

    Raises MalformedResponse. JSON of the wrong shape raises LookupError, TypeError, AttributeError or ValueError.
    """
    first = documents[0]
    kind = first.get("object") or first.get("type") or ""
    if kind in _CHOICE_KEYS:
        return ShownResponse(documents, _choices(documents, _CHOICE_KEYS[kind]))
    if kind == "message":
        return ShownResponse(documents, {0: _anthropic_message(first)})
    if kind == "message_start":
        return ShownResponse([first["message"]], {0: _anthropic_stream(documents)})
    if kind == "response":
        return ShownResponse(documents, {0: _responses_answer(first)})
    if kind.startswith("response."):
        *earlier, last = documents
        _allow_only(last, "response")
        answer = _responses_answer(last["response"])
        _check_responses_events(earlier, last["response"]["output"])
        streamed = "".join(each["delta"] for each in earlier if each["type"] == "response.output_text.delta")
        if earlier and streamed != answer.content:
            raise MalformedResponse("has 'response.output_text.delta' events that do not add up to its text")
        return ShownResponse([each["response"] for each in documents if each.get("response")], {0: answer})
    raise MalformedResponse("is not the start of an answer of one of steadylm's APIs")


def _allow_only(value: JsonObject, allowed: str | None, among: Collection[str] = ANSWER_KEYS) -> None:
    for key in among:
        if key != allowed and value.get(key) is not None:
            raise MalformedResponse(f"has {key!r} where steadylm does not write it")


def _check_role(message: JsonObject) -> None:
    if message.get("role") not in (None, "assistant"):
        raise MalformedResponse(f"has the role {short_repr(message['role'])}")


def _choices(documents: Sequence[JsonObject], text_key: str) -> dict[int, ShownAnswer]:
    """Reads a chat or a completion. A whole response is read like a stream of one chunk."""
    shared_prompt = [token for document in documents for token in document.get("prompt_token_ids") or ()]
    answers: dict[int, ShownAnswer] = defaultdict(lambda: ShownAnswer(prompt_token_ids=shared_prompt.copy()))
    for document in documents:
        _allow_only(document, "choices")
        indices = [choice["index"] for choice in document["choices"]]
        if len(indices) > 1 and indices != list(range(len(indices))):
            raise MalformedResponse("does not list its choices in the order of their indices")
        for choice in document["choices"]:
            _add_choice(answers[choice["index"]], choice, text_key)
    if any(answer.finish_reason is None for answer in answers.values()):
        raise MalformedResponse("has a choice without a finish_reason")
    return answers


def _add_choice(answer: ShownAnswer, choice: JsonObject, text_key: str) -> None:
    if answer.finish_reason is not None:
        raise MalformedResponse("continues a choice after its finish_reason")
    _allow_only(choice, text_key, _CHOICE_KEYS.values())
    logprobs = choice.get("logprobs") or {}
    _allow_only(logprobs, "token_logprobs" if text_key == "text" else "content", ("token_logprobs", "content"))
    if text_key == "text":
        answer.content += choice["text"]
        answer.logprobs += logprobs.get("token_logprobs") or ()
    else:
        _add_chat_message(answer, choice[text_key], is_streamed=text_key == "delta")
        answer.logprobs += [each["logprob"] for each in logprobs.get("content") or ()]
    answer.token_ids += choice.get("token_ids") or ()
    answer.prompt_token_ids += choice.get("prompt_token_ids") or ()
    answer.finish_reason = choice.get("finish_reason")


def _add_chat_message(answer: ShownAnswer, message: JsonObject, is_streamed: bool) -> None:
    _check_role(message)
    answer.content += message.get("content") or ""
    answer.reasoning += message.get("reasoning_content") or ""
    calls = message.get("tool_calls") or []
    if message.get("function_call"):  # the older form of a single call
        calls = [*calls, {"index": 0, "function": message["function_call"]}]
    for call in calls:
        if call.get("type") not in (None, "function"):
            raise MalformedResponse(f"has a tool call of the type {short_repr(call['type'])}")
        function = call["function"]
        if function.get("name") or not is_streamed:
            answer.calls.append(ShownCall(function.get("name") or ""))
        if is_streamed and call["index"] != len(answer.calls) - 1:
            raise MalformedResponse("has a tool call with the wrong index")
        answer.calls[-1].arguments += function.get("arguments") or ""


def _responses_answer(response: JsonObject) -> ShownAnswer:
    _allow_only(response, "output")
    answer = ShownAnswer()
    for item in response["output"]:
        _check_role(item)
        if item["type"] == "message":
            answer.content += _item_text(item)
        elif item["type"] == "reasoning":
            answer.reasoning += _item_text(item)
        else:
            answer.calls.append(_responses_call(item))
    if response.get("output_text") not in (None, answer.content):  # some clients add this field, and people read it
        raise MalformedResponse("has an output_text that does not repeat its output")
    return answer


def _responses_call(item: JsonObject) -> ShownCall:
    if item["type"] == "tool_search_call":
        return ShownCall("tool_search", item["arguments"])
    if item["type"] not in ("function_call", "custom_tool_call"):
        raise MalformedResponse(f"has an output item of the type {short_repr(item['type'])}")
    namespace = item.get("namespace")
    name = qualified_name(namespace, item["name"]) if namespace else item["name"]
    return ShownCall(name, _item_text(item), item["type"] == "custom_tool_call", bool(namespace))


def _item_text(item: JsonObject) -> Any:
    """Returns what an output item of the Responses API streams: its text, or its call's arguments."""
    if item["type"] not in ("message", "reasoning"):
        return item["input" if item["type"] == "custom_tool_call" else "arguments"]
    text = "".join(part["text"] for part in item.get("content") or ())
    if "".join(part["text"] for part in item.get("summary") or ()) not in ("", text):
        raise MalformedResponse("has a summary that does not repeat its reasoning")
    return text


def _check_responses_events(events: Sequence[JsonObject], items: Sequence[JsonObject]) -> None:
    """Checks a stream's earlier events against `items`, the output in its last event. Clients act on both."""
    streamed: dict[tuple[int, str], str] = defaultdict(str)  # by the item's index and the event's type
    for event in events:
        _allow_only(event, "response")
        if event["type"] in ("response.created", "response.in_progress"):
            agrees = not event["response"]["output"]
        elif event["type"].endswith(".delta"):
            streamed[event["output_index"], event["type"]] += event["delta"]
            agrees = True
        else:
            agrees = _agrees_with_item(event, items[event["output_index"]])
        if not agrees:
            raise MalformedResponse(f"has a {short_repr(event['type'])} event that contradicts its last event")
    for (index, kind), text in streamed.items():
        if text != _item_text(items[index]):
            raise MalformedResponse(f"has {short_repr(kind)} events that contradict its last event")


def _agrees_with_item(event: JsonObject, item: JsonObject) -> bool:
    """Compares an `.added` or `.done` event with the final item. An `.added` event must have no text yet."""
    texts = [event[key] for key in ("text", "arguments", "input") if event.get(key) is not None]
    if part := event.get("part"):
        texts.append(part["text"])
    if own_item := event.get("item"):
        if any(own_item.get(key) != item.get(key) for key in ("type", "role", "name", "namespace")):
            return False
        texts.append(_item_text(own_item))
    if event["type"].endswith(".added"):
        return not any(texts)
    return event.get("name") in (None, item.get("name")) and all(text == _item_text(item) for text in texts)


def _anthropic_message(message: JsonObject) -> ShownAnswer:
    _allow_only(message, "content")
    _check_role(message)
    answer = ShownAnswer()
    for block in message["content"]:
        _add_anthropic_block(answer, block)
    return answer


def _add_anthropic_block(answer: ShownAnswer, block: JsonObject) -> None:
    """`block` is a content block or a delta of one."""
    match block["type"]:
        case "text" | "text_delta":
            answer.content += block["text"]
        case "thinking" | "thinking_delta":
            answer.reasoning += block["thinking"]
        case "tool_use":
            answer.calls.append(ShownCall(block["name"], block["input"]))
        case "signature_delta":
            pass
        case other:
            raise MalformedResponse(f"has a content block of the type {short_repr(other)}")


def _anthropic_stream(events: Sequence[JsonObject]) -> ShownAnswer:
    _allow_only(events[0], "message")
    answer = _anthropic_message(events[0]["message"])
    streamed_inputs: dict[int, str] = defaultdict(str)  # by the call's number
    for event in events[1:]:
        _allow_only(event, None)
        match event["type"]:
            case "content_block_start":
                _add_anthropic_block(answer, event["content_block"])
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                streamed_inputs[len(answer.calls) - 1] += event["delta"]["partial_json"]
            case "content_block_delta":
                _add_anthropic_block(answer, event["delta"])
            case "content_block_stop" | "message_delta" | "ping":
                pass
            case other:
                raise MalformedResponse(
                    f"has a {short_repr(other)} event, which a client's stream() helper may have added;"
                    " save the events of create(stream=True)"
                )
    for number, text in streamed_inputs.items():
        try:
            answer.calls[number].arguments = json.loads(text)
        except ValueError:  # a call that was cut short, or one without input
            answer.calls[number].arguments = text or answer.calls[number].arguments
    return answer
