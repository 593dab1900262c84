"""CPU kernels that a graph can capture as it would GPU kernels. They are far faster than Triton's interpreter."""

import dataclasses
from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import MLAVectors
from steadylm.runner.cpu_graph import GraphRecorder

_LAUNCHES = (
    "embed new_residual take add_bias add scale linear logits add_rms_norm add_layer_norm rms_norm activate"
    " multiply soft_cap moe_route group_rows permute_inputs"
    " grouped_linear moe_combine rope_and_store rope_queries attend split_and_rotate store_latent attend_mla"
    " causal_conv gated_delta_rule mamba2_scan gated_rms_norm"
)


class CapturableCpuKernels(CpuKernels):
    """A capture records each call as one launch. Attention takes padded batches, and gives padding tokens NaN."""

    def __init__(self, threads, precision="float32"):
        super().__init__(threads, precision)
        for name in _LAUNCHES.split():
            setattr(self, name, partial(_launch, getattr(self, name)))
        replayed = self.with_graph_replay
        self.with_graph_replay = lambda forward: partial(_forward, forward, replayed(forward))

    def attend(self, qkv, batch, *others):
        if not batch.padded:
            return super().attend(qkv, batch, *others)
        real = _without_padding(batch)
        return _with_nan(super().attend(qkv[: len(real.positions)], real, *others), len(qkv))

    def attend_mla(self, queries, batch, *others):
        if not batch.padded:
            return super().attend_mla(queries, batch, *others)
        real, heads = _without_padding(batch), len(queries.nope) // len(batch.positions)
        own = MLAVectors(*(part[: heads * len(real.positions)] for part in queries))
        out = super().attend_mla(own, real, *others) if len(own.nope) else own.nope
        return _with_nan(out, len(queries.nope))


def _launch(kernel, *args, **kwargs):
    if not isinstance(recorder := _get_current_dispatch_mode(), GraphRecorder):
        return kernel(*args, **kwargs)
    with _disable_current_modes():
        result = tree_map_only(torch.Tensor, torch.clone, kernel(*args, **kwargs))
    recorder.add(kernel, args, kwargs, result)
    return result


def _forward(plain, replayed, inputs):
    """Skips the CPU backend's own graph replay during a capture and for a padded batch.

    That replay would hide the model from the capture, and would bypass the handling of padding in `attend`.
    """
    return (plain if inputs.attention_metadata[0].padded or _get_current_dispatch_mode() else replayed)(inputs)


def _without_padding(batch):
    tokens, has_tokens = int(batch.query_starts[-1]), batch.query_starts.diff() > 0
    return dataclasses.replace(
        batch,
        last_visible=None if batch.last_visible is None else batch.last_visible[:tokens],
        positions=batch.positions[:tokens],
        slot_mapping=batch.slot_mapping[:tokens],
        query_starts=batch.query_starts.unique(),
        batch_slots=batch.batch_slots[has_tokens],
        padded=False,
    )


def _with_nan(out, rows):
    return torch.nn.functional.pad(out, (0, 0, 0, rows - len(out)), value=torch.nan)
