"""How the flags and YAML keys of `vllm serve` are handled. `compat.py` explains the kinds of entry.

A name that TensorRT-LLM has too, such as `trust_remote_code` or `tensor_parallel_size`, is in `trtllm_compat.py`.
"""

import json
import operator
import shlex
from collections.abc import Sequence

from steadylm.config.compat import Translation, ValueRule, ignored, names, neutral, refused
from steadylm.config.settings import BOOLEAN, NAMED_PATHS, SETTINGS, TEXT, SettingType

ALIASES = {
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "block_size": "kv_cache_tokens_per_block",
    "enable_prefix_caching": "kv_cache_enable_block_reuse",
    "data_parallel_size": "dp_size",
    "tool_call_parser": "tool_parser",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
    "pooler_config.pooling_type": "pooling_type",
    "pooler_config.seq_pooling_type": "pooling_type",
    "override_pooler_config.pooling_type": "pooling_type",
    "limit_mm_per_prompt.image": "max_images_per_request",
    "limit_mm_per_prompt.image.count": "max_images_per_request",
    "enable_log_requests": "log_requests",
    "enable_logging_iteration_details": "print_iter_log",
    "shutdown_timeout": "drain_timeout_s",
    "speculative_config.method": "speculative_decoding_type",
    "speculative_config.num_speculative_tokens": "speculative_max_draft_len",
    "speculative_config.prompt_lookup_max": "speculative_max_matching_ngram_size",
    "spec_method": "speculative_decoding_type",
    "spec_tokens": "speculative_max_draft_len",
    "num_speculative_tokens": "speculative_max_draft_len",
    "ngram_prompt_lookup_max": "speculative_max_matching_ngram_size",
}

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
}

KEEP_ALIVE_VARIABLE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
"""It is read as `keep_alive_timeout_s`."""

SECRET_OPTIONS = ("api_key", "hf_token")
"""No message shows their values."""


def _parse_lora_modules(text: str) -> str:
    """Each word is NAME=PATH, a JSON object or a JSON list of objects. Returns the text of the `lora` setting."""
    pairs = []
    for word in [text] if text.startswith(("{", "[")) else shlex.split(text):
        if not word.startswith(("{", "[")):
            pairs.append(word)
            continue
        parsed = json.loads(word)
        for module in parsed if isinstance(parsed, list) else [parsed]:
            match module:
                case {"name": str(name), "path": str(path), **rest} if rest.keys() <= {"base_model_name"}:
                    if "=" in name:
                        raise ValueError
                    pairs.append(f"{name}={path}")
                case _:
                    raise ValueError
    return str(NAMED_PATHS.parse(shlex.join(pairs)))


LORA_MODULES = SettingType(
    "NAME=PATH", f"{NAMED_PATHS.description}, or JSON objects with such a `name` and `path`", _parse_lora_modules
)
_LENGTH = SETTINGS["max_seq_len"].value_type
_LENGTH_OR_AUTO = SettingType(
    "[auto|N]",
    f"auto, -1 or {_LENGTH.description}",
    lambda text: None if text.lower() in ("auto", "-1") else _LENGTH.parse(text),
)
_CONVERTED_TASKS = {"auto": "auto", "none": "auto", "embed": "embed", "classify": "score"}
_CONVERT = SettingType(
    f"[{'|'.join(_CONVERTED_TASKS)}]",
    " or ".join(_CONVERTED_TASKS),
    lambda text: SETTINGS["task"].value_type.parse(_CONVERTED_TASKS.get(text.lower(), "")),
)
_DRAFT_MODEL = Translation(
    "speculative_model",
    TEXT,
    "without a `method`, it also chooses `DraftTarget`",
    implies={"speculative_decoding_type": "DraftTarget"},
)

TRANSLATIONS = {
    "max_model_len": Translation("max_seq_len", _LENGTH_OR_AUTO, "`auto` and -1 mean the default"),
    "gpu_memory_utilization": Translation(
        "kv_cache_free_gpu_memory_fraction",
        SETTINGS["kv_cache_free_gpu_memory_fraction"].value_type,
        "that is a share of the memory that the weights leave free, not of all memory, so the server may take more"
        " than vLLM would; lower it if the device is shared",
        is_exact=False,
    ),
    "enforce_eager": Translation("use_cuda_graph", BOOLEAN, "the opposite value", operator.not_),
    "async_scheduling": Translation("disable_overlap_scheduler", BOOLEAN, "the opposite value", operator.not_),
    "disable_log_requests": Translation("log_requests", BOOLEAN, "the opposite value", operator.not_),
    "language_model_only": Translation("enable_images", BOOLEAN, "the opposite value", operator.not_),
    "disable_mm_encoder": Translation("enable_images", BOOLEAN, "the opposite value", operator.not_),
    "enable_expert_parallel": Translation(
        "moe_tensor_parallel_size",
        BOOLEAN,
        "true is 1, which divides whole experts among the `tp_size` ranks of each engine",
        lambda enabled: 1 if enabled else None,
    ),
    "lora_modules": Translation("lora", LORA_MODULES, "one flag takes several adapters", lambda text: text or None),
    "convert": Translation("task", _CONVERT, "`classify` is `score`, and `none` is `auto`"),
    "speculative_config.model": _DRAFT_MODEL,
    "spec_model": _DRAFT_MODEL,
}


def extra_names_notice(model_names: Sequence[str]) -> str:
    """vLLM's `served_model_name` is a list, and ours is its first item."""
    return (
        f"Ignoring the served model names after the first ({', '.join(map(repr, model_names[1:]))}): the model has one"
        " name, but without LoRA adapters a request may give any."
    )


SERVER_OPTIONS = refused(
    "only `steadylm serve` takes this, with one value, as a flag or from its `--config` file;"
    " for several keys, use `--named-api-key`",
    names("host port api_key"),
)
"""vLLM's files hold these beside the settings. A command that has such a flag takes the key out of the file first."""

UNSUPPORTED_OPTIONS = (
    ignored("tool calls are always read, in the format that `tool_parser` gives", {"enable_auto_tool_choice": True}),
    ignored("`reasoning_parser` alone decides whether reasoning is read", {"enable_reasoning": True}),
    ignored(
        "steadylm chooses the form in which a message's content reaches the chat template",
        {"chat_template_content_format": "auto"},
    ),
    ignored("a request may always bring a chat template, which runs sandboxed", {"trust_request_chat_template": True}),
    ignored("a request without a `seed` gets a random one; send `seed` for a repeatable answer", names("seed")),
    ignored("a request may ask for up to 20 top logprobs", {"max_logprobs": 20}),
    ignored("`usage` always counts cached prompt tokens", {"enable_prompt_tokens_details": True}),
    ignored(
        "structured output always uses llguidance",
        {"structured_outputs_config.backend": ("auto", "guidance")},
        neutral(False, "guided_decoding_disable_fallback guided_decoding_disable_any_whitespace"),
        neutral(False, "structured_outputs_config.disable_fallback structured_outputs_config.disable_any_whitespace"),
    ),
    ignored(
        "the KV cache is sized by `kv_cache_config.free_gpu_memory_fraction` and `kv_cache_config.max_tokens`",
        names("kv_cache_memory_bytes kv_cache_memory num_gpu_blocks_override"),
    ),
    ignored(
        "a preempted sequence is computed again, and `kv_cache_config.host_cache_size` offloads evicted prefixes",
        neutral(0, "swap_space kv_offloading_size"),
        {"preemption_mode": "recompute"},
        names("kv_offloading_backend"),
    ),
    ignored(
        "steadylm's KV cache has its own layout and hashes, and FP8 entries have a scale of 1",
        neutral(False, "calculate_kv_scales disable_hybrid_kv_cache_manager kv_sharing_fast_prefill"),
        {"use_v2_block_manager": True, "disable_sliding_window": False},
        names("prefix_caching_hash_algo mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode mamba_block_size"),
        names("mamba_backend"),
    ),
    ignored(
        "the model's files say whether it generates, embeds or scores; to embed with a model that generates text, set"
        " `task` to `embed`",
        {"runner": ("auto", "generate")},
    ),
    ignored("all weights stay on the device", {"cpu_offload_gb": 0}),
    ignored(
        "requests are scheduled by priority and fair share, within `max_batch_size` and `max_num_tokens`",
        neutral(1, "num_scheduler_steps"),
        neutral(0, "long_prefill_token_threshold scheduler_delay_factor"),
        names("scheduling_policy max_num_partial_prefills max_long_partial_prefills performance_mode"),
    ),
    ignored(
        "`max_queued_requests` and `max_queued_tokens` bound the queue",
        names("max_num_queued_reqs max_num_queued_tokens"),
    ),
    ignored(
        "steadylm compiles no model, and `use_cuda_graph` and `cuda_graph_config` control its CUDA graphs",
        names("compilation_config.* optimization_level max_seq_len_to_capture"),
        names("cudagraph_capture_sizes cuda_graph_sizes max_cudagraph_capture_size"),
    ),
    ignored(
        "steadylm chooses its own model code and kernels",
        {"model_impl": "auto"},
        neutral(False, "enable_flashinfer_autotune enable_dbo"),
        neutral(True, "disable_cascade_attn disable_custom_all_reduce"),
        names("attention_backend attention_config.* kernel_config.* linear_backend all2all_backend"),
    ),
    ignored(
        "ranks are processes of one machine, with a fixed share of the experts; `--replicas` spans machines",
        {"distributed_executor_backend": ("mp", "uni"), "data_parallel_backend": "mp"},
        neutral(1, "decode_context_parallel_size prefill_context_parallel_size api_server_count"),
        neutral(False, "enable_eplb worker_use_ray disable_frontend_multiprocessing"),
        names("eplb_config.* expert_placement_strategy max_parallel_loading_workers"),
    ),
    ignored(
        "steadylm refuses a request with video or audio, and `max_images_per_request` limits images",
        names("limit_mm_per_prompt.*"),
    ),
    ignored("only the image processor's options that are settings are passed on", names("mm_processor_kwargs.*")),
    ignored(
        "steadylm schedules the vision encoder itself, and `encoder_cache_bytes` sizes its cache",
        neutral(False, "skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input"),
        names("mm_processor_cache_gb mm_processor_cache_type mm_encoder_tp_mode"),
    ),
    ignored("a request never names a file; send the image as a `data:` URL", names("allowed_local_media_path")),
    ignored(
        "adapters are sharded and typed as the model is",
        {"fully_sharded_loras": False, "lora_dtype": "auto"},
        names("lora_extra_vocab_size"),
    ),
    ignored("set the variable `HF_HUB_CACHE` to choose where models are downloaded", names("download_dir")),
    ignored("set the variable `HF_TOKEN` to download a gated model", names("hf_token")),
    ignored(
        "steadylm downloads and loads only the safetensors files that the model needs, and none of its code",
        {"use_tqdm_on_load": True},
        names("ignore_patterns safetensors_load_strategy model_loader_extra_config.* code_revision"),
    ),
    ignored(
        "`log_level`, `log_requests`, `log_format` and `show_text` control the log",
        {"uvicorn_log_level": "info"},
        neutral(True, "disable_log_stats disable_uvicorn_access_log"),
        neutral(False, "enable_log_outputs log_error_stack"),
        names("max_log_len log_config_file logging_config.* disable_access_log_for_endpoints"),
    ),
    ignored(
        "steadylm's metrics and traces have a fixed set of fields",
        neutral(False, "enable_server_load_tracking enable_mfu_metrics kv_cache_metrics cudagraph_metrics"),
        names("collect_detailed_traces show_hidden_metrics_for_version profiler_config.*"),
    ),
    ignored(
        "the gateway's routes and headers are fixed, and `/openapi.json` lists the routes",
        neutral(False, "disable_fastapi_docs enable_request_id_headers"),
    ),
    refused(
        "sampling defaults come only from the checkpoint's generation_config.json, with `generation_config: auto`;"
        " edit that file in a copy of the model, or send the values with each request",
        names("override_generation_config.*"),
    ),
    refused(
        "send `chat_template_kwargs` with each request, or set the values in a `chat_template` of your own",
        names("default_chat_template_kwargs.*"),
    ),
    refused(
        "steadylm reads the model's own config.json; edit that file in a copy of the model, and serve the copy",
        names("hf_overrides.* hf_config_path rope_scaling.* rope_theta quantization_config.*"),
        {"config_format": ("auto", "hf")},
    ),
    refused(
        "only the pooling type is a setting; send `normalize`, `use_activation` or `dimensions` with each request",
        neutral(False, "pooler_config.enable_chunked_processing override_pooler_config.enable_chunked_processing"),
        names("pooler_config.* override_pooler_config.*"),
    ),
    refused(
        "steadylm runs no code of yours; leave the option out",
        names("tool_parser_plugin reasoning_parser_plugin io_processor_plugin tool_server scheduler_cls"),
        names("logits_processors logits_processor_pattern worker_extension_cls"),
        names("structured_outputs_config.reasoning_parser_plugin"),
        {"worker_cls": "auto"},
    ),
    refused(
        "steadylm's requests and responses have no such form; leave the option out",
        {"logprobs_mode": "raw_logprobs", "response_role": "assistant"},
        neutral(False, "return_tokens_as_token_ids enable_prompt_embeds enable_return_routed_experts tokens_only"),
        neutral(False, "exclude_tools_when_tool_choice_none enable_tokenizer_info_endpoint"),
    ),
    refused("ask for usage with each request's `stream_options`", {"enable_force_include_usage": False}),
    refused(
        "the gateway speaks plain HTTP at the root of a TCP port; put a reverse proxy in front of it",
        names("ssl_keyfile ssl_certfile ssl_ca_certs ssl_ciphers uds root_path"),
        {"ssl_cert_reqs": 0, "enable_ssl_refresh": False},
    ),
    refused(
        "a schema is enforced as the request gives it, and only on the answer; leave the option out",
        neutral(False, "structured_outputs_config.enable_in_reasoning guided_decoding_disable_additional_properties"),
        neutral(False, "structured_outputs_config.disable_additional_properties"),
    ),
    refused(
        "one server cannot span machines; use `--replicas` with `--ray-address` for a server on each",
        {"nnodes": 1, "node_rank": 0, "headless": False},
        neutral(False, "data_parallel_hybrid_lb data_parallel_external_lb"),
        names("master_addr master_port data_parallel_address data_parallel_rpc_port data_parallel_size_local"),
        names("data_parallel_rank data_parallel_start_rank"),
    ),
    refused(
        "steadylm shares neither its KV cache nor events about it; leave the option out",
        names("kv_transfer_config.* kv_events_config.*"),
    ),
    refused("steadylm has no sleep mode; leave the option out", {"enable_sleep_mode": False}),
)

VALUE_RULES = (
    ValueRule("speculative_decoding_type", "draft_model", "DraftTarget"),
    ValueRule("speculative_decoding_type", "deepseek_mtp qwen3_next_mtp qwen3_5_mtp glm4_moe_mtp", "MTP"),
    ValueRule("speculative_decoding_type", "ngram_gpu", "NGram"),
    ValueRule(
        "speculative_decoding_type",
        "suffix mlp_speculator mimo_mtp ernie_mtp longcat_flash_mtp",
        "NGram",
        "`NGram` is used, which needs no further weights",
    ),
    ValueRule("task", "embedding", "embed"),
    ValueRule("task", "classify", "score", "`score` is used, which serves a classifier with one label as a reranker"),
    ValueRule("task", "reward transcription draft", None, "steadylm generates text, embeds texts and scores pairs"),
    ValueRule("runner", "draft", None, "a draft model is the `speculative_model` of the model that it drafts for"),
    ValueRule("kv_cache_dtype", "fp8_e5m2", "fp8", "`fp8` is used, which is E4M3"),
    ValueRule(
        "quantization",
        "fp8 modelopt modelopt_fp4 compressed-tensors awq awq_marlin gptq gptq_marlin moe_wna16 mxfp4",
        "none",
        "a quantized checkpoint's own scheme is used, and any other checkpoint stays unquantized",
    ),
    ValueRule(
        "quantization",
        "marlin bitsandbytes gguf",
        None,
        "steadylm reads only AWQ, GPTQ, W4A16, W8A8, FP8, NVFP4, MXFP4 and unquantized checkpoints",
    ),
)
