"""The benchmarks that `python -m perf` lists and runs."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    name: str
    file: str
    alias: str
    """An earlier module name, which `python -m perf.ALIAS` still accepts."""
    summary: str

    @property
    def module(self) -> str:
        return "perf." + self.file.removesuffix(".py").replace("/", ".")


# fmt: off
BENCHMARKS = (
    Benchmark("benchmark", "benchmark/__main__.py", "", "Throughput, latency and memory, beside other servers"),
    Benchmark("targets", "benchmark/targets/__main__.py", "", "The speed targets against OpenVINO and llama.cpp"),
    Benchmark("footprint", "benchmark/footprint.py", "", "Memory and the seconds to ready, in each precision"),
    Benchmark("embeddings", "benchmark/embeddings/__main__.py", "", "Texts a second, beside sentence-transformers"),
    Benchmark("cpu_kernels", "cpu/kernels.py", "kernels", "Each CPU kernel's time in a step, against the roofline"),
    Benchmark("cpu_matmul", "cpu/matmul.py", "products", "One CPU matmul with each weight format"),
    Benchmark("host_overhead", "engine/host_overhead.py", "host", "A GPU step's launches and host time, on a stub GPU"),
    Benchmark("hybrid", "engine/hybrid.py", "", "Qwen3.5-0.8B's speed beside transformers, and its memory"),
    Benchmark("lora", "engine/lora.py", "adapters", "What LoRA adapters add to a step"),
    Benchmark("scheduling", "engine/scheduling.py", "scheduling", "The scheduler's time for a step"),
    Benchmark("speculation", "engine/speculation.py", "speculation", "The speedup of speculative decoding"),
    Benchmark("tensor_parallel", "engine/tensor_parallel.py", "ranks", "The host time and memory of several ranks"),
    Benchmark("transformers_backend", "engine/transformers_backend.py", "general", "The cost of the fallback models"),
    Benchmark("weight_loading", "engine/weight_loading.py", "loading", "Peak memory while weights load"),
    Benchmark("json_schemas", "accuracy/json_schemas/__main__.py", "", "The share of JSON schemas that is enforced"),
    Benchmark("model_types", "accuracy/model_types.py", "model_types", "Every causal model type against transformers"),
    Benchmark("perplexity", "accuracy/perplexity.py", "perplexity", "Perplexity at each precision, and llama.cpp's"),
    Benchmark("quantized_checkpoints", "accuracy/quantized/__main__.py", "", "What quantization libraries write"),
    Benchmark("real_models", "accuracy/real_models.py", "real_models", "Real weights, served, against transformers"),
    Benchmark("same_bits", "same_bits/__main__.py", "", "Digests of answers, by instruction set, threads and ranks"),
    Benchmark("delivery", "serving/delivery/__main__.py", "delivery", "Tokens a second to 1,024 streams"),
    Benchmark("call_path", "serving/call_path.py", "", "The source files that one streamed chat runs"),
    Benchmark("fairness", "serving/fairness.py", "", "An urgent request and a polite user beside a flood"),
    Benchmark("gateway", "serving/gateway.py", "gateway", "The gateway's share of the server's CPU time"),
    Benchmark("observability", "serving/observability.py", "observation", "The CPU time of metrics, logs and traces"),
    Benchmark("receipts", "serving/receipts.py", "", "Verifying a receipt, against generating its tokens"),
    Benchmark("slow_grammars", "serving/slow_grammars.py", "", "What slow token masks add to other requests' steps"),
    Benchmark("slow_readers", "serving/slow_readers.py", "slow_readers", "What Triton holds for unread streams"),
    Benchmark("api_fuzz", "reliability/api_fuzz.py", "", "Mutated requests to the three chat APIs, for ten minutes"),
    Benchmark("faults", "reliability/soak/faults.py", "", "The soak's last part alone: kills and freezes"),
    Benchmark("hang_ups", "reliability/hang_ups/__main__.py", "", "Recovery after 5,000 streams hang up at once"),
    Benchmark("overload", "reliability/overload/__main__.py", "", "Throughput and refusals at ten times the peak"),
    Benchmark("replicas", "reliability/replicas/__main__.py", "replicas", "Failover, routing and scaling of replicas"),
    Benchmark("setups", "reliability/setups/__main__.py", "setups", "TensorRT-LLM setups from public bug reports"),
    Benchmark("soak", "reliability/soak/__main__.py", "soak", "20,000 requests with aborts, kills and freezes"),
)
# fmt: on
