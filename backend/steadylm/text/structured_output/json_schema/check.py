"""Validates a finished output against the whole of its JSON schema."""

import functools
import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from jsonschema_rs import (
    Draft202012Validator,
    FancyRegexOptions,
    ValidationError,
    ValidationErrorKind,
    Validator,
    validator_for,
)

from steadylm.system.errors import short_repr
from steadylm.text.structured_output.json_schema.native import PatternMatcher
from steadylm.text.structured_output.json_schema.normal_form import (
    DEFINITIONS,
    META_SCHEMA_REFERENCE,
    NATIVE_PATTERN,
    NormalSchema,
    Schema,
    child_place,
    normalize,
)

_UNCHECKED = "the output could not be checked"
_MAX_CAUSE_LENGTH = 200
_MAX_REGEX_BYTES = 64 * 2**20  # a Unicode class that is repeated 500 times needs more than the default
_LONG_EXPONENT = re.compile(r"(?<=[eE])([+-]?)0*[1-9][0-9]{9,}")
_MAX_INTEGER_DIGITS = 640
"""Python can be set to refuse a longer `int`, and by default refuses one of 4,300 digits."""
_INNER_HYPHENS = re.compile(r"\b-+\b")


def find_mismatch(schema: Any, text: str) -> str | None:
    """Describe one way in which the JSON `text` does not match `schema`, or return None if it matches.

    If the check itself fails, the description says so. This runs in the sandbox, and fetches nothing.
    """
    try:
        normal = normalize(schema)
        validator = create_validator(normal, normal.root)
        value = json.loads(text, parse_float=_read_decimal, parse_int=_read_integer, parse_constant=_refuse_constant)
        if not validator.is_valid(value):  # much faster than `validate`, which collects the errors of every `anyOf`
            validator.validate(value)
    except json.JSONDecodeError:
        return "the output is not valid JSON"
    except ValidationError as error:
        return _describe(_innermost(error))
    except RecursionError:
        return f"{_UNCHECKED}: it or the schema is nested too deeply"
    except (ValueError, ArithmeticError) as error:
        return f"{_UNCHECKED}: {short_repr(str(error), _MAX_CAUSE_LENGTH)}"
    return None


def create_validator(schema: NormalSchema, subschema: Schema) -> Validator:
    """Raise ValueError if the subschema cannot be checked. The validator never fetches anything."""
    document: dict[str, Any] = {"allOf": [subschema]}
    if DEFINITIONS in json.dumps(subschema):
        document["$defs"] = schema.definitions
    try:
        return Draft202012Validator(
            document,
            validate_formats=True,
            formats={name: functools.partial(_has_format_with_host, name) for name in ("hostname", "email")},
            keywords={NATIVE_PATTERN: _NativePatternKeyword, META_SCHEMA_REFERENCE: _MetaSchemaKeyword},
            pattern_options=FancyRegexOptions(size_limit=_MAX_REGEX_BYTES),
            offline=True,
        )
    except ValidationError as error:
        if isinstance(error.kind, ValidationErrorKind.Format):
            raise ValueError(f"{short_repr(error.instance, 100)} is not a valid regex, or is too large") from None
        raise ValueError(short_repr(error.message, _MAX_CAUSE_LENGTH)) from None


class _NativePatternKeyword:
    """Implements jsonschema_rs's interface for a custom keyword."""

    def __init__(self, parent_schema: dict[str, Any], value: str, schema_path: list[str | int]) -> None:
        self._pattern = value

    @functools.cached_property
    def _matcher(self) -> PatternMatcher:
        return PatternMatcher(self._pattern)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._matcher.matches(instance):
            raise ValueError("no match")


class _MetaSchemaKeyword:
    def __init__(self, parent_schema: dict[str, Any], value: str, schema_path: list[str | int]) -> None:
        self.validate = _meta_schema_validator(value).validate


@functools.cache
def _meta_schema_validator(uri: str) -> Validator:
    """jsonschema_rs has the meta-schema of a validator's own draft."""
    return validator_for({"$schema": uri, "$ref": uri}, offline=True)


def _has_format_with_host(name: str, text: str) -> bool:
    """RFC 1123 allows hyphens anywhere inside a label, as in `r3---sn.example`. jsonschema_rs has stricter rules."""
    return _format_validator(name).is_valid(_INNER_HYPHENS.sub(lambda hyphens: "x" * len(hyphens[0]), text))


@functools.cache
def _format_validator(name: str) -> Validator:
    return Draft202012Validator({"format": name}, validate_formats=True, offline=True)


def _read_decimal(text: str) -> Decimal:
    """As floats, 0.30000000000000001 would pass `maximum: 0.3`, and 1e999 would be infinite.

    A Decimal's exponent is bounded, so a longer one is cut to nine digits. That is still beyond any schema's numbers.
    """
    return Decimal(_LONG_EXPONENT.sub(r"\g<1>999999999", text))


def _read_integer(text: str) -> int | Decimal:
    return int(text) if len(text) <= _MAX_INTEGER_DIGITS else Decimal(text)


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError("JSON has no such number", name, 0)


def _innermost(error: ValidationError) -> ValidationError:
    """Where a union fails, find the fault in the option that was meant, such as the tool that was called."""
    if isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        depth = len(error.instance_path)
        meant = [errors for errors in error.kind.context if not any(_rules_out_option(each, depth) for each in errors)]
        if len(meant) == 1:
            return _innermost(meant[0][0])
    return error


def _rules_out_option(error: ValidationError, union_depth: int) -> bool:
    """An option was not meant if the value has another type, or another constant in a property such as `name`."""
    if isinstance(error.kind, ValidationErrorKind.Type):
        return len(error.instance_path) == union_depth
    return isinstance(error.kind, ValidationErrorKind.Constant) and len(error.instance_path) <= union_depth + 1


def _describe(error: ValidationError) -> str:
    pointer = functools.reduce(child_place, error.instance_path, "")
    where = f"at {short_repr(pointer, 100)}" if pointer else "at the top level"
    match error.kind:
        case ValidationErrorKind.BacktrackLimitExceeded() | ValidationErrorKind.RegexEngineFailure():
            return f"{_UNCHECKED}: a pattern is too costly to match {where}"
        case ValidationErrorKind.Required(name):
            return f"the required property {short_repr(name)} is missing {where}"
        case ValidationErrorKind.Custom():
            keyword = "pattern" if error.schema_path[-1] == NATIVE_PATTERN else "$ref"
            return f"{keyword} is not met {where}"
        case ValidationErrorKind.FalseSchema():
            return f"the schema allows no such value {where}"
    return f"{error.kind.name} is not met {where}"
