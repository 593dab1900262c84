"""Checks that a saved response matches its verified receipt.

People read the response, and not the receipt inside it. So an edit to the response must fail too. This covers the
content, reasoning, tool calls, fingerprint and seed. For chats and completions, it also covers the finish reason, the
token ids and the logprobs.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic_core

from steadylm.gateway.anthropic.response import INVALID_JSON
from steadylm.gateway.choices import mean_negative_logprob
from steadylm.gateway.receipts.format import Prompt, Receipt, Sample, prompt_digest
from steadylm.gateway.receipts.verdict import Answer, ToolCall
from steadylm.gateway.receipts.verifier import text_difference
from steadylm.gateway.request_body import JsonObject
from steadylm.gateway.responses.custom_input import CustomInputReader
from steadylm.offline.shown_answers import MalformedResponse, ShownAnswer, ShownCall, read_response
from steadylm.system.errors import short_repr
from steadylm.system.sequences import common_prefix_length


def response_differences(documents: Sequence[JsonObject], receipt: Receipt, answers: list[list[Answer]]) -> list[str]:
    """`documents` are a whole response or the events of a stream. `answers` are those of the receipt's verdict."""
    if [each.keys() for each in documents] == [{"receipt"}]:  # the body of a request to /v1/verify
        return []
    try:
        headers, choices = read_response(documents)
        return [*_header_differences(headers, receipt), *_answer_differences(choices, receipt, answers)]
    except MalformedResponse as error:
        return [f"the response {error}"]
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        return ["the JSON around the receipt is not a response of one of steadylm's APIs"]


def _header_differences(headers: Sequence[JsonObject], receipt: Receipt) -> Iterator[str]:
    if any(each.get("system_fingerprint") not in (None, receipt.system_fingerprint) for each in headers):
        yield "the response's system_fingerprint is not its receipt's"
    used = [int(prompt.seed) for prompt in receipt.prompts]
    for seed in (each["seed"] for each in headers if each.get("seed") is not None):
        shown = seed if isinstance(seed, list) else [seed] * len(used)
        if [(int(each) if isinstance(each, str) else each) % 2**64 for each in shown] != used:
            yield "the response's seed is not its receipt's"
            return


def _answer_differences(
    choices: dict[int, ShownAnswer], receipt: Receipt, answers: list[list[Answer]]
) -> Iterator[str]:
    per_prompt, remainder = divmod(len(choices), len(receipt.prompts))
    if not choices or remainder or sorted(choices) != list(range(len(choices))) or per_prompt > min(map(len, answers)):
        yield (
            f"the response's choices have the indices {short_repr(sorted(choices))}, and its receipt has samples"
            f" for {sum(map(len, answers))}; save a whole stream, or only its receipt"
        )
        return
    for prompt_index, prompt in enumerate(receipt.prompts):
        for index, sample_index in enumerate(_chosen_samples(prompt, per_prompt), prompt_index * per_prompt):
            shown, sample = choices[index], prompt.samples[sample_index]
            answer = answers[prompt_index][sample_index]
            problem = (
                _text_problem(shown, answer, is_completion=receipt.chat is None)
                or _token_problem(shown, receipt, prompt, sample)
                or _ending_problem(shown, sample)
            )
            if problem:
                yield f"choice {index}: {problem}" if len(choices) > 1 else problem


def _chosen_samples(prompt: Prompt, num_choices: int) -> list[int]:
    """Returns the sample that each choice must show. Fewer choices than samples mean `best_of`, which ranks them."""
    indices = list(range(len(prompt.samples)))
    if num_choices < len(indices):
        indices.sort(key=lambda index: mean_negative_logprob(_json_logprobs(prompt.samples[index])))
    return indices[:num_choices]


def _text_problem(shown: ShownAnswer, answer: Answer, is_completion: bool) -> str:
    """A chat can hide its reasoning. With `detokenize: false`, a completion has token ids in place of its text."""
    has_only_ids = is_completion and shown.token_ids and not shown.content
    if shown.content != answer.content and not has_only_ids:
        return text_difference("the response's text", shown.content, answer.content)
    if shown.reasoning not in ("", answer.reasoning):
        return text_difference("the response's reasoning", shown.reasoning, answer.reasoning)
    if len(shown.calls) != len(answer.tool_calls):
        return f"the response has {len(shown.calls)} tool calls, and the tokens have {len(answer.tool_calls)}"
    for call, written in zip(shown.calls, answer.tool_calls, strict=True):
        if not _is_same_call(call, written):
            theirs, ours = (f"{short_repr(each.name)} with {short_repr(each.arguments)}" for each in (call, written))
            return f"the response calls {theirs}, and the tokens call {ours}"
    return ""


def _token_problem(shown: ShownAnswer, receipt: Receipt, prompt: Prompt, sample: Sample) -> str:
    """A response has each of these lists only if its request asked for it."""
    if shown.prompt_token_ids and prompt_digest(shown.prompt_token_ids) != prompt.sha256:
        return "the response's prompt_token_ids are not its receipt's"
    token_ids, logprobs = sample.token_ids, _json_logprobs(sample)
    if receipt.echo and receipt.chat is None:  # a chat echoes only text
        if not shown.content:
            token_ids = prompt.input_ids[-prompt.num_tokens :] + token_ids
        logprobs = shown.logprobs[: prompt.num_tokens] + logprobs  # a receipt has none of the prompt's
    has_end_token = sample.finish_reason == "stop" and sample.stop_reason not in receipt.inputs.stop_words
    for name, theirs, ours in (("token_ids", shown.token_ids, token_ids), ("logprobs", shown.logprobs, logprobs)):
        if theirs not in ([], ours) and not (has_end_token and theirs == ours[:-1]):  # some options hide the end token
            return _list_difference(name, theirs, ours)
    return ""


def _list_difference(name: str, shown: Sequence[object], recorded: Sequence[object]) -> str:
    index = common_prefix_length(shown, recorded)
    if index == min(len(shown), len(recorded)):
        return f"the response's {name} have {len(shown)} entries, and its receipt has {len(recorded)}"
    theirs, ours = short_repr(shown[index]), recorded[index]
    return f"the response's {name} have {theirs} at index {index}, and its receipt has {ours}"


def _ending_problem(shown: ShownAnswer, sample: Sample) -> str:
    """OpenAI's format gives `length` for every answer that was cut short, also by a loop or a time limit."""
    possible = [None, "stop" if sample.finish_reason == "stop" else "length"]
    if sample.finish_reason == "stop" and shown.calls:  # `stop` stays possible, as a stop string may cut a call short
        possible += ["tool_calls", "function_call"]
    if shown.finish_reason in possible:
        return ""
    return f"the response's finish_reason is {short_repr(shown.finish_reason)}, not {sample.finish_reason!r}"


def _json_logprobs(sample: Sample) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in sample.logprob_values.tolist()]


def _is_same_call(shown: ShownCall, written: ToolCall) -> bool:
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
