"""The recurrent kernels equal transformers' functions, and no division of the work into steps changes a bit."""

import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.interface import ForwardBatch
from steadylm.kernels.recurrent import Mamba2Scan, ScanShape
from tests.kernels.cuda import cases
from tests.kernels.cuda.cases import assert_same_bits
from tests.kernels.cuda.interpreting import program_order
from tests.kernels.recurrent_cases import ConvCase, DeltaRuleCase, Mamba2Case, metadata_of, normal, run_whole

pytestmark = pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
SMALL = {
    "conv": ConvCase(70, 4, has_bias=True),
    "gated conv": ConvCase(21, 3, is_gated=True),
    "delta rule": DeltaRuleCase(ScanShape(2, 4, 11, 19)),
    "mamba 2": Mamba2Case(ScanShape(2, 6, 10, 5), dt_limit=(0.01, 0.9)),
}
AWKWARD = {
    "conv of one token": ConvCase(5, 1),
    "conv wider than a tile": ConvCase(3, 19, has_bias=True, is_gated=True),
    "conv of several work items": ConvCase(531, 2),
    "delta rule with one key feature": DeltaRuleCase(ScanShape(1, 2, 1, 3)),
    "delta rule of several programs": DeltaRuleCase(ScanShape(1, 2, 130, 5)),
    "mamba 2 with many heads": Mamba2Case(ScanShape(1, 35, 3, 1)),
}
REAL = {
    "qwen3.5 conv": ConvCase(6144, 4),
    "qwen3.5 delta rule": DeltaRuleCase(ScanShape(16, 32, 128, 128)),
    "granite 4": Mamba2Case(ScanShape(1, 48, 128, 64)),
    "nemotron-h": Mamba2Case(ScanShape(8, 128, 128, 80)),
}
PADDING_SLOT, GUARD = 6, 16


def each_of(named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


def kernels_named(name):
    return {"reference": cases.REFERENCE, "cpu": CpuKernels(threads=2), "triton": cases.kernels()}[name]


@pytest.fixture(params=["reference", "cpu", "triton"])
def kernels(request):
    return kernels_named(request.param)


def assert_equals_transformers(case, kernels, tokens):
    rows = normal(tokens, case.features)
    expected = case.expected(rows)
    assert_close(run_whole(case, kernels, rows).cpu(), expected, rtol=1e-5, atol=3e-6 * expected.abs().max())


@each_of(SMALL | AWKWARD)
def test_a_sequence_equals_transformers(kernels, case):
    assert_equals_transformers(case, kernels, 23)


@each_of(REAL)
@pytest.mark.parametrize("name", ["cpu", cases.on_card("triton")])
def test_a_real_models_shape_equals_transformers(name, case):
    assert_equals_transformers(case, kernels_named(name), 37)


@each_of(SMALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_gpu_takes_16_bit_activations(case, dtype):
    rows = normal(9, case.features).to(dtype)
    cases.assert_close(run_whole(case, cases.kernels(dtype), rows).cpu(), case.expected(rows.float()), dtype)


def run_in_steps(case, kernels, sequences, max_rewind, seed):
    """Returns each sequence's outputs, from steps like a server's: chunked, batched, padded and with wrong drafts.

    A sequence also moves between batch slots, as a copy of its row. Every unused row holds NaN.
    """
    choose, device = random.Random(seed), kernels.device
    parameters = case.parameters(max_rewind, device)
    rows = torch.full((PADDING_SLOT + 1, parameters.shape.state_elements + 2 * GUARD), torch.nan, device=device)
    state, slots = rows[:, GUARD:-GUARD], choose.sample(range(PADDING_SLOT), len(sequences))
    accepted, reached = [0] * len(sequences), [0] * len(sequences)
    outputs = [[] for _ in sequences]
    while running := [index for index, sequence in enumerate(sequences) if accepted[index] < len(sequence)]:
        chunks, inputs, kept = [], [], []
        for index in choose.sample(running, choose.randint(1, len(running))):
            if choose.random() < 0.3:
                free = choose.choice([slot for slot in range(PADDING_SLOT) if slot not in slots])
                state[free], state[slots[index]], slots[index] = state[slots[index]], torch.nan, free
            start = accepted[index]
            right = sequences[index][start : start + choose.choice([0, 1, 1, 1, 2, 3, 18])]
            # Wrong drafts may also follow earlier ones, as in a draft model's passes of one token each.
            first = start if len(right) else choose.randint(start, reached[index])
            end = choose.randint(first + len(right), start + len(right) + max_rewind)
            wrong = normal(end - first - len(right), case.features, seed=choose.randrange(1000))
            chunks.append((slots[index], first, end - first))
            inputs += [right, wrong]
            kept.append((index, len(right)))
            accepted[index], reached[index] = start + len(right), end if end > first else reached[index]
        chunks += [(PADDING_SLOT, 0, count) for count in choose.choice([(), (0, 0), (1, 1)])]
        padding_tokens = choose.choice([0, 3])
        metadata = metadata_of(chunks, device, padding_tokens)
        inputs.append(normal(len(metadata.positions) - sum(map(len, inputs)), case.features))
        out = case.run(kernels, parameters, torch.cat(inputs).to(device), metadata, state)
        for (index, count), first_token in zip(kept, metadata.query_starts.tolist(), strict=False):
            outputs[index].append(out[first_token : first_token + count].clone())
    assert rows[:, :GUARD].isnan().all()
    assert rows[:, -GUARD:].isnan().all()
    return [torch.cat(parts) for parts in outputs]


def assert_steps_change_no_bit(case, kernels, lengths, max_rewind, seeds):
    sequences = [normal(length, case.features, seed=length) for length in lengths]
    whole = [run_whole(case, kernels, sequence) for sequence in sequences]
    for seed in seeds:
        for actual, expected in zip(run_in_steps(case, kernels, sequences, max_rewind, seed), whole, strict=True):
            assert_same_bits(actual, expected)


@each_of(SMALL | AWKWARD)
@pytest.mark.parametrize("max_rewind", [0, 1, 4, 20])
def test_steps_change_no_bit_on_the_cpu(case, max_rewind):
    assert_steps_change_no_bit(case, CpuKernels(threads=2), [41, 3, 22], max_rewind, range(5))


@each_of(SMALL)
@pytest.mark.parametrize("max_rewind", [0, 3])
def test_steps_change_no_bit_on_the_gpu(case, max_rewind):
    assert_steps_change_no_bit(case, cases.kernels(), [21, 3], max_rewind, [1])


@pytest.mark.long
@each_of(SMALL | {name: AWKWARD[name] for name in ("conv wider than a tile", "delta rule of several programs")})
@pytest.mark.parametrize("max_rewind", [1, 5])
def test_more_steps_change_no_bit_on_the_gpu(case, max_rewind):
    assert_steps_change_no_bit(case, cases.kernels(), [24, 2, 7], max_rewind, [2])


@each_of(SMALL)
@pytest.mark.parametrize("max_rewind", [0, 3])
def test_the_reference_can_be_chunked_and_rewound(case, max_rewind):
    sequences = [normal(length, case.features, seed=length) for length in (30, 3, 9)]
    for actual, sequence in zip(run_in_steps(case, cases.REFERENCE, sequences, max_rewind, 0), sequences, strict=True):
        assert_close(actual, run_whole(case, cases.REFERENCE, sequence))


@each_of(SMALL | REAL)
def test_the_number_of_threads_changes_no_bit(case):
    rows = normal(20, case.features)
    assert_same_bits(run_whole(case, CpuKernels(threads=3), rows), run_whole(case, CpuKernels(threads=1), rows))


@each_of(SMALL)
def test_the_order_of_the_gpus_programs_changes_no_bit(case):
    rows = normal(5, case.features)
    backwards = run_in_steps(case, cases.kernels(), [rows], 2, 0)
    with program_order(reverse=False):
        assert_same_bits(run_in_steps(case, cases.kernels(), [rows], 2, 0)[0], backwards[0])


@each_of(SMALL)
def test_a_replayed_pass_follows_its_new_positions_and_slots(case):
    kernels, parameters, rows, calls = CpuKernels(threads=2), case.parameters(2), normal(9, case.features), []
    state = torch.zeros(2, parameters.shape.state_elements)

    def forward(batch):
        calls.append(batch)
        return case.run(kernels, parameters, kernels.take(rows, batch.token_ids), batch.attention_metadata[0], state)

    replayed, expected = kernels.with_graph_replay(forward), run_whole(case, kernels, rows)
    for batch_slot in (0, 1):
        for start in (0, 1, 4, 6):
            metadata = metadata_of([(batch_slot, start, 3)], "cpu")
            out = replayed(ForwardBatch(metadata.positions, (metadata,), metadata.batch_slots))
            assert_same_bits(out, expected[start : start + 3])
    assert len(calls) == 1


def test_a_time_step_keeps_its_digits_at_any_size(kernels):
    """With a state of size 1 and B, C and x of 1, the first output is the softplus of `dt`."""
    dt, device = torch.linspace(-60, 60, 241)[None], kernels.device
    shape, zeros = ScanShape(1, dt.shape[1], 1, 1), torch.zeros(dt.shape[1], device=device)
    xbc, state = torch.ones(1, dt.shape[1] + 2, device=device), torch.zeros(1, shape.state_elements, device=device)
    scan = Mamba2Scan(shape, zeros, zeros, zeros)
    out = kernels.mamba2_scan(xbc, dt.to(device), scan, metadata_of([(0, 0, 1)], device), state)
    assert_close(out.cpu(), functional.softplus(dt.double()).float(), atol=0, rtol=1e-5)


@pytest.mark.parametrize(("tokens", "groups", "size"), [(0, 2, 16), (19, 3, 21), (3, 1, 1025)])
@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_the_gated_norm_equals_transformers(kernels, tokens, groups, size, norm_before_gate):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHRMSNormGated
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    rows, weights = 3 * normal(tokens, 2 * groups * size), normal(groups, size, seed=1)
    rows[:, -2], rows[:, -1] = -200, 200
    x, gate = rows.chunk(2, dim=1)
    if norm_before_gate:
        norm = Qwen3_5RMSNormGated(size, 1e-5)
        norm.weight.data = weights
        expected = norm(x.unflatten(1, weights.shape), gate.unflatten(1, weights.shape)).flatten(1)
    else:
        norm = NemotronHRMSNormGated(groups * size, size, 1e-5)
        norm.weight.data = weights.flatten()
        expected = norm(x, gate)

    def ours(rows):
        inputs = rows.to(kernels.device).chunk(2, dim=1)
        return kernels.gated_rms_norm(*inputs, weights.to(kernels.device), 1e-5, norm_before_gate).cpu()

    assert_close(ours(rows), expected.detach())
    if kernels.platform.batch_invariant:
        assert_close(ours(rows[-1:]), ours(rows)[-1:], atol=0, rtol=0)
