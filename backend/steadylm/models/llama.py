"""The Llama architecture."""

from typing import NamedTuple

from torch import Tensor

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError, quoted
from steadylm.kernels.interface import Batch, ForwardPass, Heads, Kernels, KVCache
from steadylm.models.layers import AddRMSNorm, Attention, GatedMLP, Linear
from steadylm.models.rope import rope_table
from steadylm.models.weights import Weights


class _Layer(NamedTuple):
    attention_norm: AddRMSNorm
    attention: Attention
    mlp_norm: AddRMSNorm
    mlp: GatedMLP


class Llama:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, weights: Weights | None = None) -> None:
        config, weights = checkpoint.config, weights or Weights(checkpoint.weight_files())
        if config.get("hidden_act", "silu") != "silu":
            raise SetupError(f"The model's activation is {quoted(config['hidden_act'])}, and steadylm has silu.")
        size, inner_size = checkpoint.size("hidden_size"), checkpoint.size("intermediate_size")
        query_heads, eps = checkpoint.size("num_attention_heads"), float(config.get("rms_norm_eps", 1e-6))
        self.heads = Heads(
            query_heads,
            checkpoint.size("num_key_value_heads", query_heads),
            checkpoint.size("head_dim", size // query_heads),
        )
        self.vocab_size = checkpoint.size("vocab_size")
        self.context_length = checkpoint.size("max_position_embeddings")
        self.num_layers = checkpoint.size("num_hidden_layers")
        rope = rope_table(config, self.heads.size, self.context_length).to(kernels.device)

        def layer(name: str) -> _Layer:
            return _Layer(
                AddRMSNorm(kernels, weights, f"{name}.input_layernorm", size, eps),
                Attention(
                    kernels, weights, f"{name}.self_attn", size, self.heads, rope, config.get("attention_bias", False)
                ),
                AddRMSNorm(kernels, weights, f"{name}.post_attention_layernorm", size, eps),
                GatedMLP(kernels, weights, f"{name}.mlp", size, inner_size, config.get("mlp_bias", False)),
            )

        self._kernels = kernels
        self._embedding = Linear(kernels, weights, size, {"model.embed_tokens": self.vocab_size})
        self._layers = [layer(f"model.layers.{index}") for index in range(self.num_layers)]
        self._norm = AddRMSNorm(kernels, weights, "model.norm", size, eps)
        tied = config.get("tie_word_embeddings", False)
        self._head = self._embedding if tied else Linear(kernels, weights, size, {"lm_head": self.vocab_size})

    def head(self, states: Tensor) -> Tensor:
        return self._kernels.logits(states, self._head.matrix)

    def forward(self, token_ids: Tensor, batch: Batch, caches: list[KVCache], wanted: Tensor) -> Tensor:
        """Store every token's keys and values, and return the states that `head` takes at the indices `wanted`."""
        kernels = self._kernels
        x = kernels.embed(self._embedding.matrix, token_ids)
        residual = kernels.new_residual(x)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer.attention(layer.attention_norm(x, residual), batch, cache)
            if layer is self._layers[-1]:  # the other tokens have left their last keys and values
                x, residual = kernels.take(x, wanted), kernels.take(residual, wanted)
            x = layer.mlp(layer.mlp_norm(x, residual))
        return self._norm(x, residual)

    def bound_to(self, caches: list[KVCache]) -> ForwardPass:
        return self._kernels.replaying(lambda token_ids, batch, wanted: self.forward(token_ids, batch, caches, wanted))
