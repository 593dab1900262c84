"""Renders chat messages into a prompt, in which only the template can write a special token.

A message that spells a marker such as `<|im_end|>` must not end its turn. So markers in the input are swapped for
placeholders while the template runs. `RenderedChat.literals` then says where they are, and `PromptEncoder` tokenizes
them as plain text.

`chat_fitting.py` makes sure that every message reaches the prompt.
"""

import hashlib
import json
import re
import time
import uuid
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from steadylm.protocol.errors import RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.system.errors import SetupError, short_repr
from steadylm.text.chat_fitting import ChatFitter, RenderInputs, Template
from steadylm.text.chat_messages import Chat, Tool, parse_messages, parse_template_kwargs, parse_tools
from steadylm.text.sandbox import CPU_LIMIT_S, Sandbox, SandboxJob, SandboxLimitError
from steadylm.text.tool_parsers.detection import OutputFormat
from steadylm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_MAX_RENDERED_CHARACTERS = 4 * 2**20
_REQUEST_CPU_LIMIT_S = 3 * CPU_LIMIT_S
"""For all the runs of a client's template that one request needs, probes included."""


class RenderedChat(NamedTuple):
    text: str
    literals: list[range]
    """The places where the messages themselves spell a marker."""


class ChatTemplate:
    """The model's own template runs in this process. A template that comes with a request runs in a sandbox."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", vocabulary: Vocabulary, output_format: OutputFormat
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._markers = _MarkerMask(vocabulary, str(tokenizer.chat_template))
        self._fitter = ChatFitter(output_format)
        self._sandbox = Sandbox(_client_template_job, "")

    def render(self, inputs: PromptInputs) -> RenderedChat:
        chat = Chat(parse_messages(inputs.messages or ""), parse_tools(inputs.tools or "[]"))
        special_tokens = self._tokenizer.special_tokens_map
        if source := inputs.chat_template:
            markers = _MarkerMask(self._vocabulary, source)
            template = Template(_digest("client", source), _SandboxedRuns(self._sandbox, source, special_tokens).render)
        else:
            source, markers = self._model_template(chat.tools), self._markers
            template = Template(_digest("model", source), partial(_render_in_process, source, special_tokens))
        variables = parse_template_kwargs(inputs.chat_template_kwargs or "{}")
        variables["add_generation_prompt"] = _adds_generation_prompt(inputs, chat)
        nonce, end_tag = uuid.uuid4().hex, uuid.uuid4().hex if inputs.continue_final_message else ""
        mask = partial(markers.mask, nonce=nonce)
        return markers.unmask(self._fitter.render(template, RenderInputs(chat, variables, end_tag), mask), nonce)

    def _model_template(self, tools: list[Tool]) -> str:
        try:
            return self._tokenizer.get_chat_template(tools=[*tools] or None)
        except ValueError:
            problem = "cannot be used, as the model has no chat template; send text, or set chat_template"
            raise RequestError.invalid("messages", problem) from None


def _adds_generation_prompt(inputs: PromptInputs, chat: Chat) -> bool:
    if not inputs.continue_final_message:
        return inputs.add_generation_prompt is not False
    if inputs.add_generation_prompt:
        problem = "and add_generation_prompt cannot both be true; leave out add_generation_prompt"
        raise RequestError.invalid("continue_final_message", problem)
    if "tool_calls" in chat.messages[-1]:
        raise RequestError.invalid("continue_final_message", "cannot continue a message that has tool_calls")
    return False


def _digest(owner: str, source: str) -> bytes:
    """The owner counts, because the same failure is blamed on a client's template but not on the model's."""
    return hashlib.sha256(f"{owner} {source}".encode(errors="replace")).digest()


def _render_in_process(source: str, special_tokens: dict[str, Any], variables: dict[str, Any]) -> str | RequestError:
    try:
        return run_template(source, special_tokens | variables)
    except RequestError as error:
        return error


class _SandboxedRuns:
    """One request's runs of a client's template.

    The first run is a probe, which is the same for every request, and the sandbox remembers the inputs that exceeded
    its limits. So a template that does so on every chat costs the limit only once, and one client's long chat cannot
    get a sound template refused for others.
    """

    def __init__(self, sandbox: Sandbox, source: str, special_tokens: dict[str, Any]) -> None:
        self._sandbox, self._source, self._special_tokens = sandbox, source, special_tokens
        self._spent_s = 0.0

    def render(self, variables: dict[str, Any]) -> str | RequestError:
        if self._spent_s > _REQUEST_CPU_LIMIT_S:
            raise SandboxLimitError(
                f"chat_template is too complex; the limit is {_REQUEST_CPU_LIMIT_S} s of processor time for a request",
                field="chat_template",
            )
        job = json.dumps([self._source, self._special_tokens | variables])
        text, refusal, spent_s = json.loads(self._sandbox.run(job, "chat_template"))
        self._spent_s += spent_s
        return RequestError.from_wire(refusal) if refusal else str(text)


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

    def render(source: str, variables: dict[str, Any]) -> str:
        text = run_template(source, variables, from_client=True)
        if not 0 < len(text) <= _MAX_RENDERED_CHARACTERS:
            problem = f"must make 1 to {_MAX_RENDERED_CHARACTERS} characters, not {len(text)}"
            raise RequestError.invalid("chat_template", problem)
        return text

    def run(arguments: str) -> str:
        """Return the text, the refusal and the CPU time, as JSON."""
        began_at_s, text, refusal = time.process_time(), "", ""
        try:
            text = render(*json.loads(arguments))
        except RequestError as error:
            refusal = error.to_wire()
        answer = json.dumps([text, refusal, time.process_time() - began_at_s], ensure_ascii=False)
        return answer.encode(errors="replace").decode()  # a template can write half a surrogate pair

    return run


def _render(source: str, /, messages: list[Any], **variables: Any) -> str:
    """All of transformers' arguments are passed here, so a client's variable of the same name raises an error."""
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = render_jinja_template(
        conversations=[messages], chat_template=source, return_assistant_tokens_mask=False, **variables
    )
    return rendered[0][0]
