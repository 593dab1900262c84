"""The reference page, written from the tables of fields, outputs and settings."""

from steadylm.frontend.input_processor import MAX_SEQUENCES
from steadylm.protocol.fields import InputField, input_fields
from steadylm.protocol.pooling_request import MAX_INPUTS, EmbedInputs, PoolingOptions, SchedulingOptions, ScoreInputs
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

Use this page to look up an input or output tensor of the Triton models `ensemble`, `unary` and `llm`.
[Requests](requests.md) says which model to call. Over HTTP, the keys of a `generate` request are input names:

```sh
curl localhost:8000/v2/models/ensemble/generate -d '{{"text_input": "The capital of France is", "max_tokens": 16}}'
```

`scripts/generate` writes this page from the tables in the source.

## Inputs

Every input except the prompt is optional. Where the tables give two names, either one works.

Each tensor has a leading batch dimension, with one row for each prompt. The shapes here leave it out. For example, send
an input of shape `[1]` as `[1, 1]` for one prompt, and as `[4, 1]` for four.

A sample is one output of one prompt. A request may have at most {MAX_ROWS} rows and {MAX_SEQUENCES} samples.

### The prompt: `ensemble` and `unary`

Send exactly one of `text_input`, `messages` and `input_ids`.

{_inputs(PromptInputs)}

### The prompt: `llm`

A word list has the shape `[2, -1]`. Its first line has the token ids of all the words. Its second has the offset at
which each word ends, padded with -1. For example, the words `[5, 6]` and `[7]` are sent as `[[5, 6, 7], [2, 3, -1]]`.

{_inputs(TokenizedInputs, ControlInputs)}

### Sampling and stopping: all three

`ensemble`, `unary` and `llm` all take these inputs.

{_inputs(SamplingParams, GenerationOptions)}

### Delivery: all three

All three models take these inputs. Each input must have the same value in every row of a request.

{_inputs(ResponseOptions)}

### Refused

These TensorRT-LLM inputs ask for features that steadylm lacks. A request is refused unless the input has one of the
accepted values, which leave the feature off. Any input that is not on this page is refused too.

{table(("Input", "Missing feature", "Accepted values"), refused)}

## Outputs

An unstreamed request gets one response with all of its samples. In the shapes below, `rows` is the number of prompts,
`n` is `num_return_sequences`, and `samples` is `rows` times `n`. A streamed response has one sample, so all three
are 1. A response leaves out the outputs that do not apply to it.

{table(("Name", "Type", "Shape sent", "Meaning"), outputs)}

## Embedding models and rerankers

Such a model is [one Triton model](embeddings.md). A request may have at most {MAX_INPUTS} rows.

### An embedding model's inputs

{_inputs(EmbedInputs)}

### A reranker's inputs

{_inputs(ScoreInputs)}

### Inputs of both

{_inputs(PoolingOptions, SchedulingOptions)}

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
