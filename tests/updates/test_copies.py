"""The copies in TMPDIR, as a model sees them that is reloaded or is added later. No server runs here."""

import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from steadylm.checkpoint.pins import PINS_VARIABLE, Pins, Reader
from steadylm.checkpoint.pooling import read_pooling_config
from steadylm.config.settings import Settings
from steadylm.serving.update_store import UpdateStore
from steadylm.system.errors import SetupError


@pytest.fixture
def pins(monkeypatch, tmp_path):
    """It has a temporary folder without a janitor."""
    monkeypatch.delenv(PINS_VARIABLE, raising=False)
    pins, folder = Pins.of_server(), tmp_path / "copies"
    folder.mkdir()
    monkeypatch.setattr("steadylm.checkpoint.pins.create_temporary_folder", lambda server_pid: folder)
    return pins


@pytest.fixture
def settings(files, tmp_path):
    folder = shutil.copytree(files.weights[0], tmp_path / "runs/latest")
    return Settings(model=str(folder), weights_update_dir=str(folder.parent))


def test_a_model_whose_folder_is_deleted_keeps_its_copy_and_its_name(pins, settings):
    first = pins.pin(settings, Reader.ENGINE)
    shutil.rmtree(settings.model)
    assert [pins.pin(settings, reader) for reader in Reader] == [first, first]
    assert first.served_model_name == "latest"


def test_a_model_that_is_added_later_gets_the_folder_as_it_is_then(pins, settings, files):
    def weights_of(name):
        pinned = pins.pin(replace(settings, served_model_name=name), Reader.ENGINE)
        return Path(pinned.model, "model.safetensors").read_bytes()

    old, new = ((folder / "model.safetensors").read_bytes() for folder in files.weights[:2])
    assert weights_of("first") == old
    shutil.copytree(files.weights[1], settings.model, dirs_exist_ok=True)
    assert (weights_of("first"), weights_of("later")) == (old, new)


@pytest.mark.usefixtures("pins")
def test_dropped_updates_whose_copies_are_gone_do_not_return_with_the_old_settings(settings, tmp_path):
    store = UpdateStore(tmp_path, settings)
    with store.updating():
        (copy := store.new_path()).mkdir()
        store.save(msgspec.structs.replace(store.state, weights_folder=str(copy)))
    assert UpdateStore(tmp_path, settings).state.weights_folder == str(copy)
    with UpdateStore(tmp_path, replace(settings, max_lora_rank=4)).updating():  # as when an update is refused
        assert not copy.exists()
    assert UpdateStore(tmp_path, settings).state.weights_folder is None


@pytest.mark.parametrize("name", ["lora_update_dir", "weights_update_dir"])
def test_a_pooling_model_refuses_updates(tiny_model, name):
    with pytest.raises(SetupError, match=f"{name} is not for an embedding model"):
        read_pooling_config(tiny_model, Settings(task="embed", **{name: "."}))
