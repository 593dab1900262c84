import re
import textwrap

import pytest

from tests.support.settings import parse_configuration, setup_errors, yaml_flags

YAML = "max_batch_size: 4\nkv_cache_config:\n  max_tokens: 60000\n  enable_block_reuse: false\n"
VALUES = {"max_batch_size": 4, "kv_cache_max_tokens": 60000, "kv_cache_enable_block_reuse": False}
ALIKE = {
    "clean": YAML,
    "BOM and CRLF": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": YAML.replace("\n", "\r"),
    **{encoding: YAML.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "a comment in Latin-1": ("# café\n" + YAML).encode("latin-1"),
    "indented": textwrap.indent(YAML, "  "),
    "indented with its marker": textwrap.indent("---\n" + YAML, "    "),
    "no-break spaces": YAML.replace(" ", "\xa0"),
    "other spellings of values": YAML.replace("60000", "6e4").replace("false", "False").replace(" 4", ' "4"'),
    "hyphens": YAML.replace("_", "-"),
    "nulls": YAML + "max_seq_len: null\nthreads:\nscheduler_config: ~\ncuda_graph_config: {}\nlora_config:\n",
    "markers": "---\n" + YAML + "...\n---\n",
    "flow style": "{max_batch_size: 4, kv_cache_config: {max_tokens: 60000, enable_block_reuse: no}}",
    "dotted and flat": "max_batch_size: 4\nkv_cache_config.max_tokens: 60000\nkv_cache_enable_block_reuse: off",
    "merged": "base: &base {max_tokens: 64, enable_block_reuse: false}\n"
    "<<: {max_batch_size: 4}\nkv_cache_config:\n  max_tokens: 60000\n  <<: *base\n",
    "an alias": YAML.replace("false", "&no false") + "enable_tqdm: *no\n",
}


@pytest.mark.parametrize("content", ALIKE.values(), ids=list(ALIKE))
def test_yaml_as_people_save_it_reads_like_the_clean_file(tmp_path, content):
    configuration = parse_configuration(*yaml_flags(tmp_path, content))
    assert (configuration.values, configuration.notices) == (VALUES, [])


@pytest.mark.parametrize("content", ["", "\n\t\n", "# max_batch_size: 4\n", "---\n", "{}", "".encode("utf-16")])
def test_an_empty_file_sets_nothing(tmp_path, content):
    assert parse_configuration(*yaml_flags(tmp_path, content)).values == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_batch_sise: 4", r"'max_batch_sise' \(.*line 1\) is not a setting \(did you mean max_batch_size\?\)"),
        ("kv_cache_confg:\n  a: 1\n  b: 2", r"did you mean kv_cache_config\?"),
        ("moe_config:\n  bakend: TRTLLM", r"line 2\) is not a setting \(did you mean backend\?"),
        ("host_cache_size: 5", r"did you mean kv_cache_config.host_cache_size\?"),
        ("kv_cache_config:\n  max_batch_size: 5", r"did you mean max_batch_size\?"),
        ("\nmax_batch_size: 0", r"max_batch_size \(.*line 2\) must be a whole number from 1 to 65,536, not '0'"),
        ("kv_cache_config:\n  free_gpu_memory_fraction: nan", "must be a number above 0 and at most 1"),
        ("model: [a, b]", "takes a single value"),
        ('model: "a\\0"', "must be text"),
        ("model: “a/b”", "line 1, has curly quotes"),
        ("model: café".encode("latin-1"), "line 1, is neither UTF-8 nor UTF-16"),
        ("kv_cache_config: 5", "is a section"),
        (YAML + "max_batch_size: 5", "max_batch_size is set twice in .* on line 1 and on line 5"),
        (YAML + "kv_cache_config:\n  dtype: fp8", "kv_cache_config is set twice in .* on line 2 and on line 5"),
        ("speculative_config:\n  a: 1\n  a: 2", r"speculative_config\.a is set twice in .* on line 3"),
        (YAML + "kv_cache_max_tokens: 64", r"line 3\) and kv_cache_max_tokens .* are one setting"),
        ("kv_cache_config:\n\tmax_tokens: 5", "line 2, has a tab"),
        ("threads: 1\nmax_batch_size:\t5", "line 2, has a tab"),
        ("threads: 1\n  max_batch_size: 5", "line 2, is not valid YAML"),
        ("threads: 1\n\x07", "line 2, has a control character"),
        ("threads: 1\n---\nthreads: 2", "line 3, starts a second document"),
        ("```yaml\nthreads: 1\n```", "line 1, is a Markdown fence"),
        ("<<: 5", "`<<` must name a mapping"),
        ("- 1", "line 1, must be of the form"),
        ("max_batch_size:4", "line 1, must be of the form"),
        ("&all {kv_cache_config: *all}", "is not a setting"),
        pytest.param("[" * 2000, "is nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    (refusal,) = setup_errors(*yaml_flags(tmp_path, content))
    assert re.search(message, refusal)


def test_a_missing_file_is_refused_by_name(tmp_path):
    assert setup_errors("--config", tmp_path / "a") == [f"{tmp_path}/a cannot be read: No such file or directory."]
