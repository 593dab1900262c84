"""The files of a model repository: writing them, reading the settings in them, and upgrading stored ones."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadylm.config.sources import UNFILLED_PLACEHOLDER, RawSetting, SettingSource
from steadylm.protocol.images import IMAGES
from steadylm.serving.model_config import (
    BATCH,
    REPLY,
    SIGNATURES,
    TRTLLM_CONFIGS,
    TRTLLM_EXTRA_INPUTS,
    EnsembleStep,
    ModelConfigSpec,
    generation_ensemble,
)
from steadylm.serving.model_group import UNNAMED, ModelGroup, find_groups
from steadylm.serving.pbtxt import load_config, parse_config, read_verbatim
from steadylm.serving.pooling_config import POOLING_CONFIGS
from steadylm.system.errors import SetupError

_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_PBTXT_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|[{}<>]""")
"""A comment, a string, a word or a brace."""
_UPGRADE_COMMENT = "# Added by `steadylm upgrade`.\n"


def model_configs(
    parameters: Mapping[str, str], trtllm_names: bool, group: ModelGroup = UNNAMED
) -> dict[str, ModelConfigSpec]:
    """The models of a group that generates text, by name. Each ensemble comes after the models that are its steps."""
    extra_inputs = TRTLLM_EXTRA_INPUTS if trtllm_names else {}

    def python_model(name: str) -> ModelConfigSpec:
        signature = SIGNATURES[name]._replace(inputs=SIGNATURES[name].inputs + extra_inputs.get(name, []))
        return ModelConfigSpec(signature, module=f"steadylm.serving.{name}")

    by_role = {
        # The tokenizer declares its batch axis itself. Otherwise Triton would look for it in the first input, and
        # answer a request without a prompt with an index error before we could say what is missing.
        "tokenizer": replace(python_model("tokenizer"), max_batch_size=0),
        "llm": replace(python_model("llm"), parameters=parameters),
        "detokenizer": replace(python_model("detokenizer"), required_inputs=[REPLY.name]),
        "ensemble": generation_ensemble(SIGNATURES["ensemble"], tokenizes=True),
        "unary": python_model("unary"),
    }
    named = {name: by_role[role].in_group(group) for role, name in group.members.items()}
    return named | (TRTLLM_CONFIGS if trtllm_names else {})


def repository_files(
    parameters: Mapping[str, str], trtllm_names: bool = False, name: str = "", task: str = "generate"
) -> dict[str, str]:
    """The text of each file of one served model, by its path in the repository."""
    if task == "generate":
        models = model_configs(parameters, trtllm_names, ModelGroup.for_generation(name))
    else:
        host = ModelGroup.for_pooling(name).host
        models = {host: replace(POOLING_CONFIGS[task], parameters=parameters, host=host)}
    return {path: text for model, spec in models.items() for path, text in spec.files(model).items()}


def write_repository(
    folder: Path, parameters: Mapping[str, str], trtllm_names: bool = False, name: str = "", task: str = "generate"
) -> None:
    write_files(folder, repository_files(parameters, trtllm_names, name, task))


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


def read_repository_settings(repository: Path, group: ModelGroup = UNNAMED) -> SettingSource:
    """All models of a group read the config.pbtxt of its `llm`, so they cannot disagree about the tokenizer."""
    from google.protobuf.text_format import ParseError

    path, source = repository / group.host / "config.pbtxt", SettingSource("repository")
    try:
        text = path.read_text("utf-8-sig")  # Triton reads no other encoding
        parameters = parse_config(text).parameters
    except OSError as error:
        source.refusals.append(f"{path} cannot be read ({error.strerror}); `steadylm init` writes a repository.")
    except (ParseError, UnicodeDecodeError) as error:
        source.refusals.append(f"{path} cannot be parsed: {error}")
    else:
        for line, name in sorted((_line_of_key(text, name), name) for name in parameters):
            value = parameters[name].string_value
            # TensorRT-LLM's templates leave dozens of placeholders such as ${max_beam_width} unfilled.
            if name not in _BACKEND_PARAMETERS and not UNFILLED_PLACEHOLDER.fullmatch(value):
                source.given.append(RawSetting(name, value, name, f"{path}, line {line}" if line else str(path)))
    return source


def _line_of_key(text: str, name: str) -> int:
    """Protobuf keeps no line numbers. Find the last line with this key, as the last one wins. 0 if there is none."""
    key = re.compile(rf"""^[^#]*["']{re.escape(name)}["']""")
    return max((number for number, line in enumerate(text.split("\n"), 1) if key.match(line)), default=0)


def plan_upgrade(repository: Path, trtllm_names: bool = False) -> dict[str, str]:
    """The new text of each config.pbtxt that lacks tensors which steadylm has gained since it was written, by model.

    Text is only inserted, so an operator's parameters, edits and comments stay. If the files are written in this order,
    the repository is loadable after each one. `trtllm_names` also adds the inputs that TensorRT-LLM's models need.
    """
    ours = find_steadylm_models(repository)
    trtllm_names = trtllm_names or not TRTLLM_CONFIGS.keys().isdisjoint(ours)
    current, upgraded = _current_configs(repository, trtllm_names), {}
    for name in ours:
        text = read_verbatim(repository / name / "config.pbtxt")
        steps = [step for step in current[name].steps if step.model in ours]
        if (new_text := upgrade_config(text, replace(current[name], steps=steps))) != text:
            upgraded[name] = new_text
    return upgraded


def find_steadylm_models(repository: Path) -> list[str]:
    """Judged by what each model runs, because TensorRT-LLM's or an operator's models can have the same names."""
    ours: list[str] = []
    for name, spec in _current_configs(repository, trtllm_names=True).items():
        path = repository / name / "config.pbtxt"
        if not path.is_file():
            continue
        steps = {step.model_name for step in load_config(path).ensemble_scheduling.step}
        runs_ours = any(step.model in steps and step.model in ours for step in spec.steps)
        sources = path.parent.glob("*/model.py") if spec.module else ()
        if runs_ours or any(spec.module in read_verbatim(source) for source in sources):
            ours.append(name)
    return ours


def _current_configs(repository: Path, trtllm_names: bool) -> dict[str, ModelConfigSpec]:
    """What this release would write for each group of the repository. Only an unnamed one has TensorRT-LLM's names."""
    configs = model_configs({}, trtllm_names)
    for group in find_groups(repository):
        if group.is_pooling:
            stored = load_config(repository / group.host / "config.pbtxt")
            is_reranker = any(output.name == "score" for output in stored.output)
            configs[group.host] = POOLING_CONFIGS["score" if is_reranker else "embed"]
        elif group.name:
            configs |= model_configs({}, False, group)
    return configs


def why_no_sessions(repository: Path, group: ModelGroup = UNNAMED) -> str:
    """A gateway's session skips the ensemble, which is right only if the ensemble does what steadylm's own does."""
    needed = {group.ensemble, group.tokenizer, group.host, group.detokenizer}
    try:
        if not needed <= set(find_steadylm_models(repository)):
            return "the ensemble or one of its steps is not steadylm's own"
        configs = {name: load_config(repository / name / "config.pbtxt") for name in needed - {group.detokenizer}}
    except SetupError as error:
        return str(error).removesuffix(".")
    stock_steps = {step.model: step for step in model_configs({}, False, group)[group.ensemble].steps}
    steps = configs.pop(group.ensemble).ensemble_scheduling.step
    is_same_chain = sorted(step.model_name for step in steps) == sorted(stock_steps)
    if not is_same_chain or not all(_is_wired_like(step, stock_steps[step.model_name]) for step in steps):
        return "the ensemble's steps have been changed"
    tensor_lists = (tensors for config in configs.values() for tensors in (config.input, config.output))
    if not all(BATCH.name in {tensor.name for tensor in tensors} for tensors in tensor_lists):
        return "the model repository needs `steadylm upgrade`"
    return ""


def predates_images(repository: Path, group: ModelGroup = UNNAMED) -> bool:
    """Whether an earlier release has written a config.pbtxt that would keep images from reaching the engine."""
    paths = (repository / name / "config.pbtxt" for name in (group.ensemble, group.tokenizer, group.host) if name)
    return any(IMAGES not in {each.name for each in load_config(path).input} for path in paths if path.is_file())


def predates_replay(repository: Path, group: ModelGroup = UNNAMED) -> bool:
    """Whether the ensemble lacks `replay_ids`, and so also `template_time` and the options for seed and fingerprint."""
    path = repository / group.ensemble / "config.pbtxt"
    return not path.is_file() or "replay_ids" not in {each.name for each in load_config(path).input}


def _is_wired_like(stored: Any, stock: EnsembleStep) -> bool:
    """An older step lacks some tensors. Those that it has must come from, and go to, the same places."""
    maps = ((stored.input_map, stock.input_map), (stored.output_map, stock.output_map))
    return all(ours.get(key, name) == name for theirs, ours in maps for key, name in theirs.items())


def upgrade_config(text: str, wanted: ModelConfigSpec) -> str:
    """Add to a config.pbtxt the inputs, outputs and step maps of `wanted` that it lacks."""
    config = parse_config(text)
    newline = "\r\n" if "\r\n" in text else "\n"
    inputs = [spec for spec in wanted.signature.inputs if spec.name not in {each.name for each in config.input}]
    outputs = [spec for spec in wanted.signature.outputs if spec.name not in {each.name for each in config.output}]
    if stored_steps := config.ensemble_scheduling.step:
        additions = _missing_map_entries(stored_steps, wanted)
        for end, addition in reversed(list(zip(_step_ends(text), additions, strict=True))):
            text = _insert_before_brace(text, end, addition.map_lines(), newline)
        # Triton refuses a tensor that no step uses. That would happen if the operator has renamed one.
        consumed, produced = _mapped_tensors([*stored_steps, *additions])
        inputs = [spec for spec in inputs if spec.name in consumed and spec.name not in produced]
        outputs = [spec for spec in outputs if spec.name in produced]
    if not inputs and not outputs:
        return text
    # In protobuf's text format, a second `input [...]` list extends the first.
    missing = replace(
        wanted,
        signature=wanted.signature._replace(inputs=inputs, outputs=outputs),
        max_batch_size=config.max_batch_size,
    )
    gap = "\n" if text.endswith("\n") else "\n\n"
    return text + (gap + _UPGRADE_COMMENT + missing.tensor_declarations()).replace("\n", newline)


def _missing_map_entries(stored_steps: Sequence[Any], wanted: ModelConfigSpec) -> list[EnsembleStep]:
    """For each stored step, the map entries to add: those that it lacks, and whose other end will exist."""
    wanted_steps = {step.model: step for step in wanted.steps}
    _, produced = _mapped_tensors(stored_steps)
    missing = []
    for stored in stored_steps:
        step = wanted_steps.pop(stored.model_name, EnsembleStep(stored.model_name, {}, {}))
        inputs = {key: name for key, name in step.input_map.items() if key not in stored.input_map}
        outputs = {
            key: name for key, name in step.output_map.items() if key not in stored.output_map and name not in produced
        }
        missing.append(EnsembleStep(step.model, inputs, outputs))

    consumed, produced = _mapped_tensors([*stored_steps, *missing])
    sources = produced | {spec.name for spec in wanted.signature.inputs}
    sinks = consumed | {spec.name for spec in wanted.signature.outputs}
    return [
        EnsembleStep(
            step.model,
            {key: name for key, name in step.input_map.items() if name in sources},
            {key: name for key, name in step.output_map.items() if name in sinks},
        )
        for step in missing
    ]


def _mapped_tensors(steps: Sequence[Any]) -> tuple[set[str], set[str]]:
    """The ensemble's names for the tensors that the steps consume, and for those that they produce."""
    consumed = {name for step in steps for name in step.input_map.values()}
    return consumed, {name for step in steps for name in step.output_map.values()}


def _step_ends(text: str) -> Iterator[int]:
    """The offset of each step's closing brace. Steps are the only messages directly inside `ensemble_scheduling`."""
    depth, field = 0, ""
    for token in _PBTXT_TOKEN.finditer(text):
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
