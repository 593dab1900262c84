"""Small random embedding models and rerankers, written by transformers, and an engine to run them."""

import itertools
import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from tests.support.models import SIZES

VOCAB_SIZE, PAD_ID, MAX_SEQ_LEN = 300, 1, 320
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")
_DISTILBERT_SIZES = {"dim": 66, "hidden_dim": 101, "n_layers": 2, "n_heads": 3, "initializer_range": 0.2}
_BERT_SIZES = {
    "hidden_size": 66,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "initializer_range": 0.2,
}
_IDS = itertools.count()


def write_pooling_checkpoint(folder, model_type, kind=AutoModel, **overrides):
    """Returns transformers' model."""
    sizes = _DISTILBERT_SIZES if model_type == "distilbert" else _BERT_SIZES if model_type in ENCODERS else SIZES
    if model_type == "gpt2":
        sizes = {key: size for key, size in _BERT_SIZES.items() if key != "intermediate_size"}
    positions = MAX_SEQ_LEN + (PAD_ID + 1 if model_type in ("roberta", "xlm-roberta", "camembert") else 0)
    shared = {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD_ID, "max_position_embeddings": positions}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes | shared | overrides)).eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        if any(part in name.lower() for part in ("norm", "bias", "ln_")):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def write_modules(folder, *modules):
    """Writes modules.json as sentence-transformers 2 did. Each module after the Transformer is (class, config)."""
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(entries))


def load_builder(folder, **settings):
    device = "auto" if settings.get("kernels") == "triton" else "cpu"
    return EngineBuilder.load(Checkpoint.open(folder), Settings(**{"device": device, "threads": 2} | settings))


def new_engine(builder, batch_slots=8, token_budget=MAX_SEQ_LEN, blocks=400, block_size=4, cpu_blocks=0):
    groups = builder.kv_cache_groups
    max_seq_len = min(MAX_SEQ_LEN, blocks * block_size if groups else token_budget)
    num_blocks = blocks * len(groups)
    return builder.build(
        Capacity(batch_slots, token_budget, max_seq_len, num_blocks, block_size, cpu_blocks, groups=groups)
    )


def pooling_request(token_ids, priority=50, **params):
    number, pooling = next(_IDS), PoolingParams(**params)
    return SequenceRequest(number, number, 0, tuple(token_ids), SamplingParams(), priority=priority, pooling=pooling)


def run_pooling(engine, requests):
    """Returns each request's result, and the last step's statistics."""
    for request in requests:
        engine.scheduler.add(request)
    results = {}
    while engine.has_work:
        step = engine.step()
        results |= {output.sequence_id: np.frombuffer(output.pooled, np.float32) for output in step.outputs}
    return [results[request.id] for request in requests], step.stats
