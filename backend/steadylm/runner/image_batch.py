"""`ImageBatch`: adds to a `ForwardBatch` what the images in its prompts change.

A step that computes image tokens gets their features, and is run without a graph. Any other step is unchanged, except
with M-RoPE. There an image takes up fewer RoPE positions than it has tokens, which shifts all the text after it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.kernels.interface import ForwardBatch, ImageFeatures, Kernels
from steadylm.models.rope import mrope_rows
from steadylm.models.tensor_parallel import TPGroup
from steadylm.models.vision.interface import MRoPE, VisionEncoder
from steadylm.runner.device import Device
from steadylm.scheduler.output import Admission, IntArray, SchedulerOutput
from steadylm.scheduler.prompt_images import PromptImage, prompt_images


class _Tile(NamedTuple):
    start: int
    stop: int
    grid: tuple[int, int]
    key: bytes
    first_row: int
    """Where the tile begins in the tower's output for its image."""

    @property
    def shift(self) -> int:
        """With M-RoPE, a tile takes as many positions as its longer side has tokens."""
        return max(self.grid) - (self.stop - self.start)


class _TileChunk(NamedTuple):
    """The tokens of a tile that one step computes."""

    tile: _Tile
    offsets: range
    """Counted from the tile's first token."""
    first_index: int
    """In the batch."""

    @property
    def indices(self) -> slice:
        return slice(self.first_index, self.first_index + len(self.offsets))


class ImageStep(NamedTuple):
    """The inputs of a step that has image tokens. The last two are fields of `AttentionMetadata`."""

    features: ImageFeatures
    last_visible: Tensor | None
    rope_rows: Tensor | None


class ImageBatch:
    """As in `InputBatch`, a slot's state is never cleared. It does not include the image files."""

    def __init__(
        self,
        encoder: VisionEncoder,
        hidden_size: int,
        kernels: Kernels,
        device: Device,
        num_batch_slots: int,
        tp_group: TPGroup,
    ) -> None:
        self._kernels, self._device, self._tp_group = kernels, device, tp_group
        self._bidirectional = encoder.bidirectional
        self._feature_shape = 1 + encoder.num_deepstack_levels, hidden_size
        self._mrope = encoder.mrope and MRoPE(*(each.to(kernels.device) for each in encoder.mrope))
        self._tiles: list[list[_Tile]] = [[] for _ in range(num_batch_slots)]
        self._images_stop = np.zeros(num_batch_slots, np.int64)
        """By batch slot: the position after its last image token, or 0."""
        self._host_shifts, self._shifts_changed = np.zeros(num_batch_slots, np.int64), False
        self._shifts = device.upload(self._host_shifts)
        """By batch slot: the RoPE position of its next text token, less that token's position in the sequence."""
        self._uses_shifts = True  # until the first step, because the graphs that are captured before it serve all steps

    def admit(self, admissions: Iterable[Admission]) -> None:
        for admission in admissions:
            tiles = [tile for image in prompt_images(admission.request) for tile in _tiles_of(image)]
            self._tiles[admission.batch_slot] = tiles
            self._images_stop[admission.batch_slot] = tiles[-1].stop if tiles else 0
            self._set_shift(admission.batch_slot, admission.cached_tokens)

    def prepare(self, plan: SchedulerOutput, outputs: Mapping[bytes, Tensor]) -> ImageStep | None:
        """Call it before each forward pass. Only rank 0 needs to have the tower's `outputs`."""
        if self._mrope:
            if self._shifts_changed:
                self._device.upload_into(self._shifts, self._host_shifts)  # in place, since graphs read it
            self._shifts_changed, self._uses_shifts = False, bool(self._host_shifts[plan.batch_slots].any())
        (entries,) = (plan.starts < self._images_stop[plan.batch_slots]).nonzero()
        if not len(entries):
            return None
        first_indices = plan.counts.cumsum() - plan.counts
        chunks = [chunk for entry in entries for chunk in self._chunks(plan, entry, int(first_indices[entry]))]
        if not chunks:
            return None
        positions = np.arange(plan.counts.sum()) + (plan.starts - first_indices).repeat(plan.counts)
        last_visible = rope_rows = None
        if self._bidirectional:
            last_visible = self._device.upload(_last_visible(positions, chunks))
        if self._mrope:
            shifted = positions + self._host_shifts[plan.batch_slots].repeat(plan.counts)
            entry_stops = (first_indices + plan.counts).repeat(plan.counts)
            rope_rows = mrope_rows(*self._mrope, self._device.upload(_mrope_positions(shifted, entry_stops, chunks)))
            for entry in entries:
                self._set_shift(int(plan.batch_slots[entry]), int(plan.ends[entry]))
        return ImageStep(self._features(chunks, outputs), last_visible, rope_rows)

    def added_to(self, batch: ForwardBatch, token_batch_slots: Tensor, step: ImageStep | None) -> ForwardBatch:
        """Without a `step`, this may be captured in a graph."""
        features: ImageFeatures | None
        if step:
            features, last_visible, rope_rows = step
        elif self._mrope and self._uses_shifts:
            features = last_visible = None
            rope_rows = self._mrope.table[batch.attention_metadata[0].positions + self._shifts[token_batch_slots]]
        else:
            return batch
        metadata = (replace(each, last_visible=last_visible, rope_rows=rope_rows) for each in batch.attention_metadata)
        return replace(batch, attention_metadata=tuple(metadata), images=features)

    def _chunks(self, plan: SchedulerOutput, entry: int, first_index: int) -> Iterator[_TileChunk]:
        start, end = int(plan.starts[entry]), int(plan.ends[entry])
        for tile in self._tiles[plan.batch_slots[entry]]:
            if (first := max(start, tile.start)) < (stop := min(end, tile.stop)):
                yield _TileChunk(tile, range(first - tile.start, stop - tile.start), first_index + first - start)

    def _features(self, chunks: list[_TileChunk], outputs: Mapping[bytes, Tensor]) -> ImageFeatures:
        indices = np.concatenate([np.arange(len(chunk.offsets)) + chunk.first_index for chunk in chunks])
        shape = len(indices), *self._feature_shape
        if self._tp_group.rank == 0:
            parts = [outputs[tile.key].narrow(0, tile.first_row + rows.start, len(rows)) for tile, rows, _ in chunks]
            features = torch.cat(parts).view(shape)
        else:
            features = torch.empty(shape, dtype=self._kernels.dtype, device=self._kernels.device)
        embeddings, *deepstack = self._tp_group.broadcast(features).unbind(1)
        return ImageFeatures(self._device.upload(indices), embeddings, tuple(deepstack))

    def _set_shift(self, batch_slot: int, num_computed: int) -> None:
        shift = sum(tile.shift for tile in self._tiles[batch_slot] if tile.stop <= num_computed)
        if shift != self._host_shifts[batch_slot]:
            self._host_shifts[batch_slot], self._shifts_changed = shift, True


def _tiles_of(image: PromptImage) -> Iterator[_Tile]:
    for index, (start, stop) in enumerate(image.input.spans):
        yield _Tile(start, stop, image.input.grid, image.key, index * (stop - start))


def _last_visible(positions: IntArray, chunks: list[_TileChunk]) -> IntArray:
    last_visible = positions.copy()
    for chunk in chunks:
        assert chunk.tile.start + chunk.offsets.stop == chunk.tile.stop, "a bidirectional tile was split"
        last_visible[chunk.indices] = chunk.tile.stop - 1
    return last_visible


def _mrope_positions(shifted: IntArray, entry_stops: IntArray, chunks: list[_TileChunk]) -> IntArray:
    """Returns [tokens, 3]: time, row and column. A text token has one position for all three.

    `shifted` has the positions with the shifts of the tiles that ended before this step. `entry_stops` has, for each
    token, the index after the last token of its sequence.
    """
    positions = shifted[:, None].repeat(3, 1)
    for chunk in chunks:
        origin = positions[chunk.first_index, 0] - chunk.offsets.start
        rows, columns = np.divmod(np.array(chunk.offsets), chunk.tile.grid[1])
        positions[chunk.indices] = origin + np.stack([np.zeros_like(rows), rows, columns], 1)
        positions[chunk.indices.stop : entry_stops[chunk.first_index]] += chunk.tile.shift
    return positions
