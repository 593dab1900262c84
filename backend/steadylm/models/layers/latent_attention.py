"""Multi-head latent attention (MLA): keys and values are projections of one short latent vector for each token.

Only that vector is stored. In the absorbed form, keys and values are never formed: a head's key projection is applied
to its query instead, and its value projection to its weighted sum of the vectors. Batch-invariant kernels use that
form for prefill too, so that its bits agree with decode's. Others may decompress keys and values for a long prefill.
"""

from functools import cache, partial

import torch
from torch import Tensor

from steadylm.kernels.interface import Heads, Parts
from steadylm.models.layers.across_ranks import across_ranks, own_part
from steadylm.models.layers.expansion import by_head
from steadylm.models.layers.kinds import Tokens
from steadylm.models.layers.linear import Linear, read_fused
from steadylm.models.layers.norms import RMSNorm
from steadylm.models.model import CacheLayer, Place
from steadylm.models.source import Source

_EPS = 1e-6
"""Of both inner norms, whatever the config says of the others."""


class LatentAttention:
    def __init__(self, source: Source, name: str, rope: Tensor, gain: float = 1.0) -> None:
        """`gain` is on the scores."""
        kernels, width, bias = source.kernels, source.width, bool(source.config["attention_bias"])
        all_heads, rank, value_size = map(source.size, ("num_attention_heads", "kv_lora_rank", "v_head_dim"))
        own, _ = source.ranks.heads(Heads(all_heads, 1, rank))
        heads = own.size
        key_size, rotated = source.size("qk_nope_head_dim"), rope.shape[1]
        self.cache_layer = CacheLayer(Heads(heads, 1, rank + rotated), latent=True)
        self._kernels, self._rope, self._interleaved = kernels, rope, bool(source.config["rope_interleave"])
        self._query_size, self._value_size = key_size + rotated, value_size
        self._scale = gain * self._query_size**-0.5

        self._squeeze = None
        if source.config["q_lora_rank"] is None:
            self._query = Linear(source, width, {f"{name}.q_proj": own.times(self._query_size)})
        else:
            self._squeeze = _Squeeze(source, f"{name}.q_a_proj", f"{name}.q_a_layernorm", source.size("q_lora_rank"))
            self._query = Linear(source, source.size("q_lora_rank"), {f"{name}.q_b_proj": own.times(self._query_size)})
        self._latent = _Squeeze(source, f"{name}.kv_a_proj_with_mqa", f"{name}.kv_a_layernorm", rank, rotated)

        expansion = read_fused(source, rank, {f"{name}.kv_b_proj": own.times(key_size + value_size)})
        keys, values = by_head(expansion, heads, key_size)
        self._keys, self._values = kernels.pack_group(keys, heads), kernels.pack_group(values, heads)
        self._decompressor = kernels.pack_mla_decompressor(expansion, heads, key_size)
        self._out = Linear(source, own.times(value_size), {f"{name}.o_proj": width}, bias)
        self._whole, self._own_part = across_ranks(source, self._part), partial(own_part, source)

    def __call__(self, x: Tensor, tokens: Tokens, place: Place) -> Tensor:
        return self._whole(x, tokens, place)

    def store(self, x: Tensor, tokens: Tokens, place: Place) -> None:
        self._store(*self._own_part(x, tokens), place)

    def _part(self, x: Tensor, tokens: Tokens, place: Place) -> Tensor:
        kernels, batch, heads = self._kernels, tokens.batches[place.table], self.cache_layer.heads.query
        self._store(x, tokens, place)
        queries = self._query(self._squeeze(x, tokens) if self._squeeze else x, tokens).view(-1, self._query_size)
        plain, rotated = kernels.split_and_rotate(queries, self._rope, batch.positions, self._interleaved)
        grouping = kernels.group(_each_head(heads, len(x).bit_length(), x.device)[: len(x)], heads)
        absorbed = Parts(kernels.grouped_linear(plain, self._keys, grouping), rotated)
        decompressor = self._decompressor if self._decompressor and self._decompressor.may_take(batch) else None
        attend = decompressor.attend_absorbed if decompressor else kernels.attend_latent
        values = kernels.grouped_linear(attend(absorbed, batch, place.cache, self._scale), self._values, grouping)
        if decompressor:
            decompressor.attend(Parts(plain, rotated), batch, place.cache, self._scale, values)
        return self._out(values.view(-1, heads * self._value_size), tokens)

    def _store(self, x: Tensor, tokens: Tokens, place: Place) -> None:
        batch = tokens.batches[place.table]
        latent = self._kernels.split_and_rotate(self._latent(x, tokens), self._rope, batch.positions, self._interleaved)
        self._kernels.store_latent(latent, batch, place.cache)


class _Squeeze:
    """A projection to `rank` features that are normalised, and to some `more` that are not."""

    def __init__(self, source: Source, name: str, norm: str, rank: int, more: int = 0) -> None:
        self._linear = Linear(source, source.width, {name: rank + more}, bool(source.config["attention_bias"]))
        self._norm = RMSNorm(source, rank, {norm: 1}, eps=_EPS)

    def __call__(self, x: Tensor, tokens: Tokens) -> Tensor:
        self._norm(out := self._linear(x, tokens))
        return out


@cache
def _each_head(heads: int, bits: int, device: torch.device) -> Tensor:
    """The choices of 2 ** bits tokens that choose every head. They are never freed, since replayed passes read them."""
    return torch.arange(heads, device=device).repeat(2**bits, 1)
