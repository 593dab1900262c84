"""BERT; RoBERTa, whose layout XLM-RoBERTa and CamemBERT share; and DistilBERT. Each embeds or reranks.

A bare model's tensors have no prefix. With a head, such as `BertForSequenceClassification`, they have one: `bert.`.
"""

from functools import partial

import torch
from torch import Tensor

from steadylm.checkpoint.model_types import first_position
from steadylm.kernels.interface import Activation
from steadylm.models.context import BuildContext
from steadylm.models.encoder import Encoder, EncoderEmbedding, EncoderLayer, EncoderLayerNames
from steadylm.models.layers.mlp import MLPNames, read_activation
from steadylm.models.pooling import HeadLayer, PoolingModel, classifier_layer
from steadylm.system.errors import SetupError, short_repr

_BERT_LAYER = EncoderLayerNames(
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    mlp=MLPNames(("intermediate.dense",), "output.dense"),
    mlp_norm="output.LayerNorm",
)
_DISTILBERT_LAYER = EncoderLayerNames(
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    mlp=MLPNames(("ffn.lin1",), "ffn.lin2"),
    mlp_norm="output_layer_norm",
)
_DISTILBERT_EPS = 1e-12
_OTHER_HEADS = ("cls.*", "lm_head.*", "vocab_transform.*", "vocab_layer_norm.*", "vocab_projector.*", "qa_outputs.*")


def bert(ctx: BuildContext) -> PoolingModel:
    prefix, eps, num_types = _prefix(ctx, "bert."), ctx.number("layer_norm_eps"), ctx.size("type_vocab_size")
    embedding = EncoderEmbedding(ctx, f"{prefix}embeddings", eps, num_types, reads_token_types=num_types > 1)
    return _with_head(ctx, _bert_encoder(ctx, prefix, embedding), f"{prefix}pooler.dense", "tanh", "classifier")


def roberta(ctx: BuildContext) -> PoolingModel:
    prefix, eps = _prefix(ctx, "roberta."), ctx.number("layer_norm_eps")
    position_ids = partial(_roberta_position_ids, first_position(ctx.config) - 1)
    embedding = EncoderEmbedding(
        ctx, f"{prefix}embeddings", eps, ctx.size("type_vocab_size"), position_ids=position_ids
    )
    ctx.weights.skip(f"{prefix}pooler.*")
    return _with_head(ctx, _bert_encoder(ctx, prefix, embedding), "classifier.dense", "tanh", "classifier.out_proj")


def distilbert(ctx: BuildContext) -> PoolingModel:
    prefix, activation = _prefix(ctx, "distilbert."), read_activation(ctx, "activation")
    embedding = EncoderEmbedding(ctx, f"{prefix}embeddings", _DISTILBERT_EPS)
    names = (f"{prefix}transformer.layer.{index}" for index in range(ctx.num_layers))
    layers = [EncoderLayer(ctx, name, _DISTILBERT_LAYER, activation, _DISTILBERT_EPS) for name in names]
    return _with_head(ctx, Encoder(ctx, embedding, layers), "pre_classifier", "relu", "classifier")


def _prefix(ctx: BuildContext, with_head: str) -> str:
    return with_head if f"{with_head}embeddings.word_embeddings.weight" in ctx.weights else ""


def _bert_encoder(ctx: BuildContext, prefix: str, embedding: EncoderEmbedding) -> Encoder:
    ctx.refuse_options("add_cross_attention")
    if (kind := ctx.config.get("position_embedding_type") or "absolute") != "absolute":
        raise SetupError(f"The model's position_embedding_type is {short_repr(kind)}; steadylm supports only absolute.")
    activation, eps = read_activation(ctx), ctx.number("layer_norm_eps")
    names = (f"{prefix}encoder.layer.{index}" for index in range(ctx.num_layers))
    return Encoder(ctx, embedding, [EncoderLayer(ctx, name, _BERT_LAYER, activation, eps) for name in names])


def _with_head(ctx: BuildContext, encoder: Encoder, hidden: str, activation: Activation, out: str) -> PoolingModel:
    """All three classify with two layers over the first token. An embedding uses neither, even if they are stored."""
    assert ctx.pooling
    ctx.weights.skip(*_OTHER_HEADS)
    if not ctx.pooling.has_classifier:
        ctx.weights.skip(f"{hidden}.*", "classifier.*")
        return PoolingModel(ctx, encoder)
    size = ctx.hidden_size
    head = HeadLayer(ctx, hidden, size, size, activation), classifier_layer(ctx, out)
    return PoolingModel(ctx, encoder, head)


def _roberta_position_ids(pad_id: int, token_ids: Tensor, positions: Tensor) -> Tensor:
    """Positions count from `pad_id + 1`. As in transformers, a pad token gets `pad_id` and is not counted."""
    is_counted = (token_ids != pad_id).long()
    counts, firsts = is_counted.cumsum(0), torch.arange(len(positions), device=positions.device) - positions
    return (counts - (counts - is_counted)[firsts]) * is_counted + pad_id
