"""What config.json, sentence-transformers' files and the settings say about pooling. No weights are needed."""

import json

import pytest
from transformers import AutoConfig

from steadylm.checkpoint.config_defaults import ENCODER_DEFAULTS
from steadylm.checkpoint.pooling import read_pooling_config
from steadylm.config.settings import Settings
from steadylm.engine.dry_run import check_checkpoint
from steadylm.launcher.model_files import task_of
from steadylm.system.errors import SetupError
from tests.support.pooling_checkpoints import write_modules

BERT = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 8}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "relevant"}}
QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_size": 8, "max_position_embeddings": 99}
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})
DENSE = {"in_features": 8, "out_features": 4}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def read(tmp_path):
    def read(config, modules=(), files=None, **settings):
        if modules:
            write_modules(tmp_path, *modules)
        for name, content in {"config": config, **(files or {})}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return read_pooling_config(tmp_path, Settings(**settings))

    return read


@pytest.mark.parametrize("model_type", ENCODER_DEFAULTS)
def test_defaults_are_those_of_transformers(model_type):
    config, ours = AutoConfig.for_model(model_type), ENCODER_DEFAULTS[model_type]
    assert ours == {key: getattr(config, key) for key in ours}


@pytest.mark.parametrize(
    ("config", "modules", "settings", "expected"),
    [
        (BERT, (), {}, ("embed", "mean")),
        (
            BERT,
            [("Pooling", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})],
            {},
            ("embed", "cls"),
        ),
        (BERT, [("Pooling", {"pooling_mode": ["max"]})], {}, ("embed", "max")),
        (BERT, [("Pooling", {"pooling_mode": "weightedmean"})], {"pooling_type": "cls"}, ("embed", "cls")),
        (BERT | {"architectures": ["BertLMHeadModel"], "is_decoder": True}, (), {}, None),
        (RERANKER, (), {}, ("score", "cls")),
        (RERANKER, (), {"task": "embed"}, ("embed", "mean")),
        (QWEN, (), {}, None),
        (QWEN, [("LogitScore", {})], {}, None),
        (QWEN, [MEAN], {"task": "generate"}, None),
        (QWEN, [("Pooling", {"pooling_mode_lasttoken": True})], {}, ("embed", "last")),
        (QWEN, (), {"task": "embed"}, ("embed", "last")),
        (QWEN | {"architectures": ["Qwen3Model"]}, (), {}, None),
        (QWEN | {"architectures": ["Qwen3Model"]}, (), {"pooling_type": "mean"}, ("embed", "mean")),
        (QWEN | {"architectures": ["Qwen3ForSequenceClassification"]}, (), {}, ("score", "last")),
        ({"model_type": "gpt2", "architectures": ["GPT2Model"]}, (), {}, None),
        (QWEN | {"architectures": ["Qwen3LMHeadModel"]}, (), {}, None),
    ],
)
def test_the_task_and_the_pooling_type(read, config, modules, settings, expected):
    pooling = read(config, modules, **settings)
    assert (pooling and (pooling.task, pooling.pooling_type)) == expected


def test_everything_that_sentence_transformers_stores_is_read(read):
    modules = ("Pooling", {"pooling_mode": "mean", "include_prompt": False}), ("Dense", DENSE), ("Normalize", None)
    described = {
        "prompts": {"query": "q: "},
        "default_prompt_name": "query",
        "truncate_dim": 2,
        "similarity_fn_name": "dot",
    }
    files = {
        "sentence_bert_config": {"max_seq_length": 7, "do_lower_case": True},
        "config_sentence_transformers": described,
    }
    pooling = read(BERT, modules, files)
    assert (pooling.output_size, pooling.default_dimensions, pooling.max_seq_len) == (4, 2, 7)
    assert (pooling.normalize, pooling.include_prompt, pooling.do_lower_case) == (True, False, True)
    assert (pooling.prompts, pooling.default_prompt_name) == ({"query": "q: "}, "query")
    assert pooling.dense_layers == (("2_Dense", 8, 4, True, "tanh"),)


@pytest.mark.parametrize(
    ("config", "files", "settings", "expected"),
    [
        (BERT, {}, {}, 512),
        (BERT | {"model_type": "xlm-roberta", "max_position_embeddings": 514}, {}, {}, 512),
        (BERT, {"tokenizer_config": {"model_max_length": 1e30}}, {}, 512),
        (BERT, {"tokenizer_config": {"model_max_length": 128}}, {}, 128),
        (
            BERT,
            {"tokenizer_config": {"model_max_length": 128}, "sentence_bert_config": {"max_seq_length": 256}},
            {},
            256,
        ),
        (BERT, {"sentence_bert_config": {"max_seq_length": 256}}, {"max_seq_len": 300}, 300),
        (BERT, {}, {"max_seq_len": 9000}, 512),
    ],
)
def test_the_length_limit(read, config, files, settings, expected):
    assert read(config, (), files, **settings).max_seq_len == expected


@pytest.mark.parametrize(
    ("config", "described", "sigmoid"),
    [
        ({}, {}, True),
        ({"id2label": {"0": "no", "1": "yes"}}, {}, False),
        ({"sbert_ce_default_activation_function": IDENTITY}, {}, False),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, {}, False),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, {"activation_fn": "torch.nn.Sigmoid"}, True),
    ],
)
def test_a_rerankers_activation(read, config, described, sigmoid):
    assert read(RERANKER | config, (), {"config_sentence_transformers": described}).sigmoid is sigmoid


def test_check_and_init_refuse_a_classifier_as_the_server_would(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RERANKER | {"id2label": {"0": "no", "1": "yes"}}))
    settings = Settings(model=str(tmp_path), device="cpu")
    with pytest.raises(SetupError, match="classifier with 2 labels"):
        list(check_checkpoint(settings))
    with pytest.raises(SetupError, match="classifier with 2 labels"):
        task_of(settings)
    assert task_of(Settings(model=str(tmp_path), task="embed")) == "embed"


@pytest.mark.parametrize(
    ("config", "modules", "files", "cause"),
    [
        (BERT, [("Pooling", {"pooling_mode_weightedmean_tokens": True})], {}, "'weightedmean'"),
        (BERT, [("Pooling", {"pooling_mode": ["cls", "mean"]})], {}, r"'cls \+ mean'"),
        (BERT, [("SpladePooling", {})], {}, "'SpladePooling' in place 2"),
        (BERT, [MEAN, ("Normalize", None), ("Dense", DENSE)], {}, "'Dense' in place 4"),
        (BERT, [MEAN, ("Dense", DENSE | {"activation_function": "evil.Tanh"})], {}, "activation 'evil.Tanh'"),
        (BERT, [MEAN, ("Dense", DENSE | {"use_residual": True})], {}, "use_residual"),
        (BERT, [MEAN, ("Dense", DENSE | {"in_features": 9})], {}, "in_features of 8"),
        (BERT, (), {"modules": [{"type": "mine.Transformer", "path": ""}]}, "'mine.Transformer' in place 1"),
        (BERT, (), {"modules": [{"type": "sentence_transformers.models.Pooling", "path": "../x"}]}, "path '../x'"),
        (BERT, (), {"modules": {"type": 1}}, "must hold a JSON list"),
        (BERT, (), {"sentence_bert_config": {"modality_config": {"message": {}}}}, "chat template"),
        (BERT, (), {"sentence_bert_config": {"query_length": 32}}, "query_length"),
        (BERT, (), {"sentence_bert_config": {"max_seq_length": "long"}}, "max_seq_length"),
        (BERT, (), {"config_sentence_transformers": {"default_prompt_name": "query"}}, "default_prompt_name"),
        (BERT | {"auto_map": {"AutoModel": "mine.Model"}}, (), {}, "auto_map"),
        (BERT | {"model_type": "mpnet", "architectures": ["MPNetModel"]}, (), {}, "nor an encoder of bert"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, (), {}, "whose head steadylm lacks"),
        (QWEN | {"is_causal": False}, [MEAN], {}, "is_causal"),
        (QWEN | {"auto_map": {"AutoModel": "mine.Model"}}, [MEAN], {}, "auto_map.*set task to generate"),
        (QWEN | {"model_type": "phi3"}, [MEAN], {}, "own architectures, not 'phi3'"),
        (RERANKER | {"sbert_ce_default_activation_function": "torch.nn.Softmax"}, (), {}, "'torch.nn.Softmax'"),
    ],
)
def test_files_that_ask_for_what_is_lacking_are_refused_by_name(read, config, modules, files, cause):
    with pytest.raises(SetupError, match=cause):
        read(config, modules, files)


@pytest.mark.parametrize(
    ("config", "settings", "cause"),
    [
        (BERT, {"task": "generate"}, "cannot generate text"),
        (BERT, {"task": "score"}, "needs a cross-encoder"),
        (BERT, {"speculative_decoding_type": "NGram"}, "speculative_config.decoding_type"),
        (BERT, {"lora": "a=b"}, "lora"),
        (BERT, {"tp_size": 2}, "tp_size 2"),
        (BERT, {"kv_cache_dtype": "fp8"}, "kv_cache_config.dtype"),
        (BERT, {"kv_cache_host_cache_size": 1}, "host_cache_size"),
        (RERANKER, {"pooling_type": "mean"}, "needs cls"),
        (QWEN, {"pooling_type": "mean"}, "set task to embed"),
    ],
)
def test_settings_that_cannot_apply_are_refused_by_name(read, config, settings, cause):
    with pytest.raises(SetupError, match=cause):
        read(config, **settings)
