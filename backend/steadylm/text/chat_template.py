"""Renders chat messages into a prompt, in which only the template can write a special token.

A message that spells a marker such as `<|im_end|>` must not end its turn. So markers in the input are swapped for
placeholders while the template runs. `RenderedChat.literals` then says where they are, and `PromptEncoder` tokenizes
them as plain text.
"""

import json
import re
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.system.errors import SetupError, short_repr
from steadylm.text.chat_messages import (
    Message,
    parse_messages,
    parse_template_kwargs,
    parse_tools,
    with_calls_as_text,
    with_tools_as_text,
)
from steadylm.text.sandbox import Sandbox, SandboxJob, SandboxLimitError, SandboxUnavailableError
from steadylm.text.tool_parsers.detection import OutputFormat
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_MAX_RENDERED_CHARACTERS = 4 * 2**20
_SHORTEST_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}
_JINJA_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_JINJA_TAG = re.compile(rf"\{{#.*?#\}}|\{{[{{%]((?>{_JINJA_STRING}|.)*?)[%}}]\}}", re.DOTALL)


class RenderedChat(NamedTuple):
    text: str
    literals: list[range]
    """The places where the messages themselves spell a marker."""


class ChatTemplate:
    """The model's own template runs in this process. A template that comes with a request runs in a sandbox."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", vocabulary: Vocabulary, output_format: OutputFormat
    ) -> None:
        self._tokenizer, self._vocabulary, self._output_format = tokenizer, vocabulary, output_format
        self._markers = _MarkerMask(vocabulary, str(tokenizer.chat_template))
        self._sandbox = Sandbox(_client_template_job, "")

    def render(self, inputs: PromptInputs) -> RenderedChat:
        messages, tools = parse_messages(inputs.messages or ""), parse_tools(inputs.tools or "[]")
        if inputs.chat_template:
            self._check_within_limits(inputs.chat_template)
            source, markers = inputs.chat_template, _MarkerMask(self._vocabulary, inputs.chat_template)
        else:
            source, markers = self._model_template(tools), self._markers
        kwargs = parse_template_kwargs(inputs.chat_template_kwargs or "{}")
        kwargs |= {"tools": tools or None, "add_generation_prompt": inputs.add_generation_prompt is not False}
        nonce = uuid.uuid4().hex

        def run(variant: list[Message]) -> RenderedChat:
            variables = self._tokenizer.special_tokens_map | markers.mask(kwargs | {"messages": variant}, nonce)
            if inputs.chat_template:
                return markers.unmask(self._sandbox.run(json.dumps([source, variables]), "chat_template"), nonce)
            return markers.unmask(run_template(source, variables), nonce)

        *preferred, fallback = self._message_variants(messages, tools, source)
        for variant in preferred:
            try:
                return run(variant)
            except SandboxUnavailableError:  # the template has not refused this variant
                raise
            except RequestError:
                pass
        return run(fallback)

    def _check_within_limits(self, source: str) -> None:
        """Run a client's template on the shortest chat first.

        The sandbox remembers the inputs that exceeded its limits. So a template that does so on every chat costs the
        limit only once, and one client's long chat cannot get a sound template refused for others.
        """
        try:
            self._sandbox.run(json.dumps([source, _SHORTEST_CHAT]), "chat_template")
        except (SandboxLimitError, SandboxUnavailableError):
            raise
        except RequestError:  # the template may need the request's variables
            pass

    def _model_template(self, tools: list[Any]) -> str:
        try:
            return self._tokenizer.get_chat_template(tools=tools or None)
        except ValueError:
            problem = "cannot be used, as the model has no chat template; send text, or set chat_template"
            raise RequestError.invalid("messages", problem) from None

    def _message_variants(self, messages: list[Message], tools: list[Any], source: str) -> Iterator[list[Message]]:
        """Ways to fit the chat to the template, best first. Tools that it has no place for become plain text."""
        if "developer" not in source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if (tags := self._output_format.reasoning_markers)[1] in source:
            messages = [_split_off_reasoning(message, source, *tags) for message in messages]
        if tools and not renders_tools(source):
            messages = with_tools_as_text(messages, tools, self._output_format)
        if not any("tool_calls" in message for message in messages):
            yield messages
            return
        if renders_tool_calls(source):
            yield messages  # the template may still refuse them: Llama 3's takes only one call a turn
        yield with_calls_as_text(messages, self._output_format)


class _MarkerMask:
    """Hides markers from a template. A marker is a special token, or an added token that the template uses."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        used = (token for token in vocabulary.added_tokens if token.strip() and token in source)
        self._markers = sorted({*vocabulary.special_tokens, *used}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")

    def mask(self, value: Any, nonce: str) -> Any:
        """Swap each marker for a placeholder, which `unmask` finds again after the template has run."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: f"{nonce}{self._markers.index(match[0]):06}x", value)
        if isinstance(value, list):
            return [self.mask(item, nonce) for item in value]
        if isinstance(value, dict):
            return {self.mask(key, nonce): self.mask(item, nonce) for key, item in value.items()}
        return value

    def unmask(self, text: str, nonce: str) -> RenderedChat:
        parts = re.split(f"{nonce}([0-9]{{6}})x", text.encode(errors="replace").decode())
        literals, length = [], 0
        for index, part in enumerate(parts):
            if index % 2:
                parts[index] = self._markers[int(part) % len(self._markers)]  # a template can alter the number
                literals.append(range(length, length + len(parts[index])))
            length += len(parts[index])
        return RenderedChat("".join(parts), literals)


def _split_off_reasoning(message: Message, source: str, begin: str, end: str) -> Message:
    """Move an earlier answer's `<think>` part to `reasoning_content`.

    Templates do this themselves, but cannot find the tag once it is masked. Those that keep the reasoning, such as
    Qwen3's, also trim the line breaks after it.
    """
    if message["role"] != "assistant" or end not in message["content"]:
        return message
    reasoning, *_, content = message["content"].split(end)
    content = content.lstrip("\n") if "reasoning_content" in source else content
    return {"reasoning_content": reasoning.split(begin)[-1].strip("\n")} | message | {"content": content}


def renders_tools(source: str) -> bool:
    """Whether the template uses the `tools` variable, and not just the word or a message's field of that name."""
    return bool(re.search(r"(?<![\w.])tools\b", re.sub(_JINJA_STRING, "''", _jinja_code(source), flags=re.DOTALL)))


def renders_tool_calls(source: str) -> bool:
    """Whether the template can write a message's `tool_calls` when their arguments are parsed values.

    DeepSeek's templates cannot. They expect the arguments as a string, and some skip the calls of a message that has
    content.
    """
    code = _jinja_code(source)
    return bool(re.search(r"\btool_calls\b", code) and re.search(r"\b(tojson|items|dictsort)\b", code))


def _jinja_code(source: str) -> str:
    """The text inside Jinja's tags, without the comments."""
    return "\n".join(_JINJA_TAG.findall(source))


def run_template(source: str, variables: dict[str, Any], from_client: bool = False) -> str:
    """A failure is blamed on the messages, unless the template came from the client and has a bug."""
    try:
        return _render(source, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        cause = short_repr(str(error) or type(error).__name__, 200)
        if from_client and type(error) is not jinja2.TemplateError:  # `raise_exception` raises exactly that type
            place = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise RequestError.invalid("chat_template", f"fails{place}: {cause}") from None
        raise RequestError.invalid("messages", f"were refused by the chat template: {cause}") from None


def check_template_syntax(source: str) -> None:
    try:
        _render(source, [])
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"Line {error.lineno} of the chat_template is not valid Jinja: {error.message}") from None
    except Exception:  # a valid template may refuse an empty chat
        pass


def _client_template_job(setup: str) -> SandboxJob:
    """Jinja's own sandbox keeps a template away from Python, but does not limit its time or memory."""
    check_template_syntax("")  # does the imports now, so that they do not count toward a job's time

    def run(arguments: str) -> str:
        source, variables = json.loads(arguments)
        text = run_template(source, variables, from_client=True)
        if not 0 < len(text) <= _MAX_RENDERED_CHARACTERS:
            problem = f"must make 1 to {_MAX_RENDERED_CHARACTERS} characters, not {len(text)}"
            raise RequestError.invalid("chat_template", problem)
        return text

    return run


def _render(source: str, /, messages: list[Any], **variables: Any) -> str:
    """All of transformers' arguments are passed here, so a client's variable of the same name raises an error."""
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = render_jinja_template(
        conversations=[messages], chat_template=source, return_assistant_tokens_mask=False, **variables
    )
    return rendered[0][0]
