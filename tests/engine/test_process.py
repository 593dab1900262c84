"""The engine as `llm` runs it, in a process of its own, without Triton."""

import contextlib

import pytest
import torch

from steadylm.config.settings import Settings
from steadylm.engine.messages import AddSequences
from steadylm.frontend.engine_client import EngineClient
from steadylm.protocol.outputs import EngineOutputs
from tests.support.engines import EngineFactory, make_request, run_requests


@pytest.mark.parametrize(
    "settings",
    [{"threads": 16}, {"kernels": "reference"}, {"device": "cuda", "kernels": "reference"}],
    ids=["numba-16-threads", "reference", "reference-cuda"],
)
def test_every_sampling_feature_gives_the_tokens_of_an_engine_in_process(tiny_model, settings):
    if settings.get("device") == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    requests = [
        make_request(range(5, 700, 2)[:200]),
        make_request([7], temperature=0.8, top_k=20, top_p=0.9, min_p=0.01, seed=3),
        make_request([8, 9], repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.5),
        make_request([9], logit_bias_ids=(4, 5), logit_bias_values=(9.0, 8.0), bad_words=((4, 4),)),
        make_request([9], logit_bias_ids=(2,), logit_bias_values=(99.0,), stop_token_ids=(2,), min_tokens=3),
    ]
    outputs, unfinished = {each.id: [] for each in requests}, len(requests)
    with contextlib.closing(
        EngineClient(tiny_model, Settings(**{"max_num_tokens": 64, "device": "cpu"} | settings))
    ) as engine:
        engine.wait_until_ready(print)
        for each in requests:
            engine.send(AddSequences.of([each]))
        while unfinished:
            reports = [message for message in engine.receive(None) if isinstance(message, EngineOutputs)]
            for output in (output for report in reports for output in report.outputs):
                outputs[output.sequence_id].append((output.token, pytest.approx(output.logprob, abs=1e-4)))
                unfinished -= output.finish_reason is not None
    assert run_requests(EngineFactory(tiny_model).new(), *requests)[0] == list(outputs.values())
