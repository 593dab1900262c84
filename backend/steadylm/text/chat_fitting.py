"""Finds the mildest reshaping with which all of a chat reaches the prompt, or refuses the chat.

Each reshaping from `chat_reshaping.py` is tried on the chat's outline (`chat_outline.py`). The chat itself is rendered
only once its outline comes out whole.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import short_repr
from steadylm.text.chat_markers import MarkerGuard, RenderedChat
from steadylm.text.chat_messages import Chat, Message, count_images
from steadylm.text.chat_outline import Outline, Place
from steadylm.text.chat_rendering import TEMPLATE_TIME, Template
from steadylm.text.chat_reshaping import Reshaped, Reshaping, reshape, reshapings, with_preambles, with_reasoning_apart
from steadylm.text.chat_traits import TemplateTraits
from steadylm.text.sandbox import SandboxLimitError
from steadylm.text.template_probes import TemplateProbe
from steadylm.text.tool_parsers.output_format import OutputFormat

_MAX_CACHED_TEMPLATES = 256
_MAX_CACHED_OUTLINES = 4096
_MAX_FITTING_CPU_S = 1
"""After this, no further reshaping is tried. Each may cost a render of the whole chat."""
_OUTLINE_END_TAG = "0550918273"
_Value = TypeVar("_Value")


class RenderInputs(NamedTuple):
    chat: Chat
    variables: dict[str, Any]
    """The template's variables other than `messages`, `tools` and `documents`."""
    end_tag: str = ""
    """To leave the last message open: a text that occurs nowhere in the request, and marks where the prompt ends."""
    image_placeholder: str = ""
    """What the template should write for each image, if the chat has any."""
    template_time: str | None = None
    """The time that `strftime_now` gives for this chat. The cached probes of a template never see it."""


class _Verdict(NamedTuple):
    """What a template did with an outline. The first two fields are empty if all of its texts came out."""

    refusal: str = ""
    """The error as text, because one exception object must not be raised in two requests."""
    lost_sentinel: str = ""
    num_placeholders: int = 0
    image_order: tuple[int, ...] = ()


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
    """Holds what is known about templates and outlines. Safe to use from several threads."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format
        self._traits = _Cache[TemplateTraits | str](_MAX_CACHED_TEMPLATES)
        self._verdicts = _Cache[_Verdict](_MAX_CACHED_OUTLINES)

    def render(self, template: Template, request: RenderInputs, guard: MarkerGuard) -> RenderedChat:
        traits = self._traits.get(template.digest, lambda: self._probe(template))
        if isinstance(traits, str):
            raise SandboxLimitError(traits, field="chat_template")
        return _Fitting(template, traits, self._output_format, request, guard, self._verdicts).first_fit()

    def _probe(self, template: Template) -> TemplateTraits | str:
        """Return the error's message if the probes exceed the sandbox's limits, so that this is cached too.

        The probes hold nothing from the request. So one client's long chat cannot get a template refused for others.
        """
        try:
            return TemplateProbe(template.render).traits(*self._output_format.reasoning_markers)
        except SandboxLimitError as error:
            return str(error)


class _Fitting:
    """The search for one request's reshaping."""

    def __init__(
        self,
        template: Template,
        traits: TemplateTraits,
        output_format: OutputFormat,
        request: RenderInputs,
        guard: MarkerGuard,
        verdicts: _Cache[_Verdict],
    ) -> None:
        self._template, self._traits, self._output_format = template, traits, output_format
        self._guard, self._verdicts = guard, verdicts
        messages = with_reasoning_apart(request.chat.messages, traits, output_format.reasoning_markers)
        self._chat, self._variables = request.chat._replace(messages=messages), request.variables
        self._end_tag, self._template_time = request.end_tag, request.template_time
        self._outline_end_tag = _OUTLINE_END_TAG if request.end_tag else ""  # a constant, so that outlines are equal
        self._num_images, self._image_placeholder = count_images(messages), request.image_placeholder
        self._sample = None if self._num_images else _sample_of_dialogue(messages)
        self._outline = Outline(self._chat, self._sample or range(len(messages)))

    def first_fit(self) -> RenderedChat:
        """If nothing fits, raise the problem of the last reshaping, which is one that no reshaping cures."""
        deadline_s = time.thread_time() + _MAX_FITTING_CPU_S
        problems: dict[bytes, RequestError] = {}
        for reshaping in reshapings(self._chat, self._traits, self._output_format):
            if problems and time.thread_time() > deadline_s:
                cause = f"could not be fitted to the chat template in {_MAX_FITTING_CPU_S} s of processor time"
                raise RequestError.invalid("messages", f"{cause}; the last try ended with: {_last(problems)}")
            key, outline_inputs = self._reshape_outline(self._outline, reshaping)
            if key in problems:  # this reshaping gives the same chat as an earlier one
                continue
            result = self._outline_problem(self._outline, key, outline_inputs) or self._render_chat(reshaping)
            if isinstance(result, RenderedChat):
                return result._replace(image_order=self._verdict(self._outline, key, outline_inputs).image_order)
            problems[key] = result
        raise _last(problems)

    def _render_chat(self, reshaping: Reshaping) -> RenderedChat | RequestError:
        """The template may still refuse what the outline lacks, such as a tool's schema."""
        inputs = self._reshape(self._chat, reshaping, self._end_tag)
        run_template = partial(self._run_template, end_tag=self._end_tag, template_time=self._template_time)
        rendered = self._guard.render(run_template, inputs)
        if isinstance(rendered, RequestError) or not self._sample:
            return rendered
        if _has_every_turn(rendered.text, self._chat.messages):
            return rendered
        # A turn outside the sample is missing, or only escaped. The outline of all turns shows which.
        whole = Outline(self._chat, range(len(self._chat.messages)))
        return self._outline_problem(whole, *self._reshape_outline(whole, reshaping)) or rendered

    def _reshape_outline(self, outline: Outline, reshaping: Reshaping) -> tuple[bytes, Reshaped]:
        """Return the result with its key in the cache of verdicts."""
        inputs = self._reshape(outline.chat, reshaping, self._outline_end_tag)
        return hashlib.sha256(self._template.digest + json.dumps(inputs).encode()).digest(), inputs

    def _verdict(self, outline: Outline, key: bytes, inputs: Reshaped) -> _Verdict:
        def judge() -> _Verdict:
            prompt = self._run_template(inputs, self._outline_end_tag)
            if isinstance(prompt, RequestError):
                return _Verdict(refusal=prompt.to_wire())
            num_placeholders = prompt.count(self._image_placeholder) if self._num_images else 0
            return _Verdict("", outline.first_lost_sentinel(prompt), num_placeholders, outline.image_order(prompt))

        return self._verdicts.get(key, judge)

    def _outline_problem(self, outline: Outline, key: bytes, inputs: Reshaped) -> RequestError | None:
        verdict = self._verdict(outline, key, inputs)
        if verdict.refusal:
            return RequestError.from_wire(verdict.refusal)
        if verdict.lost_sentinel:
            return _loss_error(outline.places[verdict.lost_sentinel], self._chat)
        if verdict.num_placeholders != self._num_images:
            written = f"{short_repr(self._image_placeholder)} {verdict.num_placeholders} times"
            problem = f"has {self._num_images} images, but the chat template writes {written}"
            return RequestError.invalid("messages", f"{problem}; use a chat_template that shows image parts")
        return None

    def _reshape(self, chat: Chat, reshaping: Reshaping, end_tag: str) -> Reshaped:
        variables, preambles = reshape(_with_end_tag(chat, end_tag), reshaping, self._traits, self._output_format)
        return Reshaped(self._variables | variables, preambles)

    def _run_template(self, inputs: Reshaped, end_tag: str, template_time: str | None = None) -> str | RequestError:
        variables, preambles = inputs
        prompt = self._template.render(variables | {TEMPLATE_TIME: template_time})
        if isinstance(prompt, RequestError):
            return prompt
        return _cut_at_end_tag(with_preambles(prompt, preambles, self._output_format), end_tag)


def _last(problems: dict[bytes, RequestError]) -> RequestError:
    return next(reversed(problems.values()))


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


def _has_every_turn(prompt: str, messages: list[Message]) -> bool:
    """The texts must come in order, except for the first. Some templates put the system message in the last turn."""
    first, *others = (message["content"].strip() for message in messages)
    position = 0
    for text in others:
        if (position := prompt.find(text, position)) < 0:
            return False
        position += len(text)
    return first in prompt


def _loss_error(place: Place, chat: Chat) -> RequestError:
    subject = str(place)
    if place.field == "messages" and place.position is not None:
        subject += f", with the role {short_repr(chat.messages[place.position]['role'])},"
    advice = "would not reach the prompt, as the chat template leaves it out; change it, or use another chat_template"
    return RequestError(f"{subject} {advice}", field=place.field)


def _with_end_tag(chat: Chat, end_tag: str) -> Chat:
    """The space after the tag shows whether the template trims the message."""
    if not end_tag:
        return chat
    *earlier, last = chat.messages
    return chat._replace(messages=[*earlier, last | {"content": f"{last['content']}{end_tag} "}])


def _cut_at_end_tag(prompt: str, end_tag: str) -> str | RequestError:
    if not end_tag:
        return prompt
    before, found, after = prompt.rpartition(end_tag)
    if not found:
        problem = "cannot be honoured, as the chat template leaves out or alters the last message"
        return RequestError.invalid("continue_final_message", problem)
    return before if after.startswith(" ") else before.rstrip()
