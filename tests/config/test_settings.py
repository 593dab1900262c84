import dataclasses

import pytest

from steadylm.config.settings import SETTINGS, Settings
from steadylm.config.sources import environment_source, resolve_settings
from steadylm.serving.repository import read_repository_settings, write_repository
from tests.support.settings import parse_configuration, repository_flags, setup_errors, yaml_flags

UNUSUAL = Settings(
    model='/mödels/a "b"\\c',
    chat_template="{{ a }}\n# ${b}",
    kv_cache_free_gpu_memory_fraction=0.3,
    kv_cache_max_tokens=60000,
    kv_cache_enable_block_reuse=False,
    stream_interval=8,
    allowed_media_domains=("a.test", "b.test:8080"),
)
UNUSUAL_TEXTS = {name: str(value) for name, value in dataclasses.asdict(UNUSUAL).items() if value is not None}


def test_flags_beat_variables_which_beat_the_file_which_beats_the_repository(tmp_path, monkeypatch):
    stored = repository_flags(tmp_path, max_batch_size="1", max_num_tokens="1", threads="1", max_queue_size="1")
    written = yaml_flags(tmp_path, "max_batch_size: 2\nmax_num_tokens: 2\nthreads: 2\n")
    monkeypatch.setenv("STEADYLM_MAX_BATCH_SIZE", "3")
    monkeypatch.setenv("STEADYLM_MAX_NUM_TOKENS", "3")
    monkeypatch.setenv("STEADYLM_PORT", "tcp://set-by-kubernetes")
    values = parse_configuration(*stored, *written, "--max_batch_size=4").values
    assert values == {"max_batch_size": 4, "max_num_tokens": 3, "threads": 2, "max_queued_requests": 1}


def test_every_setting_survives_config_pbtxt(tmp_path):
    write_repository(tmp_path, UNUSUAL_TEXTS)
    assert resolve_settings(read_repository_settings(tmp_path)).settings == UNUSUAL


def test_every_setting_survives_its_variable():
    environment = {SETTINGS[name].variable: text for name, text in UNUSUAL_TEXTS.items()}
    assert resolve_settings(environment_source(environment)).settings == UNUSUAL


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ("--max-batch-size 4 --max_num-tokens=8", {"max_batch_size": 4, "max_num_tokens": 8}),
        ("--max_batch_size 4 --max-batch-size 5", {"max_batch_size": 5}),
        ("--max_queue_size 4 --max-queue-size 5", {"max_queued_requests": 5}),
        ("--max_queue_size 4 --max_queued_requests 4", {"max_queued_requests": 4}),
        ("--trust_remote_code a/b", {"model": "a/b"}),
        ("--ep_size -1 a/b --enable_chunked_prefill true --no-telemetry", {"model": "a/b", "ep_size": -1}),
        ("--add_special_tokens a/b", {"model": "a/b", "add_special_tokens": True}),
        ("--kv_cache_enable_block_reuse off a/b", {"model": "a/b", "kv_cache_enable_block_reuse": False}),
        ("--served_model_name --tp_size", {"served_model_name": "--tp_size"}),
        ("--pp_size 2 -- --odd", {"model": "--odd"}),
        ("--set kv_cache_config.max_tokens=64 --set max_seq_len=null", {"kv_cache_max_tokens": 64}),
    ],
)
def test_flags_are_taken_as_people_type_them(arguments, values):
    assert parse_configuration(*arguments.split()).values == values


def test_an_unfilled_template_field_is_unset_and_outside_a_repository_is_pointed_out(tmp_path):
    stored = repository_flags(tmp_path, gpt_model_path="${engine_dir}", max_beam_width="${max_beam_width}")
    configuration = parse_configuration(*stored, *yaml_flags(tmp_path, "threads: ${THREADS}"))
    assert configuration.values == {}
    assert configuration.notices == ["Ignoring threads ${THREADS}: the template's field was never filled in."]


def test_the_refusals_of_all_sources_come_at_once(tmp_path, monkeypatch):
    stored = repository_flags(tmp_path, lora_prefetch_dir="/adapters")
    written = yaml_flags(tmp_path, "threads: 1\nthreads: 2\nmax_batch_sise: 4\n")
    monkeypatch.setenv("STEADYLM_DEVICE", "tpu")
    found = setup_errors(*stored, *written, "--prot", "80", "--agent_percentage", "4", "--max_seq_len", "1")
    beginnings = ["lora_prefetch_dir", "threads", "'max_batch_sise'", "STEADYLM_DEVICE", "'--prot'", "--max_seq_len"]
    assert [line.split()[0] for line in found] == [*beginnings, "--agent_percentage"]


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ("--prot 80", "'--prot' is not a flag (did you mean --port?)."),
        ("--tp-sise 2", "'--tp-sise' is not a flag (did you mean --tp_size?)."),
        ("--pp_size", "--pp_size needs a value."),
        ("--pp_size eight", "--pp_size must be a number, not 'eight'."),
        ("--trust_remote_code=maybe", "--trust_remote_code must be true or false, not 'maybe'."),
        ("--max_queued_requests 0", "--max_queued_requests must be a whole number from 1 up, not '0'."),
        ("--set threads", "--set takes KEY=VALUE, not 'threads'."),
        ("a --model b", "MODEL and --model are one setting; give only one."),
        ("--kv_cache_max_tokens 8", "kv_cache_config.max_tokens must be at least one block, which is 32 tokens."),
    ],
)
def test_a_bad_flag_is_refused_with_the_cause(arguments, refusal):
    assert setup_errors(*arguments.split()) == [refusal]


def test_a_repository_that_cannot_be_read_is_one_refusal_among_the_others(tmp_path):
    missing, agents = setup_errors("--model-repository", tmp_path, "--agent_percentage=2")
    assert "config.pbtxt cannot be read" in missing
    assert "aside for agents" in agents


def test_the_limit_on_live_requests_counts_every_engine():
    assert Settings(max_batch_size=8, dp_size=3, max_queued_requests=5).max_live_sequences == 29
