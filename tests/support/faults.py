"""Faults to stage in a real engine process.

A test's sitecustomize calls `install_faults` in every process of its server.
"""

import os
import sys
import time

NAN_TOKEN, CRASH_TOKEN, SLOW_TOKEN, OUT_OF_MEMORY_TOKEN = 3, 4, 5, 6
CANARY = {
    "text_input": "The quick brown fox",
    "max_tokens": 30,
    "ignore_eos": True,
    "return_output_ids": True,
    "return_log_probs": True,
}


def install_faults():
    """Patches the engine process so that the first token of a prompt can trigger a fault.

    `CRASH_TOKEN` kills the engine during decode, `SLOW_TOKEN` delays each step, and `OUT_OF_MEMORY_TOKEN` raises an
    out-of-memory error once.
    """
    if "steadylm.engine.process" not in sys.orig_argv:
        return
    import torch

    from steadylm.runner.model_runner import ModelRunner

    forward = ModelRunner.forward

    def faulty_forward(self, plan):
        result = forward(self, plan)
        first_tokens = self.input_batch.tokens[:, 0].cpu().numpy()[plan.batch_slots]
        if ((first_tokens == CRASH_TOKEN) & (plan.starts >= 10) & (plan.counts == 1)).any():
            os._exit(70)
        if (first_tokens == OUT_OF_MEMORY_TOKEN).any() and not os.path.exists(once := os.environ["OUT_OF_MEMORY_FLAG"]):
            open(once, "w").close()
            raise torch.OutOfMemoryError("CUDA out of memory")
        if (first_tokens == SLOW_TOKEN).any():
            time.sleep(0.01)
        return result

    ModelRunner.forward = faulty_forward
