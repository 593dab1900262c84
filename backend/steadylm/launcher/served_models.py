"""The models that one launcher serves: their repository, and the settings that each Triton model gets when it loads."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import click

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import SETTINGS, Settings, Topic
from steadylm.launcher.model_files import prepare_model_files, task_of
from steadylm.launcher.tritonserver import stage_repository, temporary_repository
from steadylm.serving.launcher_link import Configure
from steadylm.serving.model_group import ModelGroup, find_groups, group_of
from steadylm.serving.model_settings import divide_machine, for_group
from steadylm.system.errors import SetupError

SettingsReader = Callable[[], Mapping[ModelGroup, Settings]]
"""Reads each model's settings as the operator has written them."""


class ServedModels:
    """A model keeps the settings and files that it started with, through any restart. Any thread may use this."""

    def __init__(self, repository: Path, read_settings: SettingsReader) -> None:
        self.repository, self._read_settings = repository, read_settings
        self._given = self._read()
        self._prepared: dict[str, Settings] = {}  # by host
        self._weight_bytes: dict[str, int] = {}
        self._bytes_yet_to_load: dict[str, int] = {}  # `_weight_bytes` of the hosts that this Triton has not loaded
        self._lock = threading.Lock()

    @classmethod
    @contextlib.contextmanager
    def of_repository(
        cls, repository: Path, read_settings: SettingsReader, may_change: bool
    ) -> Iterator["ServedModels"]:
        """A repository `may_change` under explicit model control. Then Triton must read it, and not a copy."""
        with stage_repository(repository) as folder:
            if may_change and folder != repository:
                raise SetupError(
                    f"Explicit model control needs a repository that Triton can load as it is. Run `steadylm upgrade`"
                    f" on {repository}, and give a path to it without spaces or quotes."
                )
            yield cls(folder, read_settings)

    @classmethod
    @contextlib.contextmanager
    def without_repository(cls, by_name: Mapping[str, Settings]) -> Iterator["ServedModels"]:
        with temporary_repository({name: task_of(settings) for name, settings in by_name.items()}) as folder:
            yield cls(folder, lambda: {group: by_name[group.name] for group in find_groups(folder)})

    @property
    def groups(self) -> list[ModelGroup]:
        return list(self._given)

    @property
    def settings(self) -> list[Settings]:
        return list(self._given.values())

    def group_of(self, model: str) -> ModelGroup:
        return group_of(self.repository, model, self.groups)

    def prepare_all(self) -> None:
        """Finds most faults in the models' files before Triton starts."""
        names = [self._prepare(group).served_model_name for group in self.groups]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise SetupError(f"Two models are served as {repeated}; give one another served_model_name.")

    def configure(self, model: str) -> Configure:
        """The answer to a Triton model that is loading: its group, and that group's settings."""
        with self._lock:
            if not any(model in group.members.values() for group in self._given):
                self._add_new_groups()
            group = self.group_of(model)
            settings, share = self._prepare(group), divide_machine(self._given)[group]
            if model == group.host:
                self._bytes_yet_to_load.pop(model, None)
            reserved_bytes = settings.reserved_memory_bytes + sum(self._bytes_yet_to_load.values())
        return Configure(
            group,
            replace(
                settings, threads=share.threads, memory_share=share.memory_share, reserved_memory_bytes=reserved_bytes
            ),
        )

    def on_triton_start(self) -> None:
        """The models load in turn. Each must leave room for the weights of those that follow."""
        self._bytes_yet_to_load = dict(self._weight_bytes)

    def read_again(self, model: str, is_loaded: Callable[[str], bool]) -> None:
        """An operator is loading `model`, which may be new or have new settings. The other groups stay as they are."""
        with self._lock:
            current = self._read()
            group = group_of(self.repository, model, list(current))
            before = {each.host: settings for each, settings in self._given.items()}
            if group.host in before and before[group.host] != current[group]:
                _refuse_stale_members(group, model, before[group.host], current[group], is_loaded)
                self._prepared.pop(group.host, None)
            self._given = {each: before.get(each.host, now) for each, now in current.items()} | {group: current[group]}

    def _add_new_groups(self) -> None:
        """A Triton that is started again also loads the models that have been added to its repository since."""
        known_hosts = {group.host for group in self._given}
        if any(group.host not in known_hosts for group in find_groups(self.repository)):
            added = {group: settings for group, settings in self._read().items() if group.host not in known_hosts}
            self._given = self._given | added

    def _read(self) -> dict[ModelGroup, Settings]:
        given = {group: for_group(settings, group) for group, settings in self._read_settings().items()}
        divide_machine(given)  # for its errors
        return given

    def _prepare(self, group: ModelGroup) -> Settings:
        if group.host not in self._prepared:
            try:
                self._prepared[group.host] = prepare_model_files(self._given[group])
            except click.exceptions.Exit:
                raise SetupError(f"{self._given[group].model} cannot be served, for the reason above.") from None
            files = Checkpoint.open(Path(self._prepared[group.host].model)).weight_files()
            self._weight_bytes[group.host] = sum(file.stat().st_size for file in files)
        return self._prepared[group.host]


def _refuse_stale_members(
    group: ModelGroup, model: str, before: Settings, now: Settings, is_loaded: Callable[[str], bool]
) -> None:
    """Triton reloads only the models whose own files have changed. A `tokenizer` would keep the old vocabulary."""
    shared = (name for name, setting in SETTINGS.items() if setting.topic is Topic.MODEL)
    changed = next((name for name in shared if getattr(before, name) != getattr(now, name)), None)
    if changed and (loaded := [name for name in group.members.values() if name != model and is_loaded(name)]):
        raise SetupError(f"{changed} has changed in {group.host}/config.pbtxt; first unload {', '.join(loaded)}.")
