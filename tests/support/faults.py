"""Faults to stage in a real engine process. A test's sitecustomize calls `plant` in every process of its server."""

import os
import sys
import time

NAN_TOKEN, DEADLY_TOKEN, SLOW_TOKEN = 3, 4, 5
CANARY = {
    "text_input": "The quick brown fox",
    "max_tokens": 30,
    "ignore_eos": True,
    "return_output_ids": True,
    "return_log_probs": True,
}


def plant():
    """A prompt that starts with DEADLY_TOKEN kills the engine as it decodes. SLOW_TOKEN delays its steps."""
    if "steadylm.engine.process" not in sys.orig_argv:
        return
    from steadylm.runner.runner import Runner

    forward = Runner.forward

    def faulty_forward(self, plan):
        result = forward(self, plan)
        first_tokens = self._tokens[plan.rows, 0]
        if ((first_tokens == DEADLY_TOKEN) & (plan.starts >= 10) & (plan.counts == 1)).any():
            os._exit(70)
        if (first_tokens == SLOW_TOKEN).any():
            time.sleep(0.01)
        return result

    Runner.forward = faulty_forward
