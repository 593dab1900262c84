"""LoRA adapters on the device: a fixed number of adapter slots, applied with grouped matmuls.

A linear layer that any adapter targets has an A and a B matrix for each slot. In a fused layer such as QKV, A stacks
the A matrices of the projections, and B is block-diagonal and includes the scale. Both are padded with zeros to the
largest rank, so a token's result does not depend on what the other slots hold.

If adapters may be loaded while the server runs, every layer that could be targeted has slots, of `max_lora_rank`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from steadylm.checkpoint.checkpoint import damaged_file_error
from steadylm.checkpoint.lora import (
    MERGE_ADVICE,
    LoRAAdapter,
    LoRATarget,
    is_adaptable,
    naming_adapter,
    open_lora_adapters,
    strip_model_prefix,
)
from steadylm.config.settings import Settings
from steadylm.kernels.interface import Grouping, Kernels
from steadylm.models.tensor_parallel import Shard
from steadylm.system.errors import SetupError, short_repr

_ZERO_ADAPTER = "(zeros)"
"""No served adapter can have this name."""


class LoRALayer:
    """The adapter slots of one `Linear`. `outputs` has the shard of each projection that the layer fuses."""

    def __init__(self, kernels: Kernels, slots: int, rank: int, inputs: Shard, outputs: Mapping[str, Shard]) -> None:
        self._kernels, self.inputs, self.outputs = kernels, inputs, outputs
        self._output_sizes = [shard.size for shard in outputs.values()]
        self._a_shape, self._b_shape = (rank, inputs.size), (sum(self._output_sizes), rank)
        self._a = kernels.pack_group(itertools.repeat(torch.zeros(self._a_shape), slots), slots, exact=True)
        self._b = kernels.pack_group(itertools.repeat(torch.zeros(self._b_shape), slots), slots, exact=True)
        self._slot_is_zero = [True] * slots

    def add_to(self, out: Tensor, x: Tensor, slots: Grouping) -> None:
        kernels = self._kernels
        kernels.add(out, kernels.grouped_linear(kernels.grouped_linear(x, self._a, slots), self._b, slots))

    def load(self, slot: int, targets: Mapping[str, LoRATarget], read: Callable[[str], Tensor]) -> None:
        """The whole batch waits for this, so the matrices are built in the slots' dtype and need only be copied."""
        is_zero = targets.keys().isdisjoint(self.outputs)
        if is_zero and self._slot_is_zero[slot]:
            return
        self._slot_is_zero[slot] = is_zero
        dtype = self._a.data.dtype
        a, b = torch.zeros(self._a_shape, dtype=dtype), torch.zeros(self._b_shape, dtype=dtype)
        ranks = slice(0)
        for (name, shard), b_rows in zip(self.outputs.items(), b.split(self._output_sizes), strict=True):
            if target := targets.get(name):
                ranks = slice(ranks.stop, ranks.stop + target.rank)
                a[ranks] = self.inputs.select(read(target.lora_a), dim=1)
                stored_b = read(target.lora_b)[target.outputs.start : target.outputs.stop]
                b_rows[:, ranks] = shard.select(stored_b).float() * target.scale  # rounded once, after scaling
        self._kernels.repack(self._a, slot, a)
        self._kernels.repack(self._b, slot, b)


class LoRAManager:
    """Loads the served adapters into their slots. Each `Linear` calls `create_layer` as the model is built."""

    def __init__(
        self, kernels: Kernels, adapters: Sequence[LoRAAdapter], max_slots: int, max_later_rank: int = 0
    ) -> None:
        """`max_later_rank` is the highest rank of an adapter that is loaded later, or 0 if none can be."""
        self._kernels, self._adapters = kernels, {adapter.name: adapter for adapter in adapters}
        self._max_later_rank = max_later_rank
        self.names = tuple(self._adapters)
        self.num_slots = max_slots if max_later_rank else min(max_slots, len(adapters))
        self.warmup_name = self.names[0] if adapters else _ZERO_ADAPTER
        self._key_in_slot = [_ZERO_ADAPTER] * self.num_slots
        self._layers: list[LoRALayer] = []

    def create_layer(self, inputs: Shard, outputs: Mapping[str, Shard]) -> LoRALayer | None:
        """Returns None if no adapter targets any of the projections in `outputs`, and no later one could."""
        outputs = {strip_model_prefix(name): shard for name, shard in outputs.items()}
        ranks = [_fused_rank(adapter, inputs, outputs) for adapter in self._adapters.values()]
        rank = max([*ranks, self._max_later_rank * sum(map(is_adaptable, outputs))])
        if not rank:
            return None
        self._layers.append(LoRALayer(self._kernels, self.num_slots, rank, inputs, outputs))
        return self._layers[-1]

    def check_all_targets_exist(self) -> None:
        for adapter in self._adapters.values():
            self._check_targets_exist(adapter)

    def check_fits(self, adapter: LoRAAdapter) -> None:
        """Raises SetupError unless the slots can hold an adapter that the model was not built with."""
        self._check_targets_exist(adapter)
        for layer in self._layers:
            _fused_rank(adapter, layer.inputs, layer.outputs)
        if (rank := max(target.rank for target in adapter.targets.values())) > self._max_later_rank:
            with naming_adapter(adapter.name):
                raise SetupError(
                    f"Its rank is {rank}, and max_lora_rank is {self._max_later_rank}; restart with a higher one."
                )
        with naming_adapter(adapter.name):
            _check_finite(adapter)

    def group_by_slot(self, lora_slots: Tensor) -> Grouping:
        return self._kernels.group_rows(lora_slots, self.num_slots)

    def load(self, slot: int, key: str) -> None:
        """Does nothing if the slot already holds the adapter. The copies are ordered with the steps on the device."""
        if self._key_in_slot[slot] != key:
            adapter = self._adapters.get(key) or LoRAAdapter.from_engine_key(key)
            with safe_open(adapter.file, "pt") as file:
                for layer in self._layers:
                    layer.load(slot, adapter.targets, file.get_tensor)
            self._key_in_slot[slot] = key

    def _check_targets_exist(self, adapter: LoRAAdapter) -> None:
        built = {name for layer in self._layers for name in layer.outputs}
        if unused := [target for name, target in adapter.targets.items() if name not in built]:
            with naming_adapter(adapter.name):
                raise SetupError(
                    f"It adapts {short_repr(unused[0].module, 120)}, which this model lacks or steadylm cannot"
                    f" adapt.{_base_model_hint(adapter)} If the model is right, {MERGE_ADVICE}."
                )


@contextlib.contextmanager
def open_lora_manager(kernels: Kernels, settings: Settings) -> Iterator[LoRAManager | None]:
    """Build the model inside this block, whose end checks that the adapters fit it. Yields None without adapters."""
    if not settings.lora and not settings.lora_update_dir:
        yield None
        return
    adapters = open_lora_adapters(settings)
    if kernels.device.type != "meta":  # a dry run reads only headers
        for adapter in adapters:
            with naming_adapter(adapter.name):
                _check_finite(adapter)
    max_later_rank = settings.max_lora_rank if settings.lora_update_dir else 0
    manager = LoRAManager(kernels, adapters, min(settings.max_loras, settings.max_batch_size), max_later_rank)
    yield manager
    manager.check_all_targets_exist()


def _fused_rank(adapter: LoRAAdapter, inputs: Shard, outputs: Mapping[str, Shard]) -> int:
    """Sums the adapter's ranks over the projections of one layer, and checks their shapes."""
    targets = [(adapter.targets[name], shard.total) for name, shard in outputs.items() if name in adapter.targets]
    for target, out_features in targets:
        if (target.in_features, len(target.outputs)) != (inputs.total, out_features):
            with naming_adapter(adapter.name):
                raise SetupError(
                    f"Its {short_repr(target.module, 120)} takes {target.in_features} features to {len(target.outputs)}"
                    f", and this model's takes {inputs.total} to {out_features}.{_base_model_hint(adapter)}"
                )
    return sum(target.rank for target, _ in targets)


def _check_finite(adapter: LoRAAdapter) -> None:
    names = (name for target in adapter.targets.values() for name in (target.lora_a, target.lora_b))
    try:
        with safe_open(adapter.file, "pt") as file:
            bad = next((name for name in names if not file.get_tensor(name).isfinite().all()), None)
    except SafetensorError as error:  # the library also refuses overlapping tensors, which `read_headers` accepts
        raise damaged_file_error(adapter.file, str(error)) from None
    if bad:
        raise SetupError(f"Its tensor {short_repr(bad, 160)} holds NaN or infinity, as when training diverges.")


def _base_model_hint(adapter: LoRAAdapter) -> str:
    base = adapter.config.get("base_model_name_or_path")
    return f" It was made for {short_repr(base, 120)}." if base else ""
