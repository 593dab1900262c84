"""Giving a stored repository the tensors that steadylm has gained since it was written.

Text is only ever inserted, so an operator's parameters, edits and comments stay as they are.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadylm.core.errors import SetupError
from steadylm.serving.blueprint import Blueprint, Step
from steadylm.serving.repository import blueprints

Config = Any
"""Triton's `ModelConfig` message."""

_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[{}<>]""")
_NOTE = "# Added by `steadylm upgrade`.\n"


def upgraded_configs(repository: Path, trtllm_names: bool = False) -> dict[str, str]:
    """The new text of each config that lacks something, by model. Written in this order, the repository always loads.

    `trtllm_names` readies it for those models even if it has none of them yet.
    """
    ours = our_models(repository)
    trtllm_names = trtllm_names or not set(ours) <= set(blueprints({}, trtllm_names=False))
    current, upgraded = blueprints({}, trtllm_names), {}
    for name in ours:
        text = _read(repository / name / "config.pbtxt")
        steps = [step for step in current[name].steps if step.model in ours]
        if (new_text := upgrade_config(text, replace(current[name], steps=steps))) != text:
            upgraded[name] = new_text
    return upgraded


def our_models(repository: Path) -> list[str]:
    """A name is not enough to go by: TensorRT-LLM's own models, or the operator's, may have it."""
    ours: list[str] = []
    for name, blueprint in blueprints({}, trtllm_names=True).items():
        path = repository / name / "config.pbtxt"
        if not path.is_file():
            continue
        steps = {step.model_name for step in _load(path).ensemble_scheduling.step}
        runs_ours = any(step.model in steps and step.model in ours for step in blueprint.steps)
        sources = path.parent.glob("*/model.py") if blueprint.module else ()
        if runs_ours or any(blueprint.module in _read(source) for source in sources):
            ours.append(name)
    return ours


def upgrade_config(text: str, blueprint: Blueprint) -> str:
    """The text of a config.pbtxt, with the blueprint's inputs, outputs and step maps that it lacks."""
    config = _parse(text)
    newline = "\r\n" if "\r\n" in text else "\n"
    inputs = [spec for spec in blueprint.spec.inputs if spec.name not in {tensor.name for tensor in config.input}]
    outputs = [spec for spec in blueprint.spec.outputs if spec.name not in {tensor.name for tensor in config.output}]
    if stored := config.ensemble_scheduling.step:
        additions = _additions(config, blueprint)
        for end, addition in reversed(list(zip(_step_ends(text), additions, strict=True))):
            text = _insert_before_brace(text, end, addition.map_lines(), newline)
        # Triton refuses a tensor that no step has, as when the operator has mapped it to another name.
        read = {name for step in (*stored, *additions) for name in step.input_map.values()}
        written = {name for step in (*stored, *additions) for name in step.output_map.values()}
        inputs = [spec for spec in inputs if spec.name in read and spec.name not in written]
        outputs = [spec for spec in outputs if spec.name in written]
    if not inputs and not outputs:
        return text
    # A repeated field that is named again goes on where it left off.
    lacking = replace(
        blueprint, spec=blueprint.spec._replace(inputs=inputs, outputs=outputs), max_batch_size=config.max_batch_size
    )
    gap = "\n" if text.endswith("\n") else "\n\n"
    return text + (gap + _NOTE + lacking.declarations()).replace("\n", newline)


def _additions(config: Config, blueprint: Blueprint) -> list[Step]:
    """The map entries to add to each stored step: those that it lacks, if their other end will exist too."""
    stored: Sequence[Any] = config.ensemble_scheduling.step
    wanted = {step.model: step for step in blueprint.steps}
    written = {name for step in stored for name in step.output_map.values()}
    read = {name for step in stored for name in step.input_map.values()}
    lacking = []
    for step in stored:
        model = wanted.pop(step.model_name, Step(step.model_name, {}, {}))
        inputs = {key: name for key, name in model.input_map.items() if key not in step.input_map}
        outputs = {key: name for key, name in model.output_map.items() if key not in step.output_map}
        lacking.append(Step(model.model, inputs, {key: name for key, name in outputs.items() if name not in written}))

    written |= {name for step in lacking for name in step.output_map.values()}
    read |= {name for step in lacking for name in step.input_map.values()}
    sources = written | {spec.name for spec in blueprint.spec.inputs}
    sinks = read | {spec.name for spec in blueprint.spec.outputs}
    return [Step(step.model, _within(step.input_map, sources), _within(step.output_map, sinks)) for step in lacking]


def _within(entries: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    return {key: name for key, name in entries.items() if name in names}


def _step_ends(text: str) -> Iterator[int]:
    """Where each step's closing brace is. Steps are the only messages directly in `ensemble_scheduling`."""
    depth, field = 0, ""
    for token in _TOKEN.finditer(text):
        if token[0] in "{<":
            depth += 1
        elif token[0] in "}>":
            depth -= 1
            if depth == 1 and field == "ensemble_scheduling":
                yield token.start()
        elif depth == 0 and token[0].isidentifier():
            field = token[0]


def _insert_before_brace(text: str, brace: int, lines: list[str], newline: str) -> str:
    if not lines:
        return text
    before = text[text.rfind("\n", 0, brace) + 1 : brace]
    indent = before[: len(before) - len(before.lstrip())]
    opening = "  " if before == indent else f"{newline}{indent}  "
    return text[:brace] + opening + f"{newline}{indent}  ".join(lines) + newline + indent + text[brace:]


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def _load(path: Path) -> Config:
    from google.protobuf.text_format import ParseError

    try:
        return _parse(_read(path))
    except ParseError as error:
        raise SetupError(f"{path} cannot be parsed: {error}") from None


def _parse(text: str) -> Config:
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return text_format.Parse(text.removeprefix("\N{BYTE ORDER MARK}"), ModelConfig(), allow_unknown_field=True)
