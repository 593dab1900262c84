import time


def wait_until(condition, timeout_s=30):
    """Polls `condition` until it returns a true value, and returns that value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return value


def is_idle(server):
    metrics = server.metrics()
    held = ("steadylm_requests_live", "nv_trt_llm_request_metrics{active}", "nv_trt_llm_kv_cache_block_metrics{used}")
    return not any(metrics[name] for name in (*held, "steadylm_sequences{queued}"))
