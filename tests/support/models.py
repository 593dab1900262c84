"""Tiny checkpoints with random weights, written by transformers."""

import json
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.",
    "def add(first, second):\n    return first + second\n",
    "A server that stays up gives the same answer under any load. user assistant 0123456789",
    "naïve café <turn> </s> 你好",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 66,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
"""The tiny model's sizes. No feature count is a multiple of a SIMD vector or a tile, so remainders get tested."""


def sentencepiece_tokenizer():
    """Builds a tokenizer like Llama 2's, with a space marker, byte fallback and a BOS token.

    `<turn>` is an added token that is not flagged as special.
    """
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS[:3], trainers.BpeTrainer(vocab_size=150, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, learnt["merges"])), unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )
    wrapped.add_tokens(["<turn>"])
    return wrapped


def perturb_norms_and_biases(model):
    """Norms and biases start as all ones or all zeros, which would hide a mistake.

    So would the decay rates of recurrent layers, with which most heads forget everything within a token or two.
    """
    for name, tensor in model.state_dict().items():
        if any(part in name for part in ("norm", "bias", "ln_", "scal")) or name.endswith(".D"):
            tensor += 0.1 * torch.randn_like(tensor)
        elif name.endswith(".A_log"):
            tensor.copy_(torch.linspace(-6, 0, len(tensor))[torch.randperm(len(tensor))])
    return model


def write_tiny_model(folder, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    tokenizer = sentencepiece_tokenizer()
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**{"vocab_size": len(tokenizer) + 3} | SIZES | overrides))
    perturb_norms_and_biases(model).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def write_scripted_model(folder, script):
    """A model that answers any prompt with the pieces of `script`, a token each, and then ends.

    Its layers add nothing, so each token alone decides the next. The pieces must all differ.
    """
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken(piece, normalized=False, special=piece.startswith("<tool")) for piece in script])
    recital, size = [*tokenizer.convert_tokens_to_ids(script), tokenizer.eos_token_id], 32
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=size, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
    ).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    steps = torch.eye(size)[: len(recital)]
    model.model.embed_tokens.weight[:] = steps[0]
    model.model.embed_tokens.weight[recital[:-1]] = steps[1:]
    model.lm_head.weight[recital] = 10 * steps
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def flip_last_bit(path):
    """Changes a file in place, so that it keeps its size and its inode."""
    with open(path, "r+b") as file:
        file.seek(-1, 2)
        last = file.read(1)[0]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))
