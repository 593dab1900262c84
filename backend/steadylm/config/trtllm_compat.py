"""How TensorRT-LLM's flags, YAML keys and config.pbtxt parameters are handled when they are not our own names.

`compat.py` explains the kinds of entry. Names that vLLM shares with TensorRT-LLM are here too.
"""

from steadylm.config.compat import ValueRule, ignored, names, neutral, refused
from steadylm.config.output_formats import PARSER_NAME_RULES
from steadylm.config.settings import SETTINGS

LEGACY_SECTION = "pytorch_backend_config"
"""Older TensorRT-LLM releases nested keys under this section that are now at the top level."""

ALIASES = {
    "gpt_model_path": "model",
    "engine_dir": "model",
    "hf_revision": "revision",
    "tokenizer_dir": "tokenizer",
    "tensor_parallel_size": "tp_size",
    "moe_expert_parallel_size": "ep_size",
    "build_config.max_batch_size": "max_batch_size",
    "build_config.max_beam_width": "max_beam_width",
    "build_config.max_num_tokens": "max_num_tokens",
    "build_config.max_seq_len": "max_seq_len",
    "max_tokens_in_paged_kv_cache": "kv_cache_max_tokens",
    "free_gpu_memory_fraction": "kv_cache_free_gpu_memory_fraction",
    "kv_cache_free_gpu_mem_fraction": "kv_cache_free_gpu_memory_fraction",
    "tokens_per_block": "kv_cache_tokens_per_block",
    "enable_kv_cache_reuse": "kv_cache_enable_block_reuse",
    "batch_scheduler_policy": "capacity_scheduler_policy",
    "max_num_sequences": "max_batch_size",
    "max_num_images": "max_images_per_request",
    "max_queue_size": "max_queued_requests",
    "kv_cache_host_memory_bytes": "kv_cache_host_cache_size",
    "cuda_graph_mode": "use_cuda_graph",
    "cuda_graph_padding_enabled": "cuda_graph_enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_enable_padding",
    "speculative_config.speculative_model_dir": "speculative_model",
    "speculative_config.num_nextn_predict_layers": "speculative_max_draft_len",
}

NULL_MEANS = {"cuda_graph_config": ("use_cuda_graph", "false")}
"""The setting and value that an explicit YAML null stands for. For any other key, null means unset."""

UNSUPPORTED_OPTIONS = (
    ignored(
        "a model is spread only by `tp_size`, `ep_size` and `enable_attention_dp`, over the first visible GPUs",
        neutral(1, "pp_size pipeline_parallel_size cp_size context_parallel_size"),
        neutral(1, "cluster_size moe_cluster_parallel_size gpu_weights_percent num_nodes"),
        neutral(False, "enable_lm_head_tp_in_adp enable_locality_domains auto_parallel"),
        names("attention_dp_config.* cp_config.* pp_partition allreduce_strategy auto_parallel_world_size"),
        names("embedding_parallel_mode gpu_device_ids participant_ids executor_worker_path orchestrator_type"),
        names("worker_path dwdp_config.*"),
        names("ray_placement_config.* ray_worker_extension_cls ray_worker_nsight_options.*"),
    ),
    ignored(
        "steadylm's own engine runs the Hugging Face checkpoint",
        {"backend": "pytorch", "triton_backend": "python", "checkpoint_format": "HF"},
        neutral(False, "fast_build enable_build_cache"),
        names("modeling_v2 gms_config.* mx_config.*"),
        names("build_config.* enable_build_cache.* workspace extended_runtime_perf_knob_config.*"),
    ),
    ignored(
        "steadylm's own kernels are used, as `device` and `kernels` choose",
        neutral(False, "enable_autotuner autotuner_enabled enable_min_latency multi_block_mode"),
        neutral(False, "use_cute_dsl_blockscaling_mm use_cute_dsl_blockscaling_bmm"),
        neutral(False, "torch_compile_enabled torch_compile_fullgraph torch_compile_inductor_enabled"),
        neutral(False, "torch_compile_piecewise_cuda_graph torch_compile_enable_userbuffers"),
        names("attn_backend torch_compile_config.* nvfp4_gemm_config.*"),
    ),
    ignored(
        "steadylm's own MoE kernels run the experts, and have no such options",
        names("moe_config.backend moe_config.max_num_tokens moe_config.load_balancer.*"),
        neutral(False, "moe_config.disable_finalize_fusion moe_config.use_low_precision_moe_combine"),
        names("moe_backend moe_max_num_tokens moe_load_balancer.*"),
    ),
    ignored(
        "every graph is captured at the start, and kept; `cuda_graph_max_num_tokens` bounds those for prefill",
        {"cuda_graph_cache_size": 0},
        names("prefill_cuda_graph_backend prefill_capture_num_tokens"),
    ),
    ignored(
        "the checkpoint, `dtype` and `quantization` alone set the precision, and logits are float32",
        {"logits_datatype": "TYPE_FP32", "enable_context_fmha_fp32_acc": True},
        {"force_dynamic_quantization": False},
        names("quant_config.* calib_config.*"),
    ),
    ignored(
        "the whole KV cache has the one type that `kv_cache_config.dtype` gives",
        {"kv_cache_config.mamba_ssm_cache_dtype": "auto"},
        {"kv_cache_config.mamba_ssm_stochastic_rounding": False},
        names("kv_cache_config.mixed_precision_first_n kv_cache_config.mixed_precision_last_n"),
        names("kv_cache_config.mamba_ssm_philox_rounds kv_cache_config.mamba_state_cache_interval"),
        names("kv_cache_config.mamba_state_config.*"),
    ),
    ignored(
        "evicted prefixes are offloaded to CPU memory if `host_cache_size` is set, oldest first, and return on a hit",
        {"kv_cache_config.disk_cache_size": 0},
        neutral(True, "kv_cache_config.onboard_blocks kv_cache_onboard_blocks"),
        {"kv_cache_config.use_uvm": False},
        names("kv_cache_config.disk_cache_path kv_cache_config.secondary_offload_min_priority"),
        names("kv_cache_config.cold_tier_offload_min_priority kv_connector_config.*"),
        {"kv_cache_config.disk_prefetch_num_reqs": 0},
    ),
    ignored(
        "there is one KV cache, sized by `kv_cache_config.free_gpu_memory_fraction` and `kv_cache_config.max_tokens`",
        neutral(
            0, "kv_cache_config.max_gpu_total_bytes kv_cache_config.cross_kv_cache_fraction cross_kv_cache_fraction"
        ),
        names("kv_cache_config.use_kv_cache_manager_v2 kv_cache_config.max_util_for_resume"),
        names("kv_cache_config.avg_seq_len kv_cache_config.pool_ratio"),
        neutral(False, "kv_cache_config.enable_kv_pool_rebalance kv_cache_config.enable_swa_scratch_reuse"),
    ),
    ignored(
        "prefixes are reused in whole blocks",
        neutral(False, "kv_cache_config.enable_partial_reuse kv_cache_config.copy_on_partial_reuse"),
        names("kv_cache_config.block_reuse_policy kv_cache_config.block_reuse_config.*"),
    ),
    ignored(
        "each layer sees the whole sequence, or the window that the model gives it",
        names("kv_cache_config.max_attention_window max_attention_window_size sparse_attention_config.*"),
        neutral(0, "kv_cache_config.sink_token_length sink_token_length"),
        names("max_kv_cache_length"),
        {"fail_fast_on_attention_window_too_large": False},
    ),
    ignored("a prompt may be as long as `max_seq_len` allows", names("max_input_len")),
    ignored(
        "long prompts are always prefilled in chunks, oldest first",
        neutral(True, "enable_chunked_prefill enable_chunked_context"),
        {"scheduler_config.context_chunking_policy": "FIRST_COME_FIRST_SERVED"},
    ),
    ignored(
        "a request joins the batch at the next step, within `max_batch_size` and `max_num_tokens`",
        neutral(("inflight_fused_batching", "inflight_batching"), "gpt_model_type batching_strategy"),
        {"batching_type": "INFLIGHT"},
        neutral(0, "batch_wait_timeout_ms batch_wait_timeout_iters batch_wait_max_tokens_ratio"),
        {"max_queue_delay_microseconds": 0, "scheduler_config.use_python_scheduler": True},
        names("scheduler_config.waiting_queue_policy"),
        names("scheduler_config.dynamic_batch_config.* triton_max_batch_size"),
    ),
    ignored(
        "steps overlap on a GPU, unless `disable_overlap_scheduler` is set",
        neutral(True, "enable_overlap_scheduler enable_trt_overlap"),
        {"enable_early_first_token_response": False},
    ),
    ignored(
        "`NGram` drafts from all of a sequence's own tokens, and never from another request's",
        {"speculative_config.is_keep_all": True, "speculative_config.is_public_pool": False},
    ),
    ignored(
        "a draft's length follows its own sequence's acceptance, within `max_draft_len` and `max_concurrency`",
        names("speculative_config.draft_len_schedule speculative_config.max_total_draft_tokens"),
        neutral(0, "speculative_config.acceptance_window speculative_config.acceptance_length_threshold"),
        neutral(0, "speculative_config.acceptance_rate_window_size speculative_config.acceptance_rate_threshold"),
    ),
    ignored(
        "a draft token is accepted only if it is the token drawn there, under any sampling",
        neutral(
            False, "speculative_config.use_rejection_sampling speculative_config.use_relaxed_acceptance_for_thinking"
        ),
        neutral(True, "speculative_config.allow_advanced_sampling speculative_config.enable_penalty"),
        {"speculative_config.relaxed_topk": 1, "speculative_config.relaxed_delta": 0.0},
        names("speculative_config.begin_thinking_phase_token speculative_config.end_thinking_phase_token"),
    ),
    ignored(
        "`MTP` runs the checkpoint's first prediction layer once for each draft token, over one cache",
        {"speculative_config.use_mtp_vanilla": False, "speculative_config.mtp_eagle_one_model": True},
    ),
    ignored(
        "drafts come only from `speculative_config.decoding_type` `NGram`, `DraftTarget` or `MTP`, with no such option",
        names("speculative_config.* decoding_config.* medusa_choices eagle_choices"),
        names("lookahead_window_size lookahead_ngram_size lookahead_verification_set_size"),
        names("tensorrt_llm_draft_model_name"),
        {"speculative_decoding_fast_logits": False},
    ),
    ignored(
        "one sampler follows each request's own parameters",
        {"sampler_type": "auto", "decoding_mode": ("auto", "top_k_top_p", "beam_search")},
        neutral(True, "enable_mixed_sampler mixed_sampler disable_flashinfer_sampling"),
        neutral(False, "enable_trtllm_sampler sampler_force_async_worker"),
        neutral(False, "enable_trtllm_decoder mixed_decoder use_torch_sampler enable_speculative_beam_history_d2h"),
    ),
    ignored("log-probabilities are the model's own, before penalties and temperature", {"normalize_log_probs": False}),
    ignored(
        "guided decoding uses llguidance",
        {"guided_decoding_backend": "llguidance"},
        names("xgrammar_tokenizer_info_path"),
    ),
    ignored(
        "every step is recorded, in fixed-size ring buffers that `steadylm trace` and `/metrics` read",
        neutral(False, "enable_energy_metrics enable_layerwise_nvtx_marker enable_tqdm"),
        neutral(0, "request_stats_max_iterations max_stats_len"),
        names("stats_check_period_ms iter_perf_stats_interval kv_cache_config.iteration_stats_interval"),
        names("kv_cache_config.attention_dp_events_gather_period_ms layer_wise_benchmarks_config.*"),
    ),
    ignored("steadylm sends no telemetry", {"telemetry": False, "no_telemetry": True}, names("telemetry_config.*")),
    ignored("code that comes with a checkpoint is never run", {"trust_remote_code": False}),
    ignored(
        "one process tokenizes and one detokenizes, both with the fast tokenizer",
        {"tokenizer_mode": "auto", "skip_tokenizer_init": False, "num_postprocess_workers": 0},
        neutral(1, "preprocessing_instance_count postprocessing_instance_count bls_instance_count num_serve_frontends"),
        {"tokenizer_type": "auto", "enable_tokenization_cache": False},
        names("postprocess_tokenizer_dir num_input_processor_workers num_media_load_workers"),
    ),
    ignored(
        "the models' wiring is fixed: `ensemble` and `llm` are decoupled, and `unary` is not",
        {"decoupled_mode": True, "tensorrt_llm_model_name": ("tensorrt_llm", "llm")},
        names("triton_config.*"),
    ),
    ignored(
        "steadylm chooses its own housekeeping intervals",
        names("cancellation_check_period_ms garbage_collection_gen0_threshold"),
    ),
    ignored("the server has the environment that it was started in", names("env_overrides.*")),
    ignored("a request may bring a chat template, which runs in a sandbox", {"allow_request_chat_template": True}),
    ignored(
        "steadylm gives the vision encoder its own budget in each step",
        names("encoder_max_batch_size encoder_max_num_tokens"),
    ),
    ignored(
        "each server both prefills and decodes, and sends its KV cache nowhere", names("cache_transceiver_config.*")
    ),
    ignored(
        "the adapters that `lora` names are served, in `max_loras` slots that are sized to fit them",
        {"enable_lora": False},
        names("lora_config.* peft_cache_config.* max_cpu_loras"),
        {"lora_cache_optimal_adapter_size": 8, "lora_cache_max_adapter_size": 64},
        {"lora_cache_gpu_memory_fraction": 0.05, "lora_cache_host_memory_bytes": 2**30},
    ),
    refused(
        "steadylm serves LoRA adapters in PEFT's format, each under a name; give `--lora NAME=PATH`",
        names("lora_config.lora_dir lora_prefetch_dir peft_cache_config.lora_prefetch_dir"),
        {"lora_config.lora_ckpt_source": "hf"},
    ),
    refused("steadylm has no prompt adapters", {"enable_prompt_adapter": False, "max_prompt_adapter_token": 0}),
    refused(
        "steadylm has no disaggregated serving; each server both prefills and decodes",
        names("server_role metadata_server_config_file disagg_cluster_uri disagg_cluster.*"),
    ),
    refused(
        "steadylm writes text from text and images, with the encoder in the model's own checkpoint",
        neutral(False, "mm_encoder_only encode_only enable_visual_gen"),
        names("encoder_model_path encoder_engine_dir multimodal_encoders_name multimodal_model_path"),
        names("media_io_kwargs video_pruning_rate visual_gen_args"),
    ),
    refused(
        "steadylm loads a checkpoint as it is; save the one that you want in a folder, and serve that",
        neutral("main", "tokenizer_revision"),
        {"load_format": ("auto", "0", "hf", "safetensors", "fastsafetensors")},
        names("model_kwargs.*"),
    ),
    refused(
        "steadylm loads no plug-ins",
        names("middleware custom_module_dirs custom_tokenizer post_processor_hook batched_logits_processor"),
        names("checkpoint_loader logits_post_processors.*"),
    ),
    refused("steadylm returns log-probabilities, not logits", {"gather_generation_logits": False}),
    refused("a streamed response holds only the new text; join it in the client", {"accumulate_tokens": False}),
    refused(
        "steadylm publishes no KV cache events",
        {"kv_cache_config.event_buffer_max_size": 0},
        names("kv_cache_config.kv_events_config.*"),
        {"kv_cache_config.kv_cache_event_hash_algo": "auto"},
    ),
    refused("steadylm has no API to control the KV cache from outside", {"enable_resource_governor": False}),
    refused("steadylm speaks only Triton's gRPC protocol, on `--grpc-port`", {"grpc": False}, names("grpc_protocol")),
    refused("steadylm listens where `--host` and `--port` say, and reports it in no file", names("report_addr")),
    refused("steadylm has no API to put the engine to sleep", {"enable_sleep": False}, names("sleep_config.*")),
    refused("steadylm sets no share of the batch aside for agents", {"agent_percentage": 0}, names("agent_types")),
)


VALUE_RULES = (
    ValueRule("log_level", "verbose trace", "debug"),
    ValueRule("log_level", "warning error internal_error critical", "info", "`info`, the quietest level, is used"),
    *(ValueRule(*rule) for rule in PARSER_NAME_RULES),
    ValueRule("dtype", "bf16", "bfloat16"),
    ValueRule(
        "dtype",
        "float16 fp16 half float32 fp32 float",
        "auto",
        "a CPU multiplies in float32, and a GPU in the checkpoint's type",
    ),
    ValueRule("kv_cache_dtype", "fp8_e4m3", "fp8"),
    ValueRule("kv_cache_dtype", "float16 bfloat16 float32 nvfp4 int8", "auto", "the activations' type is used"),
    ValueRule("capacity_scheduler_policy", "guaranteed_completion", "GUARANTEED_NO_EVICT"),
    ValueRule("capacity_scheduler_policy", "STATIC_BATCH", "MAX_UTILIZATION", "`MAX_UTILIZATION` is used"),
    ValueRule(
        "max_queue_size",
        "0",
        str(SETTINGS["max_queued_requests"].default),
        "every queue has a bound, so the default of `max_queued_requests` is used",
    ),
    ValueRule("speculative_decoding_type", "AUTO", "NGram"),
    ValueRule(
        "speculative_decoding_type",
        "Eagle Eagle3 Medusa Lookahead PARD DFlash DSpark SA UserProvided User_Provided SaveState",
        "NGram",
        "`NGram` is used, which needs no further weights",
    ),
)
