"""The settings that a model repository holds."""

import re
from pathlib import Path

from steadylm.core.configuration import UNFILLED, Given, Source

_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")


def parameter_source(repository: Path) -> Source:
    """Every model reads this one file, so they cannot disagree about the tokenizer."""
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    path, source = repository / "llm" / "config.pbtxt", Source("repository")
    try:
        text = path.read_text(encoding="utf-8-sig")
        parameters = text_format.Parse(text, ModelConfig(), allow_unknown_field=True).parameters
    except OSError as error:
        source.refusals.append(f"{path} cannot be read ({error.strerror}); `steadylm init` writes a repository.")
    except (text_format.ParseError, UnicodeDecodeError) as error:
        source.refusals.append(f"{path} cannot be parsed: {error}")
    else:
        for line, name in sorted((_line(text, name), name) for name in parameters):
            value = parameters[name].string_value
            if name not in _BACKEND_PARAMETERS and not UNFILLED.fullmatch(value):  # a template leaves dozens unfilled
                source.given.append(Given(name, value, name, f"{path}, line {line}" if line else str(path)))
    return source


def _line(text: str, name: str) -> int:
    """Protobuf keeps no positions. Of a repeated key it takes the last. 0 if the key is not spelt plainly."""
    key = re.compile(rf"""^[^#]*["']{re.escape(name)}["']""")
    return max((number for number, line in enumerate(text.split("\n"), 1) if key.match(line)), default=0)
