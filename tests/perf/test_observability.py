from perf.serving.observability import _OBSERVING, count_samples
from steadylm.frontend import request_manager
from steadylm.metrics import collector


def test_samples_in_the_metrics_code_count_and_others_do_not():
    outputs = f"process_outputs ({request_manager.__file__}:1)"
    profile = [
        f"{outputs} 100",
        f"{outputs};on_first_token ({collector.__file__}:1) 7",
        f"{outputs};_record_progress ({request_manager.__file__}:1) 2",
    ]
    assert count_samples("\n".join(profile), _OBSERVING["llm/1/model.py"]) == (9, 109)
