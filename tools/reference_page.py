"""The reference page, written from the tables of fields, outputs and settings."""

from steadylm.frontend.input_processor import MAX_SEQUENCES
from steadylm.protocol.fields import InputField, input_fields
from steadylm.protocol.request import (
    MAX_ROWS,
    ControlInputs,
    GenerationOptions,
    PromptInputs,
    ResponseOptions,
    SamplingParams,
    TokenizedInputs,
)
from steadylm.protocol.unsupported import UNSUPPORTED_INPUTS
from steadylm.serving.output_tensors import OUTPUT_TENSORS
from tools.markdown import literal, table
from tools.settings_page import settings_section


def reference_page() -> str:
    outputs = [("`text_output`", "STRING", "[samples]", "The new text. Not from `llm`.")]
    for output in OUTPUT_TENSORS:
        shape = (
            "[samples]" if output.dtype == "STRING" else "[rows, n]" if len(output.dims) == 1 else "[rows, n, tokens]"
        )
        outputs.append((f"`{output.name}`", output.dtype, shape, output.doc))
    refused = [
        (f"`{entry.name}`", entry.feature, ", ".join(map(literal, entry.neutral_values)) or "none")
        for entry in UNSUPPORTED_INPUTS["ensemble"]
    ]
    return f"""# Reference: tensors and settings

`scripts/generate` writes this page from the tables in the source. [Requests](requests.md) has examples and behaviour.

## Inputs

Every input is optional and has a leading batch axis, which the shapes here leave out: a scalar travels as `[1, 1]`.
A request has at most {MAX_ROWS} batch rows and {MAX_SEQUENCES} samples. A second name is another spelling.

### The prompt: `ensemble` and `unary`

Send exactly one of the first three.

{_inputs(PromptInputs)}

### The prompt: `llm`

In a `[2, -1]` word list, row 0 has the words' token ids joined, and row 1 each word's end offset, padded with -1.

{_inputs(TokenizedInputs, ControlInputs)}

### Sampling and stopping: all three

{_inputs(SamplingParams, GenerationOptions)}

### Delivery: all three

The batch rows of a request must agree on these.

{_inputs(ResponseOptions)}

### Refused

These TensorRT-LLM inputs are accepted only with a neutral value. Any input that is not on this page is refused too.

{table(("Input", "Missing feature", "Accepted values"), refused)}

## Outputs

An unstreamed request gets one response for all its rows and samples; `n` is `num_return_sequences`. A streamed
response is about one sample, so `rows`, `n` and `samples` are 1. An output that does not apply is absent.

{table(("Name", "Type", "Shape sent", "Meaning"), outputs)}

{settings_section()}"""


def _inputs(*sections: type) -> str:
    rows = [
        (
            "<br>".join(f"`{spelling}`" for spelling in field.spellings),
            f"{field.dtype} {list(field.shape.value)}",
            _limits(field),
            literal(field.default),
            field.doc,
        )
        for section in sections
        for field in input_fields(section).values()
    ]
    return table(("Name", "Type", "Limits", "Default", "Meaning"), rows)


def _limits(field: InputField) -> str:
    sizes = ((field.max_items, "items"), (field.max_bytes, "bytes a string"))
    return "; ".join(filter(None, [field.describe_range(), *(f"{n} {unit}" for n, unit in sizes if n)]))
