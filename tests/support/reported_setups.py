"""How five people who had trouble with TensorRT-LLM started their servers. Only the model is left out."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    flags: str = ""
    yaml: str = ""
    parameters: dict[str, str] = field(default_factory=dict)
    """The parameters of a Triton model repository, for a set-up that does not use trtllm-serve."""
    address: str = ""
    """The host and port flags. Tests only parse them: a test's server stays on a free loopback port."""

    @property
    def ranks(self) -> int:
        found = re.search(r"--tp_size (\d+)", self.flags)
        return int(found[1] if found else self.parameters.get("tensor_parallel_size", 1))

    def with_tp_size(self, count: int) -> "Setup":
        """Returns a copy with another `tp_size`, for a dense model whose heads the reported size does not divide."""
        flags = re.sub(r"--tp_size \d+( --ep_size \d+)?", f"--tp_size {count}", self.flags)
        stored = {name: str(count) for name in self.parameters if name == "tensor_parallel_size"}
        return replace(self, flags=flags, parameters=self.parameters | stored)

    def arguments(self, folder: Path) -> list[str]:
        """Returns the arguments that follow `steadylm serve MODEL`, and writes the YAML file into `folder`."""
        if not self.yaml:
            return self.flags.split()
        path = folder / "extra-llm-api-config.yml"
        path.write_text(self.yaml, encoding="utf-8")
        return [*self.flags.split(), "--extra_llm_api_options", str(path)]


SLOTS = Setup(
    "--backend pytorch --tp_size 8 --ep_size 2 --gpus_per_node 8 --max_batch_size 16 --max_seq_len 32768"
    " --max_num_tokens 32768 --kv_cache_free_gpu_memory_fraction 0.8",
    """\
cuda_graph_config:
  batch_sizes: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
  enable_padding: true
enable_iter_perf_stats: true
enable_iter_req_stats: true
print_iter_log: true
return_perf_metrics: true
guided_decoding_backend: xgrammar
kv_cache_config:
  dtype: fp8
  free_gpu_memory_fraction: 0.8
moe_config:
  backend: TRTLLM
speculative_config:
  decoding_type: MTP
  num_nextn_predict_layers: 3
stream_interval: 8
""",
    address="--host 0.0.0.0 --port 8000",
)
"""F1: the server ran out of sequence slots after hours of long prompts.

It used speculative decoding and structured output, on eight GPUs.
"""

CANCELS = Setup(
    "--max_seq_len 9216 --max_batch_size 4096 --max_num_tokens 16384 --tp_size 4 --trust_remote_code",
    """\
kv_cache_config:
  enable_block_reuse: true
  dtype: fp8
  free_gpu_memory_fraction: 0.88
  host_cache_size: 60000000000
""",
)
"""F2: the server slowed to a halt under aborted requests."""

SERIAL = Setup(
    "--max_batch_size 32 --tp_size 2 --log_level debug",
    "attn_backend: FLASHINFER\n",
    address="--host 0.0.0.0 --port 8001",
)
"""F3: the server ran requests without `max_tokens` one after another."""

RUNAWAY = Setup(
    parameters={
        "gpt_model_type": "inflight_fused_batching",
        "tokens_per_block": "64",
        "tensor_parallel_size": "2",
        "gpu_device_ids": "0,1",
        "print_iter_log": "true",
        "max_beam_width": "1",
        "batch_scheduler_policy": "${batch_scheduler_policy}",
        "max_tokens_in_paged_kv_cache": "${max_tokens_in_paged_kv_cache}",
        "executor_worker_path": "/opt/tritonserver/backends/tensorrtllm/trtllmExecutorWorker",
        "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
    }
)
"""F4: a request under Triton never ended. Two GPUs, the block size and the log are known; the rest is typical."""

DEADLY_REQUEST = Setup("--max_batch_size 128 --kv_cache_free_gpu_memory_fraction 0.3", address="--host 0.0.0.0")
"""F5: a request with `max_tokens` 0 killed the server."""

SETUPS = {
    "slots": SLOTS,
    "cancels": CANCELS,
    "cancels, with its workaround": replace(CANCELS, yaml=CANCELS.yaml + "enable_attention_dp: true\n"),
    "serial": SERIAL,
    "serial, with its workaround": replace(
        SERIAL, yaml=SERIAL.yaml + "scheduler_config:\n  capacity_scheduler_policy: MAX_UTILIZATION\n"
    ),
    "runaway": RUNAWAY,
    "deadly request": DEADLY_REQUEST,
}
