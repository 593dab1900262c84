"""The reference page, written from the tables of fields, outputs and settings."""

from collections.abc import Iterable, Sequence

from steadylm.core.fields import Field, fields_of
from steadylm.core.request import MAX_ROWS, Completion, Control, Delivery, Prompting, Sampling, Tokenized
from steadylm.core.settings import SETTINGS
from steadylm.core.unsupported import UNSUPPORTED
from steadylm.serving.intake import MAX_SAMPLES
from steadylm.serving.reply import OUTPUTS


def reference_page() -> str:
    outputs = [("`text_output`", "STRING", "[samples]", "The new text. Not from `llm`.")]
    for output in OUTPUTS:
        shape = (
            "[samples]" if output.dtype == "STRING" else "[rows, n]" if len(output.dims) == 1 else "[rows, n, tokens]"
        )
        outputs.append((f"`{output.name}`", output.dtype, shape, output.doc))
    refused = [
        (f"`{entry.field.name}`", entry.field.doc, ", ".join(map(_literal, entry.neutral)) or "none")
        for entry in UNSUPPORTED
    ]
    settings = [
        (f"`{s.name}`" + (f"<br>`{s.key}`" if s.key != s.name else ""), s.kind.description, _literal(s.default), s.doc)
        for s in SETTINGS.values()
    ]
    return f"""# Reference: tensors and settings

`scripts/generate` writes this page from the tables in the source. [Requests](requests.md) has examples and behaviour.

## Inputs

Every input is optional and has a leading batch axis, which the shapes here leave out: a scalar travels as `[1, 1]`.
A request has at most {MAX_ROWS} batch rows and {MAX_SAMPLES} samples. A second name is another spelling.

### The prompt: `ensemble` and `unary`

Send exactly one of the first three.

{_inputs(Prompting)}

### The prompt: `llm`

In a `[2, -1]` word list, row 0 has the words' token ids joined, and row 1 each word's end offset, padded with -1.

{_inputs(Tokenized, Control)}

### Sampling and stopping: all three

{_inputs(Sampling, Completion)}

### Delivery: all three

The batch rows of a request must agree on these.

{_inputs(Delivery)}

### Refused

These TensorRT-LLM inputs are accepted only with a neutral value. Any input that is not on this page is refused too.

{_table(("Input", "Missing feature", "Accepted values"), refused)}

## Outputs

An unstreamed request gets one response for all its rows and samples; `n` is `num_return_sequences`. A streamed
response is about one sample, so `rows`, `n` and `samples` are 1. An output that does not apply is absent.

{_table(("Name", "Type", "Shape sent", "Meaning"), outputs)}

## Settings

A setting comes from the first of these that has it:

1. a flag of `steadylm serve`, spelt with `_` or `-`: `--max_batch_size 16`;
2. a variable: `STEADYLM_MAX_BATCH_SIZE=16`;
3. the YAML file named by `--extra_llm_api_options` or `--config`, where a dotted name is a nested key;
4. a parameter in the repository's `llm/config.pbtxt`, which `steadylm init` writes from the three above;
5. the default.

A plain `tritonserver` sees 2, 4 and 5. An unknown flag, key or parameter is refused.

{_table(("Name", "Values", "Default", "Meaning"), settings)}
"""


def _inputs(*sections: type) -> str:
    rows = [
        (
            "<br>".join(f"`{spelling}`" for spelling in field.spellings),
            f"{field.dtype} {list(field.shape.value)}",
            _limits(field),
            _literal(field.default),
            field.doc,
        )
        for section in sections
        for field in fields_of(section).values()
    ]
    return _table(("Name", "Type", "Limits", "Default", "Meaning"), rows)


def _limits(field: Field) -> str:
    sizes = ((field.max_items, "items"), (field.max_bytes, "bytes a string"))
    return "; ".join(filter(None, [field.describe_range(), *(f"{n} {unit}" for n, unit in sizes if n)]))


def _literal(value: object) -> str:
    return "" if value in (None, (), "") else f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
