# Settings as a user of trtllm-serve keeps them.
max_batch_size: 6
max_num_tokens: "48"
max_seq_len: 2048
stream_interval: 2
served_model_name: "smol: the first"
kv_cache_config:
  max_tokens: 4096
  tokens_per_block: 16
  enable_block_reuse: True
  host_cache_size: 5e7
scheduler_config:
  capacity_scheduler_policy: MAX_UTILIZATION
speculative_config:
  decoding_type: NGram
  max_draft_len: 3
pytorch_backend_config:
  print_iter_log: false
cuda_graph_config: null
enable_chunked_prefill: true
