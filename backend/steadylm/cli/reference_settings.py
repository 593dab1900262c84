"""The part of the reference page that is about settings."""

from steadylm.cli.markdown import literal, table
from steadylm.core.settings import SETTINGS


def settings_section() -> str:
    settings = [
        (f"`{s.name}`" + (f"<br>`{s.key}`" if s.key != s.name else ""), s.kind.description, literal(s.default), s.doc)
        for s in SETTINGS.values()
    ]
    return f"""## Settings

A setting comes from the first of these that has it:

1. a flag of `steadylm serve`, spelt with `_` or `-`: `--max_batch_size 16`;
2. a variable: `STEADYLM_MAX_BATCH_SIZE=16`;
3. the YAML file named by `--extra_llm_api_options` or `--config`, where a dotted name is a nested key;
4. a parameter in the repository's `llm/config.pbtxt`, which `steadylm init` writes from the three above;
5. the default.

A plain `tritonserver` sees 2, 4 and 5. An unknown flag, key or parameter is refused.

{table(("Name", "Values", "Default", "Meaning"), settings)}
"""
