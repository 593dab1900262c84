"""Python values to input tensors. Only what a tensor cannot hold is refused here; the limits are the server's."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from steadylm_client._errors import refusal
from steadylm_client._images import image_files
from steadylm_client._options import EmbedOptions, Image, Options, ScoreOptions

_DTYPES = {bool: "BOOL", int: "INT32", float: "FP32", str: "STRING", Image: "STRING"}
_RANGES = {"INT32": (-(2**31), 2**31 - 1), "UINT64": (0, 2**64 - 1), "FP32": (-3.4e38, 3.4e38)}


class Field(NamedTuple):
    dtype: str
    depth: int = 0
    """0 for a scalar, 1 for a list, 2 for a list of token sequences."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: list[Any]
    """The elements as a flat list of plain Python values. Image files are `bytes`, and text is `str`."""

    @property
    def datatype(self) -> str:
        """The protocol's name for the type."""
        return "BYTES" if self.dtype == "STRING" else self.dtype


def _field(hint: Any) -> Field:
    if get_origin(hint) is Sequence:
        item = _field(*get_args(hint))
        return Field(item.dtype, item.depth + 1)
    return Field(get_args(hint)[1] if get_origin(hint) is Annotated else _DTYPES[hint])


def _fields(options: type) -> dict[str, Field]:
    return {name: _field(get_args(hint)[0]) for name, hint in get_type_hints(options, include_extras=True).items()}


FIELDS = {
    **_fields(Options),
    # Those that the client fills in itself.
    "text_input": Field("STRING"),
    "messages": Field("STRING"),
    "input_ids": Field("INT32", depth=1),
    "ticket": Field("STRING"),
    "stream": Field("BOOL"),
    "stop": Field("BOOL"),
    "return_output_ids": Field("BOOL"),
    "return_num_input_tokens": Field("BOOL"),
    "return_num_output_tokens": Field("BOOL"),
}
POOLING_FIELDS = {
    **_fields(EmbedOptions),
    **_fields(ScoreOptions),
    **{name: FIELDS[name] for name in ("text_input", "input_ids", "input_lengths", "ticket", "stop")},
    "query": Field("STRING"),
    "documents": Field("STRING", depth=1),
}
_ALL_FIELDS = FIELDS | POOLING_FIELDS


def to_tensors(**inputs: Any) -> tuple[Tensor, ...]:
    """None and empty lists are left out: they mean the server's default."""
    tensors = (_tensor(name, value) for name, value in inputs.items() if value is not None)
    return tuple(tensor for tensor in tensors if tensor.values)


def to_batch(rows: Sequence[dict[str, Any]]) -> tuple[Tensor, ...]:
    """The rows must have the same inputs. Token ids are padded on the right."""
    batch = []
    for column in zip(*(to_tensors(**row) for row in rows), strict=True):
        width = max(len(tensor.values) for tensor in column)
        values = [value for tensor in column for value in tensor.values + [0] * (width - len(tensor.values))]
        batch.append(column[0]._replace(shape=(len(rows), width), values=values))
    return tuple(batch)


def _tensor(name: str, value: Any) -> Tensor:
    dtype, depth = _ALL_FIELDS[name]
    if name == "images":
        return Tensor(name, dtype, (1, len(files := image_files(value))), files)
    if depth == 2:
        return _packed_words(name, [_items(name, dtype, word) for word in _listed(name, value)])
    values = _items(name, dtype, value) if depth else [_item(name, dtype, value)]
    return Tensor(name, dtype, (1, len(values)), values)


def _packed_words(name: str, words: list[list[int]]) -> Tensor:
    """TensorRT-LLM's layout: the ids joined, then each word's end offset, padded with -1."""
    ids = list(itertools.chain(*words))
    ends = list(itertools.accumulate(len(word) for word in words if word))
    return Tensor(name, "INT32", (1, 2, len(ids)), ids + ends + [-1] * (len(ids) - len(ends)))


def _listed(name: str, value: Any) -> Iterable[Any]:
    if isinstance(value, str):  # it passes for a Sequence[str], but nobody means its letters
        return [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise refusal(name, "a list", value)
    return value


def _items(name: str, dtype: str, value: Any) -> list[Any]:
    return [_item(name, dtype, item) for item in _listed(name, value)]


def _item(name: str, dtype: str, value: Any) -> Any:
    if dtype == "STRING":
        if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
            raise refusal(name, "a string of valid Unicode", value)
        return value
    if dtype == "BOOL":
        if value not in (False, True):
            raise refusal(name, "True or False", value)
        return bool(value)
    low, high = _RANGES[dtype]
    if dtype == "FP32":
        if not (isinstance(value, numbers.Real) and low <= float(value) <= high):
            raise refusal(name, "a finite number that fits FP32", value)
        return float(value)
    if not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
        raise refusal(name, f"an integer that fits {dtype}", value)
    return int(value)
