"""Every family's MoE block gives one rank's bits in any layout. The ranks here are threads, so layouts are cheap."""

from functools import cache, partial

import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.models.architectures import load_model
from steadylm.models.decoder import MixerSublayer
from steadylm.models.layers import BatchInfo
from steadylm.models.tensor_parallel import SINGLE_RANK
from tests.support.architectures import ARCHITECTURES, VARIANTS, write_checkpoint
from tests.support.moe_families import MXFP4_SIZES, write_mxfp4
from tests.support.quantized import write_quantized
from tests.support.thread_ranks import Exchange, ThreadRank

CONFIGS = ARCHITECTURES | VARIANTS
FAMILIES = [
    "mixtral",
    "deepseek-v3",  # a shared expert
    "qwen3-next",  # a gated shared expert
    "gpt-oss",  # biases, and interleaved stacks
    "granite4",
    "lfm2-moe",
    "nemotron-h-latent-moe",  # experts without a gate, between two projections
    "gemma4-moe",  # an MLP beside the experts
]
SCHEMES = ["deepseek-fp8", "modelopt-nvfp4", "awq", "gptq-ordered", "w4a16-asymmetric", "w8a16", "mxfp4"]
GROUPED = CONFIGS["qwen3-moe"] | {"num_hidden_layers": 1, "mlp_only_layers": [], "initializer_range": 0.1}
GROUPED |= {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 192}
LAYOUTS = [(3, 1), (2, 2), (6, 2), (9, 9)]
"""`tp_size` and `ep_size`. All are uneven somewhere, and the larger ones leave ranks with no feature or no expert."""


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "grouped":
            return write_checkpoint(folder, **GROUPED)
        if name in CONFIGS:
            return write_checkpoint(folder, **CONFIGS[name])
        if name == "mxfp4":
            return write_mxfp4(write_checkpoint(folder / "plain", **CONFIGS["gpt-oss"] | MXFP4_SIZES), folder).folder
        if name == "ordered-down":  # the up projections are quantized on load, in the down projections' order
            return write_quantized(write("grouped"), folder, "gptq-own-orders", ["*gate_proj", "*up_proj"]).folder
        return write_quantized(write("grouped"), folder, name).folder

    return lambda name: Checkpoint.open(write(name))


def feed_forward(checkpoint, new_kernels, tp_group, token_counts=(9, 1, 0)):
    """Returns the outputs of all sublayers but the mixers, each on the same random inputs."""
    kernels = new_kernels()
    model = load_model(checkpoint, kernels, max_seq_len=16, tp_group=tp_group)
    sublayers = [each for layer in model._layers for each in layer if not isinstance(each, MixerSublayer)]
    inputs = torch.randn(max(token_counts), model.hidden_size, generator=torch.Generator().manual_seed(0))
    return torch.cat(
        [
            sublayer(inputs[:count].to(kernels.dtype, copy=True), inputs[:count].flip(1), BatchInfo(())).clone()
            for count in token_counts
            for sublayer in sublayers
        ]
    )


def on_ranks(checkpoint, new_kernels, tp_size, ep_size, tp_invariant=True, **options):
    """Returns each rank's outputs, and the collectives. DP attention lets any `tp_size` load."""
    exchange = Exchange(tp_size)

    def job(rank):
        tp_group = ThreadRank(rank, tp_size, tp_invariant, ep_size, attention_dp=True, exchange=exchange)
        return feed_forward(checkpoint, new_kernels, tp_group, **options)

    return exchange.run(job), exchange.log


def assert_one_ranks_bits(checkpoint, precision, layouts):
    new_kernels = partial(CpuKernels, 1, precision)
    expected = feed_forward(checkpoint, new_kernels, SINGLE_RANK)
    assert expected.std() > 0
    for layout in layouts:
        outputs, collectives = on_ranks(checkpoint, new_kernels, *layout)
        for output in outputs:
            assert torch.equal(output.view(torch.int32), expected.view(torch.int32)), (precision, layout)
        assert not any(name == "all-reduce" and tensor.is_floating_point() for name, tensor in collectives)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_one_ranks_bits(checkpoint_of, family):
    assert_one_ranks_bits(checkpoint_of(family), "float32", LAYOUTS)
    for precision in ("bfloat16", "int8", "int4"):
        assert_one_ranks_bits(checkpoint_of(family), precision, [(4, 2)])


@pytest.mark.long
@pytest.mark.parametrize("scheme", [*SCHEMES, "ordered-down"])
def test_quantized_experts_have_one_ranks_bits(checkpoint_of, scheme):
    """Five ranks cut the 192 features inside groups and blocks. With int4, activations are rounded in groups too."""
    for precision in ("float32", "int4"):
        assert_one_ranks_bits(checkpoint_of(scheme), precision, [(5, 1), (4, 2)])


@pytest.mark.parametrize("name", [*FAMILIES, "deepseek-fp8", "gptq-ordered", "mxfp4"])
def test_partial_sums_differ_from_one_rank_only_by_rounding(checkpoint_of, name):
    checkpoint, new_kernels = checkpoint_of(name), partial(CpuKernels, 1)
    expected = feed_forward(checkpoint, new_kernels, SINGLE_RANK)
    for layout in [(4, 1), (6, 2), (9, 9)]:
        (first, *others), _ = on_ranks(checkpoint, new_kernels, *layout, tp_invariant=False)
        torch.testing.assert_close(first, expected, atol=1e-5 * float(expected.abs().max()), rtol=0)
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("ep_size", "tp_invariant", "expected"),
    [
        (1, True, [("all-gather", 3 * 192 // 4), ("all-gather", 128 // 4)]),
        (4, True, [("all-reduce", 3 * 192), ("all-gather", 128 // 4)]),
        (2, False, [("all-reduce", 128)]),
    ],
)
def test_a_rank_gives_the_collectives_what_the_docs_say(checkpoint_of, ep_size, tp_invariant, expected):
    """One token has three experts of 192 features, and a hidden state of 128."""
    kernels = partial(CpuKernels, 1)
    _, collectives = on_ranks(checkpoint_of("grouped"), kernels, 4, ep_size, tp_invariant, token_counts=[1])
    assert [(name, tensor.numel()) for name, tensor in collectives] == expected
