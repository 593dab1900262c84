"""Token mixers with a fixed-size state in place of a KV cache: short convolution, gated delta net and Mamba 2.

Ranks divide them as they divide attention. Under tensor parallelism, a rank has some of the heads, with their channels
of the convolution and their part of the state. Under DP attention, it has all heads of its own sequences.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from steadylm.kernels.interface import AttentionMetadata, Heads
from steadylm.kernels.recurrent import CausalConv, ConvGates, ConvShape, GatedDeltaRule, Mamba2Scan, ScanShape
from steadylm.models.context import BuildContext
from steadylm.models.interface import LayerKVCache
from steadylm.models.layers import BatchInfo
from steadylm.models.layers.attention import ParallelAttention
from steadylm.models.layers.linear import Linear, to_device
from steadylm.models.layers.mlp import read_activation
from steadylm.models.tensor_parallel import Shard
from steadylm.scheduler.kv_cache.spec import RecurrentStateSpec
from steadylm.system.errors import SetupError, short_repr


class _RecurrentMixer(ParallelAttention):
    def _metadata(self, batch: BatchInfo) -> AttentionMetadata:
        """Under DP attention, the batch slots are dealt out in turn, and a rank has state only for its own."""
        metadata, tp_group = batch.attention_metadata[0], self._tp_group
        if not tp_group.attention_dp:
            return metadata
        rows = self._kernels.call_torch(lambda slots: slots // tp_group.size, metadata.batch_slots)
        return replace(metadata, batch_slots=rows)


class ShortConv(_RecurrentMixer):
    """LFM2's mixer: `C * conv(B * x)`, where B, C and x are projections of the input."""

    def __init__(self, ctx: BuildContext, name: str, width: int, bias: bool) -> None:
        super().__init__(ctx)
        channels, _ = _shard_heads(ctx, ctx.hidden_size, ctx.hidden_size, "convolution channels")
        self._in_proj = Linear(ctx, ctx.hidden_size, {f"{name}.in_proj": Shard.concat([channels] * 3)}, bias)
        self._conv = _read_conv(ctx, f"{name}.conv", channels, width, bias, silu=False)
        self._out_proj = self._output_projection(ctx, f"{name}.out_proj", channels, bias)
        self.kv_cache_spec = RecurrentStateSpec(
            state_elements=self._conv.shape.state_elements,
            projected_features=4 * channels.size,
            max_rewind=ctx.max_rewind,
        )

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        b, c, x = self._in_proj(x, batch).split(self._conv.shape.channels, dim=1)
        out = self._kernels.causal_conv(x, self._conv, self._metadata(batch), layer_cache.state, ConvGates(b, c))
        return self._out_proj(out, batch)


class _ConvAndScan(_RecurrentMixer):
    """A convolution that feeds a scan. A batch slot's row of the state has the convolution's part first."""

    def __init__(self, ctx: BuildContext, conv: CausalConv, scan_shape: ScanShape) -> None:
        super().__init__(ctx)
        self._conv, self._eps = conv, ctx.number("rms_norm_eps")
        self._state_sizes = [conv.shape.state_elements, scan_shape.state_elements]
        features = conv.shape.channels + 2 * scan_shape.value_features  # the gate, and the output projection's input
        self.kv_cache_spec = RecurrentStateSpec(
            state_elements=sum(self._state_sizes), projected_features=features, max_rewind=ctx.max_rewind
        )

    def _convolve(
        self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache
    ) -> tuple[Tensor, AttentionMetadata, Tensor]:
        """Returns the convolution's output, and the metadata and the state that the scan takes."""
        metadata = self._metadata(batch)
        conv_state, scan_state = layer_cache.state.split(self._state_sizes, dim=1)
        return self._kernels.causal_conv(x, self._conv, metadata, conv_state), metadata, scan_state


class GatedDeltaNet(_ConvAndScan):
    """The linear attention of Qwen3.5 and Qwen3-Next. `z` gates its output, and `a` and `b` set each head's update.

    The projections of `a` and `b` have a matmul of their own, because quantized checkpoints leave them in floats.
    """

    def __init__(self, ctx: BuildContext, name: str, interleaved: bool = False) -> None:
        """Qwen3-Next's projections are `interleaved`: each key head's rows lie together, in two fused matrices."""
        require_silu(ctx, "hidden_act")
        key_size, value_size = ctx.size("linear_key_head_dim"), ctx.size("linear_value_head_dim")
        heads, key_heads = _shard_heads(ctx, ctx.size("linear_num_value_heads"), ctx.size("linear_num_key_heads"))
        keys, values = key_heads.scaled(key_size), heads.scaled(value_size)
        qkv = Shard.concat([keys, keys, values])
        shape = ScanShape(key_heads.size, heads.size, key_size, value_size, ctx.max_rewind)
        conv = _read_conv(ctx, f"{name}.conv1d", qkv, ctx.size("linear_conv_kernel_dim"), bias=False, silu=True)
        super().__init__(ctx, conv, shape)
        if interleaved:
            qkvz = {f"{name}.in_proj_qkvz": Shard.concat([keys, keys, values, values], key_heads.total)}
            ba = {f"{name}.in_proj_ba": Shard.concat([heads, heads], key_heads.total)}
        else:
            qkvz = {f"{name}.in_proj_qkv": qkv, f"{name}.in_proj_z": values}
            ba = {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}
        self._qkvz_proj, self._qkvz_sizes = Linear(ctx, ctx.hidden_size, qkvz), [qkv.size, values.size]
        self._ba_proj = Linear(ctx, ctx.hidden_size, ba, exact=True)
        a_log, dt_bias = (_read_vector(ctx, f"{name}.{each}", heads) for each in ("A_log", "dt_bias"))
        self._rule = GatedDeltaRule(shape, a_log, dt_bias)
        self._norm_weights = to_device(ctx, [ctx.weights.read(f"{name}.norm.weight", value_size)[None]] * heads.size)
        self._out_proj = self._output_projection(ctx, f"{name}.out_proj", values)

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        qkv, z = self._qkvz_proj(x, batch).split(self._qkvz_sizes, dim=1)
        b, a = self._ba_proj(x, batch).split(self._rule.shape.value_heads, dim=1)
        qkv, metadata, state = self._convolve(qkv, batch, layer_cache)
        out = self._kernels.gated_delta_rule(qkv, a, b, self._rule, metadata, state)
        out = self._kernels.gated_rms_norm(out, z, self._norm_weights, self._eps, norm_before_gate=True)
        return self._out_proj(out, batch)


class Mamba2Config(NamedTuple):
    """The whole model's sizes, before sharding. Each family has its own names for them."""

    num_heads: int
    head_size: int
    num_groups: int
    """The heads of a group share B and C, and their outputs are normalized together."""
    state_size: int
    conv_width: int
    conv_bias: bool
    projection_bias: bool


class Mamba2Mixer(_ConvAndScan):
    def __init__(self, ctx: BuildContext, name: str, config: Mamba2Config) -> None:
        heads, groups = _shard_heads(ctx, config.num_heads, config.num_groups)
        inner, states = heads.scaled(config.head_size), groups.scaled(config.state_size)
        xbc = Shard.concat([inner, states, states])
        shape = ScanShape(groups.size, heads.size, config.state_size, config.head_size, ctx.max_rewind)
        conv = _read_conv(ctx, f"{name}.conv1d", xbc, config.conv_width, config.conv_bias, silu=True)
        super().__init__(ctx, conv, shape)
        parts, bias = [inner, xbc, heads], config.projection_bias
        self._in_proj = Linear(ctx, ctx.hidden_size, {f"{name}.in_proj": Shard.concat(parts)}, bias)
        self._in_sizes, self._inner = [part.size for part in parts], inner
        a_log, dt_bias, d = (_read_vector(ctx, f"{name}.{each}", heads) for each in ("A_log", "dt_bias", "D"))
        self._scan = Mamba2Scan(shape, a_log, dt_bias, d, _time_step_limit(ctx))
        group_size = inner.total // config.num_groups
        self._has_whole_groups = inner.size % group_size == 0
        normalized = inner if self._has_whole_groups else Shard.of(inner.total)
        self._norm_weights = _read_vector(ctx, f"{name}.norm.weight", normalized).view(-1, group_size)
        self._out_proj = self._output_projection(ctx, f"{name}.out_proj", inner, bias)

    def _attend(self, x: Tensor, batch: BatchInfo, layer_cache: LayerKVCache) -> Tensor:
        kernels, projected = self._kernels, self._in_proj(x, batch)
        z, xbc, dt = projected.split(self._in_sizes, dim=1)
        xbc, metadata, state = self._convolve(xbc, batch, layer_cache)
        y = kernels.mamba2_scan(xbc, dt, self._scan, metadata, state)
        if self._has_whole_groups:
            return self._out_proj(self._norm(y, z), batch)
        # A group spans several ranks, as Granite's only group does. So each rank normalizes all ranks' features.
        all_y, all_z = kernels.call_torch(self._all_gather, y, projected).split(self._inner.total, dim=1)
        return self._out_proj.from_whole_input(self._norm(all_y, all_z), batch)

    def _norm(self, y: Tensor, z: Tensor) -> Tensor:
        return self._kernels.gated_rms_norm(y, z, self._norm_weights, self._eps, norm_before_gate=False)

    def _all_gather(self, y: Tensor, projected: Tensor) -> Tensor:
        """Each row of the result has all ranks' y, and then all ranks' z. `call_torch` takes no slice, such as z."""
        pairs = torch.stack([y, projected[:, : self._inner.size]], dim=1)
        return self._tp_group.all_gather(pairs).permute(1, 2, 0, 3).flatten(1)


def require_silu(ctx: BuildContext, key: str) -> None:
    if read_activation(ctx, key) != "silu":
        raise SetupError(f"The model's {key} is {short_repr(ctx.config[key])}; its recurrent layers support only silu.")


def _shard_heads(ctx: BuildContext, heads: int, key_heads: int, noun: str = "recurrent heads") -> tuple[Shard, Shard]:
    """Returns this rank's heads, and the key heads or groups that they share. Every rank's state has the same size."""
    if heads % key_heads:
        raise SetupError(f"The model's {heads} {noun} cannot form {key_heads} equal groups.")
    if not ctx.tp_group.attention_dp and heads % ctx.tp_group.size:
        raise SetupError(
            f"tp_size {ctx.tp_group.size} does not divide the model's {heads} {noun}; use one that does, or"
            " enable_attention_dp."
        )
    return ctx.tp_group.shard_heads(Heads(heads, key_heads, 1))


def _read_vector(ctx: BuildContext, name: str, shard: Shard) -> Tensor:
    return to_device(ctx, [shard.select(ctx.weights.read(name, shard.total))])


def _read_conv(ctx: BuildContext, name: str, channels: Shard, width: int, bias: bool, silu: bool) -> CausalConv:
    stored = channels.select(ctx.weights.read(f"{name}.weight", channels.total, 1, width))
    weight = to_device(ctx, [stored[:, 0].T.contiguous()])
    biases = _read_vector(ctx, f"{name}.bias", channels) if bias else None
    return CausalConv(ConvShape(channels.size, width, ctx.max_rewind), weight, biases, silu)


def _time_step_limit(ctx: BuildContext) -> tuple[float, float]:
    """JSON has no infinity. Configs write it as `Infinity`, as `{"__float__": "Infinity"}` or as 1e308."""
    given = ctx.optional_list("time_step_limit") or [0, math.inf]
    try:
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in given)
    except (KeyError, OverflowError, TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise SetupError(f"The model's time_step_limit must be a minimum and a maximum, not {short_repr(given)}.")
    return low, high if high <= torch.finfo(torch.float32).max else math.inf
