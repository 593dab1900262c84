"""CUDA graphs of whole forward passes, captured at the start for a fixed set of shapes.

A decode pass has one token for each sequence, and is padded to a batch size. Any other pass (prefill, mixed, or one
that verifies drafts) is padded to a token bucket: its graph has room for any division of the tokens among sequences.
Attention finds its work on the device, so one graph serves every context length.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadylm.config.settings import Settings
from steadylm.kernels.interface import Kernels
from steadylm.runner.device import CachedUpload, Device, pack, unpack
from steadylm.runner.input_batch import DeviceLayout, HostLayout
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import IntArray
from steadylm.scheduler.speculation import SpecDecodeConfig

_DEFAULT_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 4096, 32))
_DEFAULT_MAX_BATCH_SIZE = 512
_SMALL_TOKEN_BUCKETS = (4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128))
_LARGE_BUCKET_WIDTH = 256
_LARGE_BUCKETS = 32
"""The most buckets above 2,048 tokens. Beyond about 10,000 tokens, buckets get wider instead of more numerous."""
_MAX_ATTENTION_DP_TOKENS = 512
"""Under attention data parallelism a graph gives each rank room for all of the step's tokens. In a large step that
would cost more than the launches that it saves."""


def decode_batch_sizes(settings: Settings, max_batch_size: int) -> list[int]:
    """The batch sizes of the decode graphs."""
    largest = settings.cuda_graph_max_batch_size or max(settings.cuda_graph_batch_sizes or [_DEFAULT_MAX_BATCH_SIZE])
    defaults = _DEFAULT_BATCH_SIZES if settings.cuda_graph_enable_padding else (*range(1, 32), *_DEFAULT_BATCH_SIZES)
    sizes = settings.cuda_graph_batch_sizes or (*defaults, largest)
    return sorted({min(size, largest, max_batch_size) for size in sizes})


def token_buckets(settings: Settings, max_num_tokens: int) -> list[int]:
    """The token counts of the graphs for all other steps."""
    largest = settings.cuda_graph_max_num_tokens
    if largest is None:
        largest = _MAX_ATTENTION_DP_TOKENS if settings.attention_dp_size > 1 else max_num_tokens
    largest = min(largest, max_num_tokens)
    if largest < 2:  # one token is a decode step
        return []
    width = _LARGE_BUCKET_WIDTH * max((largest - 2048) // (_LARGE_BUCKET_WIDTH * _LARGE_BUCKETS) + 1, 1)
    return [size for size in (*_SMALL_TOKEN_BUCKETS, *range(2048, largest, width)) if size < largest] + [largest]


@dataclass(frozen=True)
class GraphConfig:
    """Which passes to capture. By default, none."""

    batch_sizes: tuple[int, ...] = ()
    pad_decode: bool = True
    token_buckets: tuple[int, ...] = ()
    max_sequences: int = 0
    max_logits: int = 0
    """The most hidden states that a token bucket's graph returns. Prompt logprobs can need more, and then run eagerly.
    """
    max_drafting_sequences: int = 0

    @classmethod
    def of(cls, settings: Settings, capacity: Capacity, speculation: SpecDecodeConfig | None) -> "GraphConfig":
        sequences, drafting, draft_len = capacity.max_batch_size, 0, 0
        if speculation:
            drafting = min(speculation.max_concurrency * settings.attention_dp_size, sequences)
            draft_len = speculation.max_draft_len
        return cls(
            tuple(decode_batch_sizes(settings, sequences)),
            settings.cuda_graph_enable_padding,
            tuple(token_buckets(settings, capacity.max_num_tokens)),
            max_sequences=sequences,
            max_logits=max(sequences, drafting * (1 + draft_len)),
            max_drafting_sequences=drafting if settings.enable_draft_graphs else 0,
        )

    def for_drafting(self) -> "GraphConfig":
        """The config for a proposer's passes, which see only the sequences that get drafts."""
        if not (limit := self.max_drafting_sequences):
            return NO_GRAPHS
        sizes = tuple(sorted({min(size, limit) for size in self.batch_sizes}))
        return replace(self, batch_sizes=sizes, max_sequences=limit, max_logits=limit)


NO_GRAPHS = GraphConfig()


class _GraphShape(NamedTuple):
    tokens: int
    sequences: int
    num_logits: int
    is_decode: bool


class GraphedPass:
    """A forward pass that replays a graph if one fits the step, and otherwise launches its kernels one by one.

    For the graphs, `forward` is called only while capturing. So it must take all that varies from its layout or from
    state on the device. Every graph reads one input buffer and writes one output buffer, which the next call reuses.
    """

    def __init__(
        self,
        forward: Callable[[DeviceLayout], Tensor],
        hidden_size: int,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        config: GraphConfig,
    ) -> None:
        self._forward, self._device, self._config = forward, device, config
        self._padding_slot, self._max_seq_len = capacity.max_batch_size, capacity.max_seq_len
        shapes = [*map(self._decode_shape, config.batch_sizes), *map(self._bucket_shape, config.token_buckets)]
        self._graphs: dict[_GraphShape, Callable[[], Tensor]] = {}
        self._eager_layout = CachedUpload(device)
        if not shapes:
            return
        empty = HostLayout.of(np.zeros(0, np.int64), np.zeros(0, np.int64))
        padding = {shape: self._padded(empty, shape) for shape in shapes}
        self._inputs = kernels.allocate((max(len(pack(layout)) for layout in padding.values()),), torch.uint8)
        self._outputs = kernels.allocate((max(shape.num_logits for shape in shapes), hidden_size), kernels.dtype)
        self._uploaded = b""
        for shape in sorted(shapes, reverse=True):  # the largest first, so that the others fit in its memory
            self._upload(padding[shape])
            self._graphs[shape] = device.capture(partial(self._run_on_buffers, padding[shape], shape))

    def __call__(self, layout: HostLayout, max_length: int) -> Tensor:
        """Returns the hidden states of the tokens in `layout.logits_indices`."""
        if (shape := self._shape_for(layout)) is None:
            return self._forward(self.upload_unpadded(layout, max_length))
        self._upload(self._padded(layout, shape))
        return self._graphs[shape]()[: len(layout.logits_indices)]

    def upload_unpadded(self, layout: HostLayout, max_length: int) -> DeviceLayout:
        """The layout for a pass that uses no graph."""
        return DeviceLayout._make((*self._eager_layout.of(*layout), max_length, False))

    def _run_on_buffers(self, like: HostLayout, shape: _GraphShape) -> Tensor:
        layout = DeviceLayout._make((*unpack(self._inputs, like), self._max_seq_len, not shape.is_decode))
        return self._outputs[: shape.num_logits].copy_(self._forward(layout))

    def _upload(self, layout: HostLayout) -> None:
        """Skips the upload if the layout is unchanged, as it is in steady decoding, because offsets are relative."""
        if (contents := pack(layout)) != self._uploaded:
            self._device.upload_into(self._inputs[: len(contents)], np.frombuffer(contents, np.uint8))
            self._uploaded = contents

    def _decode_shape(self, batch_size: int) -> _GraphShape:
        return _GraphShape(batch_size, batch_size, batch_size, is_decode=True)

    def _bucket_shape(self, tokens: int) -> _GraphShape:
        config = self._config
        return _GraphShape(tokens, min(tokens, config.max_sequences), min(tokens, config.max_logits), is_decode=False)

    def _shape_for(self, layout: HostLayout) -> _GraphShape | None:
        tokens, is_decode = len(layout.token_batch_slots), len(layout.token_batch_slots) == len(layout.batch_slots)
        sizes = self._config.batch_sizes if is_decode else self._config.token_buckets
        if (index := bisect.bisect_left(sizes, tokens)) == len(sizes):
            return None
        if is_decode and not self._config.pad_decode and sizes[index] != tokens:
            return None
        shape = self._decode_shape(sizes[index]) if is_decode else self._bucket_shape(sizes[index])
        fits = len(layout.batch_slots) <= shape.sequences and len(layout.logits_indices) <= shape.num_logits
        return shape if fits else None

    def _padded(self, layout: HostLayout, shape: _GraphShape) -> HostLayout:
        """Pads with the padding slot. A padding sequence has one token in a decode graph, and none in other graphs."""
        if shape.is_decode:
            query_starts = np.arange(shape.sequences + 1)
        else:
            query_starts = _pad_to(layout.query_starts, shape.sequences + 1, len(layout.token_batch_slots))
        return HostLayout(
            _pad_to(layout.batch_slots, shape.sequences, self._padding_slot),
            query_starts,
            _pad_to(layout.token_batch_slots, shape.tokens, self._padding_slot),
            _pad_to(layout.offsets, shape.tokens, 0),
            _pad_to(layout.logits_indices, shape.num_logits, 0),
        )


def _pad_to(values: IntArray, length: int, filler: int) -> IntArray:
    result = np.empty(length, np.int64)
    result[: len(values)], result[len(values) :] = values, filler
    return result
