"""Frozen dataclasses as JSON, for every message between our processes. Floats survive to the bit."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

Message = TypeVar("Message")


class Codec(Generic[Message]):
    """Encodes any of a closed set of message types; decoding builds no other type."""

    def __init__(self, *kinds: type[Message]) -> None:
        self._kinds = {kind.__name__: kind for kind in kinds}

    def encode(self, message: Message) -> bytes:
        return json.dumps(
            [type(message).__name__, message], default=_values, separators=(",", ":"), check_circular=False
        ).encode()

    def decode(self, data: bytes) -> Message:
        name, values = json.loads(data)
        kind: type = self._kinds[name]
        message: Message = _builder(kind)(values)
        return message


def _values(record: Any) -> list[Any]:
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def _unchanged(value: Any) -> Any:
    return value


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    """A function from parsed JSON to a value of the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        present = [argument for argument in arguments if argument is not types.NoneType]
        build = _builder(present[0]) if len(present) == 1 else _unchanged
        return lambda value: None if value is None else build(value)
    if origin is tuple:
        item = _builder(arguments[0])
        return tuple if item is _unchanged else lambda values: tuple(map(item, values))
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return _record_builder(kind, [_builder(hint) for hint in typing.get_type_hints(kind).values()])
    return _unchanged if kind in (int, float, str, bool) else kind


def _record_builder(record: Any, parts: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """It passes over the plain fields, as every token of every stream comes this way."""
    nested = [(index, part) for index, part in enumerate(parts) if part is not _unchanged]

    def build(values: list[Any]) -> Any:
        if not isinstance(values, list) or len(values) != len(parts):
            raise ValueError(f"{record.__name__} has {len(parts)} fields")
        for index, part in nested:
            values[index] = part(values[index])
        return record(*values)

    return build
