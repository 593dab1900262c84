"""The one place where kernels choose their tiles: a table of measured choices, with each kernel's rule as the fallback.

`scripts/gpu-check --part sweep` writes the table, and `tile_file` reads it. Nothing is measured while serving.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from steadylm.core.errors import SetupError

Tile = TypeVar("Tile", bound=tuple[int, ...])
"""A kernel's launch parameters, as a NamedTuple of integers: block sizes, warps and pipeline stages."""
Entry = Mapping[str, int] | tuple[int, ...]
"""A tile, or its fields by name, as a file has them."""

EVERY_COUNT = 0
"""The token bucket of an entry that holds for any number of tokens."""
REMEDY = "tune the card again with `scripts/gpu-check --part sweep`, or set tile_table to none"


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
    """The entries of one card.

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
