"""One suite for every architecture: it equals transformers, and keeps the same bits under any load."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.reference import ReferenceKernels
from steadylm.scheduler.speculation import NGramPlanner, SpecDecodeConfig
from tests.support.architectures import ARCHITECTURES, VARIANTS, WINDOW
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNELS = {
    "cpu": lambda: CpuKernels(threads=2),
    "reference": lambda: ReferenceKernels(DEVICE),
    "triton": lambda: CudaKernels(DEVICE, torch.float32, KernelOptions(deterministic=True)),
}
SIZES = {"cpu": (75, 12), "reference": (75, 12), "triton": (WINDOW + 4, 2)}
"""The lengths of the prompt and the output, for each kernel backend. The interpreter takes about a second a step."""

CASES = [(name, kernels) for name in ARCHITECTURES for kernels in KERNELS] + [(name, "cpu") for name in VARIANTS]


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_logits_and_greedy_tokens_equal_transformers(checkpoint_of, name, kernels):
    folder, (prompt_length, max_tokens) = checkpoint_of(name), SIZES[kernels]
    prompt, engines = list(range(5, 5 + prompt_length)), EngineFactory(folder, KERNELS[kernels]())
    tokens, logits = run_with_logits(
        engines.new(token_budget=32, block_size=8), make_request(prompt, max_tokens=max_tokens)
    )

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_answers_keep_their_bits_under_any_load(checkpoint_of, name):
    engines, rng = EngineFactory(checkpoint_of(name), max_rewind=3), random.Random(0)
    shared = rng.choices(range(3, 300), k=40)
    prompts = [shared[:length] + rng.choices(range(3, 300), k=own) for length in (0, 17, 40) for own in (1, 30)]

    def requests():
        return [
            make_request(each, max_tokens=120, seed=seed, temperature=seed % 2) for seed, each in enumerate(prompts)
        ]

    alone = [run_requests(engines.new(block_size=4), each)[0][0] for each in requests()]
    groups = [layer.group for layer in engines.model.kv_cache_specs if layer.group]
    windows = tuple(sorted({0, *(group.window for group in groups)}))  # a table has to grow
    crowded = engines.new(
        batch_slots=6, token_budget=13, blocks=56, block_size=4, cpu_blocks=200, overlap=True, windows=windows
    )
    outputs, stats = run_requests(crowded, *requests())
    assert outputs == alone
    assert stats.total_preemptions

    roomy = engines.new(blocks=400, block_size=4, speculation=SpecDecodeConfig(NGramPlanner(1, True), 3, 16, 0.01))
    (cold, _), (warm, stats) = run_requests(roomy, *requests()), run_requests(roomy, *requests())
    assert cold == warm == alone
    assert stats.total_reused_blocks


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.long
def test_the_gpu_kernels_keep_their_bits_in_a_batch_and_in_chunks(checkpoint_of, name):
    engines, prompt = EngineFactory(checkpoint_of(name), KERNELS["triton"]()), range(5, WINDOW + 9)
    (alone,), _ = run_requests(engines.new(), make_request(prompt, max_tokens=1))
    (_, beside), _ = run_requests(
        engines.new(token_budget=WINDOW), make_request([7, 8, 9], max_tokens=2), make_request(prompt, max_tokens=1)
    )
    assert beside == alone
