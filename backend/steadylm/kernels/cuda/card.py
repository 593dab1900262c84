"""What the kernels know of the GPU that they run on."""

from typing import NamedTuple

import torch
import triton

from steadylm.kernels.cuda.language import INTERPRETED
from steadylm.kernels.cuda.tile_table import TileTable


class Card(NamedTuple):
    processors: int
    """Streaming multiprocessors."""
    shared_bytes: int
    """Shared memory that one program may use."""
    capability: int
    """90 stands for compute capability 9.0."""
    tiles: TileTable

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if INTERPRETED:  # an H100, so that the interpreter runs the tiles that a card would
            return cls(132, 227 * 1024, 90, TileTable())
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(device.index or driver.get_current_device())
        capability = driver.get_current_target().arch
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"], capability, TileTable())
