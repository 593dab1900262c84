"""Small random checkpoints of the models that read images, engines that serve them, and transformers' answers."""

import hashlib
import io
import pkgutil
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.vision import load_vision
from steadylm.models.tensor_parallel import SINGLE_RANK
from steadylm.protocol.images import ImageInput, TokenSpan
from tests.support.engines import EngineFactory, make_request
from tests.support.hybrids import QWEN3_5, QWEN3_5_MOE
from tests.support.models import SIZES, perturb_norms_and_biases, sentencepiece_tokenizer

IMAGE_TOKEN, SEPARATOR_TOKEN = 0, 4
"""The image token is the tokenizer's `<unk>`."""

_SMOLVLM = {
    "text_config": {"model_type": "llama"},
    # With 6 patches a row, transformers' position ids depend on rounding.
    "vision_config": {
        "hidden_size": 42,
        "intermediate_size": 53,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "image_size": 30,
        "patch_size": 5,
    },
    "scale_factor": 2,
    "processor": (
        "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 30}},
    ),
}
_QWEN_TOWER = {
    "hidden_size": 60,
    "intermediate_size": 53,
    "depth": 3,
    "num_heads": 3,
    "patch_size": 5,
    "num_position_embeddings": 49,
    "out_hidden_size": SIZES["hidden_size"],
}
_QWEN_PROCESSOR = (
    "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    {"patch_size": 5, "size": {"shortest_edge": 400, "longest_edge": 20_000}},
)
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 3, 2]}
_QWEN3_VL = {
    "text_config": {"num_hidden_layers": 3, "rope_parameters": _MROPE},
    "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]},
    "processor": _QWEN_PROCESSOR,
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 38, "mlp_only_layers": [1]}


def _qwen3_5(text_config):
    rope = text_config["rope_parameters"] | {"mrope_section": [2, 2, 1]}
    text_config = text_config | {"rope_parameters": rope}
    return {"text_config": text_config, "vision_config": _QWEN_TOWER, "processor": _QWEN_PROCESSOR}


VISION_MODELS = {
    "idefics3": {"model_type": "idefics3", **_SMOLVLM},
    "qwen3-vl": {"model_type": "qwen3_vl", **_QWEN3_VL},
    "qwen3.5": {"model_type": "qwen3_5", **_qwen3_5(QWEN3_5)},
}
"""One config for each tower. The suite runs these on every kernel backend."""

VISION_VARIANTS = {
    "smolvlm": {"model_type": "smolvlm", **_SMOLVLM},
    "qwen3-vl-moe": {"model_type": "qwen3_vl_moe", **_QWEN3_VL, "text_config": _QWEN3_VL["text_config"] | _EXPERTS},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe", **_qwen3_5(QWEN3_5_MOE)},
}
"""Configs that share their tower with one of `VISION_MODELS`."""


def write_vision_checkpoint(folder, model_type, text_config, vision_config, processor, dtype=torch.bfloat16, **outer):
    """`processor` is the name of a class under `transformers.models`, and its options."""
    tokenizer, spread = sentencepiece_tokenizer(), {"initializer_range": SIZES["initializer_range"]}
    ids = {"vocab_size": len(tokenizer) + 3, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(
        model_type,
        text_config=ids | SIZES | text_config,
        vision_config=spread | vision_config,
        **{"image_token_id": IMAGE_TOKEN, "tie_word_embeddings": False} | spread | outer,
    )
    torch.manual_seed(0)
    perturb_norms_and_biases(AutoModelForImageTextToText.from_config(config)).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _processor_class(processor[0])(**processor[1]).save_pretrained(folder)
    return Path(folder)


def _processor_class(name):
    return pkgutil.resolve_name(f"transformers.models.{name}")


def make_image_request(processor, *parts, **sampling):
    """Each part is some token ids, or an image file. A separator follows each tile, as in every model's prompts."""
    prompt, images = [], []
    for part in parts:
        if not isinstance(part, bytes):
            prompt += part
            continue
        layout, spans = processor.layout(*Image.open(io.BytesIO(part)).size), []
        for _ in range(layout.num_tiles):
            spans.append(TokenSpan(len(prompt), len(prompt) + layout.grid[0] * layout.grid[1]))
            prompt += [*[processor.image_token_id] * (spans[-1].stop - spans[-1].start), SEPARATOR_TOKEN]
        images.append(ImageInput(part, hashlib.sha256(part).digest(), tuple(spans), layout.grid))
    return replace(make_request(prompt, **sampling), images=tuple(images))


class VisionEngineFactory(EngineFactory):
    def __init__(self, folder, kernels=None, **options):
        super().__init__(folder, kernels, **options)
        checkpoint, settings, notices = Checkpoint.open(folder), Settings(model=str(folder)), []
        self.vision = load_vision(checkpoint, settings, self.model, self.kernels, SINGLE_RANK, None, notices.append)
        assert self.vision, notices

    def request(self, *parts, **sampling):
        return make_image_request(self.vision.processor, *parts, **sampling)


def transformers_logits(folder, processor, request, output_ids):
    """The logits that transformers samples each output token from. `processor` is as in `write_vision_checkpoint`."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    images = [Image.open(io.BytesIO(image.data)) for image in request.images]
    inputs = dict(_processor_class(processor[0]).from_pretrained(folder)([images], return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    input_ids = torch.tensor([[*request.prompt_ids, *output_ids]])
    if model.config.model_type not in ("idefics3", "smolvlm"):
        name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (input_ids == model.config.image_token_id).long()
    return model(input_ids=input_ids, **inputs).logits[0, len(request.prompt_ids) - 1 : -1].detach()
