"""The tile table's lookups and its file."""

import json
from typing import NamedTuple

import pytest
import torch

from steadylm.kernels.cuda import tile_table
from steadylm.kernels.cuda.tile_table import TileKey, TileTable, load_table, read_tile_file, write_tile_file
from steadylm.system.errors import SetupError
from tests.kernels.cuda.cases import kernels, normal


class Tile(NamedTuple):
    rows: int
    warps: int


FALLBACK, WIDE, TALL = Tile(1, 4), Tile(1, 8), Tile(2, 4)
CARDS = {
    "B": {
        TileKey("rope", "8x2 float16", 16): {"rows": 2, "warps": 4},
        TileKey("rope", "8x2 float16", 2): WIDE._asdict(),
    },
    "A": {},
}
TEXT = """{
  "version": 1,
  "cards": {
    "A": [],
    "B": [
      {"kernel": "rope", "shape": "8x2 float16", "tokens": 2, "tile": {"rows": 1, "warps": 8}},
      {"kernel": "rope", "shape": "8x2 float16", "tokens": 16, "tile": {"rows": 2, "warps": 4}}
    ]
  }
}
"""


def choose(table, tokens, shape="8x2 float16"):
    return table.choose("rope", shape, tokens, FALLBACK, lambda: [WIDE, TALL])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tiles.json").write_text(TEXT)
    return tmp_path / "tiles.json"


def test_an_entry_holds_for_its_card_shape_and_bucket_only(path):
    table = load_table(str(path), "B")
    assert "2 tuned tiles for this GPU, of which 0 fit" in table.usage()
    assert [choose(table, tokens) for tokens in (1, 2, 8, 9, 16, 17)] == [
        FALLBACK,
        WIDE,
        FALLBACK,
        TALL,
        TALL,
        FALLBACK,
    ]
    assert type(choose(table, 2)) is Tile
    assert choose(table, 2, "8x2 bfloat16") == choose(load_table(str(path), "A"), 2) == FALLBACK
    assert "of which 2 fit" in table.usage()


def test_an_entry_for_every_count_gives_way_to_a_buckets_own():
    table = TileTable({TileKey("rope", "8x2 float16", 0): WIDE, TileKey("rope", "8x2 float16", 4): TALL})
    assert [choose(table, tokens) for tokens in (1, 4, 4096)] == [WIDE, TALL, WIDE]


def test_candidates_are_listed_once_for_a_shape_with_entries_and_never_for_another(path):
    table, asked = load_table(str(path), "B"), []
    for shape in ["8x2 float16", "other"] * 3:
        table.choose("rope", shape, 2, FALLBACK, lambda shape=shape: asked.append(shape) or [WIDE, TALL])
    assert asked == ["8x2 float16"]


@pytest.mark.parametrize("tile", [{"rows": 3, "warps": 4}, {"columns": 2, "warps": 4}, {"rows": 2}])
def test_a_tile_that_the_kernel_lacks_is_refused_at_the_first_launch_of_any_bucket(tile):
    with pytest.raises(SetupError, match=r"rope at 8x2 float16, up to 4096 tokens .* does not have"):
        choose(TileTable({TileKey("rope", "8x2 float16", 4096): tile}), 1)


def test_a_tile_that_sets_a_reduction_order_cannot_be_given_by_bucket(path):
    with pytest.raises(SetupError, match="one tile for any number of tokens"):
        choose(load_table(str(path), "B"), None)


def test_a_bad_entry_stops_a_real_kernel_and_names_the_file(path):
    key = TileKey("activation", "8 float32 silu gated", 0)
    write_tile_file(path, {kernels().gpu.name: {key: {"rows": 1, "columns": 3, "warps": 4}}})
    with pytest.raises(SetupError, match=f"{path} gives activation at 8 float32 silu gated"):
        kernels(torch.float32, tile_table=str(path)).activate(normal(1, 16), "silu", True)


def test_the_file_is_sorted_with_one_entry_a_line(tmp_path):
    write_tile_file(tmp_path / "new.json", CARDS)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("new.json", TEXT)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(TEXT), indent="\t", sort_keys=True).encode(),
    ],
    ids=["BOM", "PowerShell", "reformatted"],
)
def test_a_file_reads_the_same_however_it_was_saved(path, content):
    path.write_bytes(content)
    assert read_tile_file(path) == CARDS


def test_a_file_that_is_cut_anywhere_is_refused(path):
    for length in range(len(TEXT) - 1):
        path.write_text(TEXT[:length])
        with pytest.raises(SetupError, match=r"is cut short|is empty"):
            read_tile_file(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this release reads version 1"),
        ('"version": 1,', "", 'has no "version"'),
        ('"cards"', '"card"', "did you mean cards"),
        ('"A": []', '"B": []', "'B' twice"),
        ('"A": []', '"A": {}', "a list of entries"),
        ('"A": []', '"A": [7]', "where an object must be"),
        ('"rope"', '"ropes"', "unknown kernel 'ropes' in entry 1 of 'B'"),
        ("8x2 float16", "8x2 float16 ", "stray spaces"),
        ('"tokens": 2', '"tokens": 3', "a power of two"),
        ('"tokens": 2', '"tokens": -2', "a power of two"),
        ('"tokens": 2', '"tokens": "2"', "a whole number"),
        ('"tokens": 2, ', "", 'lacks "tokens"'),
        ('"tokens": 2', '"tokens": 16', "two entries for rope at 8x2 float16, up to 16 tokens"),
        ('"rows": 1', '"rows": true', "whole numbers"),
        ("4}}", "4}},", "not JSON at line"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(path, old, new, cause):
    path.write_text(TEXT.replace(old, new, 1))
    with pytest.raises(SetupError, match=cause):
        load_table(str(path), "A")


def test_what_is_no_table_at_all_is_refused(path):
    path.write_bytes(b"\x80PK\xff")
    for setting, cause in [(path, "not JSON"), (path.parent, "Is a directory"), (path.parent / "no", "No such file")]:
        with pytest.raises(SetupError, match=cause):
            load_table(str(setting), "A")


def test_only_the_builtin_file_may_lack_the_card(path, monkeypatch):
    with pytest.raises(SetupError, match="tuned for 'A', 'B', and this GPU is 'C'"):
        load_table(str(path), "C")
    monkeypatch.setattr(tile_table, "BUILTIN", path)
    assert choose(load_table("builtin", "C"), 2) == choose(load_table("none", "B"), 2) == FALLBACK
    assert choose(load_table("builtin", "B"), 2) == WIDE


def test_the_shipped_file_is_as_the_sweep_writes_it(tmp_path):
    write_tile_file(tmp_path / "again.json", read_tile_file(tile_table.BUILTIN))
    assert (tmp_path / "again.json").read_text() == tile_table.BUILTIN.read_text()
