"""The language model of SmolVLM and Idefics3, which is a Llama. `models/vision/smolvlm.py` has their tower."""

from steadylm.models.architectures.llama import llama
from steadylm.models.context import BuildContext
from steadylm.models.decoder import Decoder
from steadylm.models.vision.towers import SMOLVLM
from steadylm.system.errors import SetupError, short_repr


def smolvlm(ctx: BuildContext) -> Decoder:
    text_config = ctx.config.get("text_config")
    if isinstance(text_config, dict) and (text_type := text_config.get("model_type", "llama")) != "llama":
        raise SetupError(f"The language model's type is {short_repr(text_type)}; for SmolVLM, steadylm has only llama.")
    ctx.weights.skip(*SMOLVLM.tensors)
    return llama(ctx, prefix="model.text_model.")
