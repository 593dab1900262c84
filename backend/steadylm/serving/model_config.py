"""Each model's input and output tensors, the steps of each ensemble, and the config.pbtxt text that declares them."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from steadylm.protocol.fields import input_fields
from steadylm.protocol.request import (
    MAX_ROWS,
    ControlInputs,
    GenerationOptions,
    PromptInputs,
    ResponseOptions,
    SamplingParams,
    TokenizedInputs,
)
from steadylm.protocol.session import BATCH_TENSOR
from steadylm.protocol.unsupported import UNSUPPORTED_INPUTS
from steadylm.serving.model_group import ModelGroup
from steadylm.serving.output_tensors import OUTPUT_TENSORS

_HEADER = "# Written by steadylm. The settings of all its models are the parameters in {host}/config.pbtxt.\n"


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    dims: tuple[int, ...]
    """Without the batch axis."""


class ModelSignature(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    decoupled: bool


@dataclass(frozen=True)
class EnsembleStep:
    """One model of an ensemble. Each map goes from the model's name for a tensor to the ensemble's name."""

    model: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]

    def map_lines(self) -> list[str]:
        maps = (("input_map", self.input_map), ("output_map", self.output_map))
        return [f'{kind} {{ key: "{key}" value: "{value}" }}' for kind, names in maps for key, value in names.items()]


@dataclass(frozen=True)
class ModelConfigSpec:
    """Everything in one model's folder. An ensemble has `steps`, and a Python model has a `module`."""

    signature: ModelSignature
    steps: Sequence[EnsembleStep] = ()
    module: str = ""
    required_inputs: Collection[str] = ()
    max_batch_size: int = MAX_ROWS
    parameters: Mapping[str, str] = field(default_factory=dict)
    host: str = "llm"
    """The model whose parameters are this one's settings."""

    def in_group(self, group: ModelGroup) -> "ModelConfigSpec":
        """The same model, with the group's names for the models that it refers to."""
        steps = [replace(step, model=group.members[step.model]) for step in self.steps if step.model in group.members]
        return replace(self, steps=steps, host=group.host)

    def files(self, name: str) -> dict[str, str]:
        """The text of each file, by its path in the repository."""
        kind = 'platform: "ensemble"' if self.steps else 'backend: "python"'
        head = _HEADER.format(host=self.host) + f'name: "{name}"\n{kind}\nmax_batch_size: {self.max_batch_size}\n'
        tail = self._ensemble_scheduling() if self.steps else self._python_settings()
        config = {f"{name}/config.pbtxt": f"{head}\n{self.tensor_declarations()}\n{tail}"}
        if self.steps:
            return config | {f"{name}/1/.keep": ""}
        source = f'from {self.module} import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'
        return config | {f"{name}/1/model.py": source}

    def tensor_declarations(self) -> str:
        return self._tensor_list("input", self.signature.inputs) + self._tensor_list("output", self.signature.outputs)

    def _tensor_list(self, kind: str, specs: list[TensorSpec]) -> str:
        entries = []
        for spec in specs:
            dims = list(spec.dims) if self.max_batch_size else [-1, *spec.dims]
            optional = " optional: true" if kind == "input" and spec.name not in self.required_inputs else ""
            entries.append(f'  {{ name: "{spec.name}" data_type: TYPE_{spec.dtype} dims: {dims}{optional} }}')
        return f"{kind} [\n" + ",\n".join(entries) + "\n]\n" if entries else ""

    def _ensemble_scheduling(self) -> str:
        text = "ensemble_scheduling {\n"
        for step in self.steps:
            lines = [f'model_name: "{step.model}"', "model_version: -1", *step.map_lines()]
            text += "  step {\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"
        return text + "}\n"

    def _python_settings(self) -> str:
        # More instances would reorder a stream's responses, and a dynamic batcher would drop cancelled steps.
        text = "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        if self.signature.decoupled:
            text += "model_transaction_policy { decoupled: true }\n"
        if self.parameters:
            text += "\n"
        for key, value in self.parameters.items():
            text += f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value, ensure_ascii=False)} }} }}\n'
        return text


def _input_specs(*sections: type) -> list[TensorSpec]:
    fields = (each for section in sections for each in input_fields(section).values())
    return [TensorSpec(spelling, each.dtype, each.shape.value) for each in fields for spelling in each.spellings]


def _unsupported_specs(model: str) -> list[TensorSpec]:
    return [TensorSpec(each.name, each.dtype, each.dims) for each in UNSUPPORTED_INPUTS[model]]


def _public_map(specs: Iterable[TensorSpec]) -> dict[str, str]:
    """For tensors that the ensemble exposes under the step's own names."""
    return {spec.name: spec.name for spec in specs}


def _internal_map(specs: Iterable[TensorSpec]) -> dict[str, str]:
    """For tensors that only pass from one step to the next."""
    return {spec.name: f"_{spec.name}" for spec in specs}


TEXT_OUTPUT = TensorSpec("text_output", "STRING", (-1,))
REPLY = TensorSpec("reply", "STRING", (1,))
"""An encoded `Reply`, from `llm` to `detokenizer`. One tensor costs Triton less than a dozen."""
SPLIT_RESPONSES = REPLY._replace(name="apart")
"""If this input is present, `detokenizer` sends a response for each sample, as TensorRT-LLM's clients expect. An
ensemble cannot supply a constant, so it passes the reply a second time."""
BATCH = TensorSpec(BATCH_TENSOR, "STRING", (1,))
"""A message of a gateway's session. It is both an input and an output of `tokenizer` and of `llm`."""
DESCRIPTION = TensorSpec("description", "STRING", (1,))
DECODED = TensorSpec("decoded", "STRING", (1,))
"""The prompt's tokens as text, for clients that call `tokenizer` directly."""

_PROMPT_INPUTS = _input_specs(PromptInputs)
_TOKENIZED = _input_specs(TokenizedInputs)
_GENERATION_INPUTS = _input_specs(SamplingParams, GenerationOptions, ResponseOptions) + _unsupported_specs("ensemble")
_TOKEN_OUTPUTS = [TensorSpec(output.name, output.dtype, output.dims) for output in OUTPUT_TENSORS]
_TEXT_OUTPUTS = [TEXT_OUTPUT, *_TOKEN_OUTPUTS]
_LLM_INPUTS = _TOKENIZED + _GENERATION_INPUTS + _input_specs(ControlInputs)

SIGNATURES = {
    "ensemble": ModelSignature(_PROMPT_INPUTS + _GENERATION_INPUTS, _TEXT_OUTPUTS, decoupled=True),
    # If this step were decoupled, Triton would not let `llm` take the ensemble's other inputs.
    "tokenizer": ModelSignature([*_PROMPT_INPUTS, BATCH], [*_TOKENIZED, DECODED, BATCH], decoupled=False),
    "llm": ModelSignature([*_LLM_INPUTS, BATCH], [*_TOKEN_OUTPUTS, REPLY, DESCRIPTION, BATCH], decoupled=True),
    # Decoupled, so that it can answer a heartbeat with no response.
    "detokenizer": ModelSignature([REPLY], _TEXT_OUTPUTS, decoupled=True),
    "unary": ModelSignature(_PROMPT_INPUTS + _GENERATION_INPUTS, _TEXT_OUTPUTS, decoupled=False),
}


def generation_ensemble(
    signature: ModelSignature, *, tokenizes: bool, split_responses: bool = False
) -> ModelConfigSpec:
    """An ensemble of `tokenizer` (if it `tokenizes`), `llm` and `detokenizer`."""
    llm_inputs, steps = _public_map(signature.inputs), []
    if tokenizes:
        tokenizer_inputs = _public_map(spec for spec in _PROMPT_INPUTS if spec.name in llm_inputs)
        steps.append(EnsembleStep("tokenizer", tokenizer_inputs, _internal_map(_TOKENIZED)))
        other_inputs = _public_map(spec for spec in signature.inputs if spec.name not in tokenizer_inputs)
        llm_inputs = _internal_map(_TOKENIZED) | other_inputs
    reply = _internal_map([REPLY])
    detokenizer_inputs = reply | {SPLIT_RESPONSES.name: reply[REPLY.name]} if split_responses else reply
    steps.append(EnsembleStep("llm", llm_inputs, reply))
    steps.append(EnsembleStep("detokenizer", detokenizer_inputs, _public_map(signature.outputs)))
    return ModelConfigSpec(signature, steps)


# The models with TensorRT-LLM's names, which `--trtllm-names` adds.

PREPROCESSING_NAMES = {
    "text_input": "QUERY",
    "max_tokens": "REQUEST_OUTPUT_LEN",
    "bad_words": "BAD_WORDS_DICT",
    "stop_words": "STOP_WORDS_DICT",
    "embedding_bias_words": "EMBEDDING_BIAS_WORDS",
    "embedding_bias_weights": "EMBEDDING_BIAS_WEIGHTS",
    "end_id": "END_ID",
    "pad_id": "PAD_ID",
}
"""From the ensemble's name for an input to the name that `preprocessing` uses."""

TRTLLM_EXTRA_INPUTS = {
    "llm": _unsupported_specs("tensorrt_llm") + _unsupported_specs("tensorrt_llm_bls"),
    "detokenizer": [SPLIT_RESPONSES],
}
"""Triton requires every input of an ensemble to go to some step, so `llm` declares even those that it refuses."""

_POSTPROCESSING = ModelSignature(
    [TensorSpec("TOKENS_BATCH", "INT32", (-1, -1)), TensorSpec("SEQUENCE_LENGTH", "INT32", (-1,))],
    [TensorSpec("OUTPUT", "STRING", (-1,))],
    decoupled=False,
)
_PREPROCESSING = ModelSignature(
    [
        *(
            spec._replace(name=PREPROCESSING_NAMES[spec.name])
            for spec in SIGNATURES["ensemble"].inputs
            if spec.name in PREPROCESSING_NAMES
        ),
        *_unsupported_specs("preprocessing"),
        *_POSTPROCESSING.inputs,
    ],
    [
        TensorSpec("INPUT_ID", "INT32", (-1,)),
        TensorSpec("REQUEST_INPUT_LEN", "INT32", (1,)),
        TensorSpec("DECODER_INPUT_ID", "INT32", (-1,)),
        TensorSpec("REQUEST_DECODER_INPUT_LEN", "INT32", (1,)),
        TensorSpec("BAD_WORDS_IDS", "INT32", (2, -1)),
        TensorSpec("STOP_WORDS_IDS", "INT32", (2, -1)),
        TensorSpec("EMBEDDING_BIAS", "FP32", (-1,)),
        TensorSpec("REQUEST_OUTPUT_LEN", "INT32", (-1,)),
        TensorSpec("OUT_END_ID", "INT32", (1,)),
        TensorSpec("OUT_PAD_ID", "INT32", (1,)),
        TensorSpec("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", (-1,)),
        *_POSTPROCESSING.outputs,
    ],
    decoupled=False,
)
_LLM_ONLY_INPUTS = ("prompt_source", "describe", "inspect", "cancel", "update", "stalled_readers", "refused")
_TENSORRT_LLM = ModelSignature(
    [spec for spec in _LLM_INPUTS if spec.name not in _LLM_ONLY_INPUTS] + _unsupported_specs("tensorrt_llm"),
    _TOKEN_OUTPUTS,
    decoupled=True,
)
_BLS = SIGNATURES["ensemble"]._replace(inputs=SIGNATURES["ensemble"].inputs + _unsupported_specs("tensorrt_llm_bls"))

TRTLLM_CONFIGS = {
    "preprocessing": ModelConfigSpec(_PREPROCESSING, module="steadylm.serving.trtllm.preprocessing"),
    # Its one step is `preprocessing`, which has loaded the tokenizer already. Another process would cost 100 MB.
    "postprocessing": ModelConfigSpec(
        _POSTPROCESSING,
        [EnsembleStep("preprocessing", _public_map(_POSTPROCESSING.inputs), _public_map(_POSTPROCESSING.outputs))],
        required_inputs=[spec.name for spec in _POSTPROCESSING.inputs],
    ),
    # It returns no text, but it needs `detokenizer` to relay cancels and to raise errors in mid-stream.
    "tensorrt_llm": generation_ensemble(_TENSORRT_LLM, tokenizes=False, split_responses=True),
    "tensorrt_llm_bls": generation_ensemble(_BLS, tokenizes=True, split_responses=True),
}
