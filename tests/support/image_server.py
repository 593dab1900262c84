"""A tiny model that reads images, with a tokenizer and a chat template for them."""

from tests.support.image_files import chat_template
from tests.support.models import sentencepiece_tokenizer
from tests.support.vision import VISION_MODELS, write_vision_checkpoint

MAX_IMAGE_BYTES = 9 * 2**20
SETTINGS = {
    "kv_cache_max_tokens": "2048",
    "kv_cache_tokens_per_block": "8",
    "stream_interval": "1",
    "max_images_per_request": "3",
    "max_image_bytes": str(MAX_IMAGE_BYTES),
    "max_image_pixels": "1000000",
}


def write_image_model(folder):
    """A Qwen3-VL. Its tokenizer is in the subfolder `tokenizer`, where transformers does not take it for Qwen's."""
    tokenizer, tokens = sentencepiece_tokenizer(), ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    tokenizer.chat_template = chat_template("".join(tokens))
    tokenizer.save_pretrained(folder / "tokenizer")
    image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    return write_vision_checkpoint(folder, **VISION_MODELS["qwen3-vl"], image_token_id=image_token_id)
