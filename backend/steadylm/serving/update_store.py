"""Keeps a model's updates for as long as the server runs, so that `llm` serves them again after a restart or a reload.

Each model has a folder within the server's temporary folder. It holds the copies of the current weights and adapters,
and `state.json`, which names them.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from steadylm.checkpoint.pins import Pins
from steadylm.config.settings import Settings
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.system.temporary_folder import is_running

_STATE_FILE = "state.json"
_OWNER_FILE = "owner"
"""Has the pid of the model's newest process. While Triton reloads a model, only that one may make updates."""


class UpdateState(msgspec.Struct, frozen=True):
    """How a model differs from its settings."""

    settings: list[str]
    """The settings that the updates were checked against. They do not apply under others."""
    adapters: dict[str, str | None] = {}
    """The snapshot of each adapter that has been loaded. None for one of the `lora` setting that has been unloaded."""
    weights_folder: str | None = None
    checkpoint_parts: dict[str, str] = {}
    """The fingerprint's parts for `weights_folder`, so that a restart need not hash it again."""
    weights_version: str = "0"
    num_weights_updates: int = 0


class UpdateStore:
    def __init__(self, model_folder: Path, settings: Settings) -> None:
        """`model_folder` is that of the Triton model. `settings` must come from `Pins.pin`."""
        name = hashlib.sha256(bytes(model_folder)).hexdigest()[:16]
        self._folder = Pins.of_server().temporary_folder() / f"updates-{name}"
        self._folder.mkdir(exist_ok=True)
        relevant = settings.model, settings.lora_update_dir, settings.weights_update_dir, settings.max_lora_rank
        self.state = UpdateState(settings=list(map(str, relevant)))
        self.has_dropped_updates = False
        """Whether there were updates, which were made under other settings."""
        with self._lock():
            (self._folder / _OWNER_FILE).write_text(str(os.getpid()))
            with contextlib.suppress(FileNotFoundError):
                stored = msgspec.json.decode((self._folder / _STATE_FILE).read_bytes(), type=UpdateState)
                self.has_dropped_updates = stored.settings != self.state.settings
                if not self.has_dropped_updates:
                    self.state = stored

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Make each update within this block. At its end, any copy that the state does not name is removed."""
        with self._lock():
            owner_pid = int((self._folder / _OWNER_FILE).read_text())
            if owner_pid != os.getpid() and is_running(owner_pid):  # it has read the state, and would miss this update
                raise RequestError("Triton is reloading the model; try again once it has", ErrorCode.UNAVAILABLE)
            if self.has_dropped_updates:  # the stored state must not name the copies that are removed next
                self.save(self.state)
            self._remove_unused()  # a process that was killed during an update has left its copy
            try:
                yield
            finally:
                self._remove_unused()

    def new_path(self) -> Path:
        return self._folder / uuid.uuid4().hex

    def save(self, state: UpdateState) -> None:
        """Raises OSError."""
        path = self.new_path()
        path.write_bytes(msgspec.json.encode(state))
        path.replace(self._folder / _STATE_FILE)
        self.state = state

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """While Triton reloads a model, the old process and the new one both run."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _remove_unused(self) -> None:
        used = {self.state.weights_folder, *self.state.adapters.values()}
        for path in self._folder.iterdir():
            if str(path) in used or path.name in (_STATE_FILE, _OWNER_FILE):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
