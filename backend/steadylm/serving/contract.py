"""Which tensors each model takes and gives."""

from typing import NamedTuple

from steadylm.core.fields import Field, fields_of
from steadylm.core.request import Completion, Control, Delivery, Prompting, Sampling, Tokenized
from steadylm.core.unsupported import UNSUPPORTED
from steadylm.serving.reply import OUTPUTS


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    dims: tuple[int, ...]


class ModelSpec(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    decoupled: bool


def _specs(*fields: Field) -> list[TensorSpec]:
    return [TensorSpec(spelling, field.dtype, field.shape.value) for field in fields for spelling in field.spellings]


def _section_specs(*sections: type) -> list[TensorSpec]:
    return _specs(*(field for section in sections for field in fields_of(section).values()))


TEXT_OUTPUT = TensorSpec("text_output", "STRING", (-1,))
REPLY = TensorSpec("reply", "STRING", (1,))
"""A whole `Reply`, from `llm` to `detokenizer`. One tensor costs Triton less than a dozen."""
DESCRIPTION = TensorSpec("description", "STRING", (1,))
DECODED = TensorSpec("decoded", "STRING", (1,))
"""The prompt's tokens as text again, for those who call `tokenizer` directly."""

PROMPTING = _section_specs(Prompting)
TOKENIZED = _section_specs(Tokenized)
GENERATION = _section_specs(Sampling, Completion, Delivery) + _specs(*(entry.field for entry in UNSUPPORTED))
_TOKEN_OUTPUTS = [TensorSpec(output.name, output.dtype, output.dims) for output in OUTPUTS]
_TEXT_OUTPUTS = [TEXT_OUTPUT, *_TOKEN_OUTPUTS]

MODELS = {
    "ensemble": ModelSpec(PROMPTING + GENERATION, _TEXT_OUTPUTS, decoupled=True),
    # Not decoupled: after a decoupled step, Triton would not let `llm` take the ensemble's other inputs.
    "tokenizer": ModelSpec(PROMPTING, [*TOKENIZED, DECODED], decoupled=False),
    "llm": ModelSpec(
        TOKENIZED + GENERATION + _section_specs(Control), [*_TOKEN_OUTPUTS, REPLY, DESCRIPTION], decoupled=True
    ),
    # Decoupled, so that it can swallow heartbeats.
    "detokenizer": ModelSpec([REPLY], _TEXT_OUTPUTS, decoupled=True),
    "unary": ModelSpec(PROMPTING + GENERATION, _TEXT_OUTPUTS, decoupled=False),
}
