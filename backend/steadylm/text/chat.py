"""Chat messages to a prompt, in which only the template can write a turn marker."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from steadylm.core.errors import RequestError
from steadylm.core.request import Prompting
from steadylm.core.sandbox import Overrun, Sandbox
from steadylm.text.messages import Message, parse_messages, parse_tools, parse_variables
from steadylm.text.templates import clients_templates, run_template
from steadylm.text.tools.detect import shows_calls, shows_tools
from steadylm.text.tools.fallback import with_calls_as_text, with_tools_as_text
from steadylm.text.tools.parsers import END_THINK, THINK
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SHORTEST_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}


class Rendered(NamedTuple):
    text: str
    literals: list[range]
    """Where the messages themselves spell a marker. These characters are to be tokenized as plain text."""


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast", vocabulary: Vocabulary, tool_format: str) -> None:
        self._tokenizer, self._vocabulary, self._tool_format = tokenizer, vocabulary, tool_format
        self._markers = _Markers(vocabulary, str(tokenizer.chat_template))
        self._sandbox = Sandbox(clients_templates, "")

    def render(self, prompting: Prompting) -> Rendered:
        messages, tools = parse_messages(prompting.messages or ""), parse_tools(prompting.tools or "[]")
        source = prompting.chat_template or self._own_source(tools)
        if prompting.chat_template:
            self._try_out(source)
        markers = _Markers(self._vocabulary, source) if prompting.chat_template else self._markers
        given = parse_variables(prompting.chat_template_kwargs or "{}")
        given |= {"tools": tools or None, "add_generation_prompt": prompting.add_generation_prompt is not False}
        nonce = uuid.uuid4().hex

        def run(form: list[Message]) -> Rendered:
            variables = self._tokenizer.special_tokens_map | markers.mask(given | {"messages": form}, nonce)
            if prompting.chat_template:
                return markers.unmask(self._sandbox.run(json.dumps([source, variables]), "chat_template"), nonce)
            return markers.unmask(run_template(source, variables), nonce)

        *hopeful, last = self._forms(messages, tools, source)
        for form in hopeful:
            with contextlib.suppress(RequestError):
                return run(form)
        return run(last)

    def _try_out(self, source: str) -> None:
        """The sandbox remembers what overran. So a template that does so on any chat costs its limit only once, and
        yet nobody's long chat can get a sound one refused."""
        try:
            self._sandbox.run(json.dumps([source, _SHORTEST_CHAT]), "chat_template")
        except Overrun:
            raise
        except RequestError:  # it may need the request's variables
            pass

    def _own_source(self, tools: list[Any]) -> str:
        try:
            return self._tokenizer.get_chat_template(tools=tools or None)
        except ValueError:
            raise RequestError(
                "messages cannot be used, as the model has no chat template; send text, or set chat_template"
            ) from None

    def _forms(self, messages: list[Message], tools: list[Any], source: str) -> Iterator[list[Message]]:
        """Ways to put the chat, the best first. What a template does not know of tools is told in plain text."""
        if "developer" not in source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if END_THINK in source:
            messages = [_with_thoughts_apart(message, source) for message in messages]
        if tools and not shows_tools(source):
            messages = with_tools_as_text(messages, tools, self._tool_format)
        if not any("tool_calls" in message for message in messages):
            yield messages
            return
        if shows_calls(source):
            yield messages  # it may still refuse them: Llama 3's takes one call a turn
        yield with_calls_as_text(messages, self._tool_format)


def _with_thoughts_apart(message: Message, source: str) -> Message:
    """Templates cut earlier thoughts off at the tag, which they cannot find once it is masked. So it is done here,
    and as they do it: those that keep the thoughts, such as Qwen3's, also trim the line breaks."""
    if message["role"] != "assistant" or END_THINK not in message["content"]:
        return message
    thoughts, *_, content = message["content"].split(END_THINK)
    content = content.lstrip("\n") if "reasoning_content" in source else content
    return {"reasoning_content": thoughts.split(THINK)[-1].strip("\n")} | message | {"content": content}


class _Markers:
    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        # Some models do not flag their markers as special, so any added token that the template uses counts.
        markers = {*vocabulary.special, *(token for token in vocabulary.added if token.strip() and token in source)}
        self._markers = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")

    def mask(self, value: Any, nonce: str) -> Any:
        """Swap each marker for a placeholder, which can be found again after the template has run."""
        if isinstance(value, str):
            return self._marker.sub(lambda match: f"{nonce}{self._markers.index(match[0]):06}x", value)
        if isinstance(value, list):
            return [self.mask(item, nonce) for item in value]
        if isinstance(value, dict):
            return {self.mask(key, nonce): self.mask(item, nonce) for key, item in value.items()}
        return value

    def unmask(self, text: str, nonce: str) -> Rendered:
        parts = re.split(f"{nonce}([0-9]{{6}})x", text.encode(errors="replace").decode())
        literals, length = [], 0
        for index, part in enumerate(parts):
            if index % 2:
                parts[index] = self._markers[int(part) % len(self._markers)]  # a template can alter the number
                literals.append(range(length, length + len(parts[index])))
            length += len(parts[index])
        return Rendered("".join(parts), literals)
