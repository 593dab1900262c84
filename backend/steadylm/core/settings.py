"""The table of settings. Flags, YAML keys, variables, config.pbtxt parameters and the reference derive from it.

TensorRT-LLM's other names are in `fates`. After a change here, run `scripts/generate`.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from steadylm.core import adapter_names
from steadylm.core.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Kind:
    """A setting's type and range. Every source gives text, and `read` raises ValueError on the wrong text."""

    description: str
    read: Callable[[str], Any]


def _whole(low: int, high: int = 2**31 - 1) -> Kind:
    def read(text: str) -> int:
        value = float(text)  # so that 6e5 and 512.0 count
        if not (value.is_integer() and low <= value <= high):
            raise ValueError
        return int(value)

    return Kind(f"a whole number from {low:,} " + ("up" if high >= 2**31 - 1 else f"to {high:,}"), read)


def _one_of(*choices: str) -> Kind:
    return Kind(" or ".join(choices), lambda text: choices[[c.lower() for c in choices].index(text.lower())])


def _read_text(text: str) -> str:
    if b"\0" in text.encode(errors="surrogateescape"):  # it has to travel in a variable
        raise ValueError
    return text


def _read_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError
    return float(text)


def _read_fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError
    return float(text)


def _read_switch(text: str) -> bool:
    return ["false", "true", "no", "yes", "off", "on", "0", "1"].index(text.lower()) % 2 == 1


def _read_endpoint(text: str) -> str:
    url = text if "://" in text else f"grpc://{text}"
    parts = urlsplit(_read_text(url))
    if parts.scheme not in ("grpc", "http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    return url


TEXT = Kind("text", _read_text)
NUMBER = Kind("a number", _read_number)
_FRACTION = Kind("a number above 0 and at most 1", _read_fraction)
SWITCH = Kind("true or false", _read_switch)
SIZES = Kind(
    "a list of whole numbers from 1 up",
    lambda text: tuple(_whole(1).read(item) for item in text.strip("[]()").replace(",", " ").split()),
)
NAMED_PATHS = Kind(
    adapter_names.FORM, lambda text: adapter_names.as_setting(adapter_names.paths_by_name(_read_text(text)))
)
_NO_LIMIT = 2**53
_DECODING_TYPES = ("NGram", "DraftTarget", "MTP")
_INTERVAL = Kind(
    "auto or a whole number from 1 up", lambda text: "auto" if text.lower() == "auto" else _whole(1).read(text)
)
_RANKS = _whole(1, 64)
_RANKS_OR_REST = Kind(f"-1 or {_RANKS.description}", lambda text: -1 if text == "-1" else _RANKS.read(text))


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Kind
    default: Any
    doc: str
    key: str
    """Its place in a YAML file."""
    decoding_types: tuple[str, ...] = ()
    """If any, it has an effect only with these kinds of speculation."""

    @property
    def variable(self) -> str:
        return f"STEADYLM_{self.name.upper()}"


def _setting(kind: Kind, default: Any, doc: str, key: str = "", decoding_types: tuple[str, ...] = ()) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "doc": doc, "key": key, "types": decoding_types})


@dataclass(frozen=True)
class Settings:
    model: str = _setting(TEXT, DEFAULT_MODEL, "A Hugging Face hub name, or a folder.")
    served_model_name: str | None = _setting(
        TEXT, None, "The model's name in the OpenAI API. Default: its hub name, or its folder's name."
    )
    tokenizer: str | None = _setting(TEXT, None, "A hub name or a folder to take the tokenizer from instead.")
    chat_template: str | None = _setting(TEXT, None, "A Jinja file, or its text, to replace the model's template.")
    tool_parser: str = _setting(
        _one_of("auto", "hermes", "llama3", "mistral", "deepseek"),
        "auto",
        "The format of the model's tool calls. `auto` goes by the chat template.",
    )
    reasoning_parser: str = _setting(
        _one_of("auto", "think", "none"),
        "auto",
        "`think` gives what is within `<think>` tags as `reasoning_content`. `auto` goes by the chat template.",
    )
    add_special_tokens: bool = _setting(SWITCH, True, "The default of that input, for `text_input`.")
    skip_special_tokens: bool = _setting(SWITCH, True, "The default of that input.")
    exclude_input_in_output: bool = _setting(SWITCH, True, "The default of that input.")
    log_level: str = _setting(_one_of("info", "debug"), "info", "`debug` shows all of Triton's log.")
    log_requests: bool = _setting(SWITCH, True, "Log a line for each request that ends.")
    log_format: str = _setting(_one_of("text", "json"), "text", "Of the lines about requests, findings and steps.")
    show_text: bool = _setting(SWITCH, False, "Put the ends of prompts and outputs in the status and the log.")
    print_iter_log: bool = _setting(SWITCH, False, "Log a line for each step.")
    enable_iter_perf_stats: bool = _setting(SWITCH, True, "List steps on the gateway's `/metrics`.")
    enable_iter_req_stats: bool = _setting(SWITCH, False, "Give each of those its `requestStats`.")
    iter_stats_max_iterations: int = _setting(
        _whole(-1), 1000, "Most steps in that list, of the 4,096 that are kept. -1 is all."
    )
    return_perf_metrics: bool = _setting(SWITCH, True, "List ended requests on the gateway's `/perf_metrics`.")
    perf_metrics_max_requests: int = _setting(
        _whole(-1), 1000, "Most requests in that list, of the 4,096 that are kept. -1 is all."
    )
    otlp_traces_endpoint: str | None = _setting(
        Kind("a grpc://, http:// or https:// URL", _read_endpoint),
        None,
        "Send OpenTelemetry spans here: `grpc://HOST:4317` or `http://HOST:4318/v1/traces`.",
    )
    trace_dir: str | None = _setting(
        TEXT, None, "Where an engine fault leaves its timeline. Default: `traces` in `~/.cache/steadylm`."
    )
    max_batch_size: int = _setting(_whole(1, 65536), 256, "Most sequences that run at once.")
    max_num_tokens: int | None = _setting(
        _whole(1),
        None,
        "Most tokens in one step; longer prompts go in chunks. Default: 8,192 on a GPU. On a CPU 512,"
        " and up to that size long prompts get only 64 (128 with narrower products) while any request is decoding.",
    )
    max_seq_len: int | None = _setting(
        _whole(2),
        None,
        "Most tokens of prompt and output. Default: the model's context, or the pool if that is smaller.",
    )
    kv_cache_max_tokens: int | None = _setting(
        _whole(2), None, "A cap on the KV pool, in tokens.", "kv_cache_config.max_tokens"
    )
    kv_cache_free_gpu_memory_fraction: float | None = _setting(
        _FRACTION,
        None,
        "The KV pool's share of the memory left after loading. Default: 0.5 on a CPU, 0.9 on a GPU.",
        "kv_cache_config.free_gpu_memory_fraction",
    )
    kv_cache_tokens_per_block: int = _setting(
        _whole(1, 1024), 32, "The size of a KV block.", "kv_cache_config.tokens_per_block"
    )
    kv_cache_enable_block_reuse: bool = _setting(
        SWITCH, True, "Reuse cached prefixes across requests.", "kv_cache_config.enable_block_reuse"
    )
    kv_cache_dtype: str = _setting(
        _one_of("auto", "fp8"),
        "auto",
        "`auto` is the activations' type, or float16 with a CPU's narrower products."
        " `fp8` is E4M3 with a scale of 1, and changes answers a little.",
        "kv_cache_config.dtype",
    )
    kv_cache_host_cache_size: int = _setting(
        _whole(0, _NO_LIMIT),
        0,
        "Bytes of host memory for prefixes that the pool evicts.",
        "kv_cache_config.host_cache_size",
    )
    capacity_scheduler_policy: str = _setting(
        _one_of("MAX_UTILIZATION", "GUARANTEED_NO_EVICT"),
        "MAX_UTILIZATION",
        "The second never preempts, and so reserves room for each request's longest possible output.",
        "scheduler_config.capacity_scheduler_policy",
    )
    speculative_decoding_type: str | None = _setting(
        _one_of(*_DECODING_TYPES),
        None,
        "Draft tokens from a sequence's own text, with a smaller model, or with DeepSeek's prediction layer."
        " Answers stay the same. Default: none.",
        "speculative_config.decoding_type",
    )
    speculative_max_draft_len: int = _setting(
        _whole(0, 1024),
        7,
        "Most tokens drafted for a sequence in a step.",
        "speculative_config.max_draft_len",
        _DECODING_TYPES,
    )
    speculative_max_concurrency: int | None = _setting(
        _whole(0),
        None,
        "Nothing is drafted while more sequences run. Default, and 0: 4 on a CPU, 32 on a GPU.",
        "speculative_config.max_concurrency",
        _DECODING_TYPES,
    )
    speculative_model: str | None = _setting(
        TEXT,
        None,
        "For `DraftTarget`: the hub name or folder of a model with the same vocabulary.",
        "speculative_config.speculative_model",
        ("DraftTarget",),
    )
    speculative_max_matching_ngram_size: int = _setting(
        _whole(1, 64),
        8,
        "For `NGram`: the longest ending of a sequence to look for. The longest that is found counts.",
        "speculative_config.max_matching_ngram_size",
        ("NGram",),
    )
    speculative_is_use_oldest: bool = _setting(
        SWITCH,
        True,
        "For `NGram`: of equally long matches, take the first rather than the last.",
        "speculative_config.is_use_oldest",
        ("NGram",),
    )
    lora: str | None = _setting(
        NAMED_PATHS,
        None,
        "PEFT LoRA adapters for requests to choose, each a folder or a hub name. Repeat the flag, or give YAML a map.",
    )
    max_loras: int = _setting(
        _whole(1), 16, "Most adapters on the device at once. Requests for others wait.", "lora_config.max_loras"
    )
    max_queued_requests: int = _setting(
        _whole(1), 4096, "Most sequences accepted beyond `max_batch_size`. Past it, requests get UNAVAILABLE."
    )
    max_queued_tokens: int = _setting(
        _whole(1),
        4_000_000,
        "The same for tokens beyond the pool's size: of prompts, biases and word lists.",
    )
    max_prompt_bytes: int = _setting(
        _whole(1), 2 * 2**20, "Most text in one request; more is refused before tokenizing."
    )
    stream_interval: int | str = _setting(
        _INTERVAL, "auto", "Tokens per streamed response, after the first. `auto` merges more as streams multiply."
    )
    request_timeout_s: int = _setting(
        _whole(0), 3600, "Seconds after which any request ends with `timeout`. 0 is never."
    )
    stall_timeout_s: int = _setting(
        _whole(1), 120, "Seconds without a step, with work to do, before the engine is replaced."
    )
    max_engine_restarts: int = _setting(_whole(0), 5, "Most restarts in a row of engines that last under a minute.")
    drain_timeout_s: int = _setting(_whole(0), 30, "How long SIGTERM lets running requests finish.")
    device: str = _setting(_one_of("auto", "cpu", "cuda"), "auto", "`auto` takes a GPU if torch finds one.")
    kernels: str = _setting(
        _one_of("auto", "reference", "triton"),
        "auto",
        "For checking. `reference` is plain torch. `triton` is the GPU's, which on a CPU are interpreted.",
    )
    dtype: str = _setting(
        _one_of("auto", "bfloat16"),
        "auto",
        "What products multiply. `auto` is float32 on a CPU and the checkpoint's type on a GPU. `bfloat16` changes"
        " answers a little, and does nothing on a CPU without AVX-512's bfloat16 unit.",
    )
    quantization: str = _setting(
        _one_of("none", "int8"),
        "none",
        "On a CPU, `int8` rounds the weights as they load. It changes answers a little.",
    )
    deterministic: bool = _setting(SWITCH, False, "On a GPU, give the same bits under any load, as a CPU always does.")
    disable_overlap_scheduler: bool | None = _setting(
        SWITCH, None, "Plan a step only when the one before has ended. Default: on a CPU, not on a GPU."
    )
    tp_size: int = _setting(
        _RANKS, 1, "[Ranks](ranks.md) that share one model, each with a GPU or a share of the cores."
    )
    ep_size: int = _setting(
        _RANKS_OR_REST, -1, "Groups of those ranks that experts are dealt out to. -1 is 1, or what the next leaves."
    )
    moe_tensor_parallel_size: int = _setting(
        _RANKS_OR_REST, -1, "Ranks that each expert is cut among. -1 is `tp_size` over `ep_size`."
    )
    enable_attention_dp: bool = _setting(
        SWITCH, False, "Give ranks their own requests instead of their own heads. Batch and pool sizes are each one's."
    )
    gpus_per_node: int | None = _setting(_whole(1), None, "More ranks than this are refused, as they span machines.")
    use_cuda_graph: bool = _setting(
        SWITCH, True, "On a GPU, replay steps from CUDA graphs. `cuda_graph_config: null` also turns this off."
    )
    cuda_graph_batch_sizes: tuple[int, ...] | None = _setting(
        SIZES,
        None,
        "The batch sizes to capture for decode steps. Default: about 30, up to the largest.",
        "cuda_graph_config.batch_sizes",
    )
    cuda_graph_max_batch_size: int = _setting(
        _whole(0), 0, "The largest to capture. 0 is 512, within `max_batch_size`.", "cuda_graph_config.max_batch_size"
    )
    cuda_graph_enable_padding: bool = _setting(
        SWITCH, True, "Pad a batch to the next size that has a graph.", "cuda_graph_config.enable_padding"
    )
    cuda_graph_max_num_tokens: int | None = _setting(
        _whole(0),
        None,
        "The largest prefill, mixed or verifying step to capture. 0 captures none. Default: `max_num_tokens`, or 512"
        " with `enable_attention_dp`.",
    )
    enable_draft_graphs: bool = _setting(SWITCH, True, "On a GPU, replay the passes that make drafts from graphs too.")
    enable_parallel_verification: bool | None = _setting(
        SWITCH, None, "Sample all of a draft's positions at once, instead of in turn. Default: on a GPU, not on a CPU."
    )
    enable_fp8_matmul: bool = _setting(
        SWITCH,
        True,
        "Multiply FP8 weights on FP8 tensor cores, where the GPU has them. This rounds activations to FP8 too, and is"
        " never done with `deterministic`.",
    )
    enable_split_k: bool = _setting(
        SWITCH,
        True,
        "On a GPU, split a narrow matmul's inputs among programs, in the same way for any batch.",
    )
    enable_split_kv_spans: bool = _setting(
        SWITCH, True, "On a GPU, split a long context among programs for a few query tokens, as is done for one."
    )
    enable_mla_decompression: bool = _setting(
        SWITCH, True, "On a GPU, form MLA's keys and values for prefill. This is never done with `deterministic`."
    )
    enable_attention_plan_reuse: bool = _setting(
        SWITCH, True, "On a GPU, plan attention's work once a step, instead of once a layer."
    )
    tile_table: str = _setting(
        TEXT,
        "builtin",
        "The GPU kernels' tuned tiles: `builtin`, `none`, or a file that `scripts/gpu-check` has written.",
    )
    dp_size: int = _setting(
        _whole(1, 64),
        1,
        "Engines, each with a whole model on its own GPUs or cores. Batch and pool sizes are each one's.",
    )
    threads: int | None = _setting(
        _whole(1, 1024), None, "Threads for the CPU kernels, of all ranks. Default: the cores allowed."
    )

    @property
    def expert_groups(self) -> int:
        if self.tp_size == 1:
            return 1
        if self.ep_size > 0 or self.moe_tensor_parallel_size < 0:
            return max(self.ep_size, 1)
        return max(self.tp_size // self.moe_tensor_parallel_size, 1)

    @property
    def attention_dp_size(self) -> int:
        return self.tp_size if self.enable_attention_dp else 1

    def __post_init__(self) -> None:
        if self.tp_size % self.expert_groups:
            raise SetupError(f"ep_size {self.ep_size} must divide tp_size, which is {self.tp_size}.")
        if self.tp_size > 1 and self.moe_tensor_parallel_size not in (-1, self.tp_size // self.expert_groups):
            raise SetupError(f"moe_tensor_parallel_size times ep_size must be tp_size, which is {self.tp_size}.")
        if self.tp_size > (self.gpus_per_node or self.tp_size):
            raise SetupError(
                f"tp_size {self.tp_size} is more than gpus_per_node {self.gpus_per_node},"
                " and ranks cannot span machines; lower tp_size."
            )
        if self.kv_cache_max_tokens is not None and self.kv_cache_max_tokens < self.kv_cache_tokens_per_block:
            block_size = self.kv_cache_tokens_per_block
            raise SetupError(f"kv_cache_config.max_tokens must be at least one block, which is {block_size} tokens.")
        if self.speculative_decoding_type == "DraftTarget" and not self.speculative_model:
            raise SetupError("DraftTarget needs speculative_config.speculative_model, a hub name or a folder.")
        if self.quantization == "int8" and (self.device == "cuda" or self.kernels != "auto"):
            raise SetupError("quantization int8 is for the CPU's own kernels; set device to cpu and kernels to auto.")


SETTINGS = {
    f.name: Setting(
        f.name, f.metadata["kind"], f.default, f.metadata["doc"], f.metadata["key"] or f.name, f.metadata["types"]
    )
    for f in dataclasses.fields(Settings)
}
