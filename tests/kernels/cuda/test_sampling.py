"""The Triton sampling kernels against the reference: on a card if there is one, and otherwise in the interpreter."""

import pytest
import torch
from torch.testing import assert_close

from steadylm.kernels.interface import LogitsAdjustments, SamplingMetadata
from steadylm.kernels.reference import ReferenceKernels
from steadylm.protocol.outputs import NO_TOKEN
from tests.kernels.cuda.cases import DEVICE, ON_CARD, kernels, on_card

REFERENCE = ReferenceKernels(torch.device("cpu"))
SMALL = 203
LARGE = [33001, on_card(50257), on_card(128256)]  # several tiles, the last one ragged
LAST_UNIFORM = 1 - 2**-24
SETTINGS = [
    {"temperature": 0.0},
    {},
    {"temperature": 0.6, "top_k": 7},
    {"top_p": 0.8},
    {"temperature": 1.7, "min_p": 0.1},
    {"top_k": 40, "top_p": 0.5, "min_p": 0.02},
    {"temperature": 1e-40, "top_k": 5, "top_p": 0.9},
    {"temperature": 100.0, "top_k": 3},
    {"temperature": 1e38, "top_p": 0.6},
    {"top_p": 1e-30},
    {"top_k": 200},
    {"top_k": 10**9, "top_p": 1.0, "min_p": 1.0},
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, when the interpreter meets an infinity


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draws(uniform, *settings):
    """Builds sampling metadata in which the rows of the logits cycle through `settings`."""
    rows = [settings[row % len(settings)] for row in range(len(uniform))]
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 0.0, "min_p": 0.0}
    return SamplingMetadata(
        *(torch.tensor([row.get(*default) for row in rows]) for default in defaults.items()), uniform
    )


def sample(logits, asked):
    return kernels().sample(logits.to(DEVICE), SamplingMetadata(*(column.to(DEVICE) for column in asked))).cpu()


def log_probs(logits, token_ids):
    return kernels().logprobs(logits.to(DEVICE), token_ids.to(DEVICE)).cpu()


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_are_the_references(settings, tied):
    rows = 64 if ON_CARD else 3
    logits, asked = torch.randn(rows, SMALL) * 3, draws(torch.rand(rows), settings)
    logits[:, ::5] = -torch.inf
    logits = (logits / 2).round() if tied else logits
    assert torch.equal(sample(logits, asked), REFERENCE.sample(logits, asked))


@pytest.mark.parametrize("vocabulary", LARGE)
def test_draws_from_a_large_vocabulary_are_the_references_but_for_rounding(vocabulary):
    rows = 256 if ON_CARD else len(SETTINGS)
    logits, asked = torch.randn(rows, vocabulary) * 3, draws(torch.rand(rows) * 0.99, *SETTINGS)
    least, most = (REFERENCE.sample(logits, asked._replace(uniform=asked.uniform + by)) for by in (-2e-5, 2e-5))
    tokens = sample(logits, asked)
    assert ((least <= tokens) & (tokens <= most)).all()


@pytest.mark.parametrize(
    "values",
    [
        [1.0, 1 - 2**-24, 1 - 2**-23, 1 - 3 * 2**-24],
        [10.0, 1e-3, 1e-20, 0.0, -1e-30],
        [2.0, 1.0, 1.0, 0.0, -0.0, -3e38],
    ],
    ids=["neighbours", "magnitudes", "ties"],
)
def test_top_k_ends_exactly_at_the_kth_logit_and_its_ties(values):
    """The logits fall with the ids, so the top of the unit interval draws the last token kept."""
    logits = torch.tensor([values] * 4)
    asked = draws(torch.full([4], 0.999), *({"temperature": 50.0, "top_k": k} for k in (1, 2, 3, 4)))
    assert torch.equal(sample(logits, asked), REFERENCE.sample(logits, asked))


def test_top_p_ends_at_the_token_that_reaches_it_and_its_ties():
    logits = torch.tensor([[0.0, -1.0, -1.0, -3.0]] * 3)
    cumulative = logits[0].softmax(0).cumsum(0).tolist()
    asked = draws(
        torch.full([3], 0.999),
        *({"top_p": p} for p in (cumulative[0] - 1e-5, cumulative[0] + 1e-5, cumulative[2] + 1e-5)),
    )
    assert sample(logits, asked).tolist() == [0, 2, 3]


@pytest.mark.parametrize("vocabulary", LARGE)
def test_the_ends_of_the_unit_interval_and_of_tiles_draw_allowed_tokens(vocabulary):
    logits = torch.full((6, vocabulary), -torch.inf)
    logits[:, [16383, 16384, 20000, vocabulary - 2]] = 1.0
    asked = draws(torch.tensor([0.0, 0.25 - 2**-24, 0.25, 0.5, 0.75, LAST_UNIFORM]), {})
    assert sample(logits, asked).tolist() == [16383, 16383, 16384, 20000, vocabulary - 2, vocabulary - 2]
    assert sample(logits[:1], draws(torch.rand(1), {"temperature": 0.0})).tolist() == [16383]


@pytest.mark.parametrize("vocabulary", LARGE)
def test_rounding_never_draws_a_forbidden_token(vocabulary):
    rows = 512 if ON_CARD else 8
    logits = torch.randn(rows, vocabulary).masked_fill_(torch.rand(rows, vocabulary) < 0.5, -torch.inf)
    logits[:, :7] = logits[:, -3000:] = -torch.inf
    uniform = torch.rand(rows)
    uniform[0], uniform[1::2] = 0, LAST_UNIFORM
    assert logits.gather(1, sample(logits, draws(uniform, {}))[:, None]).isfinite().all()


@pytest.mark.parametrize("vocabulary", [37, *LARGE])
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"top_k": 3, "top_p": 0.5}], ids=str)
def test_unusable_logits_fail_their_own_row_only(settings, vocabulary):
    logits = torch.zeros(5, vocabulary)
    logits[0, -1], logits[1], logits[2, 3], logits[3], logits[4, 9] = torch.nan, -torch.inf, torch.inf, torch.nan, 50
    assert sample(logits, draws(torch.rand(5), settings)).tolist() == [NO_TOKEN] * 4 + [9]


def test_the_ends_of_the_float_range_are_usable():
    largest = torch.finfo(torch.float32).max
    logits = torch.tensor([[-largest, largest, 0], [-torch.inf, -largest, -torch.inf]])
    assert sample(logits, draws(torch.rand(2), {"temperature": 100.0, "top_k": 2, "top_p": 0.9})).tolist() == [1, 1]


@pytest.mark.parametrize("vocabulary", [SMALL, *LARGE])
def test_a_row_gets_the_same_bits_alone_and_in_a_batch(vocabulary):
    rows = 256 if ON_CARD else 6
    logits, token_ids = torch.randn(rows, vocabulary).to(DEVICE), torch.randint(vocabulary, (rows, 3)).to(DEVICE)
    asked = SamplingMetadata(*(column.to(DEVICE) for column in draws(torch.rand(rows), *SETTINGS)))
    tokens, logprobs = sample(logits, asked), log_probs(logits, token_ids)
    for part in (slice(1, 2), slice(3, None)):
        assert torch.equal(sample(logits[part], SamplingMetadata(*(column[part] for column in asked))), tokens[part])
        assert torch.equal(log_probs(logits[part], token_ids[part, 1:2]), logprobs[part, 1:2])


@pytest.mark.parametrize("columns", [1, 131])
@pytest.mark.parametrize("vocabulary", [1, SMALL, *LARGE])
def test_log_probs_are_the_references(vocabulary, columns):
    logits, token_ids = torch.randn(5, vocabulary) * 5, torch.randint(vocabulary, (5, columns))
    logits[1, : vocabulary // 2], logits[2, -1], logits[3], logits[4, 0] = -torch.inf, torch.nan, -torch.inf, torch.inf
    expected = REFERENCE.logprobs(logits.double(), token_ids).float()
    assert_close(log_probs(logits, token_ids), expected, equal_nan=True)


def test_an_id_outside_the_vocabulary_has_no_probability():
    assert log_probs(torch.zeros(1, 5), torch.tensor([[NO_TOKEN, 5]])).isneginf().all()


def test_uniforms_are_the_references_to_the_bit():
    keys = torch.stack([torch.randint(-(2**63), 2**63 - 1, [150]), *torch.randint(2**32, [2, 150])], dim=1)
    keys[:3] = torch.tensor([[0, 0, 0], [-(2**63), 1, 2**31], [2**63 - 1, 2**32 - 1, 2**32 - 1]])
    assert torch.equal(kernels().uniforms(*keys.to(DEVICE).T).cpu(), REFERENCE.uniforms(*keys.T))


@pytest.mark.parametrize("vocabulary", [1, SMALL, 2052, *LARGE[1:]])
def test_adjustments_are_the_references_to_the_bit(vocabulary):
    logits, bias = torch.randn(6, vocabulary) * 5, torch.randn(5, vocabulary)
    for value in (torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-40, 0.0):
        logits[torch.rand(logits.shape) < 0.03] = value
    bias[:, ::2], bias[:, 1::7] = 0, -torch.inf
    counts = torch.randint(9, bias.shape, dtype=torch.int32)
    penalties = torch.tensor([[1.3, 0.7, 0.1], [1, 0, 0], [1e-30, -2, 1.9], [1e30, 0.3, -0.7], [0.9, 1.1, 0.3]])
    masks = torch.randint(256, (5, -(-vocabulary // 8)), dtype=torch.uint8) | 0x11
    entries, batch_slots, ours = torch.tensor([5, 0, 2, 3]), torch.tensor([2, 3, 0, 2]), logits.to(DEVICE, copy=True)
    tables = LogitsAdjustments(bias, counts, penalties, masks)
    kernels().adjust_logits(
        ours, entries.to(DEVICE), batch_slots.to(DEVICE), LogitsAdjustments(*(table.to(DEVICE) for table in tables))
    )
    REFERENCE.adjust_logits(logits, entries, batch_slots, tables)
    assert_close(ours.cpu(), logits, rtol=0, atol=0, equal_nan=True)


def test_no_rows_is_no_work():
    logits, none = torch.empty(0, 8, device=DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE)
    assert (
        kernels().sample(logits, SamplingMetadata(*[none] * 5)).shape
        == kernels().uniforms(none, none, none).shape
        == (0,)
    )
    assert kernels().logprobs(logits, none.view(0, 3)).shape == (0, 3)
    kernels().adjust_logits(logits, none, none, LogitsAdjustments(*[logits] * 4))


def test_logits_that_are_not_whole_rows_are_refused():
    with pytest.raises(ValueError, match="whole, aligned rows"):
        kernels().sample(torch.zeros(2, 9, device=DEVICE)[:, :8], draws(torch.rand(2), {}))


@pytest.mark.on_card  # it takes 9 GB
def test_rows_beyond_two_to_the_31_elements_are_reached():
    rows, vocabulary = 2**31 // 128256 + 2, 128256
    logits = torch.zeros(rows, vocabulary, device=DEVICE)
    logits[-1, 77] = 100
    assert sample(logits, draws(torch.rand(rows), {"temperature": 0.0}))[-1] == 77
    assert log_probs(logits, torch.full((rows, 1), 77))[-1].abs() < 1e-6
