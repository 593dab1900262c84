"""Running a chat template. Jinja's sandbox keeps any template from Python, but not from taking for ever."""

import json
from typing import Any

import jinja2

from steadylm.core.errors import RequestError, SetupError, quoted
from steadylm.core.sandbox import Job

_MAX_RENDERED_CHARACTERS = 4 * 2**20


def run_template(source: str, variables: dict[str, Any]) -> str:
    try:
        return _render(source, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        raise RequestError(f"messages were refused by the chat template: {quoted(str(error), 200)}") from None


def check_template(source: str) -> None:
    try:
        _render(source, [])
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"Line {error.lineno} of the chat_template is not valid Jinja: {error.message}") from None
    except Exception:  # it may well refuse an empty chat
        pass


def clients_templates(setup: str) -> Job:
    """For a `Sandbox`: the job takes the arguments of `run_template` as a JSON list."""
    check_template("")  # the imports, before any job's time is counted

    def run(arguments: str) -> str:
        text = run_template(*json.loads(arguments))
        if len(text) > _MAX_RENDERED_CHARACTERS:
            raise RequestError(f"chat_template makes {len(text)} characters; the limit is {_MAX_RENDERED_CHARACTERS}")
        return text

    return run


def _render(source: str, /, messages: list[Any], **variables: Any) -> str:
    """Every argument that a variable could pose as is given here, so that one of the same name is an error."""
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = render_jinja_template(
        conversations=[messages], chat_template=source, return_assistant_tokens_mask=False, **variables
    )
    return rendered[0][0]
