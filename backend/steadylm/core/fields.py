"""How a request field is declared, and how a tensor's row is checked against the declaration."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar

from steadylm.core.errors import RequestError, quoted

Section = TypeVar("Section")
Row = Mapping[str, list[Any]]
"""One batch row of a request: each given tensor's values, under the spelling that the client used."""


class Shape(Enum):
    """A tensor's dimensions, without the batch axis."""

    SCALAR = (1,)
    LIST = (-1,)
    WORDS = (2, -1)  # token ids joined, then each word's end offset, padded with -1
    MATRIX = (-1, -1)


@dataclass(frozen=True)
class Field:
    dtype: str
    doc: str
    shape: Shape = Shape.SCALAR
    aliases: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    above: float | None = None
    max_items: int | None = None
    max_bytes: int | None = None
    choices: tuple[str, ...] = ()
    tokens: bool = False
    """Whether the values are token ids, whose upper limit is the model's."""
    name: str = ""
    default: Any = None

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def spelling_in(self, row: Row) -> str | None:
        given = [spelling for spelling in self.spellings if spelling in row]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} are spellings of one input; send only one")
        return given[0] if given else None

    def describe_range(self, vocab_size: int | None = None) -> str:
        if self.tokens:
            last = "the last token id" if vocab_size is None else vocab_size - 1
            first = self.low if self.low and self.shape is Shape.SCALAR else 0  # in a list, -1 is only padding
            return f"from {first} to {last}"
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.above is not None:
            return f"above {self.above:g} and at most {self.high:g}"
        if self.low is not None:
            return f"at least {self.low:g}" if self.high is None else f"from {self.low:g} to {self.high:g}"
        return ""

    def read(self, spelling: str, values: list[Any], vocab_size: int) -> Any:
        """The checked, immutable value of this field."""
        if self.shape is Shape.WORDS:
            self.check_size(spelling, values[0])
            return tuple(self._items(spelling, word, vocab_size) for word in _unpack_words(spelling, *values))
        self.check_size(spelling, values)
        items = self._items(spelling, values, vocab_size)
        return items[0] if self.shape is Shape.SCALAR else items

    def check_size(self, spelling: str, values: list[Any]) -> None:
        if self.max_items is not None and len(values) > self.max_items:
            raise RequestError(f"{spelling} has {len(values)} items; the limit is {self.max_items}")
        if self.max_bytes is not None and (longest := max(map(len, values), default=0)) > self.max_bytes:
            raise RequestError(f"{spelling} has a string of {longest} bytes; the limit is {self.max_bytes}")

    def _items(self, spelling: str, values: list[Any], vocab_size: int) -> tuple[Any, ...]:
        if self.dtype == "STRING":
            return tuple(self._text(spelling, value) for value in values)
        low = self.low if self.low is not None else 0 if self.tokens else -math.inf
        high = vocab_size - 1 if self.tokens else math.inf if self.high is None else self.high
        for value in values:  # NaN fails every comparison
            if not (low <= value <= high and (self.above is None or value > self.above)):
                shown = f"{value:g}" if isinstance(value, float) else value
                raise RequestError(f"{spelling} must be {self.describe_range(vocab_size)}, not {shown}")
        return tuple(values)

    def _text(self, spelling: str, value: bytes) -> str:
        if self.choices and value and value.decode(errors="replace") not in self.choices:
            raise RequestError(
                f"{spelling} must be {self.describe_range()}, not {quoted(value.decode(errors='replace'))}"
            )
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            bad = quoted(value[error.start : error.end])
            raise RequestError(f"{spelling} must be UTF-8, but has {bad} at byte {error.start}") from None


def _unpack_words(spelling: str, ids: list[int], offsets: list[int]) -> list[list[int]]:
    words, start = [], 0
    for end in offsets:
        if end == -1:
            break
        if not start <= end <= len(ids):
            raise RequestError(f"{spelling} has the end offset {end}; it must be from {start} to {len(ids)}, or -1")
        if end > start:
            words.append(ids[start:end])
        start = end
    return words


def tensor(dtype: str, default: Any, doc: str, **details: Any) -> Any:
    """Declare a dataclass attribute that arrives as an optional input tensor."""
    return dataclasses.field(default=default, metadata={"field": Field(dtype, doc, default=default, **details)})


@cache
def fields_of(section: type) -> dict[str, Field]:
    return {f.name: dataclasses.replace(f.metadata["field"], name=f.name) for f in dataclasses.fields(section)}


def parse(section: type[Section], row: Row, vocab_size: int) -> Section:
    """Read one section's fields from a row. Raises RequestError, naming the field as the client spelt it."""
    values = {}
    kind: type = section
    for name, field in fields_of(kind).items():
        if spelling := field.spelling_in(row):
            values[name] = field.read(spelling, row[spelling], vocab_size)
    return section(**values)
