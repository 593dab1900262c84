"""The settings of each model on a server: which of the server's own apply to it, and its share of the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from steadylm.config.settings import SETTINGS, Settings, Topic
from steadylm.config.sources import ResolvedSettings, SettingSource, resolve_settings
from steadylm.serving.model_group import ModelGroup
from steadylm.serving.repository import read_repository_settings
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores

_PER_MODEL_TOPICS = (Topic.MODEL, Topic.SPECULATION, Topic.LORA, Topic.UPDATES, Topic.PARALLELISM)
_PER_MODEL = {name for name, setting in SETTINGS.items() if setting.topic in _PER_MODEL_TOPICS}
"""These describe one model. Given to a whole server, they would make all of its models the same one."""
_GENERATION_MEMORY_WEIGHT = 8
"""Relative to a pooling model. An encoder has no KV cache, and a decoder that pools holds blocks only for a prefill."""


def resolve_each(
    own_sources: Mapping[str, Sequence[SettingSource]], server_sources: Sequence[SettingSource], has_gateway: bool
) -> dict[str, ResolvedSettings]:
    """Resolves the settings of each model by name. The server's sources override a model's own.

    With several models, a setting of `_PER_MODEL` in the server's sources applies only to the unnamed one.
    """
    resolved = {}
    for name, sources in own_sources.items():
        if not name or len(own_sources) == 1:
            resolved[name] = resolve_settings(*sources, *server_sources, has_gateway=has_gateway)
            continue
        server = resolve_settings(*server_sources, has_gateway=has_gateway)
        if "" not in own_sources and (misplaced := sorted(_PER_MODEL & server.values.keys())):
            raise SetupError(
                f"{misplaced[0]} ({server.origins[misplaced[0]][-1]}) would apply to all of {', '.join(own_sources)};"
                " give it to one of them, with `steadylm init` or --named-config."
            )
        resolved[name] = _overlay(resolve_settings(*sources), server)
    return resolved


def resolve_groups(
    repository: Path, groups: Sequence[ModelGroup], server_sources: Sequence[SettingSource], has_gateway: bool
) -> dict[ModelGroup, ResolvedSettings]:
    sources = {group.name: [read_repository_settings(repository, group)] for group in groups}
    resolved = resolve_each(sources, server_sources, has_gateway)
    return {group: resolved[group.name] for group in groups}


def for_group(settings: Settings, group: ModelGroup) -> Settings:
    """A named model is served under its name. Only a pooling model's own Triton model can pool."""
    return replace(
        settings,
        served_model_name=settings.served_model_name or group.name or None,
        task="generate" if settings.task == "auto" and not group.is_pooling else settings.task,
    )


def divide_machine(models: Mapping[ModelGroup, Settings]) -> dict[ModelGroup, Settings]:
    """Fills in `threads` and `memory_share`, from what the models that state them leave over."""
    if len(models) == 1:
        return dict(models)
    threads, shares = _divide_cores(models), _divide_memory(models)
    return {group: replace(each, threads=threads[group], memory_share=shares[group]) for group, each in models.items()}


def _overlay(own: ResolvedSettings, server: ResolvedSettings) -> ResolvedSettings:
    values = {name: value for name, value in server.values.items() if name not in _PER_MODEL}
    origins = {name: [*own.origins.get(name, []), *places] for name, places in server.origins.items()}
    origins = {name: places for name, places in origins.items() if name not in _PER_MODEL}
    notices = [*own.notices, *server.notices]
    return ResolvedSettings({**own.values, **values}, {**own.origins, **origins}, notices, server.gateway)


def _divide_cores(models: Mapping[ModelGroup, Settings]) -> dict[ModelGroup, int]:
    """Each rank has at least one thread. Cores that are left after an even split go to models that generate text."""
    threads = {group: settings.threads for group, settings in models.items() if settings.threads}
    others = sorted((group for group in models if group not in threads), key=lambda group: group.is_pooling)
    free_cores = max(allowed_cores() - sum(count * models[group].dp_size for group, count in threads.items()), 0)
    for index, group in enumerate(others):
        cores = free_cores // len(others) + (index < free_cores % len(others))
        threads[group] = max(cores // models[group].dp_size, models[group].tp_size)
    return threads


def _divide_memory(models: Mapping[ModelGroup, Settings]) -> dict[ModelGroup, float]:
    shares = {group: settings.memory_share for group, settings in models.items() if settings.memory_share}
    weights = {group: 1 if group.is_pooling else _GENERATION_MEMORY_WEIGHT for group in models if group not in shares}
    left = round(1 - sum(shares.values()), 9)
    if left < 0 or (weights and not left):
        rest = f", which leaves nothing for {next(iter(weights)).host}" if weights else ", and the limit is 1"
        raise SetupError(f"The models' memory_share settings add up to {1 - left:g}{rest}.")
    return shares | {group: left * weight / sum(weights.values()) for group, weight in weights.items()}
