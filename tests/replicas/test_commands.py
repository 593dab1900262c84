"""What the commands say before Ray has started, and what a replica is given."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from steadylm.cli.main import commands
from steadylm.config.settings import Settings
from steadylm.replicas.launch import prepare_for_ray
from steadylm.replicas.placement import max_ongoing_requests, replica_resources, resolve_placement
from steadylm.replicas.ray import read_api_keys
from steadylm.system.errors import SetupError
from tests.support.server import free_ports


def test_a_plain_server_never_imports_ray():
    modules = "steadylm.cli.main, steadylm.replicas.triton_supervisor, steadylm.gateway.process"
    code = f"import sys, {modules}; print(*sys.modules)"
    assert "ray" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --replicas=3 --max-replicas=2", "max_replicas must be at least replicas, which is 3"),
        ("serve --replicas=2 --requests-per-replica=2", "needs --max-replicas"),
        ("serve --replicas=2 --lora-update-dir=.", "lora_update_dir cannot be used with replicas"),
        ("deploy --replicas=2 --ray-address=localhost:1 --weights-update-dir=.", "weights_update_dir cannot be used"),
        ("serve --replicas=2 --grpc-port=8001", "through the OpenAI API alone"),
        ("check --replicas=3 --max-replicas=2", "max_replicas must be at least replicas, which is 3"),
        ("deploy --replicas=2 --ray-address=ray://localhost:10001", "must be the HOST:PORT of the cluster's head"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(SetupError, match=message):
        CliRunner().invoke(commands, arguments, catch_exceptions=False)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[ray\]'"):
        CliRunner().invoke(commands, f"serve --replicas=2 --port={free_ports(1)[0]}", catch_exceptions=False)


@pytest.mark.parametrize(
    ("given", "has_gpus", "cores", "gpus"),
    [
        ({}, False, 6, 0),
        ({"dp_size": 2}, False, 6, 0),
        ({"dp_size": 2, "threads": 4}, False, 8, 0),
        ({"dp_size": 2, "tp_size": 4, "threads": 1}, False, 8, 0),
        ({"device": "cpu"}, True, 6, 0),
        ({"quantization": "int8"}, True, 6, 0),
        ({"quantization": "int4"}, True, 1, 1),
        ({"dp_size": 2, "tp_size": 4}, True, 8, 8),
        ({"device": "cuda"}, False, 1, 1),
    ],
)
def test_a_replica_reserves_what_it_will_use(given, has_gpus, cores, gpus):
    settings = resolve_placement(Settings(**given), has_gpus, default_cores=6)
    assert replica_resources(settings) == {"num_cpus": cores, "num_gpus": gpus}
    assert settings.device == ("cuda" if gpus else "cpu")


def test_a_port_that_would_wrap_round_to_another_is_refused(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(SetupError, match="must be the HOST:PORT"):
        prepare_for_ray("localhost:65536")


def test_a_replica_whose_triton_is_full_can_still_be_asked_for_its_health():
    settings = Settings(dp_size=8, tp_size=8, enable_attention_dp=True, max_batch_size=256, max_queued_requests=1)
    assert max_ongoing_requests(settings) > 8 * 8 * 256 + 1


def test_a_gateway_on_ray_is_never_open_without_a_word(monkeypatch, capsys):
    monkeypatch.setenv("STEADYLM_API_KEY", "secret\n")
    assert (read_api_keys().names, capsys.readouterr().err) == ({"secret": "default"}, "")
    monkeypatch.setenv("STEADYLM_API_KEY", "\n")
    with pytest.raises(SetupError, match="STEADYLM_API_KEY is empty"):
        read_api_keys()
    monkeypatch.delenv("STEADYLM_API_KEY")
    assert not read_api_keys().names
    assert "is open to all" in capsys.readouterr().err
