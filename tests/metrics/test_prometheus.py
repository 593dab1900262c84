import contextlib
from pathlib import Path

import numpy as np
import requests
from tritonclient.utils import InferenceServerException

from steadylm.protocol.errors import RefusalReason
from tests.support.server import running_tritonserver
from tests.support.triton import get_response
from tests.support.waiting import is_idle, wait_until

IDLE = {
    "nv_trt_llm_request_metrics": {"active": 0, "max": 8, "scheduled": 0, "context": 0, "waiting": 0},
    "nv_trt_llm_kv_cache_block_metrics": {"max": 128, "free": 128, "used": 0, "tokens_per": 8, "fraction": 0},
    "nv_trt_llm_inflight_batcher_metrics": {"total_context_tokens": 0, "generation_requests": 0, "paused_requests": 0},
    "steadylm_sequences": {"running": 0, "queued": 0},
}


def test_a_request_is_counted_and_the_gauges_return_to_zero(tiny_server):
    before = tiny_server.metrics()
    get_response(tiny_server, input_ids=list(range(200, 250)), max_tokens=11, ignore_eos=True)
    wait_until(lambda: is_idle(tiny_server))
    counter = "nv_trt_llm_general_metrics{iteration_counter}"
    wait_until(lambda: tiny_server.metrics()[counter] == before[counter] + 12)  # the prompt takes two steps
    after = tiny_server.metrics()

    growth = {
        "nv_llm_input_token_len_sum{total_input_tokens}": 50,
        "nv_llm_output_token_len_sum{total_output_tokens}": 11,
        "steadylm_requests_accepted_total": 1,
        "steadylm_requests_ended_total{length}": 1,
        "steadylm_queue_seconds_count": 1,
        "steadylm_time_to_first_token_seconds_count": 1,
        "steadylm_time_between_tokens_seconds_count": 10,
    }
    assert {name: after[name] - before[name] for name in growth} == growth
    assert {family: {label: after[f"{family}{{{label}}}"] for label in IDLE[family]} for family in IDLE} == IDLE
    assert after["nv_trt_llm_runtime_memory_metrics{cpu}"] > 50e6


def test_every_reason_for_a_refusal_has_a_series(tiny_server):
    assert {f"steadylm_requests_refused_total{{{reason}}}" for reason in RefusalReason} <= set(tiny_server.metrics())


def test_tritons_own_statistics_mean_what_the_docs_say(tiny_server):
    """If a newer Triton fails this test, rewrite "Triton's own statistics" in docs/metrics.md."""

    def statistics(model):
        answer = requests.get(f"http://{tiny_server.http}/v2/models/{model}/stats", timeout=10).json()
        counts = answer["model_stats"][0]["inference_stats"]
        return np.array([counts["success"]["count"], counts["fail"]["count"], counts["success"]["ns"] / 1e9])

    def growth(model, **fields):
        """The successes, failures and seconds that one request to `ensemble` adds to the model's statistics."""
        before = statistics(model)
        with contextlib.suppress(InferenceServerException):
            get_response(tiny_server, input_ids=[9], ignore_eos=True, **fields)
        wait_until(lambda: any(statistics(model) != before))
        return (statistics(model) - before).tolist()

    gaps = "steadylm_time_between_tokens_seconds_sum"
    gaps_before_s = tiny_server.metrics()[gaps]
    successes, failures, seconds = growth("ensemble", max_tokens=200)
    assert (successes, failures) == (1, 0)
    assert seconds >= tiny_server.metrics()[gaps] - gaps_before_s > 0
    assert growth("llm", top_p=7.0)[:2] == [1, 0]
    for refused_by_llm_or_tokenizer in ({"top_p": 7.0}, {"text_input": "as well as input_ids"}):
        assert growth("ensemble", **refused_by_llm_or_tokenizer)[:2] == [0, 2]


def test_an_unloaded_model_is_not_ready(tiny_model):
    repository = Path(__file__).parents[2] / "model_repository"
    arguments = (f"--model-repository={repository}", "--model-control-mode=explicit", "--load-model=llm")
    environment = {"STEADYLM_MODEL": str(tiny_model), "STEADYLM_KV_CACHE_MAX_TOKENS": "1024"}
    with running_tritonserver(*arguments, environment=environment) as server:
        wait_until(lambda: server.metrics()["steadylm_ready"] == 1)
        requests.post(f"http://{server.http}/v2/repository/models/llm/unload", timeout=60).raise_for_status()
        wait_until(lambda: "successfully unloaded 'llm'" in server.log())
        assert server.metrics()["steadylm_ready"] == 0


def test_only_the_engine_loads_torch(tiny_server):
    loaders = [p for p in tiny_server.processes() if any("libtorch" in region.path for region in p.memory_maps())]
    assert loaders == [tiny_server.find_process("steadylm.engine.process")]
