"""Validates a finished output against the whole of its JSON schema."""

import functools
import json
from decimal import Decimal
from typing import Any, NoReturn

from jsonschema_rs import ValidationError, ValidationErrorKind

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.normal_form import child_place, normalize

_UNCHECKED = "the output could not be checked"
_MAX_CAUSE_LENGTH = 200


def find_mismatch(schema: Any, text: str) -> str | None:
    """Describe one way in which the JSON `text` does not match `schema`, or return None if it matches.

    If the check itself fails, the description says so. This runs in the sandbox, and fetches nothing.
    """
    try:
        normal = normalize(schema)
        validator = normal.validator(normal.root)
        # As floats, 0.30000000000000001 would pass `maximum: 0.3`, and 1e999 would be infinite.
        value = json.loads(text, parse_float=Decimal, parse_constant=_refuse_constant)
        if not validator.is_valid(value):  # much faster than `validate`, which collects the errors of every `anyOf`
            validator.validate(value)
    except json.JSONDecodeError:
        return "the output is not valid JSON"
    except ValidationError as error:
        return _describe(error)
    except RecursionError:
        return f"{_UNCHECKED}: it or the schema is nested too deeply"
    except (ValueError, ArithmeticError) as error:
        return f"{_UNCHECKED}: {short_repr(str(error), _MAX_CAUSE_LENGTH)}"
    return None


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError("JSON has no such number", name, 0)


def _describe(error: ValidationError) -> str:
    pointer = functools.reduce(child_place, error.instance_path, "")
    where = f"at {short_repr(pointer, 100)}" if pointer else "at the top level"
    match error.kind:
        case ValidationErrorKind.BacktrackLimitExceeded() | ValidationErrorKind.RegexEngineFailure():
            return f"{_UNCHECKED}: a pattern is too costly to match {where}"
        case ValidationErrorKind.Required(name):
            return f"the required property {short_repr(name)} is missing {where}"
        case ValidationErrorKind.FalseSchema():
            return f"the schema allows no such value {where}"
    return f"{error.kind.name} is not met {where}"
