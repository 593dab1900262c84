"""Writing a model repository."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from steadylm.core.request import MAX_ROWS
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
