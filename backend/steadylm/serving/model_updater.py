"""Carries out the commands of the `update` input: it checks them, copies their files, and records their results."""

import json
import re
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from steadylm.checkpoint.allowed_folders import AllowedFolders
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.lora import CONFIG_FILE, WEIGHTS_FILE, LoRAAdapter, naming_adapter, write_snapshot
from steadylm.checkpoint.snapshot import check_finite, copy_checkpoint, copy_error
from steadylm.config.settings import (
    MAX_LORA_ADAPTERS,
    MAX_LORA_NAME_LENGTH,
    Settings,
    format_lora_setting,
    parse_lora_setting,
)
from steadylm.engine.messages import CheckUpdate
from steadylm.frontend.fingerprint_parts import Parts, adapter_digest, checkpoint_parts, image_parts
from steadylm.frontend.sampling_defaults import SamplingDefaults
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.updates import LoadAdapter, UnloadAdapter, Update, UpdateWeights
from steadylm.serving.engine_host import EngineHost, served_name
from steadylm.serving.update_store import UpdateStore
from steadylm.system.errors import SetupError, short_repr
from steadylm.system.worker import run_in_thread
from steadylm.text.tokenizer import ModelTokenizer
from steadylm.text.tokenizer_check import TokenizerCheck

_MAX_RETIRED_ADAPTERS = 256
_MAX_VERSION_LENGTH = 64
_VERSION = re.compile(rf"[\w.:@/+-]{{1,{_MAX_VERSION_LENGTH}}}", re.ASCII)  # safe in logs and metric labels


def check_allowed(update: Update, settings: Settings) -> None:
    if isinstance(update, UpdateWeights):
        if not settings.weights_update_dir:
            raise RequestError("this server's weights cannot be replaced; start it with --weights-update-dir")
    elif not settings.lora_update_dir:
        raise RequestError("this server's adapters cannot be changed; start it with --lora-update-dir")


class ModelUpdater:
    """One thread at a time may call `apply`."""

    def __init__(
        self,
        host: EngineHost,
        settings: Settings,
        store: UpdateStore,
        tokenizer: ModelTokenizer,
        sampling_defaults: Mapping[str, float],
    ) -> None:
        """Restores the store's adapters. The host's engines must have loaded the store's weights already."""
        self._host, self._settings, self._store, self._adapters = host, settings, store, host.adapters
        self._engines, self._sampling_defaults = host.dispatcher.updater, sampling_defaults
        self._adapter_folders = AllowedFolders("lora_update_dir", settings.lora_update_dir)
        self._weights_folders = AllowedFolders("weights_update_dir", settings.weights_update_dir)
        self._tokenizer_check = TokenizerCheck(tokenizer)
        for name, snapshot in store.state.adapters.items():
            if snapshot:
                self._serve_adapter(host.adapters.open(name, snapshot))
                host.announce(f"Adapter {name} is served as it was last loaded")
            elif name in host.adapters.keys:
                host.adapters.retire(name)
                host.announce(f"Adapter {name} is not served, as it has been unloaded")
        if store.state.weights_folder:
            host.announce(f"The weights are those of the last update, version {store.state.weights_version}")
        if settings.weights_update_dir:
            host.collector.weights_version = store.state.weights_version
            host.metrics.set_weights_version(store.state.num_weights_updates)

    def apply(self, update: Update) -> str:
        """Returns the result as JSON, once new requests get the change. Raises RequestError if nothing has changed."""
        try:
            with self._store.updating():
                match update:
                    case LoadAdapter():
                        result = self._load_adapter(update)
                    case UnloadAdapter():
                        result = self._unload_adapter(update.lora_name)
                    case UpdateWeights():
                        result = self._update_weights(update)
        except SetupError as error:
            raise RequestError(str(error)) from None
        except OSError as error:
            raise RequestError(f"the update cannot be kept in TMPDIR: {error}", ErrorCode.UNAVAILABLE) from None
        finally:
            self._close_unused_adapters()
        return json.dumps(result)

    def _load_adapter(self, update: LoadAdapter) -> dict[str, object]:
        name, state = update.lora_name, self._store.state
        self._check_room_for(name, update.load_inplace)
        snapshot = self._copy_adapter(name, update.lora_path)
        key = self._adapters.open(name, snapshot)
        self._engines.check(CheckUpdate(lora_key=key))
        self._store.save(replace(state, adapters=state.adapters | {name: snapshot}))
        self._host.metrics.add_adapter(name)
        self._serve_adapter(key)
        self._report("load_lora_adapter", LoRAAdapter.from_engine_key(key).summary())
        return {"loaded": True}

    def _serve_adapter(self, key: str) -> None:
        self._host.fingerprints.add_adapter(key, adapter_digest(LoRAAdapter.from_engine_key(key)))
        self._adapters.serve(key)

    def _check_room_for(self, name: str, may_replace: bool) -> None:
        try:
            is_valid = list(parse_lora_setting(format_lora_setting({name: "path"}))) == [name]
        except ValueError:
            is_valid = False
        if not is_valid:
            problem = f"must have 1 to {MAX_LORA_NAME_LENGTH} ASCII letters, digits and marks of `._-:@/`"
            raise RequestError.invalid("lora_name", f"{problem}, unlike {short_repr(name)}")
        if name in (served_name(self._settings), self._host.group.name):
            raise RequestError.invalid("lora_name", f"{name} is the model's own name; choose another")
        if name in self._adapters.keys:
            if not may_replace:
                raise RequestError.invalid("lora_name", f"{name} is loaded already; set load_inplace to replace it")
        elif len(self._adapters.keys) >= MAX_LORA_ADAPTERS:
            raise RequestError(f"{MAX_LORA_ADAPTERS} adapters are loaded, which is the limit; unload one first")
        if self._adapters.num_retired >= _MAX_RETIRED_ADAPTERS:
            raise RequestError.overloaded(f"requests still run on {_MAX_RETIRED_ADAPTERS} adapters that were replaced")

    def _copy_adapter(self, name: str, path: str) -> str:
        snapshot, folders = self._store.new_path(), self._adapter_folders
        with naming_adapter(name):
            folder = folders.find_folder(path)
        try:
            with naming_adapter(name):
                for file in filter(Path.exists, (folder / CONFIG_FILE, folder / WEIGHTS_FILE)):
                    folders.open(file).close()  # before anything reads it
            adapter = LoRAAdapter.open(name, str(folder))
            with folders.open(adapter.file) as original, snapshot.open("wb") as copy:
                write_snapshot(adapter, original, copy)
        except OSError as error:
            raise copy_error(folder, error) from None
        except ValueError:
            raise SetupError(f"{folder / WEIGHTS_FILE} was written to while it was being copied.") from None
        return str(snapshot)

    def _unload_adapter(self, name: str) -> dict[str, object]:
        if name not in self._adapters.keys:
            return {"unloaded": False}
        adapters = self._store.state.adapters | {name: None}
        if name not in parse_lora_setting(self._settings.lora):
            del adapters[name]
        self._store.save(replace(self._store.state, adapters=adapters))
        self._adapters.retire(name)
        self._report("unload_lora_adapter", f"Adapter {name} is unloaded")
        return {"unloaded": True}

    def _close_unused_adapters(self) -> None:
        """An engine may yet start a sequence that has been cancelled here, so the engines are waited for first."""
        if unused := self._adapters.unused_keys(self._host.dispatcher.live):
            try:
                self._engines.check(CheckUpdate())
            except RequestError:  # the next update closes them
                return
            self._host.fingerprints.remove_adapters(unused)
            self._adapters.close(unused)

    def _update_weights(self, update: UpdateWeights) -> dict[str, object]:
        began_at_s, count = time.monotonic(), self._store.state.num_weights_updates + 1
        version = str(count) if update.weights_version is None else update.weights_version
        if not _VERSION.fullmatch(version):
            problem = f"must have 1 to {_MAX_VERSION_LENGTH} ASCII letters, digits and marks of `._-+:@/`"
            raise RequestError.invalid("weights_version", f"{problem}, unlike {short_repr(version)}")
        source, copy = self._weights_folders.find_folder(update.model_path), self._store.new_path()
        state = replace(self._store.state, weights_folder=str(copy), weights_version=version, num_weights_updates=count)

        def commit(parts: Parts) -> None:
            self._store.save(replace(state, checkpoint_parts=parts))
            self._host.fingerprints.replace_parts(parts)
            self._host.collector.weights_version = version

        copy.mkdir()
        try:
            copy_checkpoint(source, copy, self._weights_folders.open)
            checkpoint = Checkpoint.open(copy)
            hashing = run_in_thread(lambda: checkpoint_parts(checkpoint) | image_parts(checkpoint, self._settings))
            self._check_weights(checkpoint)
            self._engines.replace_weights(str(copy), update.timeout_s, partial(commit, hashing.result()))
        except SetupError as error:
            cause = str(error).replace(str(copy), str(source))
            raise SetupError(f"The weights in {source} are refused, and the old ones go on serving. {cause}") from None
        self._host.metrics.set_weights_version(count)
        elapsed_s = time.monotonic() - began_at_s
        self._report("update_weights", f"The weights are now version {version}, from {source}, after {elapsed_s:.1f} s")
        self._host.announce(f"The system_fingerprint is now {self._host.fingerprints.base.digest}")
        return {"weights_version": version}

    def _check_weights(self, checkpoint: Checkpoint) -> None:
        """Whatever the frontend has read from the first checkpoint stays, so the new one must not contradict it."""
        self._engines.check(CheckUpdate(folder=str(checkpoint.folder)))
        self._tokenizer_check.check(checkpoint)
        if self._settings.generation_config == "auto" and (checkpoint.folder / "generation_config.json").exists():
            defaults = SamplingDefaults.read(checkpoint.folder).values
            if defaults != self._sampling_defaults:
                raise SetupError(
                    f"Its generation_config.json gives the sampling defaults {defaults}, and the server has"
                    f" {self._sampling_defaults}, which cannot change; use the served model's file, or none."
                )
        check_finite(checkpoint)

    def _report(self, action: str, text: str) -> None:
        self._host.announce(text)
        self._host.collector.on_update(time.monotonic(), action, text)
