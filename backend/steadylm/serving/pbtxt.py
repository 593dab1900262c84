"""Reads config.pbtxt files."""

from pathlib import Path
from typing import Any

from steadylm.system.errors import SetupError

ModelConfig = Any
"""Triton's protobuf message for a config.pbtxt. It is slow to import, so only `parse_config` does."""


def read_verbatim(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def load_config(path: Path) -> ModelConfig:
    from google.protobuf.text_format import ParseError

    try:
        return parse_config(read_verbatim(path))
    except ParseError as error:
        raise SetupError(f"{path} cannot be parsed: {error}") from None


def parse_config(text: str) -> ModelConfig:
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2

    text = text.removeprefix("\N{BYTE ORDER MARK}")
    return text_format.Parse(text, model_config_pb2.ModelConfig(), allow_unknown_field=True)
