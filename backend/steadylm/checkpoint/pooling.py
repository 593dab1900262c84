"""Whether a checkpoint is an embedding model or a reranker, and how its hidden states become a vector or a score.

The answer comes from config.json, from the files that sentence-transformers saves, and from the settings `task` and
`pooling_type`. Whatever those files ask for and steadylm lacks is refused, because it would change the result.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from steadylm.checkpoint.checkpoint import SINGLE_FILE, Checkpoint, TensorInfo, read_headers, read_json
from steadylm.checkpoint.config_defaults import NATIVE_MODEL_DEFAULTS
from steadylm.checkpoint.model_types import first_position, is_encoder, model_class
from steadylm.checkpoint.module_list import MODULES_FILE, Module, read_modules
from steadylm.config.settings import SETTINGS, Settings
from steadylm.system.errors import SetupError, short_repr

PoolingType = Literal["cls", "mean", "last", "max"]
HeadActivation = Literal["tanh", "gelu_erf", "relu", "silu"]

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
_POOLING_TYPES: dict[str, PoolingType] = {"cls": "cls", "mean": "mean", "lasttoken": "last", "max": "max"}
_POOLING_FLAGS = {  # how sentence-transformers stored `pooling_mode` before it had that key
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: dict[str, HeadActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "GELU": "gelu_erf",
    "ReLU": "relu",
    "SiLU": "silu",
}
_UNSUPPORTED_TRANSFORMER_KEYS = (
    "query_length",
    "document_length",
    "query_expansion",
    "processing_kwargs",
    "processor_kwargs",
    "tokenizer_args",
    "tokenizer_name_or_path",
    "config_kwargs",
    "config_args",
)
_UNSUPPORTED_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
_GENERATION_SETTINGS = (
    "speculative_decoding_type",
    "lora",
    "lora_update_dir",
    "weights_update_dir",
    "enable_attention_dp",
)


class DenseConfig(NamedTuple):
    """A linear layer after pooling, whose weights are in a folder of their own."""

    path: str
    in_features: int
    out_features: int
    bias: bool
    activation: HeadActivation | None


@dataclass(frozen=True)
class PoolingConfig:
    task: Literal["embed", "score"]
    pooling_type: PoolingType
    is_encoder: bool
    max_seq_len: int
    """The most tokens of an input, special ones included. `Capacity.max_seq_len` is lower if the KV cache is small."""
    output_size: int
    """The features of an embedding, or the labels of a classifier."""
    normalize: bool = False
    """The default of `PoolingParams.normalize`."""
    default_dimensions: int | None = None
    """The default of `PoolingParams.dimensions`."""
    sigmoid: bool = False
    """The default of `PoolingParams.sigmoid`."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """Texts to put before an input, by name, such as "query"."""
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """If False, the frontend sets `PoolingParams.num_skipped_tokens` for an input that has a prompt."""
    do_lower_case: bool = False
    has_classifier: bool = False
    """Whether the checkpoint is a `...ForSequenceClassification` whose head makes the scores."""
    dense_layers: tuple[DenseConfig, ...] = ()
    trailing_pad_id: int | None = None
    """As in transformers, a decoder's classifier reads the last token that is not this one."""

    def check_has_api(self) -> None:
        """The engine can run a classifier with several labels, but no route or tensor returns their scores."""
        if self.task == "score" and self.output_size != 1:
            raise SetupError(
                f"The model is a classifier with {self.output_size} labels, and a reranker must have one; steadylm has"
                " no classification API. To embed with the rest of the model, set task to embed."
            )

    def describe(self) -> str:
        """For example, "embed, with mean pooling, 384 dimensions, normalized"."""
        if self.task == "score":
            return f"score, as {'the sigmoid of a logit' if self.sigmoid else 'a logit'}"
        size, scale = self.default_dimensions or self.output_size, "normalized" if self.normalize else "not normalized"
        return f"embed, with {self.pooling_type} pooling, {size:,} dimensions, {scale}"

    def pooled_positions(self, token_ids: Sequence[int], num_skipped_tokens: int = 0) -> range:
        """The positions whose hidden states are pooled. There is at least one, even if all tokens are to be skipped."""
        end = len(token_ids)
        if self.pooling_type == "last":
            while end > 1 and token_ids[end - 1] == self.trailing_pad_id:
                end -= 1
            return range(end - 1, end)
        start = min(num_skipped_tokens, end - 1)
        return range(start, start + 1 if self.pooling_type == "cls" else end)


def read_pooling_config(folder: Path, settings: Settings) -> PoolingConfig | None:
    """Returns None for a model that generates text. The weights need not be in the folder."""
    return pooling_config_of(Checkpoint.open(folder), settings)


def pooling_config_of(checkpoint: Checkpoint, settings: Settings) -> PoolingConfig | None:
    task = _choose_task(checkpoint, settings)
    if task == "generate":
        if settings.pooling_type != "auto":
            raise SetupError("pooling_type is for embedding models, and this one generates text; set task to embed.")
        return None
    folder, config = checkpoint.folder, checkpoint.config
    _check_model(config)
    _check_settings(settings, is_encoder(config))
    modules, transformer = read_modules(folder), _read_transformer_config(folder)
    described = _read_optional(folder / _MODEL_FILE)
    _check_modules(modules)
    has_classifier = task == "score" and _is_classifier(config)
    if has_classifier:
        modules = []
    pooling = next((read_json(folder / each.path / "config.json") for each in modules if each.kind == "Pooling"), {})
    dense_layers = tuple(_read_dense_layers(checkpoint, modules))
    if has_classifier:
        output_size = _count_labels(checkpoint)
    else:
        output_size = dense_layers[-1].out_features if dense_layers else checkpoint.size("hidden_size")
    prompts, default_prompt_name = _read_prompts(described)
    return PoolingConfig(
        task=task,
        pooling_type=_choose_pooling_type(pooling, settings, is_encoder(config), has_classifier),
        is_encoder=is_encoder(config),
        max_seq_len=_choose_max_seq_len(checkpoint, transformer, settings),
        output_size=output_size,
        normalize=any(each.kind == "Normalize" for each in modules),
        default_dimensions=_optional_size(described, "truncate_dim", _MODEL_FILE),
        sigmoid=task == "score" and _scores_with_sigmoid(config, described, output_size),
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        include_prompt=bool(pooling.get("include_prompt", True)),
        do_lower_case=bool(transformer.get("do_lower_case")),
        has_classifier=has_classifier,
        dense_layers=dense_layers,
        trailing_pad_id=config.get("pad_token_id") if has_classifier else None,
    )


def dense_tensors(folder: Path, pooling: PoolingConfig) -> dict[str, TensorInfo]:
    """Describes the Dense modules' tensors, under names such as "2_Dense/linear.weight"."""
    tensors: dict[str, TensorInfo] = {}
    for layer in pooling.dense_layers:
        if not (file := folder / layer.path / SINGLE_FILE).exists():
            raise SetupError(
                f"{file} is missing. Pickles (.bin) can run code and are never loaded; open the model in"
                " sentence-transformers and write it with save_pretrained."
            )
        tensors |= {f"{layer.path}/{name}": info for name, info in read_headers([file]).items()}
    return tensors


def _is_classifier(config: Mapping[str, Any]) -> bool:
    return model_class(config).endswith("ForSequenceClassification")


def _choose_task(checkpoint: Checkpoint, settings: Settings) -> Literal["generate", "embed", "score"]:
    config = checkpoint.config
    if settings.task == "generate":
        if is_encoder(config) or _is_classifier(config):
            name = model_class(config) or config["model_type"]
            raise SetupError(
                f"The model is a {short_repr(name)}, which embeds or scores and cannot generate text. Leave task out,"
                " and serve it without --model-repository or write a repository for it with `steadylm init`."
            )
        return "generate"
    has_pooling = any(each.kind == "Pooling" for each in read_modules(checkpoint.folder))
    is_cross_encoder = _read_optional(checkpoint.folder / _MODEL_FILE).get("model_type") == "CrossEncoder"
    can_score = _is_classifier(config) or (has_pooling and is_cross_encoder)
    if settings.task == "score" and not can_score:
        raise SetupError(
            "task is score, which needs a cross-encoder such as a BertForSequenceClassification, and the model is"
            f" {short_repr(model_class(config) or config['model_type'])}; set task to auto."
        )
    if settings.task != "auto":
        return "score" if settings.task == "score" else "embed"
    if can_score:
        return "score"
    if not has_pooling and model_class(config).endswith(_UNSUPPORTED_HEADS):
        raise SetupError(
            f"The model is a {short_repr(model_class(config))}, whose head steadylm lacks. To embed with the rest of"
            " the model, set task to embed."
        )
    # The class alone does not decide, because some checkpoints with an LM head call themselves a bare `LlamaModel`.
    is_asked_to_pool = is_bare_model(config) and settings.pooling_type != "auto"
    return "embed" if has_pooling or is_encoder(config) or is_asked_to_pool else "generate"


def is_bare_model(config: Mapping[str, Any]) -> bool:
    """Whether config.json names a class without a head, such as `Qwen3Model`."""
    return model_class(config).endswith("Model") and not model_class(config).endswith("HeadModel")


def _check_model(config: Mapping[str, Any]) -> None:
    if not is_encoder(config) and config["model_type"] not in NATIVE_MODEL_DEFAULTS:
        model_type = short_repr(config["model_type"])
        problem = f"Embedding and scoring need one of steadylm's own architectures, not {model_type}."
    elif any(str(key).startswith("AutoModel") for key in config.get("auto_map") or ()):
        problem = "The model needs the code that comes with the checkpoint (auto_map), which is never run."
    elif config.get("is_causal") is False and not is_encoder(config):
        problem = "The model's config.json sets is_causal to false, and steadylm's decoders are all causal."
    else:
        return
    if not is_encoder(config) and not _is_classifier(config):
        problem += " To generate text with the model, set task to generate."
    raise SetupError(problem)


def _check_settings(settings: Settings, encoder: bool) -> None:
    for name in _GENERATION_SETTINGS:
        if getattr(settings, name):
            raise SetupError(f"{SETTINGS[name].key} is not for an embedding model or a reranker; leave it out.")
    if settings.tp_size > 1:
        raise SetupError(f"tp_size {settings.tp_size} is not for an embedding model or a reranker; use dp_size.")
    for name in ("kv_cache_dtype", "kv_cache_host_cache_size") if encoder else ():
        if getattr(settings, name) != SETTINGS[name].default:
            raise SetupError(f"{SETTINGS[name].key} is not for an encoder, which has no KV cache; leave it out.")


def _check_modules(modules: Sequence[Module]) -> None:
    """The supported order is Transformer, Pooling, any number of Dense, and Normalize."""
    predecessors = {"Pooling": ("Transformer",), "Dense": ("Pooling", "Dense"), "Normalize": ("Pooling", "Dense")}
    for index, module in enumerate(modules):
        if index == 0:
            is_supported = module.kind == "Transformer"
        else:
            is_supported = modules[index - 1].kind in predecessors.get(module.kind, ())
        if not is_supported:
            raise SetupError(
                f"The model's {MODULES_FILE} has {short_repr(module.kind, 120)} in place {index + 1}. steadylm supports"
                " sentence-transformers' Transformer, Pooling, Dense and Normalize, in that order."
            )
    if modules and modules[0].path:
        raise SetupError(
            f"The model's Transformer module is in the subfolder {short_repr(modules[0].path)}; open the model in"
            " sentence-transformers and write it with save_pretrained."
        )


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _optional_size(config: Mapping[str, Any], key: str, file: str) -> int | None:
    if (value := config.get(key)) is not None and (type(value) is not int or value < 1):
        raise SetupError(f"{key} in the model's {file} must be a positive number, not {short_repr(value)}.")
    return value


def _read_transformer_config(folder: Path) -> dict[str, Any]:
    name = next((each for each in _TRANSFORMER_FILES if (folder / each).exists()), _TRANSFORMER_FILES[0])
    config = _read_optional(folder / name)
    for key in _UNSUPPORTED_TRANSFORMER_KEYS:
        if config.get(key):
            raise SetupError(f"The model's {name} sets {key}, which steadylm lacks.")
    if isinstance(modalities := config.get("modality_config"), dict):
        if "message" in modalities:
            raise SetupError(
                f"The model's {name} puts inputs in a chat template (modality_config), as steadylm cannot."
            )
        output = text.get("method_output_name") if isinstance(text := modalities.get("text"), dict) else None
        if output not in ("last_hidden_state", "logits"):
            raise SetupError(f"The model's {name} takes the output {short_repr(output)}, which steadylm lacks.")
    _optional_size(config, "max_seq_length", name)
    return config


def _choose_pooling_type(
    pooling: Mapping[str, Any], settings: Settings, encoder: bool, has_classifier: bool
) -> PoolingType:
    if has_classifier:
        trained: PoolingType = "cls" if encoder else "last"
        if settings.pooling_type not in ("auto", trained):
            raise SetupError(f"pooling_type is {settings.pooling_type}, and this classifier needs {trained}; use auto.")
        return trained
    if settings.pooling_type != "auto":
        return cast(PoolingType, settings.pooling_type)
    if not pooling:
        return "mean" if encoder else "last"
    modes = pooling.get("pooling_mode") or [mode for key, mode in _POOLING_FLAGS.items() if pooling.get(key)] or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING_TYPES:
        raise SetupError(
            f"The model's pooling mode is {short_repr(mode)}; steadylm supports one of {', '.join(_POOLING_TYPES)}."
        )
    return _POOLING_TYPES[mode]


def _choose_max_seq_len(checkpoint: Checkpoint, transformer: Mapping[str, Any], settings: Settings) -> int:
    """The setting may raise the limit that sentence-transformers' files give, up to the model's positions."""
    limit = settings.max_seq_len or transformer.get("max_seq_length")
    if limit and not is_encoder(checkpoint.config):
        return limit  # RoPE scaling may extend a decoder's positions, so the engine checks this
    if not limit:
        limit = _read_optional(checkpoint.folder / "tokenizer_config.json").get("model_max_length")
    positions = checkpoint.size("max_position_embeddings") - first_position(checkpoint.config)
    if positions < 1:
        raise SetupError("The model's max_position_embeddings leaves no position after its pad_token_id.")
    return int(min(limit, positions)) if isinstance(limit, int | float) and limit >= 1 else positions


def _count_labels(checkpoint: Checkpoint) -> int:
    labels = checkpoint.config.get("id2label")
    return len(labels) if labels and isinstance(labels, dict) else checkpoint.size("num_labels", 2)


def _torch_class(path: object, supported: Collection[str], file: str) -> str:
    """Returns the name in a path such as "torch.nn.modules.activation.Tanh"."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in supported:
        raise SetupError(
            f"The model's {file} has the activation {short_repr(path, 120)}; steadylm supports {', '.join(supported)}."
        )
    return name


def _read_dense_layers(checkpoint: Checkpoint, modules: Sequence[Module]) -> Iterator[DenseConfig]:
    in_features = checkpoint.size("hidden_size")
    for path in (module.path for module in modules if module.kind == "Dense"):
        file = f"{path}/config.json"
        config = read_json(checkpoint.folder / file)
        if config.get("use_residual"):
            raise SetupError(f"The model's {file} sets use_residual, which steadylm lacks.")
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding", "scores"):
                raise SetupError(f"The model's {file} sets {key} to {short_repr(config[key])}, which steadylm lacks.")
        out_features = _optional_size(config, "out_features", file)
        if config.get("in_features") != in_features or not out_features:
            raise SetupError(f"The model's {file} must have out_features, and in_features of {in_features}.")
        activation = _torch_class(config.get("activation_function", "torch.nn.Tanh"), _DENSE_ACTIVATIONS, file)
        yield DenseConfig(
            path, in_features, out_features, bool(config.get("bias", True)), _DENSE_ACTIVATIONS[activation]
        )
        in_features = out_features


def _scores_with_sigmoid(config: Mapping[str, Any], described: Mapping[str, Any], num_labels: int) -> bool:
    """Looks in the three places where releases of sentence-transformers have stored the activation, newest first."""
    nested = config.get("sentence_transformers")
    for file, path in (
        (_MODEL_FILE, described.get("activation_fn")),
        ("config.json", nested.get("activation_fn") if isinstance(nested, dict) else None),
        ("config.json", config.get("sbert_ce_default_activation_function")),
    ):
        if path:
            return _torch_class(path, ("Identity", "Sigmoid"), file) == "Sigmoid"
    return num_labels == 1


def _read_prompts(described: Mapping[str, Any]) -> tuple[dict[str, str], str | None]:
    prompts, default_name = described.get("prompts") or {}, described.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise SetupError(f"prompts in the model's {_MODEL_FILE} must map names to texts.")
    if default_name is not None and default_name not in list(prompts):
        raise SetupError(f"default_prompt_name in the model's {_MODEL_FILE} is not one of its prompts.")
    return {name: text or "" for name, text in prompts.items()}, default_name
