import re
import shlex
from pathlib import Path
from unittest import mock

import click
import pytest
from click.testing import CliRunner

from steadylm.cli.repository import init
from steadylm.cli.serve import check, gateway, serve
from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import parse_lora_setting
from steadylm.system.errors import SetupError
from tests.support.server import free_ports
from tests.support.settings import parse_configuration, setup_errors, yaml_flags

REUSE, TYPE = "kv_cache_enable_block_reuse", "speculative_decoding_type"


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ("--max-num-seqs 8 --max-num-batched-tokens 2K", {"max_batch_size": 8, "max_num_tokens": 2048}),
        ("--max-model-len 32k", {"max_seq_len": 32000}),
        ("--max-model-len=32K", {"max_seq_len": 32768}),
        ("--max-model-len 16.1k", {"max_seq_len": 16100}),
        ("--max-model-len -1", {}),
        ("--enable-prefix-caching", {REUSE: True}),
        ("--no-enable-prefix-caching", {REUSE: False}),
        ("--enable-prefix-caching --no-enable-prefix-caching", {REUSE: False}),
        ("--no-enable-prefix-caching --enable-prefix-caching", {REUSE: True}),
        ("--enforce-eager", {"use_cuda_graph": False}),
        ("--no-enforce-eager --no-trust-remote-code", {"use_cuda_graph": True}),
        ("--no-async-scheduling --disable-log-requests", {"disable_overlap_scheduler": True, "log_requests": False}),
        ("-tp 2 -dp=3 --block-size 16", {"tp_size": 2, "dp_size": 3, "kv_cache_tokens_per_block": 16}),
        ("--enable-auto-tool-choice --tool-call-parser hermes", {"tool_parser": "hermes"}),
        ("--load-format safetensors --hf-overrides {} --swap-space 0", {}),
        ("--generation-config vllm", {"generation_config": "vllm"}),
        ("--generation-config auto", {"generation_config": "auto"}),
        ("--structured-outputs-config.reasoning_parser think", {"reasoning_parser": "think"}),
        (
            """--structured-outputs-config '{"reasoning_parser": "qwen3", "enable_in_reasoning": false}'""",
            {"reasoning_parser": "think"},
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'""",
            {TYPE: "NGram", "speculative_max_draft_len": 3, "speculative_max_matching_ngram_size": 4},
        ),
        ("""-sc '{"model": "c/d", "method": null}'""", {TYPE: "DraftTarget", "speculative_model": "c/d"}),
        ("--speculative-config.method deepseek_mtp", {TYPE: "MTP"}),
        ("""--cuda_graph_config '{"batch_sizes": [1, 2]}'""", {"cuda_graph_batch_sizes": (1, 2)}),
    ],
)
def test_flags_become_settings_before_or_after_the_model(arguments, values):
    words = shlex.split(arguments)
    for ordered in (["a/b", *words], [*words, "a/b"], ["--model", "a/b", *words]):
        configuration = parse_configuration(*ordered)
        assert (configuration.values, configuration.notices) == (values | {"model": "a/b"}, [])


def test_expert_parallelism_divides_experts_among_all_ranks():
    assert parse_configuration("-tp", 4, "--enable-expert-parallel").settings.expert_parallel_size == 4
    assert parse_configuration("-tp", 4, "--no-enable-expert-parallel").settings.expert_parallel_size == 1


def test_auto_overrides_a_length_from_the_file(tmp_path):
    assert parse_configuration(*yaml_flags(tmp_path, "max-model-len: 64"), "--max-model-len=auto").values == {}


def test_gpu_memory_utilization_is_used_with_a_notice_unless_it_is_overridden(tmp_path):
    written = yaml_flags(tmp_path, "gpu-memory-utilization: 0.8")
    configuration = parse_configuration(*written)
    assert configuration.values == {"kv_cache_free_gpu_memory_fraction": 0.8}
    (notice,) = configuration.notices
    assert notice.startswith("Reading gpu-memory-utilization 0.8 as kv_cache_config.free_gpu_memory_fraction: ")
    assert parse_configuration(*written, "--free_gpu_memory_fraction=0.5").notices == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--trust-remote-code", "--trust-remote-code true"),
        ("--no-enable-chunked-prefill", "--enable-chunked-prefill false"),
        ("-O3", "--optimization-level 3"),
        ("-cc.mode=3", "compilation_config"),
        ("--cudagraph-capture-sizes 1 2 4", "--cudagraph-capture-sizes 1 2 4"),
        ("""--limit-mm-per-prompt '{"image": 0, "video": 0}'""", "limit_mm_per_prompt"),
        ("--limit-mm-per-prompt image=2", "limit_mm_per_prompt"),
        ("-q fp8", "--quantization fp8"),
        ("--quantization awq_marlin", "--quantization awq_marlin"),
        ("--hf-token secret", "--hf-token"),
        ("--served-model-name c d e", "the served model names after the first ('d', 'e')"),
    ],
)
def test_a_flag_without_effect_gets_one_notice(arguments, named):
    (notice,) = parse_configuration("a/b", *shlex.split(arguments)).notices
    assert notice.startswith(f"Ignoring {named}: ")


@pytest.mark.parametrize(
    ("arguments", "takes_images"),
    [
        ("", True),
        ("--language-model-only", False),
        ("""--limit-mm-per-prompt '{"image": 0}'""", False),
        ("""--limit-mm-per-prompt '{"image": {"count": 0, "width": 512}}'""", False),
        ("--limit-mm-per-prompt.image 3", True),
    ],
)
def test_images_are_turned_off_as_in_vllm(arguments, takes_images):
    assert parse_configuration("a/b", *shlex.split(arguments)).settings.takes_images is takes_images


def test_the_image_processor_gets_the_options_that_are_settings():
    given = '{"size": {"longest_edge": 512}, "do_image_splitting": false, "num_crops": 4}'
    configuration = parse_configuration(
        "a/b", "--mm-processor-kwargs", given, "--allowed-media-domains", "A.test", "b.test"
    )
    assert configuration.settings.mm_processor_kwargs == {"size": {"longest_edge": 512}, "do_image_splitting": False}
    assert configuration.settings.allowed_media_domains == ("a.test", "b.test")
    (notice,) = configuration.notices
    assert "num_crops" in notice


def test_another_speculative_method_does_not_load_its_model_as_a_draft_model():
    configuration = parse_configuration("--speculative-config", '{"model": "c/d", "method": "eagle3"}')
    assert configuration.values[TYPE] == "NGram"
    assert len(configuration.notices) == 2


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ("--generation-config /a/folder", "--generation_config must be auto or"),
        ("""--override-generation-config '{"top_k": 5}'""", "is refused: .* `generation_config: auto`"),
        ("""--hf-overrides '{"a": 1, "b": {"c": 2}}'""", "hf_overrides is refused: .* config.json"),
        ("--quantization gguf", "--quantization gguf is refused"),
        ("--speculative-config {method:ngram}", "--speculative-config is a section; give it a JSON object"),
        ("""--kv_cache_config '{"a": 1}'""", "'--kv_cache_config.a' is not a setting"),
        ("--max-model-len 32kb", "--max-model-len must be auto, -1 or a whole number"),
        ("--max-model-len 1.0001k", "--max-model-len must be"),
        ("--max-model-len 64 --max_seq_len 65", "are one setting"),
        ("--no-enforce-eager=maybe", "--no-enforce-eager must be true or false"),
        ("--no-max-num-seqs", "is not a flag"),
        ("--api-key one two", r"^--api-key takes one key; for several, repeat --named-api-key NAME=KEY\.$"),
        ("--lora-modules a=/a a=/b", "--lora-modules must be"),
        ("""--lora-modules '{"name": "a", "path": "/a", "rank": 1}'""", "--lora-modules must be"),
        ("--lora-modules " + "[" * 5000, "--lora-modules must be"),
    ],
    ids=lambda text: text[:30],
)
def test_a_flag_that_cannot_be_honored_is_refused_by_name(arguments, refusal):
    (found,) = setup_errors("a/b", *shlex.split(arguments))
    assert re.search(refusal, found)


def test_lora_modules_are_read_in_each_of_their_forms(tmp_path):
    as_json = '{"name": "b", "path": "/my b", "base_model_name": "x/y"}'
    for arguments in (
        lambda: ["--lora-modules", "a=/a", "b=/my b"],
        lambda: ["--lora-modules", "a=/a", as_json],
        lambda: ["--lora-modules=a=/a", "--lora-modules", f"[{as_json}]"],
        lambda: yaml_flags(tmp_path, "lora-modules:\n- a=/a\n- name: b\n  path: /my b\n"),
        lambda: yaml_flags(tmp_path, f"lora-modules: [a=/a, '{as_json}']"),
    ):
        settings = parse_configuration(*arguments(), "x/y").settings
        assert (settings.model, parse_lora_setting(settings.lora)) == ("x/y", {"a": "/a", "b": "/my b"})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max-model-length", None),
        ("enable-suffix-caching", None),
        ("disable-prefix-caching", None),
        ("max-tokens", None),
        ("min-num-seqs", None),
        ("sp-size", None),
        ("max-num-seq", "max_num_seqs"),
        ("gpu-memory-utilisation", "gpu_memory_utilization"),
        ("enforce-eagre", "enforce_eager"),
        ("tensor-parallel", "tensor_parallel_size"),
    ],
)
def test_a_name_is_suggested_only_for_a_misspelling(tmp_path, name, meant):
    for arguments in ([f"--{name}", "1"], yaml_flags(tmp_path, f"{name}: 1")):
        (refusal,) = setup_errors(*arguments)
        assert re.findall(r"did you mean -*(.*)\?", refusal) == ([meant] if meant else [])


FILE = """\
model: a/b
host: "127.0.0.2"
port: 6379
api-key: [secret]
served-model-name: [c, d]
no-enable-prefix-caching: true
speculative-config: '{"method": "ngram"}'
"""


def test_a_config_file_gives_the_address_and_the_key_too_and_flags_override_it(tmp_path):
    written = yaml_flags(tmp_path, FILE)
    assert parse_configuration(*written).values == {
        "model": "a/b",
        "served_model_name": "c",
        REUSE: False,
        TYPE: "NGram",
    }
    options = serve.make_context("serve", list(written)).params
    assert (options["host"], options["port"], options["api_key"]) == ("127.0.0.2", 6379, "secret")
    assert serve.make_context("serve", ["--port", "7000", *written]).params["port"] == 7000
    output = CliRunner().invoke(check, written).output
    assert re.search(r"^port +6379 +file$", output, re.MULTILINE)
    assert "secret" not in output


@pytest.mark.parametrize("text", ["api-key:", "api-key: ''", "api-key: ${KEY}", "api-key: [secret, secret2]"])
def test_a_key_that_cannot_be_used_never_leaves_the_api_open(tmp_path, text):
    (refusal,) = setup_errors(*yaml_flags(tmp_path, text))
    assert "api-key" in refusal
    assert "secret" not in refusal


def test_a_bad_port_in_the_file_is_refused(tmp_path):
    with pytest.raises(click.BadParameter, match="70000"):
        parse_configuration(*yaml_flags(tmp_path, "port: 70000"))


def test_a_command_that_does_not_listen_refuses_the_key_without_showing_it(tmp_path):
    with pytest.raises(SetupError, match=r"^api-key \(.*\) is refused: only `steadylm serve`") as error:
        parse_configuration(tmp_path, *yaml_flags(tmp_path, "api-key: secret"), command=init)
    assert "secret" not in str(error.value)


def test_a_file_may_ask_for_the_checkpoints_sampling_defaults(tmp_path):
    configuration = parse_configuration(*yaml_flags(tmp_path, "generation_config: auto\n"))
    assert (configuration.values, configuration.notices) == ({"generation_config": "auto"}, [])


@pytest.mark.parametrize(
    ("flags", "names", "notice"),
    [
        ([], {"secret": "default"}, "Using VLLM_API_KEY"),
        (["--named-api-key=ann=k1"], {"k1": "ann", "secret": "default"}, "Using VLLM_API_KEY"),
        (["--named-api-key=ann=secret"], {"secret": "ann"}, "Using VLLM_API_KEY"),
        (["--api-key=k1"], {"k1": "default"}, "Ignoring VLLM_API_KEY"),
    ],
)
def test_vllms_key_variable_stands_in_for_the_flag(flags, names, notice):
    with mock.patch("steadylm.gateway.process.run_gateway") as run_gateway:
        arguments = [f"--port={free_ports(1)[0]}", *flags]
        output = CliRunner().invoke(gateway, arguments, env={"VLLM_API_KEY": "secret\n"}).output
    assert run_gateway.call_args.args[2].names == names
    assert notice in output
    assert "secret" not in output


def test_vllms_key_variable_never_leaves_the_api_open():
    assert ApiKeys.from_environment({"VLLM_API_KEY": "secret"}).names == {"secret": "default"}
    assert "VLLM_API_KEY is empty" in str(CliRunner().invoke(check, env={"VLLM_API_KEY": ""}).exception)
    assert CliRunner().invoke(check, ["--api-key=k1"], env={"VLLM_API_KEY": ""}).exit_code == 0
    with pytest.raises(SetupError, match="admin key is also VLLM_API_KEY"):
        ApiKeys.from_environment({"VLLM_API_KEY": "secret", "STEADYLM_ADMIN_KEY": "secret"})


def test_the_command_on_the_page_about_vllm_is_accepted():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text().replace("\\\n", "")
    configuration = parse_configuration(*shlex.split(re.search("^steadylm serve (.*)", page, re.MULTILINE)[1]))
    assert configuration.settings.max_seq_len == 8000
