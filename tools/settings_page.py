"""The page about settings, written from the tables of settings and of other servers' options."""

from collections.abc import Iterable

from steadylm.config import trtllm_compat, vllm_compat
from steadylm.config.compat import Translation, UnsupportedOptions, ValueRule
from steadylm.config.known_options import ALIASES, VALUE_RULES
from steadylm.config.settings import GATEWAY_SETTINGS, SETTINGS, Setting
from steadylm.config.trtllm_compat import LEGACY_SECTION
from tools.markdown import literal, table


def settings_section() -> str:
    return """## Settings

[Settings](settings.md) lists them all, and what becomes of each of TensorRT-LLM's and vLLM's options.
"""


def settings_page() -> str:
    values = [(f"`{rule.name}`", _codes(rule.values.split()), _outcome(rule)) for rule in VALUE_RULES]
    translations = [_translation_row(name, option) for name, option in vllm_compat.TRANSLATIONS.items()]
    short_flags = ", ".join(f"`{short}` for `{flag}`" for short, flag in vllm_compat.SHORT_FLAGS.items())
    return f"""# Settings

Give settings as flags, or put them in a YAML file and run `steadylm serve MODEL --config settings.yaml`:

```yaml
max_batch_size: 16
speculative_config:
  decoding_type: NGram
  max_draft_len: 4
```

steadylm also knows the flags and YAML keys of trtllm-serve and of [`vllm serve`](from-vllm.md), and TensorRT-LLM's
`config.pbtxt` parameters. Each one is [honored](#honored), [ignored with a notice](#ignored-with-a-notice) or
[refused](#refused). An unknown name is refused, with a suggestion if it is a misspelling. All errors are reported
together.

`scripts/generate` writes this page from the tables in the source.

## Sources

A setting comes from the first of these that has it:

1. a flag of `steadylm serve`: `--max_batch_size 16`, or `--set kv_cache_config.max_tokens=4096`;
2. an environment variable: `STEADYLM_MAX_BATCH_SIZE=16`;
3. the YAML file named by `--extra_llm_api_options` or `--config`;
4. a parameter in the repository's `llm/config.pbtxt`, which `steadylm init` writes from the three above;
5. the default.

A plain `tritonserver` reads only environment variables and `config.pbtxt`.

Every name on this page works as a flag, a YAML key or a parameter, with `_` or `-`. A setting's environment variable is
`STEADYLM_` and its first listed name, in capitals.

An empty value, YAML's `null` and an unfilled `${{...}}` mean unset.
A switch given as a bare flag is true, and `no-` before its name turns it off: `--no-log-requests`.
A whole number may end in `k`, `m` or `g` for powers of 1,000, or in `K`, `M` or `G` for powers of 1,024.
A section may be given as JSON: `--speculative-config '{{"method": "ngram"}}'`.

## Checking

`steadylm check` takes the arguments of `steadylm serve`, and starts nothing. It prints each setting, where it comes
from, and any notices. If a setting is refused, it prints the errors instead and exits with status 1.

```console
$ steadylm check --pp_size 2 --max_batch_size 16 --config extra.yaml
Setting                            Value                                From
max_batch_size                     16                                   flag --max_batch_size
kv_cache_free_gpu_memory_fraction  0.8                                  file extra.yaml, line 2
...
Ignoring --pp_size 2: a model is spread only by `tp_size`, `ep_size` and ...
```

It does not open the model, so it cannot show the
[limits that the model sets](#limits-that-the-model-and-the-machine-set).
With `--checkpoint`, it checks the model's files, and that `tp_size` fits them.

## YAML

A dotted name is a nested key. The file may be UTF-8 or UTF-16, with or without a BOM, with any line ends, and indented
as a whole. Values are read by the setting's type, so `"16"`, `6e10` and `True` all work. Anchors and merge keys work,
and a key that only holds an anchor's mapping may have any name. Keys under `{LEGACY_SECTION}` are read as if
they were at the top. A tab, a repeated key or a second document is refused, with its line.

For `steadylm serve`, the file may also hold `host`, `port` and `api_key`. `init` and `deploy` refuse those.

## Honored

{_settings_table(SETTINGS.values())}

`gpt_model_path` must name a Hugging Face checkpoint, not a TensorRT engine. `max_queue_size` is read as a parameter,
not from a `dynamic_batching` block.

### The gateway's settings

`steadylm serve` and `steadylm gateway` take these, and [HTTP](http.md) explains them. They are not stored in a model
repository, so `init` and `deploy` refuse them. vLLM's variable `{vllm_compat.KEEP_ALIVE_VARIABLE}` is read as
`keep_alive_timeout_s`.

{_settings_table(GATEWAY_SETTINGS.values())}

### vLLM's options in other terms

{table(("Name", "Values", "Setting", "How it is read"), translations)}

The short flags are {short_flags}.

### Other servers' values

{table(("Name", "Values", "Outcome"), values)}

### Limits that the model and the machine set

The server says at the start when one of these applies.

| Setting | Limit |
| --- | --- |
| `max_seq_len` | Lowered to the model's context, and to the KV cache. |
| `kv_cache_host_cache_size` | Lowered to half of the host memory that is free. On a CPU, the KV cache \
takes its share first. |
| `max_num_tokens` | On a GPU, a step that does not fit is refused at the start. On a CPU, the value is \
lowered until the largest step fits in the memory that the KV cache leaves, and is estimated to take at most half of \
`stall_timeout_s`. It is never lowered below its default, but a notice says if such a step might outlast the timeout. \
A step has at least one token of each running sequence, so this setting bounds the batch too. |
| `kv_cache_free_gpu_memory_fraction` | None. On a CPU it is a share of the whole machine's free memory, so a KV cache \
larger than the default one gets a notice. |

## Ignored, with a notice

These are about speed, memory, placement or statistics. `steadylm serve` prints one line for each row that applies, and
under a plain `tritonserver`, `llm` logs it. A value in brackets asks for what steadylm does anyway, and gets no notice.
`.*` stands for whatever else the section holds.

{_unsupported_tables("In its place", refused=False)}

## Refused

These would change answers, or promise an API that steadylm lacks. A value in brackets is accepted. A refusal stands
even if another source overrides the value.

{_unsupported_tables("Why", refused=True)}
"""


def _settings_table(settings: Iterable[Setting]) -> str:
    rows = [(_spellings(each), each.value_type.description, _default(each), each.doc) for each in settings]
    return table(("Names", "Values", "Default", "Meaning"), rows)


def _default(setting: Setting) -> str:
    return _codes(setting.default) if isinstance(setting.default, tuple) else literal(setting.default)


def _unsupported_tables(heading: str, refused: bool) -> str:
    groups = {
        "TensorRT-LLM's names, some of which vLLM shares": trtllm_compat.UNSUPPORTED_OPTIONS,
        "vLLM's other names": vllm_compat.UNSUPPORTED_OPTIONS,
    }
    return "\n\n".join(
        f"{title}:\n\n{table(('Names', heading), [_row(rule) for rule in rules if rule.refused == refused])}"
        for title, rules in groups.items()
    )


def _translation_row(name: str, option: Translation) -> tuple[str, str, str, str]:
    return f"`{name}`", option.value_type.description, f"`{option.setting}`", _sentence(option.doc)


def _sentence(text: str) -> str:
    return f"{text}." if text.startswith("steadylm") else f"{text[0].upper()}{text[1:]}."


def _spellings(setting: Setting) -> str:
    others = [spelling for spelling, name in ALIASES.items() if name == setting.name]
    return "<br>".join(f"`{name}`" for name in dict.fromkeys((setting.name, setting.key, *others)))


def _outcome(rule: ValueRule) -> str:
    if rule.used is None:
        return f"Refused: {rule.reason}."
    return f"A notice: {rule.reason}." if rule.reason else f"Read as `{rule.used}`."


def _row(rule: UnsupportedOptions) -> tuple[str, str]:
    names = [
        f"`{name}`" + ("" if neutral is None else f" ({_codes(neutral if isinstance(neutral, tuple) else [neutral])})")
        for name, neutral in rule.names.items()
    ]
    return ", ".join(names), _sentence(rule.reason)


def _codes(values: Iterable[object]) -> str:
    return ", ".join(map(literal, values))
