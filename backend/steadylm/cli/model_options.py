"""The flags that choose a server's models: a repository, or `--named-model`, and Triton's model control."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from steadylm.cli.options import option, option_group, server_sources
from steadylm.config.sources import RawSetting, ResolvedSettings, SettingSource, resolve_settings
from steadylm.config.yaml_file import yaml_source
from steadylm.launcher.served_models import ServedModels
from steadylm.serving.model_group import UNNAMED, ModelGroup, check_model_name, find_groups
from steadylm.serving.model_settings import resolve_each, resolve_groups
from steadylm.system.errors import SetupError, short_repr

model_options = option_group(
    option(
        "--named-model",
        "named_models",
        multiple=True,
        metavar="NAME=MODEL",
        help="Serve MODEL under NAME, beside any others. Repeat the flag for each model.",
    ),
    option(
        "--named-config",
        "named_configs",
        multiple=True,
        metavar="NAME=FILE",
        help="A YAML file of settings for the --named-model NAME.",
    ),
    option(
        "--model-control-mode",
        type=click.Choice(["none", "explicit"], case_sensitive=False),
        default="none",
        help="`explicit` lets Triton's clients load and unload the models of --model-repository.",
    ),
    option(
        "--load-model",
        "load_models",
        multiple=True,
        metavar="NAME",
        help="With explicit model control, a Triton model to load at the start.  [default: all]",
    ),
)


def resolve_models(options: Mapping[str, Any]) -> dict[str, ResolvedSettings]:
    """The settings of each model that the command's flags ask for, by name. An unnamed model has the name ""."""
    models = _parse_pairs("--named-model", "MODEL", options["named_models"])
    configs = _parse_pairs("--named-config", "FILE", options["named_configs"])
    if unknown := configs.keys() - models.keys():
        raise SetupError(f"--named-config {min(unknown)} has no --named-model of that name.")
    if repository := options["model_repository"]:
        if models:
            raise SetupError("--named-model cannot go with a repository; add the model with `steadylm init --name`.")
        return {group.name: resolved for group, resolved in _resolve_repository(repository, options).items()}

    shared = server_sources(options)
    has_unnamed = not models or "model" in resolve_settings(*shared, has_gateway=True).values
    own: dict[str, list[SettingSource]] = {"": []} if has_unnamed else {}
    for name, model in models.items():
        own[name] = [yaml_source(Path(configs[name]).expanduser())] if name in configs else []
        own[name].append(SettingSource("flag", [RawSetting("model", model, f"--named-model {name}")]))
    return resolve_each(own, shared, has_gateway=True)


def explicit_models(options: Mapping[str, Any]) -> Sequence[str] | None:
    """The Triton models to load at the start, or None without explicit model control."""
    if options["model_control_mode"] == "none":
        if options["load_models"]:
            raise SetupError("--load-model needs --model-control-mode explicit.")
        return None
    if not options["model_repository"]:
        raise SetupError("--model-control-mode explicit needs --model-repository; `steadylm init` writes one.")
    return list(options["load_models"]) or ["*"]


def open_models(
    options: Mapping[str, Any], resolved: Mapping[str, ResolvedSettings]
) -> contextlib.AbstractContextManager[ServedModels]:
    """`resolved` comes from `resolve_models`."""
    if not (repository := options["model_repository"]):
        return ServedModels.without_repository({name: each.settings for name, each in resolved.items()})
    return ServedModels.of_repository(
        repository,
        lambda: {group: each.settings for group, each in _resolve_repository(repository, options).items()},
        may_change=explicit_models(options) is not None,
    )


def _resolve_repository(repository: Path, options: Mapping[str, Any]) -> dict[ModelGroup, ResolvedSettings]:
    return resolve_groups(repository, find_groups(repository) or [UNNAMED], server_sources(options), has_gateway=True)


def _parse_pairs(flag: str, value_name: str, words: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, _, value = word.partition("=")
        if not value:
            raise SetupError(f"{flag} takes NAME={value_name}, not {short_repr(word)}.")
        check_model_name(name)
        if name in pairs:
            raise SetupError(f"{flag} has the name {name} twice.")
        pairs[name] = value
    return pairs
