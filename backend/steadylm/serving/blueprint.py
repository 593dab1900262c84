"""A model as its config.pbtxt describes it, and the text of each part of that file."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from steadylm.core.request import MAX_ROWS
from steadylm.serving.contract import MODELS, REPLY, ModelSpec, TensorSpec

_HEADER = "# Written by steadylm. The settings of all its models are the parameters in llm/config.pbtxt.\n"


@dataclass(frozen=True)
class Step:
    """One model of an ensemble. Each map goes from the model's name for a tensor to the ensemble's."""

    model: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]

    def map_lines(self) -> list[str]:
        sides = (("input_map", self.input_map), ("output_map", self.output_map))
        return [f'{side} {{ key: "{key}" value: "{value}" }}' for side, names in sides for key, value in names.items()]


@dataclass(frozen=True)
class Blueprint:
    """An ensemble has `steps`, and a Python model a `module`."""

    spec: ModelSpec
    steps: Sequence[Step] = ()
    module: str = ""
    required: Collection[str] = ()
    max_batch_size: int = MAX_ROWS
    parameters: Mapping[str, str] = field(default_factory=dict)

    def files(self, name: str) -> dict[str, str]:
        """Each file's text, by its path in the repository."""
        config = {f"{name}/config.pbtxt": self._config(name)}
        if self.steps:
            return config | {f"{name}/1/.keep": ""}
        source = f'from {self.module} import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'
        return config | {f"{name}/1/model.py": source}

    def declarations(self) -> str:
        inputs = [
            self._entry(spec) + ("" if spec.name in self.required else " optional: true") for spec in self.spec.inputs
        ]
        return _list("input", inputs) + _list("output", [self._entry(spec) for spec in self.spec.outputs])

    def _entry(self, spec: TensorSpec) -> str:
        dims = spec.dims if self.max_batch_size else (-1, *spec.dims)
        return f'name: "{spec.name}" data_type: TYPE_{spec.dtype} dims: {list(dims)}'

    def _config(self, name: str) -> str:
        kind = 'platform: "ensemble"' if self.steps else 'backend: "python"'
        head = f'{_HEADER}name: "{name}"\n{kind}\nmax_batch_size: {self.max_batch_size}\n'
        return f"{head}\n{self.declarations()}\n{self._scheduling() if self.steps else self._python_settings()}"

    def _scheduling(self) -> str:
        steps = ([f'model_name: "{step.model}"', "model_version: -1", *step.map_lines()] for step in self.steps)
        body = "".join("  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n" for lines in steps)
        return f"ensemble_scheduling {{\n{body}}}\n"

    def _python_settings(self) -> str:
        # One instance and no dynamic batcher: more would reorder a stream, and a batcher would drop cancelled steps.
        text = "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        if self.spec.decoupled:
            text += "model_transaction_policy { decoupled: true }\n"
        if self.parameters:
            text += "\n" + "".join(_parameter(key, value) for key, value in self.parameters.items())
        return text


def generating_ensemble(spec: ModelSpec, *, tokenizes: bool) -> Blueprint:
    """`llm` and `detokenizer`, perhaps after `tokenizer`. `llm` takes every input that `tokenizer` does not."""
    inputs, steps = public(spec.inputs), []
    if tokenizes:
        tokenizer, to_llm = MODELS["tokenizer"], public(MODELS["llm"].inputs)
        prompting = {name: name for name in public(tokenizer.inputs) if name in inputs}
        tokenized = _internal(output for output in tokenizer.outputs if output.name in to_llm)
        steps.append(Step("tokenizer", prompting, tokenized))
        direct = (name for name in inputs if name not in prompting or (name in to_llm and name not in tokenized))
        inputs = tokenized | {name: name for name in direct}
    steps.append(Step("llm", inputs, _internal([REPLY])))
    steps.append(Step("detokenizer", _internal([REPLY]), public(spec.outputs)))
    return Blueprint(spec, steps)


def public(specs: Iterable[TensorSpec]) -> dict[str, str]:
    """The map of tensors that the ensemble shows under the model's own names."""
    return {spec.name: spec.name for spec in specs}


def _internal(specs: Iterable[TensorSpec]) -> dict[str, str]:
    return {spec.name: f"_{spec.name}" for spec in specs}


def _list(name: str, entries: list[str]) -> str:
    body = ",\n".join(f"  {{ {entry} }}" for entry in entries)
    return f"{name} [\n{body}\n]\n" if entries else ""


def _parameter(key: str, value: str) -> str:
    return f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value, ensure_ascii=False)} }} }}\n'
