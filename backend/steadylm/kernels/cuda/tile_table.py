"""The one place where kernels choose their tiles: a table of measured choices, with each kernel's rule as the fallback.

`scripts/gpu-check --part sweep` writes the table as JSON, one entry to a line. Nothing is measured while serving. This
module imports neither torch nor Triton, so that the launcher can check a file before it starts an engine.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steadylm.system.errors import SetupError, did_you_mean, short_repr

Tile = TypeVar("Tile", bound=tuple[int, ...])
"""A kernel's launch parameters, as a NamedTuple of integers: block sizes, warps and pipeline stages."""
Entry = Mapping[str, int] | tuple[int, ...]
"""A tile, or its fields by name, as a file has them."""

EVERY_COUNT = 0
"""The token bucket of an entry that holds for any number of tokens."""
REMEDY = "tune the GPU again with `scripts/gpu-check --part sweep`, or set tile_table to none"


class TileKey(NamedTuple):
    kernel: str
    shape: str
    """Everything but the token count that the choice depends on, such as `4096x14336 bfloat16 deterministic`."""
    token_bucket: int
    """The token count, rounded up to a power of two, or `EVERY_COUNT`."""

    def __str__(self) -> str:
        tokens = f", up to {self.token_bucket} tokens" if self.token_bucket else ""
        return f"{self.kernel} at {self.shape}{tokens}"


def token_bucket(tokens: int) -> int:
    return 1 << max(tokens - 1, 0).bit_length()


def fields_of(tile: Any) -> dict[str, int]:
    return {name: int(value) for name, value in tile._asdict().items()}


class TileTable:
    """The entries of one GPU.

    The first lookup of a kernel at a shape checks that shape's entries for all token buckets. Warm-up launches every
    kernel at each of the model's shapes, so a bad entry stops the start, even if no step has reached its bucket yet.
    """

    def __init__(self, entries: Mapping[TileKey, Entry] | None = None, origin: str = "The tile table") -> None:
        """`origin` is what errors call the table."""
        self._origin = origin
        self._entries: dict[tuple[str, str], dict[int, Entry]] = {}
        self._checked: dict[tuple[str, str], dict[int, Any]] = {}
        for (kernel, shape, bucket), entry in (entries or {}).items():
            self._entries.setdefault((kernel, shape), {})[bucket] = entry

    def choose(
        self, kernel: str, shape: str, tokens: int | None, fallback: Tile, candidates: Callable[[], Iterable[Tile]]
    ) -> Tile:
        """The tile for one launch.

        `candidates` lists every tile that gives a right result on this card, and is the same for any number of tokens.
        Pass None for `tokens` if the tile sets a reduction order that must not depend on the batch.
        """
        if (kernel, shape) not in self._entries:
            return fallback
        if (tiles := self._checked.get((kernel, shape))) is None:
            tiles = self._check(kernel, shape, tokens is not None, [fallback, *candidates()])
            self._checked[kernel, shape] = tiles
        bucket = EVERY_COUNT if tokens is None else token_bucket(tokens)
        tile: Tile = tiles.get(bucket) or tiles.get(EVERY_COUNT) or fallback
        return tile

    def usage(self) -> str:
        """A line for the log, after warm-up. Entries that no kernel has asked for are those of other models."""
        used, total = (sum(map(len, each.values())) for each in (self._checked, self._entries))
        line = f"{self._origin} has {total} tuned tiles for this GPU, of which {used} fit this model and its settings"
        return line if used else f"{line}, so every kernel uses its default tile"

    def digest(self) -> str:
        """Hashes the entries that can change a bit in deterministic mode. Returns `default` if there are none."""
        entries = sorted(
            (kernel, shape, bucket, sorted((entry if isinstance(entry, Mapping) else fields_of(entry)).items()))
            for (kernel, shape), by_bucket in self._entries.items()
            for bucket, entry in by_bucket.items()
            if kernel in ORDER_SETTING_KERNELS
        )
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16] if entries else "default"

    def _check(self, kernel: str, shape: str, bucketed: bool, known: list[Tile]) -> dict[int, Tile]:
        """The kernel's own tile for each bucket that has an entry."""
        tiles = {}
        for bucket, entry in self._entries[kernel, shape].items():
            key = TileKey(kernel, shape, bucket)
            if bucket != EVERY_COUNT and not bucketed:
                raise SetupError(
                    f"{self._origin} has an entry for {key}, but that kernel must use one tile for any number of"
                    f' tokens; give the entry "tokens": {EVERY_COUNT}, or {REMEDY}.'
                )
            matches = [tile for tile in known if entry in (tile, fields_of(tile))]
            if not matches:
                raise SetupError(
                    f"{self._origin} gives {key} the tile {entry}, which that kernel does not have (its default is"
                    f" {fields_of(known[0])}); {REMEDY}."
                )
            tiles[bucket] = matches[0]
        return tiles


VERSION = 1
"""Raise it when a shape text or a tile's field gets another meaning, so that older files are refused."""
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
        "prepare_inputs",
        "rms_norm",
        "rope",
        "sample",
        "split_k_sum",
    }
)
"""The names under which kernels ask for tiles. A test keeps this list equal to what the kernels ask."""
ORDER_SETTING_KERNELS = frozenset(
    {"add_norm", "attention_deterministic", "logprobs", "mla_deterministic", "moe_router", "sample"}
)
"""The kernels whose tile sets a reduction order in deterministic mode. Sharding changes none of their shapes."""
_MAX_BYTES = 16 * 2**20

Entries = dict[TileKey, dict[str, int]]


class _Malformed(Exception):
    """The message completes a sentence that begins with the file's name."""


def custom_table_path(setting: str) -> Path | None:
    """The file that the `tile_table` setting names, unless the setting is `builtin` or `none`."""
    if setting.lower() in ("builtin", "none"):
        return None
    if not setting.strip():
        raise SetupError("tile_table is empty; set it to builtin, none or a file.")
    return Path(os.path.abspath(os.path.expanduser(setting)))


def table_path(setting: str) -> Path | None:
    """The file that the kernels read, if there is one."""
    return BUILTIN if setting.lower() == "builtin" else custom_table_path(setting)


def resolve_tile_table(setting: str) -> str:
    """The setting as it holds in any working directory. A file that cannot be used is refused."""
    if (path := custom_table_path(setting)) is None:
        return setting
    read_tile_file(path)
    return str(path)


def load_table(setting: str, card: str) -> TileTable:
    """One GPU's table. The built-in file may lack the GPU, but a file that the operator named may not."""
    if (path := table_path(setting)) is None:
        return TileTable()
    cards = read_tile_file(path)
    if card not in cards and custom_table_path(setting):
        others = ", ".join(map(short_repr, cards)) or "no GPU"
        raise SetupError(f"The tile table {path} was tuned for {others}, and this GPU is {short_repr(card)}; {REMEDY}.")
    return TileTable(cards.get(card), f"The tile table {path}")


def read_tile_file(path: Path) -> dict[str, Entries]:
    """Each GPU's entries, by the GPU's name."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(
            f"The tile table {path} cannot be read: {error.strerror}; set tile_table to builtin, none or a file."
        ) from None
    try:
        return _parse_gpus(_decoded(content))
    except _Malformed as fault:
        raise SetupError(f"The tile table {path} {fault}; {REMEDY}.") from None


def write_tile_file(path: Path, cards: Mapping[str, Entries]) -> None:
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
            raise _Malformed(f"has {short_repr(name)} twice in one object")
        fields[name] = value
    return fields


def _parse_gpus(document: Any) -> dict[str, Entries]:
    if not isinstance(document, dict) or "version" not in document:
        raise _Malformed('has no "version", so it is some other file')
    if type(document["version"]) is not int or document["version"] != VERSION:
        raise _Malformed(f"has version {short_repr(document['version'])}, and this release reads version {VERSION}")
    _check_fields(document, {"version": int, "cards": dict}, "at its top")
    cards: dict[str, Entries] = {}
    for card, listed in document["cards"].items():
        if not isinstance(listed, list):
            raise _Malformed(f"must give {short_repr(card)} a list of entries")
        cards[card] = {}
        for number, entry in enumerate(listed, 1):
            key = _key(entry, f"in entry {number} of {short_repr(card)}")
            if key in cards[card]:
                raise _Malformed(f"has two entries for {key} on {short_repr(card)}")
            cards[card][key] = entry["tile"]
    return cards


def _key(entry: Any, place: str) -> TileKey:
    _check_fields(entry, {"kernel": str, "shape": str, "tokens": int, "tile": dict}, place)
    kernel, shape, tokens = entry["kernel"], entry["shape"], entry["tokens"]
    if kernel not in KERNELS:
        raise _Malformed(f"names the unknown kernel {short_repr(kernel)} {place}{did_you_mean(kernel, KERNELS)}")
    if shape.split() != shape.split(" "):  # it would match no launch, and look as if it should
        raise _Malformed(f"has stray spaces in the shape {short_repr(shape)} {place}")
    if tokens not in (EVERY_COUNT, token_bucket(tokens)):
        raise _Malformed(f'has "tokens": {tokens} {place}, which must be {EVERY_COUNT} or a power of two')
    if not entry["tile"] or any(type(value) is not int for value in entry["tile"].values()):
        raise _Malformed(f"has the tile {short_repr(entry['tile'])} {place}, whose fields must be whole numbers")
    return TileKey(kernel, shape, tokens)


def _check_fields(given: Any, types: Mapping[str, type], place: str) -> None:
    if not isinstance(given, dict):
        raise _Malformed(f"has {short_repr(given)} {place}, where an object must be")
    if unknown := [name for name in given if name not in types]:
        raise _Malformed(f"has the unknown field {short_repr(unknown[0])} {place}{did_you_mean(unknown[0], types)}")
    for name, kind in types.items():
        if name not in given:
            raise _Malformed(f'lacks "{name}" {place}')
        if type(given[name]) is not kind:
            wanted = {int: "a whole number", str: "text", dict: "an object"}[kind]
            raise _Malformed(f'has "{name}": {short_repr(given[name])} {place}, which must be {wanted}')
