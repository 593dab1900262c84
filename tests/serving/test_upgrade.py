"""Upgrading stored repositories. Protobuf's own parser says what a config means."""

import difflib
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from steadylm.cli.repository import upgrade
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.launcher.tritonserver import stage_repository
from steadylm.serving.model_config import EnsembleStep, ModelConfigSpec, ModelSignature, TensorSpec
from steadylm.serving.repository import (
    plan_upgrade,
    repository_files,
    upgrade_config,
    why_no_sessions,
    write_repository,
)
from steadylm.system.errors import SetupError
from tests.support.repositories import copy_released_repository, read_files

OLD, NEW, ANSWER, SCORE = (TensorSpec(name, "INT32", (1,)) for name in ("old", "new", "answer", "score"))
PIPELINE = ModelConfigSpec(
    ModelSignature([OLD, NEW], [ANSWER, SCORE], decoupled=True),
    [
        EnsembleStep("first", {"old": "old", "new": "new"}, {"a": "_a", "b": "_b"}),
        EnsembleStep("second", {"a": "_a", "b": "_b"}, {"answer": "answer", "score": "score"}),
    ],
)
EARLIER = replace(
    PIPELINE,
    signature=ModelSignature([OLD], [ANSWER], decoupled=True),
    steps=[
        EnsembleStep("first", {"old": "old"}, {"a": "_a"}),
        EnsembleStep("second", {"a": "_a"}, {"answer": "answer"}),
    ],
)


def text_of(spec):
    return spec.files("pipeline")["pipeline/config.pbtxt"]


def meaning(text):
    config = text_format.Parse(text.removeprefix("\ufeff"), ModelConfig())
    for tensors in (config.input, config.output):
        tensors.sort(key=lambda tensor: tensor.name)
    return config


def run_upgrade(*arguments):
    return CliRunner().invoke(upgrade, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def repository(tmp_path):
    return copy_released_repository(tmp_path)


@pytest.mark.parametrize("trtllm_names", [False, True])
def test_an_upgraded_release_means_what_a_new_repository_does(repository, trtllm_names):
    flags = ["--trtllm-names"] * trtllm_names
    assert "Upgraded" in run_upgrade(repository, *flags)
    files, expected = read_files(repository), repository_files({"model": DEFAULT_MODEL}, trtllm_names)
    assert files.keys() == expected.keys()
    for path in filter(lambda path: path.endswith(".pbtxt"), files):
        assert meaning(files[path].decode()) == meaning(expected[path]), path
    assert run_upgrade(repository, *flags) == f"{repository} is up to date.\n"
    assert read_files(repository) == files


def test_an_operators_lines_links_and_modes_are_kept(repository, tmp_path):
    llm, ensemble = repository / "llm/config.pbtxt", repository / "ensemble/config.pbtxt"
    llm.write_bytes(llm.read_bytes() + b'parameters { key: "max_batch_size" value { string_value: "3" } } # caf\xe9 }')
    llm.chmod(0o640)
    ensemble.write_text(ensemble.read_text().replace("  step {", "  # a step { of ours\n  step {"))
    ensemble.symlink_to(ensemble.rename(tmp_path / "elsewhere.pbtxt"))
    before = read_files(repository)
    run_upgrade(repository)
    for path, data in read_files(repository).items():
        changes = difflib.SequenceMatcher(None, before[path].splitlines(), data.splitlines(), autojunk=False)
        assert {kind for kind, *_ in changes.get_opcodes()} <= {"equal", "insert"}
    assert (llm.stat().st_mode & 0o777, ensemble.is_symlink()) == (0o640, True)
    assert not plan_upgrade(repository)


@pytest.mark.parametrize(
    "restyle",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("{", "<").replace("}", ">"),
        lambda text: text_format.MessageToString(meaning(text)),
        lambda text: text_format.MessageToString(meaning(text), as_one_line=True),
        lambda text: text.replace("{\n  step {", ": {\n step [{").replace("}\n  step {", "}, {").replace("}\n}", "}]}"),
        lambda text: text.replace("\n", " # it's } \"\n"),
        lambda text: 'parameters { key: \'ensemble_scheduling {\' value { string_value: "\\"}#" } }\n' + text,
    ],
)
def test_any_way_of_writing_a_config_is_upgraded_once(restyle):
    stored = restyle(text_of(EARLIER))
    upgraded = upgrade_config(stored, PIPELINE)
    assert meaning(upgraded) == meaning(restyle(text_of(PIPELINE)))
    assert upgraded.count("\r") == upgraded.count("\n") * ("\r" in stored)
    assert upgrade_config(upgraded, PIPELINE) == upgraded


def test_a_tensor_that_the_operator_has_renamed_does_not_come_back():
    def renamed(text):
        text = text.replace('name: "old"', 'name: "mine"').replace('value: "old"', 'value: "mine"')
        return text.replace('name: "answer"', 'name: "ours"').replace('value: "answer"', 'value: "ours"')

    assert meaning(upgrade_config(renamed(text_of(EARLIER)), PIPELINE)) == meaning(renamed(text_of(PIPELINE)))


def test_nothing_is_mapped_to_or_from_a_step_that_the_operator_has_replaced():
    config = meaning(upgrade_config(text_of(EARLIER).replace('"first"', '"mine"'), PIPELINE))
    assert [tensor.name for tensor in (*config.input, *config.output)] == ["old", "answer", "score"]
    assert [list(step.input_map) for step in config.ensemble_scheduling.step] == [["old"], ["a"]]


def test_somebody_elses_model_with_one_of_our_names_is_left_alone(repository):
    (repository / "unary/1/model.py").write_text("class TritonPythonModel: ...\n")
    (repository / "tensorrt_llm").mkdir()
    (repository / "tensorrt_llm/config.pbtxt").write_text('backend: "tensorrtllm"\n')
    assert not plan_upgrade(repository).keys() & {"unary", "tensorrt_llm"}
    before = read_files(repository)
    with pytest.raises(SetupError, match="tensorrt_llm is not steadylm's"):
        run_upgrade(repository, "--trtllm-names")
    assert read_files(repository) == before


def test_a_wrong_folder_or_a_broken_config_gets_one_sentence_and_changes_nothing(repository, tmp_path):
    with pytest.raises(SetupError, match="has no llm model"):
        run_upgrade(tmp_path / "missing")
    (repository / "unary/config.pbtxt").write_text("input [")
    before = read_files(repository)
    with pytest.raises(SetupError, match=r"unary/config\.pbtxt cannot be parsed"):
        run_upgrade(repository)
    assert read_files(repository) == before


def test_only_a_repository_that_lacks_something_gets_a_stand_in(repository, tmp_path):
    write_repository(tmp_path / "new", {}, trtllm_names=True)
    with stage_repository(tmp_path / "new") as folder:
        assert folder == tmp_path / "new"

    shutil.copytree(repository / "unary", repository / "theirs")
    before = read_files(repository)
    with stage_repository(repository) as folder:
        assert not plan_upgrade(folder)
        assert (folder / "theirs").resolve() == repository / "theirs"
    assert not folder.exists()
    assert read_files(repository) == before


def test_a_gateway_skips_the_ensemble_only_if_it_is_steadylms_own_and_up_to_date(repository):
    assert "steadylm upgrade" in why_no_sessions(repository)
    run_upgrade(repository)
    assert why_no_sessions(repository) == ""

    ensemble = repository / "ensemble/config.pbtxt"
    stock = ensemble.read_text()
    for old, new in (("  step {", '  step { model_name: "guardrail" }\n  step {'), ('value: "top_k"', 'value: "seed"')):
        ensemble.write_text(stock.replace(old, new, 1))
        assert "steps have been changed" in why_no_sessions(repository)
    (repository / "tokenizer/1/model.py").write_text("class TritonPythonModel: ...\n")
    assert "not steadylm's own" in why_no_sessions(repository)
