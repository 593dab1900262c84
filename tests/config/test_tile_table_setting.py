"""The `tile_table` setting, from the command line to an engine's start-up."""

import json

import pytest
from click.testing import CliRunner

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.cli.repository import init
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.kernels.cuda.tile_table import TileKey, load_table, resolve_tile_table, write_tile_file
from steadylm.launcher.model_files import prepare_model_files
from steadylm.system.errors import SetupError
from tests.kernels.cuda.cases import kernels
from tests.kernels.cuda.test_tile_table import TEXT
from tests.support.models import SIZES


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tiles.json").write_text(TEXT)
    return tmp_path / "tiles.json"


def test_a_relative_path_is_made_absolute_and_a_keyword_is_not(path, tiny_model, monkeypatch):
    monkeypatch.chdir(path.parent)
    (path.parent / "none").touch()
    for given, passed_on in [("tiles.json", str(path)), ("none", "none")]:
        assert prepare_model_files(Settings(model=str(tiny_model), tile_table=given)).tile_table == passed_on
    assert CliRunner().invoke(init, ["repository", str(tiny_model), "--tile_table", "tiles.json"]).exit_code == 0
    assert f'"{path}"' in (path.parent / "repository/llm/config.pbtxt").read_text()
    with pytest.raises(SetupError, match=r"missing\.json cannot be read"):
        prepare_model_files(Settings(model=str(tiny_model), tile_table="missing.json"))


def test_a_fingerprint_has_the_entries_and_not_the_path(path):
    def made_of(file, text):
        file.write_text(text.replace('"rope"', '"add_norm"'))
        return load_table(str(file), "B").digest()

    reformatted = json.dumps(json.loads(TEXT), sort_keys=True).replace('"rows": 1, "warps": 8', '"warps": 8, "rows": 1')
    assert made_of(path, TEXT) == made_of(path.with_name("copy.json"), reformatted)
    assert made_of(path.with_name("other.json"), TEXT.replace('"warps": 8', '"warps": 2')) != made_of(path, TEXT)


def start(model, path, **settings):
    """Returns what the engine said."""
    lines, small = [], {"max_batch_size": 1, "max_num_tokens": 1, "max_seq_len": 4, "use_cuda_graph": False}
    chosen = Settings(model=str(model), tile_table=str(path), kv_cache_max_tokens=64, **small, **settings)
    load_engine(open_checkpoint(str(model), weights=True), chosen, lines.append)
    return lines


def test_an_empty_setting_is_refused_by_name():
    with pytest.raises(SetupError, match="tile_table is empty"):
        resolve_tile_table("")


def test_an_engine_without_the_gpu_kernels_says_that_it_ignores_a_named_file(path, tiny_model):
    assert start(tiny_model, path, kernels="reference")[-1].startswith("Ignoring tile_table")


def test_an_engine_refuses_an_entry_that_warm_up_never_reaches_and_counts_the_good_ones(path, tiny_model):
    card = kernels().gpu.name
    dtype = "float32" if card == "interpreter" else "bfloat16"
    heads = f"{SIZES['num_attention_heads']}/{SIZES['num_key_value_heads']}x{SIZES['head_dim']}"
    unreached = TileKey("attention_decode", f"{heads} {dtype} kv {dtype}", 4096)
    write_tile_file(path, {card: {unreached: {"rows": 3}}})
    with pytest.raises(SetupError, match="up to 4096 tokens the tile"):
        start(tiny_model, path, kernels="triton")

    vocabulary = json.loads((tiny_model / "config.json").read_text())["vocab_size"]
    used, unused = (TileKey("sample", str(size), 0) for size in (vocabulary, 1))
    write_tile_file(path, {card: {key: {"logits": 2048, "warps": 8} for key in (used, unused)}})
    assert "has 2 tuned tiles for this GPU, of which 1 fit" in start(tiny_model, path, kernels="triton")[-1]
