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


def test_only_the_engine_loads_torch(tiny_server):
    loaders = [p for p in tiny_server.processes() if any("libtorch" in region.path for region in p.memory_maps())]
    assert loaders == [tiny_server.find_process("steadylm.engine.process")]
