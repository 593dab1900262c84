"""Adding named models to a repository, finding them in one, and resolving each one's settings."""

import filecmp
import json
import re
import shutil
from unittest import mock

import pytest

from steadylm.cli.model_options import resolve_models
from steadylm.cli.serve import check
from steadylm.config.settings import Settings
from steadylm.launcher.served_models import ServedModels
from steadylm.serving import model_settings
from steadylm.serving.model_group import UNNAMED, ModelGroup, find_groups, group_of
from steadylm.serving.repository import plan_upgrade, why_no_sessions, write_repository
from steadylm.system.errors import SetupError
from tests.support.named_models import ids_from_ensemble, ids_from_unary
from tests.support.observing import run_cli
from tests.support.server import running_tritonserver

ROLES = "tokenizer|detokenizer|llm|ensemble|unary"


def copy_renamed(source, target, rename):
    """Copies a repository's five models as an operator would, changing the names of the models and of the steps."""
    for model in source.iterdir():
        config = shutil.copytree(model, target / rename(model.name)) / "config.pbtxt"
        names = re.compile(rf'(^name|model_name): "({ROLES})"', re.M)
        config.write_text(names.sub(lambda match: f'{match[1]}: "{rename(match[2])}"', config.read_text()))


@pytest.fixture
def pair(tmp_path, checkpoints):
    """Two unnamed repositories."""
    for name, folder in checkpoints.items():
        write_repository(tmp_path / name, {"model": str(folder), "kv_cache_max_tokens": "1024"})
    return tmp_path / "ant", tmp_path / "bee"


def settings_of(*arguments):
    options = check.make_context("check", list(map(str, arguments))).params
    return {name: resolved.settings for name, resolved in resolve_models(options).items()}


def test_a_renamed_copy_answers_with_its_own_weights_under_a_plain_tritonserver(pair, expected_ids):
    copy_renamed(pair[1], pair[0], "{}_2".format)
    with running_tritonserver(f"--model-repository={pair[0]}") as server:
        assert ids_from_ensemble(server, "ensemble") == ids_from_unary(server, "unary") == expected_ids["ant"]
        assert ids_from_ensemble(server, "ensemble_2") == ids_from_unary(server, "unary_2") == expected_ids["bee"]


@pytest.mark.long
def test_named_models_are_found_across_repositories_in_namespaces(checkpoints, tmp_path):
    for name, folder in checkpoints.items():
        write_repository(tmp_path / name, {"model": str(folder), "kv_cache_max_tokens": "1024"}, name=name)
    flags = [f"--model-repository={tmp_path / name}" for name in checkpoints]
    with running_tritonserver(*flags, "--model-namespacing=true") as server:
        for url in (server.http, f"grpc://{server.grpc}"):  # the gateway finds the models as the second does
            statuses = json.loads(run_cli("top", f"--url={url}", "--json"))["models"]
            assert [status["model"] for status in statuses] == ["ant", "bee"]


def test_models_with_unrelated_names_are_tied_together_by_their_ensemble(pair):
    names = {"tokenizer": "pre", "llm": "engine", "detokenizer": "post", "ensemble": "chat", "unary": "sync"}
    copy_renamed(pair[1], pair[0], names.get)
    first, second = find_groups(pair[0])
    assert (first.members, second.members) == (UNNAMED.members, names)
    assert why_no_sessions(pair[0], second) == ""
    assert not plan_upgrade(pair[0])


def test_a_model_whose_group_is_unclear_is_refused(pair):
    copy_renamed(pair[1], pair[0], "{}_2".format)
    shutil.copytree(pair[0] / "tokenizer", pair[0] / "stray")
    with pytest.raises(SetupError, match="stray belongs to none of llm, llm_2"):
        group_of(pair[0], "stray", find_groups(pair[0]))
    config = pair[0] / "ensemble_2/config.pbtxt"
    config.write_text(config.read_text().replace('"tokenizer_2"', '"tokenizer"'))
    with pytest.raises(SetupError, match="both use tokenizer"):
        find_groups(pair[0])


def test_init_adds_a_model_and_touches_nothing_else(pair, checkpoints):
    repository = pair[0]
    (repository / "mine").mkdir()
    (repository / "mine/config.pbtxt").write_text("not { valid")
    before = {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}
    run_cli("init", repository, checkpoints["bee"], "--name=bee", "--max_batch_size=3")
    assert all(path.read_bytes() == content for path, content in before.items())
    assert [group.host for group in find_groups(repository)] == ["llm", "bee_llm"]
    assert not plan_upgrade(repository)
    settings = settings_of("--model-repository", repository)
    assert (settings[""].max_batch_size, settings["bee"].max_batch_size) == (256, 3)

    for name in ("bee", "bee_llm", "mine", "llm", "../up", "a b", "x" * 65):
        with pytest.raises(SetupError, match=r"exists already|reserved|cannot name"):
            run_cli("init", repository, checkpoints["ant"], f"--name={name}")
    assert len(find_groups(repository)) == 2


def test_upgrade_reaches_named_models(tmp_path):
    write_repository(tmp_path, {}, name="chat")
    write_repository(tmp_path, {}, name="ranker", task="score")
    for model, tensor in (("chat_llm", "inspect"), ("ranker", "cancel")):
        config = tmp_path / model / "config.pbtxt"
        config.write_text(re.sub(f'.*name: "{tensor}".*\n', "", config.read_text()))
    assert plan_upgrade(tmp_path).keys() == {"chat_llm", "ranker"}
    run_cli("upgrade", tmp_path)
    assert not plan_upgrade(tmp_path)


def test_a_servers_flags_apply_to_every_model_unless_they_describe_one(tmp_path):
    (tmp_path / "b.yaml").write_text("max_seq_len: 99\nmax_batch_size: 5\nchat_template: mine\n")
    flags = ("--named-model=b=org/b", f"--named-config=b={tmp_path / 'b.yaml'}", "--max_batch_size=7")
    settings = settings_of("org/a", "--tokenizer=org/t", *flags)
    assert settings[""] == Settings(model="org/a", tokenizer="org/t", max_batch_size=7)
    assert settings["b"] == Settings(model="org/b", max_seq_len=99, chat_template="mine", max_batch_size=7)
    assert re.findall(r"^model +(\S+)", run_cli("check", "org/a", *flags), re.M) == ["org/a", "org/b"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--named-model a=x --named-model b=y --tokenizer t", "tokenizer .* would apply to all of a, b"),
        ("--named-model a=x --named-model a=y", "the name a twice"),
        ("--named-model x", "takes NAME=MODEL"),
        ("--named-model a=x --named-config b=y", "b has no --named-model"),
        ("--named-model a=x --model-repository .", "cannot go with a repository"),
        ("--load-model a", "needs --model-control-mode explicit"),
        ("--model-control-mode explicit", "needs --model-repository"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, cause):
    with pytest.raises(SetupError, match=cause):
        run_cli("check", *flags.split())


def test_two_models_may_not_be_served_under_one_name(pair):
    copy_renamed(pair[1], pair[0], "{}_2".format)
    with (pair[0] / "llm/config.pbtxt").open("a") as config:
        config.write('parameters { key: "served_model_name" value { string_value: "llm_2" } }\n')
    models = ServedModels(
        pair[0],
        lambda: dict(zip(find_groups(pair[0]), settings_of("--model-repository", pair[0]).values(), strict=True)),
    )
    with pytest.raises(SetupError, match="Two models are served as llm_2"):
        models.prepare_all()


def test_a_model_leaves_room_for_the_weights_of_those_that_load_after_it(checkpoints):
    given = {name: Settings(model=str(folder), reserved_memory_bytes=5) for name, folder in checkpoints.items()}
    with ServedModels.without_repository(given) as models:
        models.prepare_all()
        models.on_triton_start()
        reserved = [models.configure(host).settings.reserved_memory_bytes for host in ("bee_llm", "ant_llm")]
    assert reserved == [5 + (checkpoints["ant"] / "model.safetensors").stat().st_size, 5]


def test_a_model_added_since_the_start_gets_its_own_weights_when_triton_starts_again(pair, checkpoints):
    repository = pair[0]

    def read_settings():
        by_name = settings_of("--model-repository", repository)
        return {group: by_name[group.name] for group in find_groups(repository)}

    models = ServedModels(repository, read_settings)
    before = models.configure("llm").settings.model
    run_cli("init", repository, checkpoints["bee"], "--name=bee")
    added = models.configure("bee_llm")
    assert (added.group.host, added.settings.served_model_name) == ("bee_llm", "bee")
    assert filecmp.cmp(f"{added.settings.model}/model.safetensors", checkpoints["bee"] / "model.safetensors", False)
    assert models.configure("llm").settings.model == before


def test_the_models_divide_the_cores_and_the_memory():
    def divided(cores, **models):
        groups = {
            (ModelGroup.for_pooling if name == "embed" else ModelGroup.for_generation)(name): Settings(**values)
            for name, values in models.items()
        }
        with mock.patch.object(model_settings, "allowed_cores", return_value=cores):
            return [(each.threads, each.memory_share) for each in model_settings.divide_machine(groups).values()]

    assert divided(8, a={}) == [(None, None)]
    assert divided(8, embed={}, a={}, b={}) == [(2, 1 / 17), (3, 8 / 17), (3, 8 / 17)]
    assert divided(16, a={"threads": 3, "dp_size": 2, "memory_share": 0.75}, b={"dp_size": 2}) == [(3, 0.75), (5, 0.25)]
    assert divided(1, a={}, b={}) == [(1, 0.5), (1, 0.5)]
    for other, cause in (({}, "leaves nothing for b_llm"), ({"memory_share": 0.1}, r"add up to 1\.1")):
        with pytest.raises(SetupError, match=cause):
            divided(8, a={"memory_share": 1.0}, b=other)
