"""The one place where kernels choose their tiles: a table of measured choices, with each kernel's rule as the fallback.

`scripts/gpu-check --part sweep` writes the table. Nothing is measured while serving.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from steadylm.core.errors import SetupError

Tile = TypeVar("Tile", bound=tuple[int, ...])
"""A kernel's launch parameters, as a NamedTuple of integers: block sizes, warps and pipeline stages."""


class TileKey(NamedTuple):
    kernel: str
    shape: str
    """Everything but the token count that the choice depends on, such as `4096x14336 bfloat16 deterministic`."""
    token_bucket: int
    """The token count, rounded up to a power of two. 0 stands for every count."""


def token_bucket(tokens: int) -> int:
    return 1 << max(tokens - 1, 0).bit_length()


class TileTable:
    """The entries of one card."""

    def __init__(self, entries: Mapping[TileKey, tuple[int, ...]] | None = None) -> None:
        self._entries = entries or {}

    def choose(
        self, kernel: str, shape: str, tokens: int | None, fallback: Tile, candidates: Callable[[], Iterable[Tile]]
    ) -> Tile:
        """The tile for one launch. `candidates` lists every tile that gives a right result on this card.

        Pass None for `tokens` if the tile sets a reduction order that must not depend on the batch.
        """
        key = TileKey(kernel, shape, 0 if tokens is None else token_bucket(tokens))
        if (entry := self._entries.get(key)) is None:
            return fallback
        for tile in (fallback, *candidates()):
            if tile == entry:
                return tile
        raise SetupError(f"The tile table gives {kernel} at {shape} the tile {entry}, which that kernel does not have.")
