"""Finds the mildest reshaping with which all of a chat reaches the prompt, or refuses the chat.

A prompt cannot be searched for the messages themselves: a template may escape them, and a short one such as "1" is
found anywhere. So each reshaping is tried on the chat's outline first, and the result is cached.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr
from steadylm.text.chat_messages import Chat, Message
from steadylm.text.chat_reshaping import Reshaping, TemplateTraits, reshape, reshapings, with_reasoning_apart
from steadylm.text.template_probes import Outline, Place, Render, find_sentinels, probe_traits
from steadylm.text.tool_parsers.detection import OutputFormat

_MAX_CACHED_TEMPLATES = 256
_MAX_CACHED_OUTLINES = 4096
_MAX_FITTING_CPU_S = 1
"""After this, no further reshaping is tried. Each costs a render of the whole chat, and there are up to 40."""
_OUTLINE_END_TAG = "0550918273"
_Value = TypeVar("_Value")


class Template(NamedTuple):
    digest: bytes
    """Identifies the source in the caches."""
    render: Render


class RenderInputs(NamedTuple):
    chat: Chat
    variables: dict[str, Any]
    """The template's variables other than `messages` and `tools`."""
    end_tag: str = ""
    """To leave the last message open: a text that occurs nowhere in the request, and marks where the prompt ends."""


class _Verdict(NamedTuple):
    """What became of an outline. It holds no RequestError, as an exception must not be raised in two requests."""

    refusal: str = ""
    lost_sentinel: str = ""


class _Cache(Generic[_Value]):
    def __init__(self, size: int) -> None:
        self._values: LRUCache[bytes, _Value] = LRUCache(size)
        self._lock = threading.Lock()

    def get(self, key: bytes, compute: Callable[[], _Value]) -> _Value:
        """The lock is not held while computing, so a client's slow template delays nobody else."""
        with self._lock:
            value = self._values.get(key)
        if value is None:
            value = compute()
            with self._lock:
                self._values[key] = value
        return value


class ChatFitter:
    """Safe to use from several threads."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format
        self._traits = _Cache[TemplateTraits](_MAX_CACHED_TEMPLATES)
        self._verdicts = _Cache[_Verdict](_MAX_CACHED_OUTLINES)

    def render(self, template: Template, request: RenderInputs, mask: Callable[[Any], Any]) -> str:
        """Return the prompt. `mask` is applied to the template's variables, after every rewrite of their text."""
        markers = self._output_format.reasoning_markers
        traits = self._traits.get(template.digest, lambda: probe_traits(template.render, markers))
        chat = request.chat._replace(messages=with_reasoning_apart(request.chat.messages, traits, markers))
        everything = range(len(chat.messages))
        sample = _sample_of_dialogue(chat.messages)
        outline = Outline(chat, sample or everything)
        outline_tag = request.end_tag and _OUTLINE_END_TAG

        def variables_of(chat: Chat, reshaping: Reshaping, end_tag: str) -> dict[str, Any]:
            return request.variables | reshape(_with_end_tag(chat, end_tag), reshaping, traits, self._output_format)

        def check(outline: Outline, variables: dict[str, Any], key: bytes) -> RequestError | None:
            verdict = self._verdicts.get(key, lambda: _judge(template.render(variables), outline, outline_tag))
            if verdict.lost_sentinel:
                return _lost(outline.places[verdict.lost_sentinel], chat)
            return RequestError.from_wire(verdict.refusal) if verdict.refusal else None

        tried, problem, deadline_s = set(), None, time.thread_time() + _MAX_FITTING_CPU_S
        for reshaping in reshapings(chat, traits):
            if problem and time.thread_time() > deadline_s:
                cause = f"could not be fitted to the chat template in {_MAX_FITTING_CPU_S} s of processor time"
                raise RequestError.invalid("messages", f"{cause}; the last try ended with: {problem}")
            variables = variables_of(outline.chat, reshaping, outline_tag)
            if (key := _digest(template, variables)) in tried:  # this reshaping changes nothing more in this chat
                continue
            tried.add(key)
            if problem := check(outline, variables, key):
                continue
            prompt = _cut(template.render(mask(variables_of(chat, reshaping, request.end_tag))), request.end_tag)
            if isinstance(prompt, RequestError):  # such as for a tool's schema, which the outline does not have
                problem = prompt
                continue
            if sample and not _has_every_turn(prompt, mask([each["content"] for each in chat.messages])):
                whole = Outline(chat, everything)
                variables = variables_of(whole.chat, reshaping, outline_tag)
                if problem := check(whole, variables, _digest(template, variables)):
                    continue
            return prompt
        assert problem is not None
        raise problem  # of the last reshaping, so it is one that no reshaping cures


def _sample_of_dialogue(messages: list[Message]) -> list[int] | None:
    """If the user and the assistant just take turns, return the indices of the first and the last exchange.

    Such chats then share a few outlines, whatever their length, and each is rendered only once. A search of the prompt
    for the other turns catches the template that keeps only the latest ones.
    """
    start = int(messages[0]["role"] in ("system", "developer"))
    turns = messages[start:]
    is_dialogue = len(turns) > 4 and all(
        each["role"] == ("assistant" if index % 2 else "user") and each["content"] and "tool_calls" not in each
        for index, each in enumerate(turns)
    )
    last_question = len(messages) - (1 if len(turns) % 2 else 2)
    return [*range(start + 2), *range(last_question, len(messages))] if is_dialogue else None


def _has_every_turn(prompt: str, texts: list[str]) -> bool:
    """The texts must come in order, except for the first. Some templates put the system message in the last turn."""
    first, *others = map(str.strip, texts)
    position = 0
    for text in others:
        if (position := prompt.find(text, position)) < 0:
            return False
        position += len(text)
    return first in prompt


def _digest(template: Template, variables: dict[str, Any]) -> bytes:
    return hashlib.sha256(template.digest + json.dumps(variables).encode()).digest()


def _judge(rendered: str | RequestError, outline: Outline, end_tag: str) -> _Verdict:
    prompt = _cut(rendered, end_tag)
    if isinstance(prompt, RequestError):
        return _Verdict(refusal=prompt.to_wire())
    return _Verdict(lost_sentinel=min(outline.places.keys() - find_sentinels(prompt), default=""))


def _lost(place: Place, chat: Chat) -> RequestError:
    advice = "would not reach the prompt, as the chat template leaves it out; change it, or use another chat_template"
    if place.message is None:
        return RequestError.invalid("tools", advice)
    name = f"messages[{place.message}]" + ("" if place.call is None else f".tool_calls[{place.call}]")
    role = short_repr(chat.messages[place.message]["role"])
    return RequestError(f"{name}, with the role {role}, {advice}", field="messages")


def _with_end_tag(chat: Chat, end_tag: str) -> Chat:
    if not end_tag:
        return chat
    *earlier, last = chat.messages
    return chat._replace(messages=[*earlier, last | {"content": f"{last['content']}{end_tag} "}])


def _cut(prompt: str | RequestError, end_tag: str) -> str | RequestError:
    """End the prompt at the tag. If the template trims the space after the tag, it would trim the message too."""
    if isinstance(prompt, RequestError) or not end_tag:
        return prompt
    before, found, after = prompt.rpartition(end_tag)
    if not found:
        problem = "cannot be honoured, as the chat template leaves out or alters the last message"
        return RequestError.invalid("continue_final_message", problem)
    return before if after.startswith(" ") else before.rstrip()
