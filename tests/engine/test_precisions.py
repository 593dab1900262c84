"""Lower-precision matmuls change the answers a little, and keep them a function of the request."""

import random

import pytest

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.devices import choose_kernels
from steadylm.system.errors import SetupError
from tests.support.engines import EngineFactory, make_request, run_requests
from tests.support.perplexity import VARIANTS, passages, perplexity


@pytest.mark.parametrize("variant", ["--dtype bfloat16", "--quantization int8", "--quantization int4"])
def test_the_bits_are_the_same_alone_and_chunked_in_a_batch(tiny_model, variant):
    engines = EngineFactory(tiny_model, choose_kernels(Checkpoint.open(tiny_model), VARIANTS[variant]))
    rng = random.Random(0)
    requests = [make_request(rng.choices(range(10, 200), k=length), temperature=0.8) for length in (1, 9, 40, 77)]
    assert run_requests(engines.new(token_budget=13), *requests)[0] == [
        run_requests(engines.new(), each)[0][0] for each in requests
    ]


@pytest.mark.long
def test_int8_raises_a_real_models_perplexity_by_under_two_percent(real_model):
    checkpoint = Checkpoint.open(real_model)
    texts = passages(checkpoint, count=6, length=256)
    full, rounded = (perplexity(checkpoint, VARIANTS[name], texts) for name in ("default", "--quantization int8"))
    assert rounded != full
    assert rounded < full * 1.02


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_kernels_that_cannot_quantize_say_so(kernels):
    with pytest.raises(SetupError, match="quantization int8 is for the CPU's own kernels"):
        Settings(quantization="int8", kernels=kernels)
