import dataclasses

import pytest

from steadylm.cli.options import given_settings
from steadylm.core.errors import SetupError
from steadylm.core.settings import Settings
from steadylm.serving.parameters import read_parameters
from steadylm.serving.repository import write_repository

YAML = "max_batch_size: 4\nkv_cache_config:\n  max_tokens: 60000\n  enable_block_reuse: false\n"
VALUES = {"max_batch_size": 4, "kv_cache_max_tokens": 60000, "kv_cache_enable_block_reuse": False}


def from_file(folder, content, **flags):
    path = folder / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return given_settings({"yaml_file": path} | flags)


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        "  " + YAML.replace("\n", "\n  "),
        YAML.replace("60000", "6e4").replace("false", "False").replace(" 4", ' "4"'),
        YAML + "max_seq_len: null\nthreads:\n",
    ],
)
def test_yaml_as_people_save_it_reads_like_the_clean_file(tmp_path, content):
    assert from_file(tmp_path, content) == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_batch_sise: 4", r"'max_batch_sise' in .* is not a setting \(did you mean max_batch_size\?\)"),
        ("max_batch_size: 0", "max_batch_size in .* must be a whole number from 1 to 65,536, not '0'"),
        ("kv_cache_config:\n  free_gpu_memory_fraction: nan", "must be a number above 0 and at most 1"),
        (YAML + "max_batch_size: 5", "max_batch_size is set twice in .* on line 5"),
        ("kv_cache_config:\n\tmax_tokens: 5", "is not valid YAML: .* line 2"),
        ("- 1", "Line 1 of .* must be of the form"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        from_file(tmp_path, content)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYLM_MAX_BATCH_SIZE", "5")
    monkeypatch.setenv("STEADYLM_KV_CACHE_MAX_TOKENS", "70")
    monkeypatch.setenv("STEADYLM_PORT", "tcp://set-by-kubernetes")
    assert from_file(tmp_path, YAML, max_batch_size="6") == VALUES | {"max_batch_size": 6, "kv_cache_max_tokens": 70}


def test_every_setting_survives_config_pbtxt(tmp_path):
    settings = Settings(model='/mödels/a "b"\\c', kv_cache_free_gpu_memory_fraction=0.3, stream_interval=8, **VALUES)
    write_repository(tmp_path, {k: str(v) for k, v in dataclasses.asdict(settings).items() if v is not None})
    assert Settings(**read_parameters(tmp_path)) == settings
