"""Writing a model repository, and reading the settings back from one."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from steadylm.core.errors import SetupError
from steadylm.core.request import MAX_ROWS
from steadylm.core.settings import read_settings
from steadylm.serving.contract import GENERATION, MODELS, REPLY, TOKENIZED, TensorSpec

_HEADER = "# Written by steadylm. The settings of all five models are the parameters in llm/config.pbtxt.\n"


def repository_files(parameters: Mapping[str, str]) -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    files = {"ensemble/config.pbtxt": _config("ensemble", _ensemble_steps()), "ensemble/1/.keep": ""}
    for name in ("tokenizer", "llm", "detokenizer", "unary"):
        # One instance and no dynamic batcher: more would reorder a stream, and a batcher would drop cancelled steps.
        tail = "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        if MODELS[name].decoupled:
            tail += "model_transaction_policy { decoupled: true }\n"
        if name == "llm":
            tail += "\n" + "".join(_parameter(key, value) for key, value in parameters.items())
        files[f"{name}/config.pbtxt"] = _config(name, tail)
        files[f"{name}/1/model.py"] = (
            f'from steadylm.serving.{name} import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'
        )
    return files


def write_repository(folder: Path, parameters: Mapping[str, str]) -> None:
    for path, text in repository_files(parameters).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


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


def _config(name: str, tail: str) -> str:
    kind = 'platform: "ensemble"' if name == "ensemble" else 'backend: "python"'
    # The tokenizer declares its batch axis itself. Otherwise Triton would look for it in the first input, and
    # answer a request without a prompt with an index error before we could say what is missing.
    max_batch_size, axis = (0, (-1,)) if name == "tokenizer" else (MAX_ROWS, ())
    inputs = _tensors(MODELS[name].inputs, axis, "" if name == "detokenizer" else " optional: true")
    outputs = _tensors(MODELS[name].outputs, axis, "")
    head = f'{_HEADER}name: "{name}"\n{kind}\nmax_batch_size: {max_batch_size}\n'
    return f"{head}\ninput [\n{inputs}\n]\noutput [\n{outputs}\n]\n\n{tail}"


def _tensors(specs: Iterable[TensorSpec], axis: tuple[int, ...], extra: str) -> str:
    entries = (f'name: "{spec.name}" data_type: TYPE_{spec.dtype} dims: {list(axis + spec.dims)}' for spec in specs)
    return ",\n".join(f"  {{ {entry}{extra} }}" for entry in entries)


def _parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value, ensure_ascii=False)} }} }}\n'


def _ensemble_steps() -> str:
    def public(specs: Iterable[TensorSpec]) -> dict[str, str]:
        return {spec.name: spec.name for spec in specs}

    def internal(specs: Iterable[TensorSpec]) -> dict[str, str]:
        return {spec.name: f"_{spec.name}" for spec in specs}

    steps = (
        _step("tokenizer", public(MODELS["tokenizer"].inputs), internal(TOKENIZED)),
        _step("llm", internal(TOKENIZED) | public(GENERATION), internal([REPLY])),
        _step("detokenizer", internal([REPLY]), public(MODELS["detokenizer"].outputs)),
    )
    return f"ensemble_scheduling {{\n{''.join(steps)}}}\n"


def _step(model: str, inputs: dict[str, str], outputs: dict[str, str]) -> str:
    lines = [f'model_name: "{model}"', "model_version: -1"]
    for side, names in (("input", inputs), ("output", outputs)):
        lines += [f'{side}_map {{ key: "{key}" value: "{value}" }}' for key, value in names.items()]
    return "  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"
