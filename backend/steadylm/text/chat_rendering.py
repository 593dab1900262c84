"""Runs a Jinja chat template. The model's own runs in this process, and one from a request runs in a sandbox."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from steadylm.protocol.errors import RequestError
from steadylm.system.errors import SetupError, short_repr
from steadylm.text.sandbox import CPU_LIMIT_S, Sandbox, SandboxJob, SandboxLimitError
from steadylm.text.template_time import parse_template_time, stopped_clock

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Render = Callable[[dict[str, Any]], str | RequestError]
"""Runs a template on its variables. The template's refusal is returned. Only the sandbox's own errors are raised."""

WRITABLE_MESSAGES = "steadylm_writable_messages"
"""If this variable is true, each message becomes a Jinja namespace, so that the template can assign to its fields."""
TEMPLATE_TIME = "steadylm_template_time"
"""If this variable is set, `strftime_now` gives that time. It is text, because a sandbox gets its variables as JSON."""

_MAKE_MESSAGES_WRITABLE = (  # one line, so that an error's line number stays right
    "{% set writable = namespace(messages=[]) %}"
    "{% for message in messages %}{% set writable.messages = writable.messages + [namespace(message)] %}{% endfor %}"
    "{% set messages = writable.messages %}"
)
_MAX_RENDERED_CHARACTERS = 4 * 2**20
_REQUEST_CPU_LIMIT_S = 3 * CPU_LIMIT_S
"""For all the runs of a client's template that one request needs, probes included."""


class Template(NamedTuple):
    digest: bytes
    """Identifies the template in caches."""
    render: Render


def model_template_source(tokenizer: "PreTrainedTokenizerFast", has_tools: bool) -> str | None:
    """A model may have a second template, named `tool_use`, for chats with tools. None if it has no template."""
    try:
        return str(tokenizer.get_chat_template(tools=[{}] if has_tools else None))
    except ValueError:
        return None


def model_template(source: str, special_tokens: dict[str, Any]) -> Template:
    return Template(_digest("model", source), partial(_render_in_process, source, special_tokens))


def client_template(source: str, special_tokens: dict[str, Any], sandbox: Sandbox[str]) -> Template:
    """For one request only, because the runs share a limit on CPU time."""
    return Template(_digest("client", source), _SandboxedRuns(sandbox, source, special_tokens).render)


def create_template_sandbox() -> Sandbox[str]:
    return Sandbox(_client_template_job, "")


def check_template_syntax(source: str) -> None:
    try:
        _render(source, [])
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"Line {error.lineno} of the chat_template is not valid Jinja: {error.message}") from None
    except Exception:  # a valid template may refuse an empty chat
        pass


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


def _digest(owner: str, source: str) -> bytes:
    """The owner is hashed too, because a cached refusal is worded differently for a client's template."""
    return hashlib.sha256(f"{owner} {source}".encode(errors="replace")).digest()


def _render_in_process(source: str, special_tokens: dict[str, Any], variables: dict[str, Any]) -> str | RequestError:
    try:
        return run_template(source, special_tokens | variables)
    except RequestError as error:
        return error


class _SandboxedRuns:
    """One request's runs of a client's template, and the CPU time that they have taken together."""

    def __init__(self, sandbox: Sandbox[str], source: str, special_tokens: dict[str, Any]) -> None:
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


def _client_template_job(setup: str) -> SandboxJob[str]:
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
        # Not `process_time`: while the sandbox's timer runs, that clock moves only in ticks, and misses short runs.
        began_at_s, text, refusal = time.thread_time(), "", ""
        try:
            text = render(*json.loads(arguments))
        except RequestError as error:
            refusal = error.to_wire()
        answer = json.dumps([text, refusal, time.thread_time() - began_at_s], ensure_ascii=False)
        return answer.encode(errors="replace").decode()  # a template can write half a surrogate pair

    return run


def _render(source: str, /, messages: list[Any], **variables: Any) -> str:
    """All of transformers' arguments are passed here, so a client's variable of the same name raises an error."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if variables.get(WRITABLE_MESSAGES):
        source = _MAKE_MESSAGES_WRITABLE + source
    time_text = variables.pop(TEMPLATE_TIME, None)
    with stopped_clock(source, parse_template_time(time_text)) if time_text else contextlib.nullcontext():
        rendered = render_jinja_template(
            conversations=[messages], chat_template=source, return_assistant_tokens_mask=False, **variables
        )
    return rendered[0][0]
