"""What counts as a change to a pinned model. tests/failures/test_changed_weights.py has the running servers."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from steadylm.checkpoint import pins as pins_module
from steadylm.checkpoint.file_digests import tensor_digests
from steadylm.checkpoint.pins import ModelChangedError, Pins, Reader
from steadylm.config.settings import Settings
from steadylm.system.errors import SetupError
from tests.support.models import flip_last_bit, write_tiny_model

SHARD = "model/model-00002-of-*.safetensors"


@pytest.fixture(scope="module")
def sharded_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("sharded"), max_shard_size="100KB")


@pytest.fixture
def given(sharded_model, tiny_model, tmp_path):
    shutil.copytree(sharded_model, tmp_path / "model")
    shutil.copytree(tiny_model, tmp_path / "draft")
    shutil.copytree(tiny_model, tmp_path / "tokenizer")
    (tmp_path / "chat[1].jinja").write_text("{{ messages }}")
    (tmp_path / "current").symlink_to("model")
    return Settings(
        model=str(tmp_path / "current"),
        tokenizer=str(tmp_path / "tokenizer"),
        chat_template=str(tmp_path / "chat[1].jinja"),
        speculative_decoding_type="DraftTarget",
        speculative_model=str(tmp_path / "draft"),
    )


def pin_all(pins, settings):
    return pins.pin(pins.pin(settings, Reader.ENGINE), Reader.TOKENIZER)


@pytest.fixture
def pins(given):
    pins = Pins.of_server()
    settings = pin_all(pins, given)
    for reader in Reader:
        for path in pins.check(settings, reader):
            pins.digest(path)  # or the tests would race the hashing threads
    return pins


def flip_and_hide(path):
    status = path.stat()
    flip_last_bit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [flip_and_hide, Path.unlink, lambda path: os.truncate(path, 3)])
@pytest.mark.parametrize(
    "file",
    [
        SHARD,
        "model/model.safetensors.index.json",
        "model/config.json",
        "model/generation_config.json",
        "tokenizer/tokenizer.json",
        "tokenizer/tokenizer_config.json",
        "tokenizer/chat_template.jinja",
        "chat*.jinja",
        "draft/model.safetensors",
        "draft/config.json",
    ],
)
def test_a_change_to_any_file_is_named(pins, given, tmp_path, file, change):
    (path,) = tmp_path.glob(file)
    change(path)
    with pytest.raises(ModelChangedError) as error:
        pin_all(pins, given)
    assert str(error.value).startswith(f"{path} has ")


@pytest.mark.parametrize(
    "file", ["model/model.safetensors", "model/hf_quant_config.json", "tokenizer/added_tokens.json"]
)
def test_a_new_file_that_would_be_read_is_named(pins, given, tmp_path, file):
    (tmp_path / file).write_text("{}")
    with pytest.raises(ModelChangedError, match=f"^{tmp_path / file} has been added"):
        pin_all(pins, given)


def test_the_same_bytes_and_unread_files_change_nothing(pins, given, sharded_model, tmp_path):
    before = pin_all(pins, given)
    shutil.rmtree(tmp_path / "model")
    shutil.copytree(sharded_model, tmp_path / "model", copy_function=shutil.copyfile)
    (tmp_path / "draft/model.safetensors").touch()
    (tmp_path / "tokenizer/tokenizer.json").chmod(0o600)
    (tmp_path / "model/eval_results.json").write_text("{}")
    (tmp_path / "model/model-00009-of-00009.safetensors").write_text("not in the index")
    assert pin_all(pins, given) == before


def test_a_link_that_is_pointed_elsewhere_keeps_its_first_folder(pins, given, tmp_path):
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("draft")
    settings = pin_all(pins, given)
    assert (settings.model, settings.served_model_name) == (str(tmp_path / "model"), "current")


def test_an_engine_does_not_mind_the_tokenizer(pins, given, tmp_path):
    flip_last_bit(tmp_path / "tokenizer/tokenizer.json")
    pins.pin(given, Reader.ENGINE)


def test_a_file_that_is_changed_and_put_back_during_a_load_fails_that_load_only(pins, given, tmp_path):
    settings, (shard,) = pin_all(pins, given), tmp_path.glob(SHARD)
    with pytest.raises(SetupError, match=f"^{shard} was written to while"), pins.reading(settings, Reader.ENGINE):
        flip_last_bit(shard), flip_last_bit(shard)
    with pins.reading(settings, Reader.ENGINE):
        shard.chmod(0o600)


def test_the_start_waits_for_no_hash_and_a_file_that_changes_before_it_is_hashed_is_refused(
    given, tmp_path, monkeypatch
):
    may_hash, pins = threading.Event(), Pins.of_server()
    monkeypatch.setattr(pins_module, "file_digest", lambda path: may_hash.wait(60) and "equal")
    settings = pin_all(pins, given)
    pins.check(settings, Reader.ENGINE)
    (shard,) = tmp_path.glob(SHARD)
    flip_and_hide(shard)
    may_hash.set()
    with pytest.raises(ModelChangedError, match=f"^{shard} was modified before"):
        pins.check(settings, Reader.ENGINE)


def test_those_who_ask_for_a_hash_at_once_share_one_reading(tiny_model, tmp_path, monkeypatch):
    files = [Path(shutil.copy(tiny_model / "model.safetensors", tmp_path))]
    pins, readings, askers = Pins.of_server(), [], threading.Barrier(8)

    def read(paths):
        readings.append(paths)
        return tensor_digests(paths)

    def ask(_):
        askers.wait()
        return pins.tensor_digests(files)

    monkeypatch.setattr(pins_module, "tensor_digests", read)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [tensor_digests(files)] * 8
    assert readings.count(files) == 1
