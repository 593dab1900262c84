"""Finds which Triton models of a repository work together to serve one model.

A model that generates text is five Triton models. An embedding or reranking model is one. An operator may rename them,
so each is recognized by the module that it runs, and they are tied together by the ensemble that has them as steps.
"""

import contextlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from steadylm.serving.pbtxt import load_config, read_verbatim
from steadylm.system.errors import SetupError, short_repr

MAX_NAME_LENGTH = 64
_NAME = re.compile(rf"[A-Za-z0-9][\w.-]{{0,{MAX_NAME_LENGTH - 1}}}", re.ASCII)  # safe as a folder, a label and in a URL
_OUR_MODULE = re.compile(r"steadylm\.serving\.(llm|pooling|tokenizer|detokenizer|unary)\b")


@dataclass(frozen=True)
class ModelGroup:
    """The names of one served model's Triton models. A name is empty if the group has no such model."""

    name: str
    """What `steadylm init --name` was given. It is empty for an unnamed model."""
    host: str
    """The model that runs the engine, and whose config.pbtxt has the settings: `llm` or `pooling`, unless renamed."""
    tokenizer: str = ""
    detokenizer: str = ""
    ensemble: str = ""
    unary: str = ""
    is_pooling: bool = False
    has_siblings: bool = False
    """Whether the server has other groups, or can be given some while it runs."""

    @classmethod
    def for_generation(cls, name: str = "") -> "ModelGroup":
        prefix = f"{name}_" if name else ""
        return cls(
            name,
            host=f"{prefix}llm",
            tokenizer=f"{prefix}tokenizer",
            detokenizer=f"{prefix}detokenizer",
            ensemble=name or "ensemble",
            unary=f"{prefix}unary",
        )

    @classmethod
    def for_pooling(cls, name: str = "") -> "ModelGroup":
        return cls(name, host=name or "pooling", is_pooling=True)

    @property
    def members(self) -> dict[str, str]:
        """Maps each model's name in an unnamed repository to its name here. The ensemble follows its steps."""
        if self.is_pooling:
            return {"pooling": self.host}
        names = {
            "tokenizer": self.tokenizer,
            "llm": self.host,
            "detokenizer": self.detokenizer,
            "ensemble": self.ensemble,
            "unary": self.unary,
        }
        return {role: name for role, name in names.items() if name}


UNNAMED = ModelGroup.for_generation()


def check_model_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{short_repr(name)} cannot name a model; use up to {MAX_NAME_LENGTH} ASCII letters, digits and marks of"
            " `._-`, and begin with a letter or a digit."
        )
    if name in (*UNNAMED.members, "pooling", "stats"):  # /v2/models/stats is a route of Triton's
        raise SetupError(f"The name {name} is reserved; choose another.")


def find_groups(repository: Path) -> list[ModelGroup]:
    """The groups in a repository, with any unnamed one first."""
    roles, ensembles = _scan(repository)
    groups = [
        ModelGroup.for_pooling("" if host == "pooling" else host) for host, role in roles.items() if role == "pooling"
    ]
    groups += [_generation_group(host, roles, ensembles) for host, role in roles.items() if role == "llm"]
    groups.sort(key=lambda group: (bool(group.name), group.is_pooling, group.name))
    _refuse_conflicts(groups)
    return [replace(group, has_siblings=len(groups) > 1) for group in _with_leftover_unary(groups, roles)]


def group_of(repository: Path, model: str, groups: list[ModelGroup]) -> ModelGroup:
    """The group that one of steadylm's Python models belongs to.

    A model that no group names, such as an operator's spare `tokenizer`, goes with the only group that generates text.
    If there are several, this raises SetupError.
    """
    if found := next((group for group in groups if model in group.members.values()), None):
        return found
    generators = [group for group in groups if not group.is_pooling]
    if len(generators) == 1:
        return generators[0]
    if not generators or model == "preprocessing":  # `llm` is the operator's own, or this has TensorRT-LLM's name
        return UNNAMED
    raise SetupError(
        f"{repository / model} belongs to none of {', '.join(group.host for group in generators)}."
        " Make it a step of that model's ensemble, or add each model with `steadylm init --name`."
    )


def _scan(repository: Path) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Returns the role of each of steadylm's Python models, and the steps of every ensemble."""
    roles, ensembles = {}, {}
    for config in sorted(repository.glob("*/config.pbtxt")):
        with contextlib.suppress(SetupError):  # Triton reports a broken model itself
            sources = "".join(map(read_verbatim, config.parent.glob("*/model.py")))
            if module := _OUR_MODULE.search(sources):
                roles[config.parent.name] = module[1]
            elif not sources:
                ensembles[config.parent.name] = [
                    step.model_name for step in load_config(config).ensemble_scheduling.step
                ]
    return roles, ensembles


def _generation_group(host: str, roles: dict[str, str], ensembles: dict[str, list[str]]) -> ModelGroup:
    stock = ModelGroup.for_generation("" if host == "llm" else host.removesuffix("_llm"))
    callers = [name for name, steps in ensembles.items() if host in steps]
    if host == "llm" or (stock.host == host and stock.ensemble in callers):
        return stock

    # An operator has chosen the names. Of the ensembles that call `host`, the plainest is the group's own.
    complete = [name for name in callers if {"tokenizer", "detokenizer"} <= set(map(roles.get, ensembles[name]))]
    ensemble = min(complete or callers, key=lambda name: len(ensembles[name]), default="")
    steps = {roles.get(step): step for step in ensembles.get(ensemble, ())}

    def named_like_host(role: str) -> str:
        name = role.join(host.rsplit("llm", 1))
        return name if roles.get(name) == role else ""

    return ModelGroup(
        stock.name,
        host,
        tokenizer=steps.get("tokenizer") or named_like_host("tokenizer"),
        detokenizer=steps.get("detokenizer") or named_like_host("detokenizer"),
        ensemble=ensemble,
        unary=named_like_host("unary"),
    )


def _with_leftover_unary(groups: list[ModelGroup], roles: dict[str, str]) -> list[ModelGroup]:
    """Finds the group of a `unary` model that an operator has renamed.

    It is not a step of any ensemble, so that cannot tell. If exactly one such model is left over, and exactly one group
    has none, the two belong together.
    """
    leftover = {name for name, role in roles.items() if role == "unary"} - {group.unary for group in groups}
    lacking = [group for group in groups if not group.is_pooling and not group.unary]
    if len(leftover) != 1 or len(lacking) != 1:
        return groups
    return [replace(group, unary=min(leftover)) if group in lacking else group for group in groups]


def _refuse_conflicts(groups: list[ModelGroup]) -> None:
    """A `tokenizer` loads one model's vocabulary, and a `detokenizer` relays cancels to one `llm`."""
    hosts: dict[str, str] = {}
    owners: dict[str, str] = {}
    for group in groups:
        if (other := hosts.setdefault(group.name, group.host)) != group.host:
            raise SetupError(f"{other} and {group.host} are both {group.name or 'unnamed'}; rename one of them.")
        for model in (group.tokenizer, group.detokenizer):
            if model and (owner := owners.setdefault(model, group.host)) != group.host:
                raise SetupError(f"{owner} and {group.host} both use {model}; give each a copy of its own.")
