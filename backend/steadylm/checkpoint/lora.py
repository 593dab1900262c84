"""Finds and checks the LoRA adapters that the settings name, and snapshots their files.

Adapters are in PEFT's format. Any option or tensor that would make our answers differ from PEFT's is refused.
"""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from steadylm.checkpoint.checkpoint import (
    FLOAT_DTYPES,
    HEADER_LENGTH_BYTES,
    TensorInfo,
    read_headers,
    read_json,
    read_raw_header,
)
from steadylm.checkpoint.file_digests import file_digest
from steadylm.checkpoint.hub import find_folder, short_name
from steadylm.config.settings import Settings, format_lora_setting, parse_lora_setting
from steadylm.system.errors import SetupError, short_repr

MERGE_ADVICE = "merge it into the model with PEFT's merge_and_unload"

CONFIG_FILE, WEIGHTS_FILE, PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_SNAPSHOT_PATH = re.compile(r"/proc/\d+/fd/\d+")

_USED_KEYS = "peft_type task_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights"
_KEYS_IMPLIED_BY_TENSORS = "target_modules exclude_modules layers_to_transform layers_pattern ensure_weight_tying"
_KEYS_WITHOUT_EFFECT = (
    "auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config lora_dropout"
    " fan_in_fan_out megatron_core qalora_group_size loftq_config eva_config corda_config lora_ga_config"
)
_KNOWN_KEYS = frozenset(f"{_USED_KEYS} {_KEYS_IMPLIED_BY_TENSORS} {_KEYS_WITHOUT_EFFECT}".split())
"""Any other key that is set turns on a variant of LoRA. Each release of PEFT adds some, so we list the safe keys."""
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others also change the base model
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8

_LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MODEL_PREFIX = re.compile(r"^((backbone|model|language_model|text_model|transformer)\.)*")
_VISION_MODULE = re.compile(r"\b(vision_(tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision)\.")
_AUDIO_MODULE = re.compile(r"\b(audio_tower|embed_audio)\.")
_ADAPTABLE_MODULE = re.compile(r"(layers|h)\.\d+\.(?!.*\bexperts\b)")
_GPT2_PROJECTIONS = {"attn.c_attn": ("attn.q_proj", "attn.k_proj", "attn.v_proj"), "attn.c_proj": ("attn.o_proj",)}


class LoRATarget(NamedTuple):
    """A projection to whose output the adapter adds `scale * B[outputs] @ A @ x`."""

    module: str
    """The module's name in PEFT."""
    rank: int
    scale: float
    in_features: int
    outputs: range
    """All rows of B, unless the module fuses several projections, as GPT-2's `c_attn` does."""

    @property
    def lora_a(self) -> str:
        return f"base_model.model.{self.module}.lora_A.weight"

    @property
    def lora_b(self) -> str:
        return f"base_model.model.{self.module}.lora_B.weight"


@dataclass(frozen=True)
class LoRAAdapter:
    name: str
    file: Path
    config: Mapping[str, Any]
    targets: Mapping[str, LoRATarget]
    """Keyed by our name for the projection, such as "layers.0.self_attn.q_proj"."""
    adapts_vision: bool = False
    """Whether it also has tensors for a vision encoder. Those are never applied, so it can serve only text."""

    @classmethod
    def open(cls, name: str, path: str) -> "LoRAAdapter":
        """`path` is a folder, a hub name, or a snapshot from `snapshot_lora_adapters`."""
        with naming_adapter(name):
            file, config = (Path(path), None) if _SNAPSHOT_PATH.fullmatch(path) else _find_files(path)
            tensors = read_headers([file])
            if config is None:
                with file.open("rb") as snapshot:
                    config = json.loads(read_raw_header(snapshot)["__metadata__"][CONFIG_FILE])
            return cls(name, file, config, _read_targets(config, tensors), any(map(_VISION_MODULE.search, tensors)))

    def digest(self) -> str:
        """A snapshot holds the config as well as the weights, so its digest covers both."""
        return file_digest(self.file)[:16]

    def engine_key(self) -> str:
        """The engine's key for an adapter that was loaded at run time. Adapters loaded at start-up use their names.

        The digest keeps apart the slots and the cached prefixes of two adapters that have had one name. The path lets
        any engine or rank open the adapter, even one that starts later, so no engine keeps a list of them.
        """
        return f"{self.name} {self.digest()} {self.file}"

    @classmethod
    def from_engine_key(cls, key: str) -> "LoRAAdapter":
        name, _digest, path = key.split(" ")
        return cls.open(name, path)

    def summary(self) -> str:
        rank = max(target.rank for target in self.targets.values())
        summary = f"Adapter {self.name}: {len(self.targets)} projections, ranks up to {rank}, digest {self.digest()}"
        return f"{summary}; it takes no images, because it adapts the vision encoder" if self.adapts_vision else summary


def adapter_name(engine_key: str) -> str:
    return engine_key.partition(" ")[0]


def adapts_vision(engine_key: str, settings: Settings) -> bool:
    """Reads the header of a served adapter's snapshot."""
    if path := parse_lora_setting(settings.lora).get(engine_key):
        return LoRAAdapter.open(engine_key, path).adapts_vision
    return LoRAAdapter.from_engine_key(engine_key).adapts_vision


def open_lora_adapters(settings: Settings) -> list[LoRAAdapter]:
    paths = parse_lora_setting(settings.lora)
    if (taken := settings.served_model_name or short_name(settings.model)) in paths:
        raise SetupError(f"An adapter has the model's own name, {taken}; give it another, or set served_model_name.")
    return [LoRAAdapter.open(name, path) for name, path in paths.items()]


def snapshot_lora_adapters(settings: Settings) -> Settings:
    """Points the settings at private copies, so that editing an adapter changes no answer, even after a restart.

    The copies are unlinked temporary files. They last as long as this process, however it ends.
    """
    paths = {adapter.name: _snapshot(adapter) for adapter in open_lora_adapters(settings)}
    return replace(settings, lora=format_lora_setting(paths)) if paths else settings


@contextlib.contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    """Puts the adapter's name before the message of any `SetupError`."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"The adapter {name} cannot be served. {error}") from None


def strip_model_prefix(module: str) -> str:
    """Turns "model.language_model.layers.0.mlp" into "layers.0.mlp". The prefix varies with transformers' release."""
    return _MODEL_PREFIX.sub("", module)


def is_adaptable(projection: str) -> bool:
    """`projection` is a name from `strip_model_prefix`."""
    return bool(_ADAPTABLE_MODULE.match(projection))


def _find_files(path: str) -> tuple[Path, dict[str, Any]]:
    """Returns the adapter's weights file and its checked config."""
    given = Path(os.path.expanduser(path))
    if not given.is_dir() and (given.exists() or path.startswith(("/", ".", "~"))):
        raise SetupError(f"{path} is not a folder; give the folder that holds {CONFIG_FILE}, or a hub name.")
    folder = find_folder(path, [WEIGHTS_FILE])
    config = read_json(folder / CONFIG_FILE)
    _check_config(config)
    if not (folder / WEIGHTS_FILE).exists():
        has_pickle = (folder / PICKLE_FILE).exists()
        note = f" {PICKLE_FILE} is a pickle, which can run code, and is not loaded;" if has_pickle else ""
        raise SetupError(f"{folder} has no {WEIGHTS_FILE}.{note} PEFT's save_pretrained writes one.")
    return folder / WEIGHTS_FILE, config


def _check_config(config: Mapping[str, Any]) -> None:
    for key, supported in _SUPPORTED_VALUES.items():
        if (value := config.get(key)) is not None and value not in supported:
            choices = " or ".join(map(str, supported))
            raise SetupError(f"Its {key} is {short_repr(value)}, and steadylm supports {choices}; {MERGE_ADVICE}.")
    for key, value in config.items():
        if value and key not in _KNOWN_KEYS:
            raise SetupError(f"Its config sets {short_repr(key)}, which steadylm does not support; {MERGE_ADVICE}.")


def _read_targets(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, LoRATarget]:
    shapes: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)  # by module, and then by "A" or "B"
    for name, info in sorted(tensors.items()):
        if _VISION_MODULE.search(name) or _AUDIO_MODULE.search(name):  # no text passes through these
            continue
        match, shown = _LORA_TENSOR.fullmatch(name), short_repr(name, 160)
        if not match or not is_adaptable(strip_model_prefix(match[1])):
            raise SetupError(
                f"It has the tensor {shown}, and steadylm adapts the projections of attention, recurrent layers and"
                f" dense MLPs, not embeddings, heads, norms or routed experts; {MERGE_ADVICE}."
            )
        if info.dtype not in FLOAT_DTYPES:
            raise SetupError(f"Its tensor {shown} is {info.dtype}, and steadylm supports {', '.join(FLOAT_DTYPES)}.")
        shapes[match[1]][match[2]] = info.shape
    if not shapes:
        raise SetupError("It adapts no layer of the language model.")
    targets: dict[str, LoRATarget] = {}
    for module, pair in shapes.items():
        for name, target in _split_projections(_read_target(config, module, pair)):
            if name in targets:
                raise SetupError(f"It adapts {short_repr(name)} twice, under two names.")
            targets[name] = target
    return targets


def _read_target(config: Mapping[str, Any], module: str, shapes: Mapping[str, tuple[int, ...]]) -> LoRATarget:
    shown = short_repr(module, 120)
    if missing := {"A", "B"} - shapes.keys():
        raise SetupError(f"It lacks lora_{missing.pop()} for {shown}.")
    a, b = shapes["A"], shapes["B"]
    rank = _module_number(config, "r", "rank_pattern", module, _DEFAULT_RANK)
    if rank < 1 or len(a) != 2 or len(b) != 2 or not a[0] == b[1] == rank:
        raise SetupError(f"Its config gives {shown} the rank {rank}, but its tensors are {list(a)} and {list(b)}.")
    alpha = _module_number(config, "lora_alpha", "alpha_pattern", module, _DEFAULT_ALPHA)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return LoRATarget(module, a[0], scale, a[1], range(b[0]))


def _module_number(config: Mapping[str, Any], key: str, patterns_key: str, module: str, default: int) -> float:
    """Returns a module's rank or alpha. The first pattern that matches the end of its name overrides `key`."""
    try:
        patterns = (config.get(patterns_key) or {}).items()
        overrides = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        value = next(overrides, config.get(key, default))
    except (AttributeError, re.error):
        raise SetupError(f"Its {patterns_key} must map regular expressions to numbers.") from None
    if not isinstance(value, int | float) or not abs(value) < 2**63:  # NaN fails the comparison too
        raise SetupError(f"Its {key} for {short_repr(module, 120)} must be a number, not {short_repr(value)}.")
    return value


def _split_projections(target: LoRATarget) -> Iterator[tuple[str, LoRATarget]]:
    """Yields the projections that a PEFT module stands for, under our names. Only GPT-2's names differ."""
    layers, index, module = strip_model_prefix(target.module).split(".", 2)
    names = _GPT2_PROJECTIONS.get(module, (module,))
    edges = [len(target.outputs) * part // len(names) for part in range(len(names) + 1)]
    for part, name in enumerate(names):
        yield f"{layers}.{index}.{name}", target._replace(outputs=range(edges[part], edges[part + 1]))


def write_snapshot(adapter: LoRAAdapter, original: BinaryIO, copy: BinaryIO) -> None:
    """Copies the adapter's weights file, with the config in its header."""
    metadata = {"__metadata__": {CONFIG_FILE: json.dumps(adapter.config)}}
    header = json.dumps(read_raw_header(original) | metadata).encode()
    header += b" " * (-len(header) % HEADER_LENGTH_BYTES)  # keeps the tensors aligned
    copy.write(len(header).to_bytes(HEADER_LENGTH_BYTES, "little") + header)
    shutil.copyfileobj(original, copy)


def _snapshot(adapter: LoRAAdapter) -> str:
    """Opening the copy checks it again, in case of a race."""
    if _SNAPSHOT_PATH.fullmatch(str(adapter.file)):
        return str(adapter.file)
    try:
        with adapter.file.open("rb") as original, tempfile.TemporaryFile() as copy:
            write_snapshot(adapter, original, copy)
            return f"/proc/{os.getpid()}/fd/{os.dup(copy.fileno())}"
    except (OSError, ValueError, SetupError) as error:
        raise SetupError(
            f"The adapter {adapter.name} cannot be copied to {tempfile.gettempdir()} ({error}); check that nothing is"
            " writing to it, and that TMPDIR has room."
        ) from None
