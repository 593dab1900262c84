"""The settings that a model repository holds."""

from pathlib import Path
from typing import Any

from steadylm.core.errors import SetupError
from steadylm.core.settings import read_settings


def read_parameters(repository: Path) -> dict[str, Any]:
    """The settings in a repository. Every model reads this one file, so they cannot disagree about the tokenizer."""
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    path = repository / "llm" / "config.pbtxt"
    try:
        config = text_format.Parse(path.read_text(encoding="utf-8-sig"), ModelConfig(), allow_unknown_field=True)
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}); `steadylm init` writes a repository.") from None
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} cannot be parsed: {error}") from None
    texts = {key: value.string_value for key, value in config.parameters.items()}
    return read_settings({key: text for key, text in texts.items() if key not in _BACKEND_PARAMETERS}, str(path))


_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
