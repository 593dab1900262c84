"""How an input tensor is declared, and how one batch row of it is validated against the declaration."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.system.errors import short_repr

Section = TypeVar("Section")
"""One of the dataclasses in `request.py` whose attributes are declared with `tensor`."""
InputRow = Mapping[str, list[Any]]
"""One batch row of a request: the values of each tensor, under the name or alias that the client used."""


class Shape(Enum):
    """A tensor's dimensions, without the batch axis."""

    SCALAR = (1,)
    LIST = (-1,)
    WORDS = (2, -1)
    """TensorRT-LLM's list of token sequences: all ids joined, then each sequence's end offset, padded with -1.
    For example, `[[5, 6, 7], [2, 3, -1]]` holds `[5, 6]` and `[7]`."""


@dataclass(frozen=True)
class InputField:
    """One input tensor, with its limits. `low` and `high` are inclusive bounds, and `above` is exclusive."""

    dtype: str
    doc: str
    shape: Shape = Shape.SCALAR
    aliases: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    above: float | None = None
    max_items: int | None = None
    max_bytes: int | None = None
    """The limit for each string."""
    choices: tuple[str, ...] = ()
    tokens: bool = False
    """Whether the values are token ids, which must be below the model's vocabulary size."""
    files: bool = False
    """Whether the strings are files. They stay bytes, and an empty one is the padding of a batch row."""
    name: str = ""
    default: Any = None

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def spelling_in(self, row: InputRow) -> str | None:
        """The name or alias under which the row has this input, if it does."""
        given = [spelling for spelling in self.spellings if spelling in row]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} are spellings of one input; send only one", field=given[0])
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

    def parse(self, name: str, values: list[Any], vocab_size: int) -> Any:
        """Validate one row's values, and return them in immutable form. Errors call the input `name`."""
        if self.shape is Shape.WORDS:
            token_ids, end_offsets = values
            self.check_size(name, token_ids)
            words = _unpack_words(name, token_ids, end_offsets)
            return tuple(self._parse_items(name, word, vocab_size) for word in words)
        self.check_size(name, values)
        items = self._parse_items(name, values, vocab_size)
        return items[0] if self.shape is Shape.SCALAR else items

    def check_size(self, name: str, values: list[Any]) -> None:
        if self.max_items is not None and len(values) > self.max_items:
            raise RequestError.invalid(name, f"has {len(values)} items; the limit is {self.max_items}")
        if self.max_bytes is not None and (longest := max(map(len, values), default=0)) > self.max_bytes:
            raise RequestError.invalid(name, f"has a string of {longest} bytes; the limit is {self.max_bytes}")

    def _parse_items(self, name: str, values: list[Any], vocab_size: int) -> tuple[Any, ...]:
        if self.files:
            return tuple(filter(None, values))
        if self.dtype == "STRING":
            return tuple(self._parse_string(name, value) for value in values)
        low, high = (0, vocab_size - 1) if self.tokens else (-math.inf, math.inf)
        low = low if self.low is None else self.low
        high = high if self.high is None else self.high
        for value in values:  # NaN fails every comparison, and so is refused
            if not (low <= value <= high and (self.above is None or value > self.above)):
                shown = f"{value:g}" if isinstance(value, float) else value
                raise RequestError.invalid(name, f"must be {self.describe_range(vocab_size)}, not {shown}")
        return tuple(values)

    def _parse_string(self, name: str, value: bytes) -> str:
        if self.choices and value and (choice := value.decode(errors="replace")) not in self.choices:
            raise RequestError.invalid(name, f"must be {self.describe_range()}, not {short_repr(choice)}")
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            bad = short_repr(value[error.start : error.end])
            raise RequestError.invalid(name, f"must be UTF-8, but has {bad} at byte {error.start}") from None


def _unpack_words(name: str, ids: list[int], end_offsets: list[int]) -> list[list[int]]:
    words, start = [], 0
    for end in end_offsets:
        if end == -1:
            break
        if not start <= end <= len(ids):
            raise RequestError.invalid(name, f"has the end offset {end}; it must be from {start} to {len(ids)}, or -1")
        if end > start:
            words.append(ids[start:end])
        start = end
    return words


def tensor(dtype: str, default: Any, doc: str, **limits: Any) -> Any:
    """Declare a dataclass attribute that arrives as an optional input tensor. The keywords are `InputField`'s."""
    return dataclasses.field(default=default, metadata={"field": InputField(dtype, doc, default=default, **limits)})


@cache
def input_fields(section: type) -> dict[str, InputField]:
    return {f.name: dataclasses.replace(f.metadata["field"], name=f.name) for f in dataclasses.fields(section)}


def parse_inputs(section: type[Section], row: InputRow, vocab_size: int = 0) -> Section:
    """Build a section from a row. A RequestError names the input as the client spelled it."""
    values = {}
    hashable_section: type = section  # for mypy
    for name, field in input_fields(hashable_section).items():
        if spelling := field.spelling_in(row):
            values[name] = field.parse(spelling, row[spelling], vocab_size)
    return section(**values)


def check_request_size(rows: Sequence[InputRow], max_bytes: int) -> int:
    """Return the size of all inputs together, but for `images`, which has a limit of its own.

    A number in a list counts as one byte, and a lone option as none.
    """

    def size_of(values: list[Any]) -> int:
        if values and isinstance(values[0], bytes | list):
            return sum(map(len, values))
        return len(values) if len(values) > 1 else 0

    sizes = {name: sum(size_of(row[name]) for row in rows) for name in rows[0] if name != "images"}
    if (total := sum(sizes.values())) > max_bytes:
        problem = f"brings this request to {total} bytes; the limit is {max_bytes} (max_prompt_bytes)"
        raise RequestError.invalid(max(sizes, key=sizes.__getitem__), problem, ErrorCode.REQUEST_TOO_LARGE)
    return total


def string_array(values: Sequence[str]) -> NDArray[np.object_]:
    return np.array([value.encode() for value in values], dtype=object)


def pad_rows(rows: Sequence[Sequence[float]], dtype: type, fill: int) -> NDArray[Any]:
    array: NDArray[Any] = np.full((len(rows), max(map(len, rows))), fill, dtype)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
