import json

import pytest

from steadylm.frontend.sampling_defaults import SamplingDefaults
from steadylm.system.errors import SetupError


def read(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return SamplingDefaults.read(folder)


def test_the_summary_says_what_is_taken_and_what_is_not(tmp_path):
    defaults = read(tmp_path, top_k=20.0, top_p=0.8, min_p=None, max_new_tokens=9, num_beams=4, eos_token_id=2)
    assert defaults.values == {"top_k": 20, "top_p": 0.8, "max_tokens": 9}
    assert defaults.summary.endswith(": top_k 20, top_p 0.8, max_tokens 9. These keys have no effect: 'num_beams'.")


def test_do_sample_turns_sampling_on_and_never_off(tmp_path):
    assert read(tmp_path, do_sample=True).values == {"temperature": 1}
    assert read(tmp_path, do_sample=True, temperature=0.5).values == {"temperature": 0.5}
    defaults = read(tmp_path, do_sample=False, temperature=0.5)
    assert (defaults.values, "no effect: 'do_sample'" in defaults.summary) == ({"temperature": 0.5}, True)


def test_a_model_without_the_file_keeps_the_usual_defaults(tmp_path):
    defaults = SamplingDefaults.read(tmp_path)
    assert (defaults.values, "has no generation_config.json" in defaults.summary) == ({}, True)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("temperature", "0.7", "a number, from 0 to 100, not '0.7'"),
        ("temperature", True, "a number"),
        ("temperature", float("nan"), "not nan"),
        ("top_p", 1.5, "from 0 to 1, not 1.5"),
        ("top_k", 2.5, "a whole number"),
        ("top_k", 2**40, "not 1099511627776"),
        ("max_new_tokens", 0, "at least 1"),
        ("repetition_penalty", 1e-60, "above 0"),
    ],
)
def test_a_bad_value_is_named_with_its_file(tmp_path, key, value, cause):
    with pytest.raises(SetupError, match=f"^{key} in .*generation_config.json must be .*{cause}"):
        read(tmp_path, **{key: value})
