"""What the kernels know of the GPU that they run on."""

from typing import NamedTuple

import torch
import triton

from steadylm.kernels.cuda.language import INTERPRETED
from steadylm.kernels.cuda.tile_file import load_table
from steadylm.kernels.cuda.tile_table import TileTable


class Card(NamedTuple):
    processors: int
    """Streaming multiprocessors."""
    shared_bytes: int
    """Shared memory that one program may use."""
    capability: int
    """90 stands for compute capability 9.0."""
    tiles: TileTable
    name: str = ""
    """As the driver gives it. The tile table's file lists each card's entries under this name."""

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @classmethod
    def of(cls, device: torch.device, tile_table: str = "none") -> "Card":
        """`tile_table` is the setting of that name."""
        if INTERPRETED:  # an H100, so that the interpreter runs the tiles that a card would
            return cls(132, 227 * 1024, 90, load_table(tile_table, "interpreter"), "interpreter")
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(device.index or driver.get_current_device())
        capability = driver.get_current_target().arch
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"sm_{capability}"
        tiles = load_table(tile_table, name)
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"], capability, tiles, name)
