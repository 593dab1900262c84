"""The gateway's settings have the sources of all others, and reach every kind of gateway and nothing else."""

import contextlib
import re
import socket
from unittest import mock

import pytest
from click.testing import CliRunner

from steadylm.cli.repository import init
from steadylm.cli.serve import check, deploy, gateway, serve
from steadylm.config.api_keys import NO_KEYS
from steadylm.config.settings import GatewaySettings
from steadylm.launcher import launcher
from steadylm.launcher.gateway_process import GatewayProcess
from steadylm.launcher.ports import TritonPorts
from steadylm.system.errors import SetupError
from tests.support.connections import app_without_triton, get, read_response
from tests.support.server import free_ports
from tests.support.settings import parse_configuration, setup_errors, yaml_flags

ORIGINS = ("https://a.test", "http://[::1]:3000")
FLAGS = ["--allowed-origins=https://a.test", "--keep-alive-timeout-s=1"]
FROM_FLAGS = GatewaySettings(allowed_origins=("https://a.test",), keep_alive_timeout_s=1)


def test_origins_are_read_in_each_of_their_forms(tmp_path):
    for arguments in (
        lambda: ["--allowed-origins", '["https://a.test", "http://[::1]:3000"]'],
        lambda: ["--allowed_origins=HTTPS://A.test:443/,http://[::1]:3000"],
        lambda: yaml_flags(tmp_path, "allowed-origins:\n- https://a.test\n- http://[::1]:3000\n"),
        lambda: yaml_flags(tmp_path, """allowed-origins: '["https://a.test","http://[::1]:3000"]'"""),
    ):
        configuration = parse_configuration(*arguments(), "a/b")
        assert (configuration.gateway.allowed_origins, configuration.notices) == (ORIGINS, [])
        assert configuration.values == {"model": "a/b"}
        assert GatewaySettings.from_json(configuration.gateway.to_json()) == configuration.gateway


@pytest.mark.parametrize("origin", ["a.test", "https://a.test/chat", "https://*.a.test", "[[]]", '["*", 5]'])
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    (refusal,) = setup_errors("--allowed-origins", origin)
    assert refusal.startswith("--allowed_origins must be `*` or a list of origins")


def test_vllms_other_flags_are_honored_or_get_a_notice_without_origins():
    flags = ["--allow-credentials", "--allowed-methods", '["post"]', "--allowed-headers", '["Authorization"]']
    settings = parse_configuration("--allowed-origins", '["*"]', *flags).gateway
    assert settings == GatewaySettings(("*",), ("POST",), ("Authorization",), allow_credentials=True)
    (notice,) = parse_configuration(*flags).notices
    assert notice.startswith("Ignoring allowed_methods, allowed_headers, allow_credentials: `allowed_origins`")


def test_the_keep_alive_time_may_come_from_vllms_variable(monkeypatch):
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5")
    assert re.search(r"keep_alive_timeout_s +5 +variable VLLM_HTTP_TIMEOUT", CliRunner().invoke(check).output)
    monkeypatch.setenv("STEADYLM_KEEP_ALIVE_TIMEOUT_S", "6")
    assert parse_configuration().gateway.keep_alive_timeout_s == 6
    assert parse_configuration("--keep-alive-timeout-s=7").gateway.keep_alive_timeout_s == 7


def test_a_command_without_a_gateway_refuses_them_and_passes_over_their_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("STEADYLM_ALLOWED_ORIGINS", "*")
    for command, arguments in ((init, [tmp_path]), (deploy, [])):
        assert parse_configuration(*arguments, command=command).values == {}
        with pytest.raises(SetupError, match="--response-store-bytes is refused: it is the gateway's"):
            parse_configuration(*arguments, "--response-store-bytes=0", command=command)


@pytest.mark.parametrize(
    ("command", "flags", "runner"),
    [
        (serve, [], "steadylm.cli.serve.serve_models"),
        (serve, ["--replicas=2"], "steadylm.cli.serve.serve_replicas"),
        (gateway, [], "steadylm.gateway.process.run_gateway"),
        (gateway, ["--ray-address=localhost:1"], "steadylm.cli.serve.serve_existing_replicas"),
    ],
)
def test_each_command_passes_them_on(command, flags, runner):
    unused = dict.fromkeys(("hold_pins", "choose_ports", "open_models"), mock.DEFAULT)
    with mock.patch(runner) as run, mock.patch.multiple("steadylm.cli.serve", **unused):
        CliRunner().invoke(command, [f"--port={free_ports(1)[0]}", *FLAGS, *flags], catch_exceptions=False)
    assert FROM_FLAGS in (*run.call_args.args, *run.call_args.kwargs.values())


def test_the_launcher_gives_them_to_the_gateways_process():
    replaced = dict.fromkeys(("GatewayProcess", "_Launcher", "start_triton"), mock.DEFAULT)
    with mock.patch.multiple(launcher, **replaced) as mocks:
        launcher.serve_models.__wrapped__(None, mock.MagicMock(), None, None, None, False, FROM_FLAGS)
    settings = mocks["GatewayProcess"].call_args.kwargs["settings"]

    listener, ports = socket.create_server(("127.0.0.1", 0)), TritonPorts("127.0.0.1", *free_ports(3))
    with (
        contextlib.closing(GatewayProcess(listener, ports, NO_KEYS, settings=settings)),
        socket.create_connection(listener.getsockname(), timeout=120) as connection,
    ):
        connection.sendall(get("/version", "Origin: https://a.test\r\n"))
        assert read_response(connection).headers["Access-Control-Allow-Origin"] == "https://a.test"
        assert connection.recv(1) == b""  # the default keep-alive time would outlast the socket's timeout


def test_the_ray_application_gives_them_to_its_gateways_alone(capsys):
    pytest.importorskip("ray")
    from steadylm.cli import ray_application
    from steadylm.replicas.ray import deployment

    written = {"allowed_origins": ["https://a.test"], "keep_alive_timeout_s": 1}
    with mock.patch.object(deployment, "serve") as ray_serve, mock.patch.object(deployment, "private_api") as private:
        ray_application.build({})
        ray_application.build({"settings": written})
        arguments = ray_serve.deployment.return_value.bind.call_args.args
        with mock.patch.object(deployment, "create_app") as create_app:
            deployment.Gateway(*arguments).__serve_build_asgi_app__()
    assert create_app.call_args.args[2] == FROM_FLAGS
    assert len({call.args[1] for call in private.versioned.call_args_list}) == 1  # so no replica is replaced
    assert "Ignoring keep_alive_timeout_s" in capsys.readouterr().err


def test_the_response_store_has_the_size_that_is_set():
    size = parse_configuration("--response-store-bytes=1M").gateway.response_store_bytes
    with mock.patch("steadylm.gateway.app.ResponseStore") as store:
        app_without_triton(response_store_bytes=size)
    store.assert_called_once_with(2**20)
