"""The parts of a fingerprint that come from a model's files and from the settings. The engine adds its own.

Each part is taken from what has been loaded, and not from the files' bytes. So paths, formatting and files that are
never read do not count, and neither does the way in which a value was spelled or arrived at.

Receipts hold these digests. Computing one differently makes every stored receipt fail.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadylm.checkpoint.checkpoint import SINGLE_FILE, Checkpoint
from steadylm.checkpoint.file_digests import tensor_digests
from steadylm.checkpoint.lora import LoRAAdapter
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.checkpoint.pooling import PoolingConfig
from steadylm.config.settings import SETTINGS, Effect, Settings, Topic
from steadylm.multimodal.registry import image_processor_options
from steadylm.protocol.fingerprint import GRAMMAR_LIBRARY_PART, IMAGE_LIBRARY_PART, digest_json
from steadylm.text.pooling_tokenizer import PoolingTokenizer
from steadylm.text.tokenizer import ModelTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Parts = dict[str, str]

_CONFIG_KEYS_WITHOUT_EFFECT = frozenset(
    ("transformers_version", "transformers.js_config", "auto_map", "use_cache", "initializer_range")
)
_CONFIG_KEYS_COUNTED_ELSEWHERE = frozenset(
    ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "compression_config")
)
"""The engine reports the dtype that it computes in. The end tokens and the quantization count as they were parsed."""
_TOKENIZER_KEYS = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "decoder")
_SAMPLE_TEXT = " It's 12345.6 km,\r\n\n\tsaid Zoe\u0308:  \u4f60\u597d \U0001f642 \ufb01\u0130 x_y(CamelCase)"
"""Its token ids count too. They stand in for the version of the tokenizers library, which does not."""


def generation_parts(tokenizer: ModelTokenizer, sampling_defaults: Mapping[str, float]) -> Parts:
    """Returns a generative model's parts, except for `checkpoint_parts` and the engine's."""
    settings, hf_tokenizer, output_format = tokenizer.settings, tokenizer.hf_tokenizer, tokenizer.output_format
    special_tokens = hf_tokenizer.special_tokens_map  # they are a template's variables
    parts = {
        "tokenizer": _tokenizer_digest(hf_tokenizer, special_tokens, sorted(tokenizer.eos_token_ids)),
        "template": digest_json(hf_tokenizer.chat_template),
        "tool_parser": output_format.tool_format,
        "reasoning_parser": output_format.reasoning_format if output_format.has_reasoning else "none",
        GRAMMAR_LIBRARY_PART: metadata.version("llguidance"),
    }
    if sampling_defaults:
        parts["generation_config"] = json.dumps(_canonical(sampling_defaults), sort_keys=True)
    with Pins.of_server().reading(settings, Reader.TOKENIZER):
        parts |= image_parts(Checkpoint.open(Path(settings.model)), settings)
    return parts | settings.changed_values(Effect.ALWAYS)


def image_parts(checkpoint: Checkpoint, settings: Settings) -> Parts:
    """Empty for a model that reads only text. Turning images off changes nothing here, as it only refuses them."""
    if (options := image_processor_options(checkpoint, settings)) is None:
        return {}
    from steadylm.multimodal.libraries import image_library_versions  # a text model's server imports no Pillow

    versions = ", ".join(map(" ".join, sorted(image_library_versions().items())))
    parts = {"image_processor": digest_json(_canonical(options)), IMAGE_LIBRARY_PART: versions}
    for name, value in settings.changed_values(Effect.RESOLVED).items():  # so that a receipt can repeat them
        if SETTINGS[name].topic is Topic.IMAGES:
            without = dataclasses.replace(settings, **{name: SETTINGS[name].default})
            if image_processor_options(checkpoint, without) != options:
                parts[name] = value
    return parts


def pooling_tokenizer_parts(hf_tokenizer: "PreTrainedTokenizerFast", tokenizer: PoolingTokenizer) -> Parts:
    special_tokens = dataclasses.astuple(tokenizer.special_tokens)
    return {"tokenizer": _tokenizer_digest(hf_tokenizer, special_tokens, tokenizer.truncation_side)}


def pooling_parts(config: PoolingConfig, settings: Settings) -> Parts:
    """`max_seq_len` counts here, unlike for generation, because an input that is cut to it gets other values."""
    pooling = dataclasses.asdict(config)
    named = {name: str(pooling.pop(name)) for name in ("task", "pooling_type", "max_seq_len")}
    pooling["dense_layers"] = [layer._replace(path="") for layer in config.dense_layers]
    return settings.changed_values(Effect.ALWAYS) | named | {"pooling": digest_json(pooling)}


def pinned_checkpoint_parts(settings: Settings, pooling: PoolingConfig | None = None) -> Parts:
    """Returns the parts of the checkpoint that the server started with. It waits until `Pins` has hashed the files."""
    pins, folder = Pins.of_server(), Path(settings.model)
    with pins.reading(settings, Reader.ENGINE):
        parts = checkpoint_parts(Checkpoint.open(folder), pins.tensor_digests)
        if pooling and pooling.dense_layers:
            files = [folder / layer.path / SINGLE_FILE for layer in pooling.dense_layers]
            parts["weights"] = digest_json([parts["weights"], *(pins.tensor_digests([file]) for file in files)])
    return parts


def checkpoint_parts(
    checkpoint: Checkpoint, hash_tensors: Callable[[Iterable[Path]], list[str]] = tensor_digests
) -> Parts:
    quantization = checkpoint.quant_config and dataclasses.replace(checkpoint.quant_config, weights_file=None)
    config = [_effective_config(checkpoint.config), quantization and dataclasses.asdict(quantization)]
    return {"weights": digest_json(hash_tensors(checkpoint.weight_files())), "config": digest_json(_canonical(config))}


def adapter_digest(adapter: LoRAAdapter) -> str:
    """Hashes a LoRA adapter's tensors and scales. Its name and the rest of its config cannot change an answer."""
    scales = {name: target.scale for name, target in adapter.targets.items()}
    return digest_json([tensor_digests([adapter.file]), _canonical(scales)])


def _effective_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Any key that is not known to have no effect counts. transformers begins its own notes with an underscore."""
    return {
        key: _effective_config(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key not in _CONFIG_KEYS_WITHOUT_EFFECT | _CONFIG_KEYS_COUNTED_ELSEWHERE
    }


def _tokenizer_digest(tokenizer: "PreTrainedTokenizerFast", *others: Any) -> str:
    """Hashes the tokenizer as the library writes it out, which includes whatever transformers has patched."""
    backend = tokenizer.backend_tokenizer
    written = json.loads(backend.to_str())
    definition = {key: written.get(key) for key in _TOKENIZER_KEYS}
    # Releases of the library add options to the model that are off by default.
    options = definition["model"].items()
    definition["model"] = {key: value for key, value in options if value is not None and value is not False}
    if backend.encode_special_tokens:  # transformers' `split_special_tokens`, which the library does not write out
        definition["encode_special_tokens"] = True
    return digest_json([definition, backend.encode(_SAMPLE_TEXT).ids, *others])


def _canonical(value: Any) -> Any:
    """JSON has one type of number, so `10000.0` becomes `10000`."""
    if isinstance(value, Mapping):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
