from collections import Counter

import pytest

from steadylm.cli.repository import init
from steadylm.cli.serve import serve
from steadylm.config.known_options import ALIASES, KNOWN_OPTIONS, UNSUPPORTED_OPTIONS, VALUE_RULES
from steadylm.config.settings import ALL_SETTINGS, SETTINGS
from steadylm.config.sources import environment_source, resolve_settings
from steadylm.config.vllm_compat import SERVER_OPTIONS, TRANSLATIONS
from steadylm.runner.cuda_graphs import decode_batch_sizes
from tests.support.reported_setups import SETUPS
from tests.support.settings import parse_configuration, repository_flags, setup_errors, yaml_flags

FRACTION = "kv_cache_free_gpu_memory_fraction"
CANCELS = {"max_seq_len": 9216, "max_batch_size": 4096, "max_num_tokens": 16384, FRACTION: 0.88, "tp_size": 4}
CANCELS |= {"kv_cache_enable_block_reuse": True, "kv_cache_dtype": "fp8", "kv_cache_host_cache_size": 60 * 10**9}
SERIAL = {"max_batch_size": 32, "log_level": "debug", "tp_size": 2}
OUTCOMES = {
    "slots": (
        {"max_batch_size": 16, "max_seq_len": 32768, "max_num_tokens": 32768, FRACTION: 0.8, "stream_interval": 8}
        | {"kv_cache_dtype": "fp8", "cuda_graph_batch_sizes": tuple(range(1, 17)), "cuda_graph_enable_padding": True}
        | {"speculative_decoding_type": "MTP", "speculative_max_draft_len": 3}
        | {"enable_iter_perf_stats": True, "enable_iter_req_stats": True}
        | {"print_iter_log": True, "return_perf_metrics": True}
        | {"tp_size": 8, "ep_size": 2, "gpus_per_node": 8},
        "xgrammar moe_config.backend",
    ),
    "cancels": (CANCELS, "trust_remote_code"),
    "cancels, with its workaround": (CANCELS | {"enable_attention_dp": True}, "trust_remote_code"),
    "serial": (SERIAL, "attn_backend"),
    "serial, with its workaround": (SERIAL | {"capacity_scheduler_policy": "MAX_UTILIZATION"}, "attn_backend"),
    "runaway": (
        {"kv_cache_tokens_per_block": 64, "print_iter_log": True, "tp_size": 2, "max_beam_width": 1},
        "gpu_device_ids",
    ),
    "deadly request": ({"max_batch_size": 128, FRACTION: 0.3}, ""),
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_reported_set_up_is_taken_whole_and_each_unused_part_is_named_once(tmp_path, name):
    setup, (values, unused) = SETUPS[name], OUTCOMES[name]
    stored = repository_flags(tmp_path, **setup.parameters) if setup.parameters else []
    configuration = parse_configuration(
        "a/b", *setup.address.split(), *setup.arguments(tmp_path), *stored, command=serve
    )
    assert configuration.values == values | {"model": "a/b"}
    notices = "\n".join(configuration.notices)
    assert [notices.count(word) for word in unused.split()] == [1] * len(unused.split())
    assert bool(notices) == bool(unused)


def test_no_option_name_is_listed_twice():
    own = {name for setting in ALL_SETTINGS.values() for name in (setting.name, setting.key)}
    unsupported = [name for option in (*UNSUPPORTED_OPTIONS, SERVER_OPTIONS) for name in option.names]
    counts = Counter([*own, *ALIASES, *TRANSLATIONS, *unsupported])
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("option", UNSUPPORTED_OPTIONS, ids=lambda option: next(iter(option.names)))
def test_a_neutral_value_passes_in_silence_and_any_other_is_ignored_or_refused(option):
    for name, neutral in option.names.items():
        flag = "--" + name.replace("*", "anything")
        for value in neutral if isinstance(neutral, tuple) else [] if neutral is None else [neutral]:
            assert parse_configuration(f"{flag}={value}").notices == []
        other = f"{flag}={not neutral if isinstance(neutral, bool) else 77}"
        (message,) = setup_errors(other) if option.refused else parse_configuration(other).notices
        assert name.removesuffix(".*") in message
        assert message.endswith(f": {option.reason}.")


@pytest.mark.parametrize("option", VALUE_RULES, ids=lambda option: option.values.split()[0])
def test_each_of_other_servers_values_is_mapped_or_refused(option):
    for value in option.values.split():
        if option.used is None:
            assert setup_errors(f"--{option.name}", value) == [f"--{option.name} {value} is refused: {option.reason}."]
        else:
            draft_model = ["--speculative_model=a/b"] if option.used == "DraftTarget" else []
            configuration = parse_configuration(f"--{option.name}", value, *draft_model)
            assert str(configuration.values[KNOWN_OPTIONS[option.name].name]) == option.used
            assert len(configuration.notices) == bool(option.reason)


def test_tensorrt_llms_parameters_become_settings(tmp_path):
    stored = repository_flags(
        tmp_path,
        gpt_model_path="/models/a",
        tokenizer_dir="/models/b",
        batch_scheduler_policy="guaranteed_no_evict",
        max_tokens_in_paged_kv_cache="2560",
        kv_cache_free_gpu_mem_fraction="0.5",
        enable_kv_cache_reuse="False",
        exclude_input_in_output="False",
        max_queue_size="7",
    )
    assert parse_configuration(*stored).values == {
        "model": "/models/a",
        "tokenizer": "/models/b",
        "capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
        "kv_cache_max_tokens": 2560,
        FRACTION: 0.5,
        "kv_cache_enable_block_reuse": False,
        "exclude_input_in_output": False,
        "max_queued_requests": 7,
    }


@pytest.mark.parametrize("model_key", ["speculative_model", "speculative_model_dir"])
def test_speculative_config_is_reached_from_every_source_and_survives_the_way_to_the_engine(tmp_path, model_key):
    keys = {"decoding_type": "drafttarget", model_key: "a/b", "max_draft_len": "3", "max_concurrency": "2"}
    dotted = {f"speculative_config.{key}": value for key, value in keys.items()}
    values = {"speculative_decoding_type": "DraftTarget", "speculative_model": "a/b"}
    values |= {"speculative_max_draft_len": 3, "speculative_max_concurrency": 2}
    variables = {SETTINGS[name].variable: str(value) for name, value in values.items()}
    for configuration in (
        parse_configuration(*yaml_flags(tmp_path, f"speculative_config: {keys}")),
        parse_configuration(*repository_flags(tmp_path, **dotted)),
        parse_configuration(*(f"--{name}={value}" for name, value in values.items())),
        resolve_settings(environment_source(variables)),
    ):
        assert (configuration.values, configuration.notices) == (values, [])


def test_each_unused_key_of_speculative_config_is_named_by_itself(tmp_path):
    keys = (
        "decoding_type: Eagle, speculative_model_dir: a, eagle3_one_model: true, moe_backend: x, is_use_oldest: false"
    )
    configuration = parse_configuration(*yaml_flags(tmp_path, f"speculative_config: {{{keys}}}"))
    assert [notice.partition(": ")[0].replace("speculative_config.", "") for notice in configuration.notices] == [
        "Ignoring decoding_type Eagle",
        "Ignoring eagle3_one_model true, moe_backend x",
        "Ignoring speculative_model",
    ]
    assert configuration.settings.speculative_is_use_oldest is False


def test_experts_are_not_divided_without_ranks():
    configuration = parse_configuration("--ep_size=2", "--moe_tensor_parallel_size=4")
    assert configuration.settings.expert_parallel_size == 1
    assert configuration.notices == [
        "Ignoring ep_size, moe_tensor_parallel_size: `tp_size` is 1, so there are no ranks to divide experts among."
    ]


def test_speculation_needs_a_decoding_type_and_draft_target_a_model():
    (notice,) = parse_configuration("--speculative_max_draft_len=3").notices
    assert notice.endswith(
        "max_draft_len: `speculative_config.decoding_type` is not `NGram` or `DraftTarget` or `MTP`."
    )
    (refusal,) = setup_errors("--speculative_decoding_type=DraftTarget")
    assert "needs speculative_config.speculative_model" in refusal
    (refusal,) = setup_errors("--speculative_decoding_type=Guess")
    assert "must be NGram or DraftTarget" in refusal


def test_keys_of_old_releases_are_known(tmp_path):
    old = "pytorch_backend_config:\n  use_cuda_graph: true\n  cuda_graph_batch_sizes:\n  - 1\n  stream_interval: 4\n"
    configuration = parse_configuration(
        *yaml_flags(tmp_path, old + "build_config: {max_batch_size: 8, plugin_config: {a: 1}}")
    )
    assert configuration.values == {
        "stream_interval": 4,
        "max_batch_size": 8,
        "use_cuda_graph": True,
        "cuda_graph_batch_sizes": (1,),
    }
    (engine,) = configuration.notices
    assert engine.startswith("Ignoring build_config: ")


def test_a_refused_section_is_refused_once(tmp_path):
    (refusal,) = setup_errors(*yaml_flags(tmp_path, "disagg_cluster:\n  cluster_uri: a\n  cluster_name: b\n"))
    assert refusal.startswith("disagg_cluster (")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("kv_cache_config: {avg_seq_len: 1000}", "kv_cache_config.avg_seq_len 1000"),
        ("kv_cache_config: {pool_ratio: [0.5, 0.5]}", "kv_cache_config.pool_ratio [0.5, 0.5]"),
        ("kv_cache_config: {block_reuse_config: {a: 1}}", "kv_cache_config.block_reuse_config"),
        ("cache_transceiver_config: {backend: UCX, max_tokens_in_buffer: 2}", "cache_transceiver_config"),
        ("modeling_v2: require", "modeling_v2 require"),
        ("prefill_capture_num_tokens: [1, 2]", "prefill_capture_num_tokens [1, 2]"),
        ("prefill_cuda_graph_backend: breakable", "prefill_cuda_graph_backend breakable"),
        ("iter_perf_stats_interval: 10", "iter_perf_stats_interval 10"),
        ("enable_tokenization_cache: true", "enable_tokenization_cache true"),
        ("speculative_config: {decoding_type: DSpark}", "speculative_config.decoding_type DSpark"),
        ("triton_config: {max_batch_size: 0, decoupled: false}", "triton_config"),
        ("tokenizer_type: llama", "tokenizer_type llama"),
        ("encoder_max_batch_size: 4", "encoder_max_batch_size 4"),
    ],
)
def test_the_tuning_keys_of_published_files_get_one_notice(tmp_path, text, named):
    (notice,) = parse_configuration(*yaml_flags(tmp_path, text)).notices
    assert notice.startswith(f"Ignoring {named}: ")


def test_keys_that_ask_for_what_steadylm_does_pass_in_silence(tmp_path):
    text = "disable_mm_encoder: true\ntokenizer_type: auto\ngeneration_config: trtllm\n"
    stored = repository_flags(tmp_path, max_num_sequences="9", batch_scheduler_policy="guaranteed_completion")
    configuration = parse_configuration(*yaml_flags(tmp_path, text), *stored)
    assert configuration.values == {
        "max_batch_size": 9,
        "capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
        "enable_images": False,
        "generation_config": "trtllm",
    }
    assert configuration.notices == []


def test_an_override_takes_a_notice_away_but_not_a_refusal(tmp_path):
    assert parse_configuration(*yaml_flags(tmp_path, "pp_size: 8"), "--pp_size=1").notices == []
    assert setup_errors(*yaml_flags(tmp_path, "agent_percentage: 8"), "--agent_percentage=0")


def test_a_deployment_with_beam_search_needs_no_change(tmp_path):
    flags = yaml_flags(tmp_path, "build_config:\n  max_beam_width: 8\ndecoding_mode: beam_search")
    configuration = parse_configuration(*flags)
    assert (configuration.values, configuration.notices) == ({"max_beam_width": 8}, [])


def test_init_takes_the_same_flags(tmp_path):
    configuration = parse_configuration(tmp_path, "--pp_size", "2", "--free_gpu_memory_fraction", "0.5", command=init)
    assert (configuration.values, len(configuration.notices)) == ({FRACTION: 0.5}, 1)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("cuda_graph_config:\n", [1, 2, 4, 8, 16, 20]),
        ("cuda_graph_config: {max_batch_size: 10}", [1, 2, 4, 8, 10]),
        ("cuda_graph_config: {max_batch_size: 3, enable_padding: false}", [1, 2, 3]),
        ("cuda_graph_config: {batch_sizes: [64, '3', 1]}", [1, 3, 20]),
        ("cuda_graph_config: null", None),
    ],
)
def test_cuda_graph_config_sets_the_sizes_and_survives_the_way_to_the_engine(tmp_path, text, sizes):
    given = parse_configuration(*yaml_flags(tmp_path, text)).values
    settings = resolve_settings(
        environment_source({SETTINGS[name].variable: str(value) for name, value in given.items()})
    ).settings
    assert (decode_batch_sizes(settings, max_batch_size=20) if settings.use_cuda_graph else None) == sizes
