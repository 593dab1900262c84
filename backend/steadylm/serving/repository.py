"""Writing a model repository."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from steadylm.serving.blueprint import Blueprint, generating_ensemble
from steadylm.serving.contract import MODELS, REPLY
from steadylm.serving.trtllm import blueprints as trtllm


def blueprints(parameters: Mapping[str, str], trtllm_names: bool) -> dict[str, Blueprint]:
    """By name, with each ensemble after the models that are its steps."""
    more_inputs = trtllm.MORE_INPUTS if trtllm_names else {}

    def python_model(name: str) -> Blueprint:
        spec = MODELS[name]._replace(inputs=MODELS[name].inputs + more_inputs.get(name, []))
        return Blueprint(spec, module=f"steadylm.serving.{name}")

    return {
        # The tokenizer declares its batch axis itself. Otherwise Triton would look for it in the first input, and
        # answer a request without a prompt with an index error before we could say what is missing.
        "tokenizer": replace(python_model("tokenizer"), max_batch_size=0),
        "llm": replace(python_model("llm"), parameters=parameters),
        "detokenizer": replace(python_model("detokenizer"), required=[REPLY.name]),
        "ensemble": generating_ensemble(MODELS["ensemble"], tokenizes=True),
        "unary": python_model("unary"),
        **(trtllm.BLUEPRINTS if trtllm_names else {}),
    }


def repository_files(parameters: Mapping[str, str], trtllm_names: bool = False) -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    models = blueprints(parameters, trtllm_names)
    return {path: text for name, blueprint in models.items() for path, text in blueprint.files(name).items()}


def write_repository(folder: Path, parameters: Mapping[str, str], trtllm_names: bool = False) -> None:
    write_files(folder, repository_files(parameters, trtllm_names))


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
