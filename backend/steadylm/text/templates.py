"""Running a chat template. Jinja's sandbox keeps any template from Python, but not from taking for ever."""

import json
from typing import Any

import jinja2

from steadylm.core.errors import RequestError, SetupError, quoted
from steadylm.core.sandbox import Job

_MAX_RENDERED_CHARACTERS = 4 * 2**20


def run_template(source: str, variables: dict[str, Any], is_clients: bool = False) -> str:
    """The messages are at fault if the template says so, or if it is the model's own."""
    try:
        return _render(source, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        cause = quoted(str(error) or type(error).__name__, 200)
        if is_clients and type(error) is not jinja2.TemplateError:  # which is what `raise_exception` raises
            place = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise RequestError(f"chat_template fails{place}: {cause}") from None
        raise RequestError(f"messages were refused by the chat template: {cause}") from None


def check_template(source: str) -> None:
    try:
        _render(source, [])
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"Line {error.lineno} of the chat_template is not valid Jinja: {error.message}") from None
    except Exception:  # it may well refuse an empty chat
        pass


def clients_templates(setup: str) -> Job:
    """For a `Sandbox`: the job takes a source and its variables as a JSON list."""
    check_template("")  # the imports, before any job's time is counted

    def run(arguments: str) -> str:
        source, variables = json.loads(arguments)
        text = run_template(source, variables, is_clients=True)
        if not 0 < len(text) <= _MAX_RENDERED_CHARACTERS:
            raise RequestError(f"chat_template must make 1 to {_MAX_RENDERED_CHARACTERS} characters, not {len(text)}")
        return text

    return run


def _render(source: str, /, messages: list[Any], **variables: Any) -> str:
    """Every argument that a variable could pose as is given here, so that one of the same name is an error."""
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = render_jinja_template(
        conversations=[messages], chat_template=source, return_assistant_tokens_mask=False, **variables
    )
    return rendered[0][0]
