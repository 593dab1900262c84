"""Gemma 3 and 4 with images: they equal transformers, and keep the same bits under any load."""

import io
import random
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from steadylm.models.vision import layers
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.models.test_architectures import KERNELS
from tests.support.architectures import GEMMA3
from tests.support.capturable_kernels import CapturableCpuKernels
from tests.support.engines import run_requests, run_with_logits
from tests.support.gemma import GEMMA4, GEMMA4_MOE, GEMMA4_UNIFIED
from tests.support.image_files import png
from tests.support.tensor_parallel import assert_same_bits, run_in_tp_group, run_with_logits_and_memory
from tests.support.vision import IMAGE_TOKEN, VisionEngineFactory, write_vision_checkpoint

AUDIO_TOKEN, VIDEO_TOKEN = 290, 291
WIDE, TALL = png(73, 31), png(28, 52, seed=1)

_TOWER = {"hidden_size": 36, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 3, "head_dim": 20, "position_embedding_size": 200}
_UNIFIED_TOWER = {"mm_embed_dim": 38, "output_proj_dims": 38, "mm_posemb_size": 80}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}


def _gemma4(text_config, vision_config, pooling_kernel_size):
    patches = {"patch_size": 3, "pooling_kernel_size": pooling_kernel_size}
    return {
        "model_type": text_config["model_type"].removesuffix("_text"),
        "text_config": text_config,
        "vision_config": vision_config | patches,
        "processor": ("gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil", patches | {"max_soft_tokens": 10}),
        "audio_token_id": AUDIO_TOKEN,
        "video_token_id": VIDEO_TOKEN,
    }


CONFIGS = {
    "gemma3": {
        "model_type": "gemma3",
        "text_config": GEMMA3,
        "vision_config": _TOWER | {"image_size": 31, "patch_size": 5},
        "processor": (
            "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
            {"size": {"height": 31, "width": 31}},
        ),
        "mm_tokens_per_image": 9,
    },
    "gemma4": _gemma4(GEMMA4, _GEMMA4_TOWER | {"use_clipped_linears": True}, 2),
    "gemma4-moe": _gemma4(GEMMA4_MOE | _BIDIRECTIONAL, _GEMMA4_TOWER | {"standardize": True}, 3),
    "gemma4-unified": _gemma4(GEMMA4_UNIFIED | _BIDIRECTIONAL, _UNIFIED_TOWER, 2),
}


@pytest.fixture(autouse=True)
def _small_images():
    """Gemma 4's processor has a list of token budgets. Its lowest, 70, takes minutes in Triton's interpreter."""
    with mock.patch(f"{Gemma4ImageProcessorPil.__module__}._SUPPORTED_SOFT_TOKENS", (10,)):
        yield


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(name):
        folder = write_vision_checkpoint(tmp_path_factory.mktemp(name), **CONFIGS[name])
        tensors = load_file(folder / "model.safetensors")
        for key, tensor in tensors.items():
            if key.endswith(("_min", "_max")):  # these start infinite
                tensor.uniform_(1, 2).mul_(-1 if key.endswith("_min") else 1)
            elif key.endswith(("mm_input_projection_weight", "position_embedding_table")):  # these start all alike
                tensor.normal_(0, 0.2)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return write


def transformers_answer(folder, request):
    """Returns the greedy tokens and their logits.

    It calls `generate`, because the unified model's plain `forward` masks images differently from that.
    """
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    input_ids, model_type = torch.tensor([request.prompt_ids]), model.config.model_type
    processor = (Gemma3ImageProcessorPil if model_type == "gemma3" else Gemma4ImageProcessorPil).from_pretrained(folder)
    if model_type == "gemma4_unified":  # its own processor needs torchvision, and gives these larger patches
        processor.patch_size, processor.pooling_kernel_size = model.config.vision_config.model_patch_size, 1
    inputs = {"token_type_ids" if model_type == "gemma3" else "mm_token_type_ids": (input_ids == IMAGE_TOKEN).long()}
    if request.images:
        pixels = processor([Image.open(io.BytesIO(image.data)) for image in request.images], return_tensors="pt")
        inputs |= {key: pixels[key] for key in ("pixel_values", "image_position_ids") if key in pixels}
    options = {"max_new_tokens": request.sampling.max_tokens, "eos_token_id": None, "output_logits": True}
    answer = model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), **inputs, **options, return_dict_in_generate=True
    )
    return answer.sequences[0, input_ids.shape[1] :].tolist(), torch.cat(answer.logits)


def assert_equals_transformers(folder, engine, request):
    (tokens, logits), (their_tokens, expected) = run_with_logits(engine, request), transformers_answer(folder, request)
    assert tokens == their_tokens
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logits_and_greedy_tokens_equal_transformers(folder_of, name, kernels):
    engines = VisionEngineFactory(folder_of(name), KERNELS[kernels]())
    request = engines.request([5, 6, 7], WIDE, range(8, 40), TALL, [9, 10], max_tokens=4)
    assert_equals_transformers(folder_of(name), engines.new(token_budget=17, block_size=8), request)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-unified"])
def test_a_placeholder_without_its_media_is_embedded_as_in_transformers(folder_of, name):
    engines = VisionEngineFactory(folder_of(name))
    request = engines.request([5, AUDIO_TOKEN, 6, VIDEO_TOKEN, 7, IMAGE_TOKEN], max_tokens=2)
    assert_equals_transformers(folder_of(name), engines.new(), request)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.usefixtures("untimed_encoder")
def test_answers_keep_their_bits_under_any_load(folder_of, name):
    engines, rng = VisionEngineFactory(folder_of(name)), random.Random(0)
    first, second = (rng.choices(range(5, 280), k=length) for length in (9, 21))
    twin = png(73, 31, seed=3)  # it has the same tokens as WIDE
    prompts = [(first, WIDE), (first, twin), (second,), (first, WIDE, second, TALL), (TALL, first), (second, WIDE)]

    def requests():
        return [
            engines.request(*parts, max_tokens=120, seed=seed, temperature=seed % 2)
            for seed, parts in enumerate(prompts)
        ]

    alone = [run_requests(engines.new(block_size=4), each)[0][0] for each in requests()]
    assert alone[0][0] != run_requests(engines.new(), engines.request(first, twin, max_tokens=1))[0][0][0]
    crowded = engines.new(
        batch_slots=6, token_budget=13, blocks=44, block_size=4, cpu_blocks=20, overlap=True, graphs=(1, 2)
    )
    outputs, stats = run_requests(crowded, *requests())
    assert outputs == alone
    assert stats.total_preemptions

    roomy = engines.new(blocks=800, block_size=4, speculation=SpecDecodeConfig(NGramPlanner(1, True), 3, 16, 0.01))
    (cold, _), (warm, stats) = run_requests(roomy, *requests()), run_requests(roomy, *requests())
    assert cold == warm == alone
    assert stats.total_reused_blocks


@pytest.mark.parametrize("enable_attention_dp", [False, True])
def test_ranks_see_a_whole_image_as_one_rank_does(folder_of, enable_attention_dp):
    engines = VisionEngineFactory(folder_of("gemma3"))
    request = engines.request(range(5, 25), WIDE, [7], TALL, max_tokens=3)
    layout = {"tp_size": 2, "enable_attention_dp": enable_attention_dp, "max_num_tokens": 24}
    _, logits, _ = run_in_tp_group(folder_of("gemma3"), run_with_logits_and_memory, request, **layout)
    assert_same_bits(logits, run_with_logits(engines.new(), request)[1])


@pytest.mark.parametrize("name", CONFIGS)
def test_the_towers_bits_depend_on_neither_threads_nor_stages(folder_of, name, monkeypatch):
    def logits_with(threads):
        engines = VisionEngineFactory(folder_of(name), CapturableCpuKernels(threads))
        return run_with_logits(engines.new(), engines.request([5], WIDE, max_tokens=1))[1]

    expected = logits_with(threads=2)
    monkeypatch.setattr(layers, "_CPU_STAGE_ROWS", 7)
    assert torch.equal(logits_with(threads=1), expected)


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("gemma3", {"vision_tower.": "model.vision_tower.", "multi_modal_projector.": "model.multi_modal_projector."}),
        (
            "gemma4-unified",
            {"embed_vision.": "embed_vision.multimodal_embedder.", "vision_embedder.": "embed_vision."},
        ),
    ],
)
def test_a_tower_may_have_the_names_of_transformers_modules(folder_of, tmp_path, name, renames):
    """Training libraries save those, and `save_pretrained` restores the published ones."""
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    for old, new in renames.items():
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    published, renamed = (
        run_requests(engines.new(), engines.request([5], WIDE, max_tokens=1))[0]
        for engines in map(VisionEngineFactory, (folder_of(name), tmp_path))
    )
    assert renamed == published


@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "gemma4-unified"])
@pytest.mark.long
@pytest.mark.usefixtures("untimed_encoder")
def test_the_gpu_kernels_equal_transformers_and_keep_their_bits_in_a_batch(folder_of, name):
    engines, parts = VisionEngineFactory(folder_of(name), KERNELS["triton"]()), ([5, 6], png(30, 20))
    (alone,), _ = run_requests(engines.new(), engines.request(*parts, max_tokens=1))
    (_, beside), _ = run_requests(
        engines.new(), engines.request([7, 8, 9], max_tokens=1), engines.request(*parts, max_tokens=1)
    )
    assert beside == alone
    _, logits = transformers_answer(folder_of(name), engines.request(*parts, max_tokens=1))
    logprob, token = logits[0].log_softmax(0).max(0)
    assert alone == [(int(token), pytest.approx(float(logprob), abs=2e-4))]
