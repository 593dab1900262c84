"""The tile table's file, which is JSON with one entry on each line. docs/gpu-tiles.md shows the format.

This module imports neither torch nor Triton, so that the launcher can check a file before it starts an engine.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadylm.core.errors import SetupError, quoted, suggestion
from steadylm.kernels.cuda.tile_table import EVERY_COUNT, REMEDY, TileKey, TileTable, token_bucket

VERSION = 1
"""Raise it when a kernel's shape text or the meaning of a tile's field changes, so that older files are refused."""
BUILTIN = Path(__file__).with_name("tiles.json")
KERNELS = frozenset(
    {
        "activation",
        "add_norm",
        "adjust_logits",
        "attention_decode",
        "attention_deterministic",
        "attention_merge",
        "attention_plan",
        "attention_prefill",
        "fp8_matmul",
        "fp8_quantize",
        "grouped_fp8_matmul",
        "grouped_matmul",
        "logprobs",
        "matmul",
        "mla_decode",
        "mla_decompress",
        "mla_decompressed_attention",
        "mla_deterministic",
        "mla_prefill",
        "mla_rope",
        "mla_store",
        "moe_combine",
        "moe_router",
        "rms_norm",
        "rope",
        "sample",
        "split_k_sum",
    }
)
"""The names under which kernels ask for tiles. A test keeps this list equal to what the kernels ask."""
_MAX_BYTES = 16 * 2**20

Entries = dict[TileKey, dict[str, int]]


class _Malformed(Exception):
    """The message completes a sentence that begins with the file's name."""


def named_file(setting: str) -> Path | None:
    """The file that the `tile_table` setting names, unless the setting is `builtin` or `none`."""
    if setting.lower() in ("builtin", "none"):
        return None
    if not setting.strip():
        raise SetupError("tile_table is empty; set it to builtin, none or a file.")
    return Path(os.path.abspath(os.path.expanduser(setting)))


def table_file(setting: str) -> Path | None:
    """The file that the kernels read, if there is one."""
    return BUILTIN if setting.lower() == "builtin" else named_file(setting)


def checked_setting(setting: str) -> str:
    """The setting as it holds in any working directory. A file that cannot be used is refused."""
    if (path := named_file(setting)) is None:
        return setting
    read_cards(path)
    return str(path)


def load_table(setting: str, card: str) -> TileTable:
    """One card's table. The built-in file may lack the card, but a file that the operator named may not."""
    if (path := table_file(setting)) is None:
        return TileTable()
    cards = read_cards(path)
    if card not in cards and named_file(setting):
        others = ", ".join(map(quoted, cards)) or "no GPU"
        raise SetupError(f"The tile table {path} was tuned for {others}, and this GPU is {quoted(card)}; {REMEDY}.")
    return TileTable(cards.get(card), f"The tile table {path}")


def read_cards(path: Path) -> dict[str, Entries]:
    """Each card's entries, by the card's name."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"The tile table {path} cannot be read: {error.strerror}; set tile_table to builtin, none or a file."
        ) from None
    try:
        return _cards(_decoded(content))
    except _Malformed as fault:
        raise SetupError(f"The tile table {path} {fault}; {REMEDY}.") from None


def write_cards(path: Path, cards: Mapping[str, Entries]) -> None:
    """Sorted, so that a diff shows what changed. A reader sees the old file or the new one, never a part."""
    sections = []
    for card, entries in sorted(cards.items()):
        lines = [
            json.dumps({"kernel": key.kernel, "shape": key.shape, "tokens": key.token_bucket, "tile": tile})
            for key, tile in sorted(entries.items())
        ]
        sections.append(f"{json.dumps(card)}: [{_indented(lines, 4)}]")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(f'{{\n  "version": {VERSION},\n  "cards": {{{_indented(sections, 2)}}}\n}}\n')
    os.replace(draft, path)


def _indented(items: list[str], margin: int) -> str:
    """The inside of a JSON list or object whose brackets stand at `margin`."""
    if not items:
        return ""
    return ",".join("\n" + " " * (margin + 2) + item for item in items) + "\n" + " " * margin


def _decoded(content: bytes) -> Any:
    if len(content) > _MAX_BYTES:
        raise _Malformed(f"is larger than {_MAX_BYTES // 2**20} MiB, which no table is")
    if not content.strip():
        raise _Malformed("is empty")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)  # from bytes, it takes a BOM and UTF-16 too
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated string"):
            raise _Malformed(f"is cut short at line {error.lineno}") from None
        raise _Malformed(f"is not JSON at line {error.lineno}, column {error.colno} ({error.msg})") from None
    except (ValueError, RecursionError):
        raise _Malformed("is not JSON text") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise _Malformed(f"has {quoted(name)} twice in one object")
        fields[name] = value
    return fields


def _cards(document: Any) -> dict[str, Entries]:
    if not isinstance(document, dict) or "version" not in document:
        raise _Malformed('has no "version", so it is some other file')
    if type(document["version"]) is not int or document["version"] != VERSION:
        raise _Malformed(f"has version {quoted(document['version'])}, and this release reads version {VERSION}")
    _check_fields(document, {"version": int, "cards": dict}, "at its top")
    cards: dict[str, Entries] = {}
    for card, listed in document["cards"].items():
        if not isinstance(listed, list):
            raise _Malformed(f"must give {quoted(card)} a list of entries")
        cards[card] = {}
        for number, entry in enumerate(listed, 1):
            key = _key(entry, f"in entry {number} of {quoted(card)}")
            if key in cards[card]:
                raise _Malformed(f"has two entries for {key} on {quoted(card)}")
            cards[card][key] = entry["tile"]
    return cards


def _key(entry: Any, place: str) -> TileKey:
    _check_fields(entry, {"kernel": str, "shape": str, "tokens": int, "tile": dict}, place)
    kernel, shape, tokens = entry["kernel"], entry["shape"], entry["tokens"]
    if kernel not in KERNELS:
        raise _Malformed(f"names the unknown kernel {quoted(kernel)} {place}{suggestion(kernel, KERNELS)}")
    if shape.split() != shape.split(" "):  # it would match no launch, and look as if it should
        raise _Malformed(f"has stray spaces in the shape {quoted(shape)} {place}")
    if tokens not in (EVERY_COUNT, token_bucket(tokens)):
        raise _Malformed(f'has "tokens": {tokens} {place}, which must be {EVERY_COUNT} or a power of two')
    if not entry["tile"] or any(type(value) is not int for value in entry["tile"].values()):
        raise _Malformed(f"has the tile {quoted(entry['tile'])} {place}, whose fields must be whole numbers")
    return TileKey(kernel, shape, tokens)


def _check_fields(given: Any, types: Mapping[str, type], place: str) -> None:
    if not isinstance(given, dict):
        raise _Malformed(f"has {quoted(given)} {place}, where an object must be")
    if unknown := [name for name in given if name not in types]:
        raise _Malformed(f"has the unknown field {quoted(unknown[0])} {place}{suggestion(unknown[0], types)}")
    for name, kind in types.items():
        if name not in given:
            raise _Malformed(f'lacks "{name}" {place}')
        if type(given[name]) is not kind:
            wanted = {int: "a whole number", str: "text", dict: "an object"}[kind]
            raise _Malformed(f'has "{name}": {quoted(given[name])} {place}, which must be {wanted}')
