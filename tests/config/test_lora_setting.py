import pytest
from click.testing import CliRunner

from steadylm.cli.repository import init
from steadylm.config.settings import parse_lora_setting
from tests.support.lora import write_lora_adapter
from tests.support.settings import parse_configuration, setup_errors, yaml_flags

PATHS = {"sql": "/runs/lr=0.1,r=8", "team/poems:v2": "/my adapter's"}


def paths(*arguments):
    return parse_lora_setting(parse_configuration(*arguments).settings.lora)


def test_every_source_names_adapters_whatever_their_paths_hold(tmp_path, monkeypatch):
    words = [f"{name}={path}" for name, path in PATHS.items()]
    assert paths("--lora", words[0], f"--lora={words[1]}") == PATHS
    assert paths(*yaml_flags(tmp_path, "lora:\n" + "".join(f"  {k}: {v}\n" for k, v in PATHS.items()))) == PATHS
    assert paths(*yaml_flags(tmp_path, "lora:\n" + "".join(f"- {word}\n" for word in words))) == PATHS
    monkeypatch.setenv("STEADYLM_LORA", f'{words[0]} "{words[1]}"')
    assert paths() == PATHS
    assert paths("--lora", "other=/a") == {"other": "/a"}


@pytest.mark.parametrize(
    "words",
    [["/a"], ["a="], ["=/a"], ["a=/a", "a=/b"], ["a\nb=/a"], ["a" * 129 + "=/a"], [f"{n}=/a" for n in range(257)]],
)
def test_names_that_are_missing_repeated_unsafe_or_too_many_are_refused(words):
    (refusal,) = setup_errors(*(f"--lora={word}" for word in words))
    assert refusal.startswith("--lora must be up to 256 words of the form NAME=PATH")


def test_tensorrt_llms_section_is_honoured_in_part_and_its_unnamed_folders_are_refused(tmp_path):
    configuration = parse_configuration(
        *yaml_flags(tmp_path, "lora_config:\n  max_loras: 2\n  max_lora_rank: 64\n  max_cpu_loras: 4\n")
    )
    assert configuration.values == {"max_loras": 2, "max_lora_rank": 64}
    assert "lora_config.max_cpu_loras 4" in configuration.notices[0]
    assert "--lora NAME=PATH" in setup_errors(*yaml_flags(tmp_path, "lora_config:\n  lora_dir: [a]\n"))[0]


def test_init_stores_paths_that_hold_from_any_directory(tiny_model, tmp_path, monkeypatch):
    adapter = write_lora_adapter(tmp_path / "my adapter", tiny_model)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(init, ["repository", str(tiny_model), "--lora", "mine=my adapter"])
    assert result.exit_code == 0, result.output
    assert paths("--model-repository", "repository") == {"mine": str(adapter)}
