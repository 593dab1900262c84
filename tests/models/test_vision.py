"""One suite for every model that reads images: it equals transformers, and keeps the same bits under any load."""

import random
from functools import cache

import pytest
import torch

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.vision import layers
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.support.capturable_kernels import CapturableCpuKernels
from tests.support.engines import run_requests, run_with_logits
from tests.support.image_files import png
from tests.support.vision import (
    VISION_MODELS,
    VISION_VARIANTS,
    VisionEngineFactory,
    transformers_logits,
    write_vision_checkpoint,
)

CONFIGS = VISION_MODELS | VISION_VARIANTS
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNELS = {
    "cpu": lambda: CpuKernels(threads=2),
    "reference": lambda: ReferenceKernels(DEVICE),
    "triton": lambda: CudaKernels(DEVICE, torch.float32, KernelOptions(deterministic=True)),
}
WIDE, TALL, SMALL = png(73, 31), png(28, 52, seed=1), png(30, 20, seed=2)
CASES = [
    *((name, kernels) for name in VISION_MODELS for kernels in ("cpu", "reference")),
    *((name, "cpu") for name in VISION_VARIANTS),
    *(pytest.param(name, "triton", marks=pytest.mark.long) for name in VISION_MODELS),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_vision_checkpoint(tmp_path_factory.mktemp("vision"), **CONFIGS[name]))


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_logits_and_greedy_tokens_equal_transformers(folder_of, name, kernels):
    engines = VisionEngineFactory(folder_of(name), KERNELS[kernels]())
    if kernels == "triton":  # the interpreter takes about a second a step
        request = engines.request([5, 6], png(40, 20), [7], max_tokens=2)
    else:
        request = engines.request([5, 6, 7], WIDE, range(8, 40), TALL, SMALL, [9, 10], max_tokens=8)
    tokens, logits = run_with_logits(engines.new(token_budget=40 if kernels == "triton" else 17, block_size=8), request)

    expected = transformers_logits(folder_of(name), CONFIGS[name]["processor"], request, tokens)
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", VISION_MODELS)
@pytest.mark.usefixtures("untimed_encoder")
def test_answers_keep_their_bits_under_any_load(folder_of, name):
    engines, rng = VisionEngineFactory(folder_of(name)), random.Random(0)
    first, second, text = (rng.choices(range(5, 300), k=length) for length in (9, 21, 30))
    twin = png(73, 31, seed=3)  # it has the same tokens as WIDE
    prompts = [(first, WIDE), (first, twin), (text,), (first, WIDE, second, TALL), (SMALL, TALL, text), (second, WIDE)]

    def requests():
        return [
            engines.request(*parts, max_tokens=100, seed=seed, temperature=seed % 2)
            for seed, parts in enumerate(prompts)
        ]

    alone = [run_requests(engines.new(block_size=4), each)[0][0] for each in requests()]
    crowded = engines.new(
        batch_slots=6, token_budget=13, blocks=64, block_size=4, cpu_blocks=20, overlap=True, encoder_cache_bytes=0
    )
    outputs, stats = run_requests(crowded, *requests())
    assert outputs == alone
    assert stats.total_preemptions

    speculation = SpecDecodeConfig(NGramPlanner(1, True), 3, 16, 0.01)
    roomy = VisionEngineFactory(folder_of(name), max_rewind=3).new(blocks=800, block_size=4, speculation=speculation)
    (cold, _), (warm, stats) = run_requests(roomy, *requests()), run_requests(roomy, *requests())
    assert cold == warm == alone
    assert stats.total_images_in_prefix
    assert stats.total_images_encoded == 4


@pytest.mark.parametrize("name", VISION_MODELS)
def test_graphs_keep_the_bits_and_serve_the_steps_after_an_image(folder_of, name):
    engines = VisionEngineFactory(folder_of(name))

    def requests():
        return [engines.request([5], TALL, range(6, 40), max_tokens=6), engines.request([7, 8, 9], max_tokens=9)]

    graphed = engines.new(token_budget=12, graphs=(1, 2), overlap=True)
    assert run_requests(graphed, *requests())[0] == run_requests(engines.new(), *requests())[0]


@pytest.mark.parametrize("name", VISION_MODELS)
def test_the_towers_bits_depend_on_neither_threads_nor_stages(folder_of, name, monkeypatch):
    def logits_with(threads):
        engines = VisionEngineFactory(folder_of(name), CapturableCpuKernels(threads))
        return run_with_logits(engines.new(), engines.request([5], png(140, 110), max_tokens=1))[1]

    expected = logits_with(threads=2)
    monkeypatch.setattr(layers, "_CPU_STAGE_ROWS", 7)
    assert torch.equal(logits_with(threads=1), expected)


@pytest.mark.parametrize("name", VISION_MODELS)
@pytest.mark.long
def test_the_gpu_kernels_keep_their_bits_in_a_batch_and_in_chunks(folder_of, name, monkeypatch):
    engines, parts = VisionEngineFactory(folder_of(name), KERNELS["triton"]()), ([5, 6, 7, 8, 9], png(40, 20))
    (alone,), _ = run_requests(engines.new(), engines.request(*parts, max_tokens=1))
    monkeypatch.setattr(layers, "_CPU_STAGE_ROWS", 24)
    monkeypatch.setattr(layers, "_GPU_STAGE_ROWS", 24)
    (_, beside), _ = run_requests(
        engines.new(token_budget=12), engines.request([7, 8, 9], max_tokens=2), engines.request(*parts, max_tokens=1)
    )
    assert beside == alone
