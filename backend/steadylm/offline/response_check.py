"""Compares what a saved response shows with what its verified receipt amounts to.

People read the response, and not the receipt inside it. So an edit to the response must fail too. This covers the
content, reasoning, tool calls, fingerprint and seed, and the token ids and logprobs of chats and completions.
"""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

from steadylm.gateway.anthropic.response import INVALID_JSON
from steadylm.gateway.receipts.format import Receipt, Sample
from steadylm.gateway.receipts.verdict import Answer, ToolCall
from steadylm.gateway.receipts.verifier import text_difference
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.custom_input import CustomInputReader
from steadylm.gateway.responses.tools import qualified_name
from steadylm.system.errors import short_repr

_ANSWER_KEYS = ("choices", "content", "output")
"""Where the answer is: in a chat or a completion, in the Messages API, and in the Responses API."""


@dataclass
class _ShownCall:
    name: str
    arguments: Any = ""
    """The text that the model wrote, or what an API makes of it: a JSON value, or a custom tool's input."""
    is_custom: bool = False
    is_in_namespace: bool = False


@dataclass
class _ShownAnswer:
    content: str = ""
    reasoning: str = ""
    calls: list[_ShownCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)


def response_differences(documents: Sequence[JsonObject], receipt: Receipt, answers: list[list[Answer]]) -> list[str]:
    """`documents` are a whole response or the events of a stream. `answers` are those of the receipt's verdict."""
    try:
        headers = [each.get("response") or each.get("message") or each for each in documents]
        if [each.keys() for each in documents] == [{"receipt"}]:  # the body of a request to /v1/verify
            return []
        choices = _shown_answers(documents, headers)
        return [*_header_differences(headers, receipt), *_answer_differences(choices, receipt, answers)]
    except (LookupError, TypeError, AttributeError, ValueError):
        return ["the JSON around the receipt is not a response of one of steadylm's APIs"]


def _header_differences(headers: Sequence[JsonObject], receipt: Receipt) -> Iterator[str]:
    if any(each.get("system_fingerprint") not in (None, receipt.system_fingerprint) for each in headers):
        yield "the response's system_fingerprint is not its receipt's"
    used = [int(prompt.seed) for prompt in receipt.prompts]
    for seed in (each["seed"] for each in headers if each.get("seed") is not None):
        shown = seed if isinstance(seed, list) else [seed] * len(used)
        if [int(each) % 2**64 for each in shown] != used:
            yield "the response's seed is not its receipt's"
            return


def _shown_answers(documents: Sequence[JsonObject], headers: Sequence[JsonObject]) -> dict[int, _ShownAnswer]:
    """By choice. Answers in two places are refused, because a reader might take the one that is not checked."""
    places = {
        (key, each is header)
        for document, header in zip(documents, headers, strict=True)
        for each in (document, header)
        for key in _ANSWER_KEYS
        if each.get(key) is not None
    }
    if len(places) != 1:
        raise ValueError("it has no answer, or answers in two places")
    key, _ = places.pop()
    if key == "choices":
        return _choices(documents)
    return {0: _anthropic_answer(documents) if key == "content" else _responses_answer(headers[-1], documents[:-1])}


def _answer_differences(
    choices: dict[int, _ShownAnswer], receipt: Receipt, answers: list[list[Answer]]
) -> Iterator[str]:
    per_prompt, remainder = divmod(len(choices), len(receipt.prompts))
    if remainder or sorted(choices) != list(range(len(choices))) or per_prompt > len(answers[0]):
        yield "the response's choices do not correspond to its receipt's samples"
        return
    for index, shown in sorted(choices.items()):
        prompt_index, rank = divmod(index, per_prompt)
        candidates = list(zip(receipt.prompts[prompt_index].samples, answers[prompt_index], strict=True))
        if len(candidates) == per_prompt:  # or else `best_of` has chosen among them
            candidates = [candidates[rank]]
        problems = [_first_problem(shown, sample, answer, receipt.echo) for sample, answer in candidates]
        if all(problems):
            yield f"choice {index}: {problems[0]}" if len(choices) > 1 else problems[0]


def _first_problem(shown: _ShownAnswer, sample: Sample, answer: Answer, has_echo: bool) -> str:
    """A request can hide the reasoning, and can ask for token ids in place of the text."""
    if shown.content != answer.content and (shown.content or not shown.token_ids):
        return text_difference("the response's text", shown.content, answer.content)
    if shown.reasoning not in ("", answer.reasoning):
        return text_difference("the response's reasoning", shown.reasoning, answer.reasoning)
    if len(shown.calls) != len(answer.tool_calls):
        return f"the response has {len(shown.calls)} tool calls, and the tokens have {len(answer.tool_calls)}"
    for call, written in zip(shown.calls, answer.tool_calls, strict=True):
        if not _is_same_call(call, written):
            theirs, ours = (f"{short_repr(each.name)} with {short_repr(each.arguments)}" for each in (call, written))
            return f"the response calls {theirs}, and the tokens call {ours}"
    if not _are_same_values(shown.token_ids, sample.token_ids, has_echo):
        return "the response's token_ids are not its receipt's"
    logprobs = [value if math.isfinite(value) else None for value in sample.logprob_values.tolist()]
    if not _are_same_values(shown.logprobs, logprobs, has_echo):
        return "the response's logprobs are not its receipt's"
    return ""


def _are_same_values(shown: list[Any], recorded: list[Any], has_echo: bool) -> bool:
    """A response may show none, may leave out the end token's, and with an echo may begin with the prompt's."""
    return shown in ([], recorded, recorded[:-1]) or (has_echo and shown[len(shown) - len(recorded) :] == recorded)


def _is_same_call(shown: _ShownCall, written: ToolCall) -> bool:
    suffix = r"(_\d+)?" if shown.is_in_namespace else ""  # a qualified name that is taken gets a number
    if not re.fullmatch(re.escape(shown.name) + suffix, written.name):
        return False
    if shown.is_custom:
        reader = CustomInputReader()
        return bool(shown.arguments == reader.feed(written.arguments) + reader.finish())
    if shown.arguments == written.arguments:
        return True
    values: list[Any] = [{INVALID_JSON: written.arguments}]
    with contextlib.suppress(ValueError):
        values.append(pydantic_core.from_json(written.arguments or "{}", allow_partial=True))
    return shown.arguments in values


def _choices(documents: Sequence[JsonObject]) -> dict[int, _ShownAnswer]:
    """For chats and completions. A whole response reads like a stream of one chunk."""
    answers: dict[int, _ShownAnswer] = defaultdict(_ShownAnswer)
    if any(len({choice["index"] for choice in each["choices"]}) < len(each["choices"]) for each in documents):
        raise ValueError("two choices have one index")
    for choice in (choice for document in documents for choice in document["choices"]):
        if sum(choice.get(key) is not None for key in ("text", "message", "delta")) > 1:
            raise ValueError("a choice has two texts")
        answer, message = answers[choice["index"]], choice.get("message") or choice.get("delta") or {}
        answer.content += (choice.get("text") or "") + (message.get("content") or "")
        answer.reasoning += message.get("reasoning_content") or ""
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        for function in filter(None, [*functions, message.get("function_call")]):
            if function.get("name"):
                answer.calls.append(_ShownCall(function["name"]))
            answer.calls[-1].arguments += function.get("arguments") or ""
        answer.token_ids += choice.get("token_ids") or ()
        logprobs = choice.get("logprobs") or {}
        answer.logprobs += logprobs.get("token_logprobs") or [each["logprob"] for each in logprobs.get("content") or ()]
    return answers


def _responses_answer(response: JsonObject, earlier_events: Sequence[JsonObject]) -> _ShownAnswer:
    answer = _ShownAnswer()
    for item in response["output"]:
        text = "".join(part["text"] for part in item.get("content") or ())
        if item["type"] == "message":
            answer.content += text
        elif item["type"] == "reasoning":
            if "".join(part["text"] for part in item.get("summary") or ()) not in ("", text):
                raise ValueError("a summary does not repeat its reasoning")
            answer.reasoning += text
        elif item["type"] == "tool_search_call":
            answer.calls.append(_ShownCall("tool_search", item["arguments"]))
        else:
            is_custom, namespace = item["type"] == "custom_tool_call", item.get("namespace")
            name = qualified_name(namespace, item["name"]) if namespace else item["name"]
            answer.calls.append(
                _ShownCall(name, item["input" if is_custom else "arguments"], is_custom, bool(namespace))
            )
    streamed = "".join(each["delta"] for each in earlier_events if each["type"] == "response.output_text.delta")
    if earlier_events and streamed != answer.content:
        raise ValueError("the events contradict the response that ends them")
    return answer


def _anthropic_answer(documents: Sequence[JsonObject]) -> _ShownAnswer:
    """A block of a whole message, the start of a streamed one and its deltas all have their text under one key."""
    answer = _ShownAnswer()
    streamed_inputs: dict[int, str] = defaultdict(str)  # by the call's number
    for document in documents:
        blocks = document.get("message", document).get("content")
        for part in blocks or [document.get("content_block") or document.get("delta") or {}]:
            answer.content += part.get("text") or ""
            answer.reasoning += part.get("thinking") or ""
            if part.get("type") == "tool_use":
                answer.calls.append(_ShownCall(part["name"], part["input"]))
            elif part.get("partial_json"):
                streamed_inputs[len(answer.calls) - 1] += part["partial_json"]
    for number, text in streamed_inputs.items():
        try:
            answer.calls[number].arguments = json.loads(text)
        except ValueError:  # a call that was cut short
            answer.calls[number].arguments = text
    return answer
