"""The sampling defaults that `generation_config: auto` takes from a checkpoint's generation_config.json."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadylm.checkpoint.checkpoint import read_json
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import input_fields
from steadylm.protocol.request import SamplingParams
from steadylm.system.errors import SetupError, short_repr

_FILE = "generation_config.json"
_INPUT_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
"""From the file's key to the input tensor."""
_NOT_ABOUT_SAMPLING = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_from_model_config", "_commit_hash"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
)
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class SamplingDefaults:
    values: Mapping[str, float]
    """By the name of the input tensor. Each applies as if a request that lacks the input had sent it."""
    summary: str
    """What the operator is told at the start."""

    @classmethod
    def read(cls, folder: Path) -> "SamplingDefaults":
        if not (path := folder / _FILE).exists():
            return cls({}, f"generation_config is auto, but the model has no {_FILE}, so no sampling default changes.")
        config = {key: value for key, value in read_json(path).items() if value is not None}
        if config.get("do_sample") is True:  # otherwise Triton's API would stay greedy
            config = {"temperature": 1.0} | config
            del config["do_sample"]
        values = {name: _checked(path, key, config[key]) for key, name in _INPUT_NAMES.items() if key in config}
        taken = ", ".join(f"{name} {value}" for name, value in values.items())
        summary = f"Sampling defaults from {_FILE}: {taken or 'none'}."
        if unused := [key for key in config if key not in _INPUT_NAMES and key not in _NOT_ABOUT_SAMPLING]:
            summary += f" These keys have no effect: {short_repr(', '.join(unused), 300)}."
        return cls(values, summary)


def _checked(path: Path, key: str, value: Any) -> float:
    field = input_fields(SamplingParams)[_INPUT_NAMES[key]]
    is_count = field.dtype == "INT32"
    if type(value) not in (int, float) or not abs(value) <= _INT32_MAX or (is_count and value % 1):
        kind = "a whole number" if is_count else "a number"
        problem = f"must be {kind}, {field.describe_range()}, not {short_repr(value)}"
    else:
        number: float = int(value) if is_count else float(value)
        try:
            field.parse(key, [number if is_count else array("f", [number])[0]], 0)  # as a tensor would hold it
        except RequestError as error:
            problem = str(error).removeprefix(f"{key} ")
        else:
            return number
    raise SetupError(f"{key} in {path} {problem}; correct the file, or start without generation_config: auto.")
