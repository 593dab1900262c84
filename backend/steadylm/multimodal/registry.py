"""Which models read images, and with which processor. The frontend and the engine both decide with this."""

import contextlib
import pkgutil
from typing import TYPE_CHECKING, Any

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers, read_json
from steadylm.config.settings import Settings
from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from steadylm.multimodal.processor import ImageProcessor

_SMOLVLM, _QWEN = "smolvlm:SmolVLMImageProcessor", "qwen:QwenImageProcessor"
_PROCESSORS = {
    "gemma3": "gemma:Gemma3ImageProcessor",
    "gemma4": "gemma:Gemma4ImageProcessor",
    "gemma4_unified": "gemma:Gemma4ImageProcessor",  # its encoder rearranges the patches itself
    "idefics3": _SMOLVLM,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": _SMOLVLM,
}
"""By `model_type`. These are names, so that a text model's server imports neither Pillow nor the processors."""


def why_no_images(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """None if the server takes images. Otherwise a clause for an error, such as "the model reads only text"."""
    config = checkpoint.config
    if not isinstance(config.get("vision_config"), dict):
        return "the model reads only text"
    if config["model_type"] not in _PROCESSORS:
        return f"steadylm serves only the text half of {config['model_type']} models"
    if not settings.takes_images:
        return "images are turned off on this server (enable_images, max_images_per_request)"
    if _processor_config(checkpoint) is None:
        return "the model's folder has no preprocessor_config.json"
    if _lacks_vision_weights(checkpoint):
        return "the checkpoint has no weights for its vision encoder"
    return None


def load_image_processor(checkpoint: Checkpoint, settings: Settings) -> "ImageProcessor | None":
    """None if `why_no_images` has a reason. The vision encoder is then not loaded either."""
    if why_no_images(checkpoint, settings):
        return None
    processor: ImageProcessor = _processor_class(checkpoint)(checkpoint, _processor_config(checkpoint), settings)
    return processor


def image_processor_options(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any] | None:
    """What the model's image processor is built from, even if images are turned off. None if it has no processor."""
    config = checkpoint.config
    if not isinstance(config.get("vision_config"), dict) or config["model_type"] not in _PROCESSORS:
        return None
    try:
        stored = _processor_config(checkpoint)
    except SetupError:  # the model can still serve text
        return None
    taken = _processor_class(checkpoint).options
    given = {name: value for name, value in settings.mm_processor_kwargs.items() if name in taken}
    return None if stored is None else stored | given


def _processor_class(checkpoint: Checkpoint) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{_PROCESSORS[checkpoint.config['model_type']]}")


def _processor_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """transformers now nests it in processor_config.json. Earlier releases gave it a file of its own."""
    nesting, own = checkpoint.folder / "processor_config.json", checkpoint.folder / "preprocessor_config.json"
    if nesting.exists() and isinstance(nested := read_json(nesting).get("image_processor"), dict):
        return nested
    return read_json(own) if own.exists() else None


def _lacks_vision_weights(checkpoint: Checkpoint) -> bool:
    """Some fine-tunes drop the encoder's tensors and keep its config. Weights that are not there yet may have them."""
    with contextlib.suppress(SetupError):
        names = checkpoint.weight_map() or read_headers(checkpoint.weight_files())
        return not any("vision" in name or "visual" in name for name in names)
    return False
