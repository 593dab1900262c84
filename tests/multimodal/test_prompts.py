"""Prompts with images have the token ids and the pixels that transformers' processors give."""

import io
import json
import pkgutil
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from transformers import ProcessorMixin

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import find_folder
from steadylm.config.settings import Settings, format_lora_setting
from steadylm.frontend.image_inputs import ImageInputs
from steadylm.frontend.input_processor import InputProcessor
from steadylm.multimodal.prompt_encoder import MultimodalEncoder
from steadylm.multimodal.registry import load_image_processor, why_no_images
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.request import PromptInputs
from steadylm.system.errors import SetupError
from steadylm.text.tokenizer import ModelTokenizer
from tests.support.image_files import base64_of, chat_template, data_url, png
from tests.support.models import sentencepiece_tokenizer

IMAGE = {"type": "image"}
WIDE, TALL, SQUARE = png(97, 40), png(33, 120, seed=1), png(20, 20, seed=2)


class Family(NamedTuple):
    processor: str
    image_processor: str
    options: dict
    tokens: dict
    """By the tokenizer's name for each."""
    token_keys: dict
    """From a key of config.json to one of `tokens`."""
    config: dict
    image_text: str


FAMILIES = {
    "gemma3": Family(
        "gemma3.processing_gemma3:Gemma3Processor",
        "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
        {"size": {"height": 28, "width": 28}},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"boi_token_index": "boi_token", "eoi_token_index": "eoi_token", "image_token_index": "image_token"},
        {"vision_config": {"image_size": 28}},
        "<start_of_image>",
    ),
    "gemma4": Family(
        "gemma4.processing_gemma4:Gemma4Processor",
        "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
        {"patch_size": 2, "max_soft_tokens": 70},
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        {"boi_token_id": "boi_token", "eoi_token_id": "eoi_token", "image_token_id": "image_token"},
        {"vision_config": {"patch_size": 2}},
        "<|image|>",
    ),
    "qwen3_5": Family(
        "qwen3_vl.processing_qwen3_vl:Qwen3VLProcessor",
        "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
        {"patch_size": 5, "size": {"shortest_edge": 900, "longest_edge": 2500}},
        {
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
            "image_token": "<|image_pad|>",
        },
        {"image_token_id": "image_token"},
        {"vision_config": {"patch_size": 5}},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}


def transformers_class(name):
    return pkgutil.resolve_name(f"transformers.models.{name}")


def write_family(folder, model_type):
    """All files but the weights. Beside the config, transformers would take the tokenizer for the family's own."""
    family, tokenizer = FAMILIES[model_type], sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(family.tokens.values())})
    tokenizer.chat_template = chat_template(family.image_text)
    tokenizer.pad_token = "<unk>"
    tokenizer.init_kwargs |= family.tokens
    tokenizer.save_pretrained(folder / "tokenizer")
    ids = {key: tokenizer.convert_tokens_to_ids(family.tokens[name]) for key, name in family.token_keys.items()}
    config = {"model_type": model_type, "text_config": {"vocab_size": len(tokenizer)}} | family.config | ids
    (folder / "config.json").write_text(json.dumps(config))
    transformers_class(family.image_processor)(**family.options).save_pretrained(folder)
    return folder


class Model:
    """Our encoder and transformers' processor for one folder."""

    def __init__(self, folder, name):
        self.settings = Settings(model=str(folder))
        if name in FAMILIES:
            self.settings = replace(self.settings, tokenizer=str(folder / "tokenizer"))
        tokenizer = ModelTokenizer.load(self.settings)
        self.encoder, self.vocabulary = MultimodalEncoder(tokenizer), tokenizer.vocabulary
        self.processor = load_image_processor(Checkpoint.open(folder), self.settings)
        self.placeholder = self.processor.placeholder(tokenizer.hf_tokenizer.convert_ids_to_tokens)
        if name == "smolvlm":
            classes = "idefics3.processing_idefics3:Idefics3Processor", self.processor.transformers_class
            others = {"image_seq_len": 64}
        else:
            classes, others = FAMILIES[name][:2], {} if name == "gemma3" else {"video_processor": None}
            others |= {"feature_extractor": None} if name == "gemma4" else {}
        with pytest.MonkeyPatch.context() as patch:  # the processors of video need torchvision
            patch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
            self.reference = transformers_class(classes[0])(
                image_processor=transformers_class(classes[1]).from_pretrained(folder),
                tokenizer=ModelTokenizer.load(self.settings).hf_tokenizer,
                **others,
            )

    def encode(self, messages=None, images=(), **inputs):
        prompt = PromptInputs(messages=messages and json.dumps(messages), images=tuple(images), **inputs)
        return self.encoder.encode([prompt])[0]

    def text(self, tokenized):
        return self.vocabulary.decode(tokenized.input_ids, skip_special_tokens=False)

    def expected(self, messages, images):
        text = self.reference.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        pictures = [[Image.open(io.BytesIO(data)) for data in images]]
        return self.reference(text=[text], images=pictures, add_special_tokens=False)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: write_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}
    folders["smolvlm"] = find_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    models = {name: Model(folder, name) for name, folder in folders.items()}
    yield models
    for model in models.values():
        model.encoder.close()


@pytest.fixture(params=[*FAMILIES, "smolvlm"])
def model(request, models):
    return models[request.param]


@pytest.fixture
def qwen(models):
    return models["qwen3_5"]


def said(role, *parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


def calls(*ids):
    listed = [{"id": each, "type": "function", "function": {"name": "look", "arguments": {"at": each}}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def test_a_chat_has_the_token_ids_of_transformers_processor(model):
    chat = [
        said("system", "Be brief."),
        said("user", IMAGE, "What is this?\n", IMAGE, IMAGE),
        said("assistant", "The dog."),
        said("user", "And this: ", IMAGE, "\nthe fox?"),
    ]
    images = [WIDE, TALL, WIDE, SQUARE]
    tokenized = model.encode(chat, images)
    assert list(tokenized.input_ids) == model.expected(chat, images)["input_ids"][0]
    assert list(tokenized.images) == images


@pytest.mark.parametrize("data", [WIDE, TALL], ids=["wide", "tall"])
def test_the_tiles_are_transformers_pixels_and_fill_the_spans(model, data):
    chat = [said("user", IMAGE)]
    tiles, expected = model.processor.preprocess(data), model.expected(chat, [data])
    pixels, wanted = np.concatenate([tile.ravel() for tile in tiles]), np.asarray(expected["pixel_values"]).ravel()
    assert np.array_equal(pixels, wanted[: len(pixels)])
    assert not wanted[len(pixels) :].any()  # Gemma 4's padding
    layout, ids = model.processor.layout(*Image.open(io.BytesIO(data)).size), expected["input_ids"][0]
    assert len(tiles) == layout.num_tiles
    assert ids.count(model.processor.image_token_id) == len(tiles) * layout.grid[0] * layout.grid[1]


@pytest.mark.parametrize("longest_edge", [25, 30, 70, 120])
def test_smolvlms_tiles_are_counted_as_transformers_cuts_them(tmp_path, longest_edge):
    """transformers' own function for counting rounds differently from its processor."""
    config = {"model_type": "idefics3", "vision_config": {"image_size": 30, "patch_size": 5}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"max_image_size": {"longest_edge": 30}}))
    processor = load_image_processor(Checkpoint.open(tmp_path), Settings(mm_longest_edge=longest_edge))
    rng = random.Random(longest_edge)
    for size in [(1, 1), (400, 1), (1, 400), *((rng.randint(1, 90), rng.randint(1, 90)) for _ in range(40))]:
        assert len(processor.preprocess(png(*size))) == processor.layout(*size).num_tiles <= processor.max_tiles


def test_no_image_exceeds_the_processors_bounds(model):
    rng = random.Random(0)
    for _ in range(2000):
        short = rng.choice([1, 2, 3, rng.randint(1, 50), rng.randint(1, 5000)])
        layout = model.processor.layout(*rng.sample([short, int(short * 200 ** rng.random())], 2))
        assert 0 < layout.grid[0] * layout.grid[1] <= model.processor.max_tile_tokens
        assert 0 < layout.num_tiles <= model.processor.max_tiles


def test_a_text_that_spells_a_placeholder_stays_text(model):
    spelled = model.placeholder + model.vocabulary.token_bytes(model.processor.image_token_id).decode()
    plain = model.encode([said("user", "a", IMAGE, "b")], [WIDE]).input_ids
    tokenized = model.encode([said("user", f"a{spelled}", IMAGE, f"{spelled}</s>b")], [WIDE])

    def markers(token_ids):
        return [token for token in token_ids if token in model.vocabulary.special_ids]

    assert markers(tokenized.input_ids) == markers(plain)
    assert f"a{spelled}" in model.text(tokenized)
    assert f"{spelled}</s>b" in model.text(tokenized)


def test_text_and_token_ids_take_images_too(model):
    text = f"See {model.placeholder} now"
    expected = model.reference(text=[text], images=[[Image.open(io.BytesIO(WIDE))]])["input_ids"][0]
    for item in (WIDE, base64_of(WIDE).encode(), data_url(WIDE).encode()):
        tokenized = model.encode(text_input=text, images=[item])
        assert (list(tokenized.input_ids), tokenized.images) == (expected, (WIDE,))
    assert list(model.encode(input_ids=tuple(expected), images=[WIDE]).input_ids) == expected
    with pytest.raises(RequestError, match=r"images has images that need \d+ image tokens"):
        model.encode(input_ids=tuple(expected), images=[WIDE, WIDE])
    with pytest.raises(RequestError, match=r"text_input has 1 of the placeholder .* each of 2 images"):
        model.encode(text_input=text, images=[WIDE, WIDE])


def test_truncation_keeps_an_image_whole_or_drops_it(qwen):
    chat, images = [said("user", "the dog", IMAGE, IMAGE, "the fox")], [WIDE, TALL]
    end_id = qwen.vocabulary.added_tokens["<|vision_end|>"]
    whole, numbers_kept = qwen.encode(chat, images).input_ids, set()
    for limit in range(1, len(whole) + 2):
        tokenized = qwen.encode(chat, images, truncate_prompt_tokens=limit)
        ids, text, num_kept = tokenized.input_ids, qwen.text(tokenized), len(tokenized.images)
        assert len(ids) == tokenized.input_lengths <= limit
        assert ids == whole[-len(ids) :]
        assert list(tokenized.images) == images[2 - num_kept :]
        assert text.count("<|vision_start|>") == text.count("<|vision_end|>") == num_kept
        assert len(ids) == min(limit, len(whole)) or whole[-len(ids) - 1] == end_id
        numbers_kept.add(num_kept)
    assert numbers_kept == {0, 1, 2}
    with pytest.raises(RequestError, match="truncate_prompt_tokens is 3, which leaves no token"):
        qwen.encode(text_input=f"a {FAMILIES['qwen3_5'].image_text}", images=[WIDE], truncate_prompt_tokens=3)


def test_images_follow_their_messages_when_a_chat_is_reshaped(qwen):
    image_text = FAMILIES["qwen3_5"].image_text
    results = [said("tool", name, IMAGE, tool_call_id=name) for name in ("second", "first")]
    chat = [said("system", IMAGE), said("user", "Look"), calls("first", "second"), *results]
    images = [SQUARE, TALL, WIDE]

    def encode(source):
        return qwen.encode(chat, images, chat_template=source)

    one_call_a_turn = chat_template(image_text).replace("message.tool_calls or []", "(message.tool_calls or [])[:1]")
    assert encode(one_call_a_turn).images == (SQUARE, WIDE, TALL)
    backwards = chat_template(image_text).replace("in messages", "in messages | reverse")
    assert encode(backwards).images == (WIDE, TALL, SQUARE)
    only_the_users = encode(chat_template(image_text, shown_in="message.role == 'user'"))
    assert only_the_users.images == (SQUARE, TALL, WIDE)
    assert "<turn>tool" not in qwen.text(only_the_users)
    with pytest.raises(RequestError, match=r"has 3 images, but the chat template writes '<\|image_pad\|>' 0 times"):
        encode(chat_template(image_text, shown_in="False"))


@pytest.mark.parametrize(
    ("messages", "images", "message"),
    [
        ([said("user", IMAGE)], [], 'messages has 1 parts of the type "image", and images has 0 files'),
        ([said("user", "Hi")], [WIDE], 'messages has 0 parts of the type "image", and images has 1 files'),
        ([said("user", IMAGE | {"url": "/a.png"})], [WIDE], "has a part of the type 'image' that cannot be read"),
        ([said("user", {"type": "input_audio"})], [], "'input_audio' .*; audio and video are not served"),
        ([said("assistant", IMAGE)], [WIDE], r"messages\[0\] has an image, which an assistant's message cannot"),
        ([said("user", IMAGE, IMAGE)], [WIDE, WIDE[:-40]], r"images\[1\] is damaged or cut short"),
        ([said("user", IMAGE)], [png(201, 1)], r"images\[0\] has 201 by 1 pixels; .* at most 200 times the other"),
        ([said("user", *[IMAGE] * 17)], [WIDE] * 17, r"has 17 images; the limit is 16 \(max_images_per_request\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused_with_the_cause(qwen, messages, images, message):
    with pytest.raises(RequestError, match=message) as refusal:
        qwen.encode(messages, images)
    assert refusal.value.code is ErrorCode.INVALID_INPUT


def test_llm_checks_what_a_direct_caller_sends(qwen):
    inputs, token = (
        ImageInputs(replace(qwen.settings, max_image_bytes=2 * len(WIDE)), 20),
        qwen.processor.image_token_id,
    )
    (square,), (), (wide,) = inputs.read([{"images": row} for row in ([SQUARE], [b""], [WIDE])])
    (located,) = inputs.locate([5, *[token] * 9, 6], [square])
    assert (located.data, located.spans, located.grid) == (SQUARE, ((1, 10),), (3, 3))
    with pytest.raises(RequestError, match="needs 9 image tokens in a row from position 0"):
        inputs.locate([token, 5, *[token] * 8], [square])
    with pytest.raises(RequestError, match="into 21 tokens at once; this server's limit is 20"):
        inputs.locate([token] * 21, [wide])
    with pytest.raises(RequestError, match=r"\(max_image_bytes\)"):
        inputs.read([{"images": [WIDE]}] * 3)
    with pytest.raises(RequestError, match="the engine has not loaded the model's vision encoder"):
        ImageInputs(qwen.settings, 0).read([{"images": [WIDE]}])


def test_an_adapter_of_the_vision_encoder_takes_text_and_refuses_images(qwen, tmp_path):
    text_module, vision_module = "language_model.layers.0.self_attn.q_proj", "visual.blocks.0.attn.qkv"
    adapters, weight = {"text": [text_module], "both": [text_module, vision_module]}, np.ones((2, 2), np.float32)
    for name, modules in adapters.items():
        (folder := tmp_path / name).mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
        tensors = {f"base_model.model.model.{each}.lora_{side}.weight": weight for each in modules for side in "AB"}
        save_file(tensors, folder / "adapter_model.safetensors")
    settings = replace(qwen.settings, lora=format_lora_setting({name: str(tmp_path / name) for name in adapters}))
    processor = InputProcessor(ModelTokenizer.load(settings), None, settings, 64, images=ImageInputs(settings, 20))
    row = {"input_ids": [5, *[qwen.processor.image_token_id] * 9], "images": [SQUARE]}

    _, (sequence,) = processor.process([row | {"adapter": [b"text"]}])
    assert [image.data for image in sequence.request.images] == [SQUARE]
    _, (sequence,) = processor.process([{"input_ids": [5], "adapter": [b"both"]}])
    assert sequence.request.lora_name == "both"
    with pytest.raises(RequestError, match="adapter both adapts the vision encoder") as refusal:
        processor.process([row | {"adapter": [b"both"]}])
    assert refusal.value.code is ErrorCode.INVALID_INPUT


def test_the_reason_for_taking_no_images_is_named(tmp_path, tiny_model):
    def reason(folder, **settings):
        return why_no_images(Checkpoint.open(folder), Settings(**settings))

    folder = write_family(tmp_path, "gemma3")
    assert reason(folder) is None
    assert reason(tiny_model) == "the model reads only text"
    assert "turned off" in reason(folder, enable_images=False)
    assert "turned off" in reason(folder, max_images_per_request=0)
    (folder / "model.safetensors").symlink_to(tiny_model / "model.safetensors")
    assert "no weights for its vision encoder" in reason(folder)
    (folder / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in reason(folder)


def test_the_processors_options_come_from_the_settings(tmp_path):
    folder = write_family(tmp_path, "gemma4")
    own_file = folder / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(f'{{"image_processor": {own_file.read_text()}}}')
    own_file.unlink()
    processor = load_image_processor(Checkpoint.open(folder), Settings(mm_max_soft_tokens=140, mm_max_pixels=9))
    assert (processor.layout(50, 50).grid, processor.unused_options) == ((11, 11), ["max_pixels"])
    with pytest.raises(SetupError, match=r"cannot be set up: .*max_soft_tokens"):
        load_image_processor(Checkpoint.open(folder), Settings(mm_max_soft_tokens=100))
