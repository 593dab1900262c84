"""LoRA adapters on the device.

A product that any adapter changes has two groups of matrices, with one of each for every slot. `down` has the adapter's
ranks for the product's projections end to end. `up` is block-diagonal, and scaled. Zeros fill the rest of both, so a
token's sums are the same whatever the other slots hold.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from steadylm.core.adapters import Adapter, blaming, open_adapters
from steadylm.core.errors import SetupError, quoted
from steadylm.core.peft import MERGE, Target, unwrapped
from steadylm.core.settings import Settings
from steadylm.kernels.interface import Grouping, Kernels
from steadylm.models.ranks import Share


class Adaptation:
    """What the adapters in the slots add to one product."""

    def __init__(self, kernels: Kernels, slots: int, rank: int, inputs: Share, parts: Mapping[str, Share]) -> None:
        self._kernels, self._inputs, self.parts = kernels, inputs, parts
        self._sizes = [share.size for share in parts.values()]
        self._down_shape, self._up_shape = (rank, inputs.size), (sum(self._sizes), rank)
        self._down, self._up = (
            kernels.pack_group(itertools.repeat(torch.zeros(shape), slots), slots, exact=True)
            for shape in (self._down_shape, self._up_shape)
        )
        self._is_zero = [True] * slots

    def add_to(self, out: Tensor, x: Tensor, slots: Grouping) -> None:
        kernels = self._kernels
        kernels.add(out, kernels.grouped_linear(kernels.grouped_linear(x, self._down, slots), self._up, slots))

    def load(self, slot: int, targets: Mapping[str, Target], read: Callable[[str], Tensor]) -> None:
        """The batch waits for this, so the matrices are built in the slots' own type and need only be copied."""
        is_zero = targets.keys().isdisjoint(self.parts)
        if is_zero and self._is_zero[slot]:
            return
        self._is_zero[slot] = is_zero
        dtype = self._down.data.dtype
        down, up = torch.zeros(self._down_shape, dtype=dtype), torch.zeros(self._up_shape, dtype=dtype)
        first_rank = 0
        for (name, share), outputs in zip(self.parts.items(), up.split(self._sizes), strict=True):
            if target := targets.get(name):
                ranks = slice(first_rank, first_rank := first_rank + target.rank)
                down[ranks] = _shard(read(target.down), self._inputs, 1)
                whole = read(target.up)[target.outputs.start : target.outputs.stop]
                outputs[:, ranks] = _shard(whole, share, 0).float() * target.scale  # rounded once, after scaling
        self._kernels.repack(self._down, slot, down)
        self._kernels.repack(self._up, slot, up)


class Adapters:
    """All that are served. Each product asks for its `adaptation` as the model is built."""

    def __init__(self, kernels: Kernels, adapters: Sequence[Adapter], most_slots: int) -> None:
        self._kernels, self._adapters = kernels, {adapter.name: adapter for adapter in adapters}
        self.names, self.num_slots = tuple(self._adapters), min(most_slots, len(adapters))
        self._loaded = [""] * self.num_slots
        self._adaptations: list[Adaptation] = []

    def adaptation(self, inputs: Share, parts: Mapping[str, Share]) -> Adaptation | None:
        """None unless some adapter changes one of these projections. `parts` has each one's outputs."""
        parts = {unwrapped(name): share for name, share in parts.items()}
        sizes = {name: share.total for name, share in parts.items()}
        rank = max((_joint_rank(adapter, inputs.total, sizes) for adapter in self._adapters.values()), default=0)
        if not rank:
            return None
        self._adaptations.append(Adaptation(self._kernels, self.num_slots, rank, inputs, parts))
        return self._adaptations[-1]

    def check_all_placed(self) -> None:
        placed = {name for adaptation in self._adaptations for name in adaptation.parts}
        for adapter in self._adapters.values():
            with blaming(adapter.name):
                if stray := next((target for name, target in adapter.targets.items() if name not in placed), None):
                    raise SetupError(
                        f"It adapts {quoted(stray.module, 120)}, which this model lacks or steadylm cannot adapt."
                        f"{_made_for(adapter)} If the model is right, {MERGE}."
                    )

    def grouping(self, slots: Tensor) -> Grouping:
        return self._kernels.group(slots, self.num_slots)

    def put(self, slot: int, name: str) -> None:
        """In line with the steps, unless the slot has that adapter already."""
        if self._loaded[slot] != name:
            adapter = self._adapters[name]
            with safe_open(adapter.file, "pt") as file:
                for adaptation in self._adaptations:
                    adaptation.load(slot, adapter.targets, file.get_tensor)
            self._loaded[slot] = name


@contextlib.contextmanager
def serving_adapters(kernels: Kernels, settings: Settings) -> Iterator[Adapters | None]:
    """For building the model within. None if the settings name no adapter."""
    if not settings.lora:
        yield None
        return
    opened = open_adapters(settings)
    if kernels.device.type != "meta":  # a survey reads only headers
        for adapter in opened:
            _check_values(adapter)
    yield (adapters := Adapters(kernels, opened, min(settings.max_loras, settings.max_batch_size)))
    adapters.check_all_placed()


def _shard(whole: Tensor, share: Share, dimension: int) -> Tensor:
    """Without tensor parallelism, nothing is copied."""
    return whole if share.is_whole else share.taken_from(whole, dimension)


def _joint_rank(adapter: Adapter, in_features: int, parts: Mapping[str, int]) -> int:
    own = [(adapter.targets[name], size) for name, size in parts.items() if name in adapter.targets]
    for target, size in own:
        if (target.in_features, len(target.outputs)) != (in_features, size):
            with blaming(adapter.name):
                raise SetupError(
                    f"Its {quoted(target.module, 120)} takes {target.in_features} features to {len(target.outputs)},"
                    f" and this model's takes {in_features} to {size}.{_made_for(adapter)}"
                )
    return sum(target.rank for target, _ in own)


def _check_values(adapter: Adapter) -> None:
    with blaming(adapter.name), safe_open(adapter.file, "pt") as file:
        for name in (name for target in adapter.targets.values() for name in (target.down, target.up)):
            if not file.get_tensor(name).isfinite().all():
                raise SetupError(f"Its tensor {quoted(name, 160)} holds NaN or infinity, as when training diverges.")


def _made_for(adapter: Adapter) -> str:
    base = adapter.config.get("base_model_name_or_path")
    return f" It was made for {quoted(base, 120)}." if base else ""
