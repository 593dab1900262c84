"""Each kind of architecture takes adapters that it was not built with, and can check new weights."""

import pytest

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.lora import open_lora_adapters, snapshot_lora_adapters
from steadylm.engine.messages import CheckUpdate
from steadylm.engine.update_checker import UpdateChecker
from steadylm.scheduler.capacity import Capacity
from tests.support.engines import run_requests
from tests.support.lora import ATTENTION, load_with_lora, make_lora_request, write_lora_adapter

CAPACITY = Capacity(4, 32, 256, 256, 4)
CASES = {
    "llama": ("llama", {}, {"rank_pattern": {"k_proj": 2}}),
    "int8": ("llama", {"quantization": "int8"}, {}),
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "multimodal": ("gemma3-multimodal", {}, {"target_modules": ATTENTION}),
    "experts": ("qwen3-moe", {}, {"target_modules": ATTENTION}),
    "latent attention": ("deepseek-v3", {}, {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]}),
    "GPU kernels": ("llama", {"kernels": "triton", "deterministic": True, "use_cuda_graph": False}, {}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.long) if case in ("int8", "GPU kernels") else case for case in CASES]
)
def test_a_later_adapter_has_the_bits_of_one_that_was_there_from_the_start(checkpoint_of, tmp_path, case):
    def outputs(builder, key):
        requests = (make_lora_request(name, range(5, 11), max_tokens=2) for name in (key, ""))
        return run_requests(builder.build(CAPACITY), *requests)[0]

    name, settings, config = CASES[case]
    base = checkpoint_of(name)
    early = load_with_lora(base, {"a": write_lora_adapter(tmp_path, base, **config)}, **settings)
    late = load_with_lora(base, {}, lora_update_dir=str(tmp_path), weights_update_dir=str(tmp_path), **settings)
    (adapter,) = open_lora_adapters(snapshot_lora_adapters(early.settings))
    checker = UpdateChecker(late, Checkpoint.open(base))
    assert not checker.check(CheckUpdate(adapter.engine_key(), str(base))).problem
    assert "Its model_type is 'qwen2'" in checker.check(CheckUpdate(folder=str(checkpoint_of("qwen2")))).problem
    assert outputs(late, adapter.engine_key()) == outputs(early, "a")
