"""Each device's kernels against the reference. The last token alone has the bits that it has among the others."""

import pytest
import torch
from torch.testing import assert_close

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import MoERouting
from tests.kernels.cuda import cases

pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value", "ignore:All-NaN")
SHAPES = pytest.mark.parametrize(("tokens", "features"), [(0, 64), (19, 50), (3, 1025)])
ROUTINGS = {
    "mixtral": (8, MoERouting(2)),
    "unnormalised": (37, MoERouting(5, renormalize=False)),
    "deepseek": (256, MoERouting(8, scale=2.5, sigmoid=True, num_groups=8, top_k_groups=4)),
    "odd-groups": (15, MoERouting(3, sigmoid=True, num_groups=3, top_k_groups=2)),
    "every-expert": (3, MoERouting(3)),
}


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(threads=2) if request.param == "cpu" else cases.kernels(torch.float32)


def check(kernels, call, *rows, constants=()):
    """`call(kernels, *rows, *constants)` gives tensors, and each of `rows` has a row for each token."""

    def results(of, part=slice(None)):
        tensors = [each.to(of.device, copy=True) for each in (*(each[part] for each in rows), *constants)]
        return [each.cpu() for each in call(of, *tensors)]

    ours = results(kernels)
    assert_close(ours, results(cases.REFERENCE))
    assert_close(results(kernels, slice(-1, None)), [each[-1:] for each in ours], atol=0, rtol=0)


@SHAPES
def test_the_layer_norm(kernels, tokens, features):
    def call(of, x, residual, weight, bias):
        return of.add_layer_norm(x, residual, weight, bias, 1e-5), residual

    check(kernels, call, *torch.randn(2, tokens, features) + 3, constants=torch.randn(2, features))


@SHAPES
@pytest.mark.parametrize(("rest", "runs"), [(0, 1), (5, 3)])
def test_the_norm_of_runs_leaves_the_rest_of_a_row(kernels, tokens, features, rest, runs):
    def call(of, x, weights):
        of.rms_norm(x, weights, 1e-6)
        return [x]

    check(kernels, call, torch.randn(tokens, runs * features + rest), constants=[torch.randn(runs, features)])


@SHAPES
@pytest.mark.parametrize("gated", [False, True])
def test_gelu(kernels, tokens, features, gated):
    x = 3 * torch.randn(tokens, 2 * features)
    x[:, 0], x[:, 1] = -200, 200
    check(kernels, lambda of, x: [of.activate(x, "gelu", gated)], x)


@SHAPES
def test_moe_combine_add_and_scale(kernels, tokens, features):
    def call(of, x, choices, expert_weights):
        of.add(x, of.moe_combine(choices.flatten(0, 1), expert_weights))
        of.scale(x, 1.7)
        return [x]

    check(kernels, call, torch.randn(tokens, features), torch.randn(tokens, 3, features), torch.rand(tokens, 3))


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing_takes_the_first_of_equals(kernels, name):
    count, routing = ROUTINGS[name]
    logits, correction_bias = torch.randn(21, count), (torch.randn(count) - 1).round() / 4
    logits[0], logits[1] = 0, logits[1].round()

    def call(of, logits, correction_bias):
        return of.moe_route(logits, correction_bias if routing.sigmoid else None, routing)

    check(kernels, call, logits, constants=[correction_bias])


@pytest.mark.parametrize("name", ROUTINGS)
def test_logits_that_are_not_finite_still_choose_real_experts(kernels, name):
    count, routing = ROUTINGS[name]
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=kernels.device)[:, None].repeat(1, count)
    chosen, expert_weights = kernels.moe_route(logits, None, routing)
    assert [len(set(row) & set(range(count))) for row in chosen.tolist()] == [routing.top_k] * 3
    assert expert_weights[0].isnan().all()
