import re
import socket
import subprocess
import sys

from steadylm.cli.options import given_settings
from steadylm.cli.serve import check, serve
from tests.support.settings import repository_flags, yaml_flags


def run_check(*arguments):
    return subprocess.run([sys.executable, "-m", "steadylm", "check", *arguments], capture_output=True, text=True)


def test_it_checks_the_keys_and_shows_none(monkeypatch):
    monkeypatch.setenv("STEADYLM_NAMED_API_KEYS", "ann = secret1, bob=secret2")
    result = run_check("no/model", "--admin-key=secret3")
    assert re.search(r"named_api_keys +\(hidden\) +variable STEADYLM_NAMED_API_KEYS", result.stdout)
    refused = run_check("no/model", "--named-api-key", "ann=secret1", "--named-api-key=secret2")
    assert "is not NAME=KEY" in refused.stderr
    assert "secret" not in result.stdout + refused.stderr
    monkeypatch.setenv("STEADYLM_NAMED_API_KEYS", "")
    assert "STEADYLM_NAMED_API_KEYS is empty" in run_check("no/model").stderr


def test_it_shows_each_value_its_source_and_the_notices(tmp_path, monkeypatch):
    stored = repository_flags(tmp_path, max_queue_size="7")
    written = yaml_flags(tmp_path, "attn_backend: FLASHINFER\nmax_batch_size: 2\nmax_num_tokens: 64\n")
    monkeypatch.setenv("STEADYLM_THREADS", "3")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        result = run_check("no/model", *stored, *written, "--max-batch-size=4", "--port", port, "--api-key=secret")
    assert (result.returncode, result.stderr) == (0, "")
    table, notices = result.stdout.split("\n\n")
    rows = {name: rest for name, *rest in (re.split(" {2,}", line) for line in table.splitlines())}
    config = tmp_path / "repository/llm/config.pbtxt"
    line = next(n for n, text in enumerate(config.read_text().splitlines(), 1) if "max_queue_size" in text)
    assert rows["max_batch_size"] == ["4", f"flag --max_batch_size; over file {written[1]}, line 2"]
    assert rows["threads"] == ["3", "variable STEADYLM_THREADS"]
    assert rows["max_num_tokens"] == ["64", f"file {written[1]}, line 3"]
    assert rows["max_queued_requests"] == ["7", f"repository {config}, line {line}"]
    assert rows["device"] == ["auto", "default"]
    assert rows["port"] == [port, "flag --port"]
    assert notices.startswith("Ignoring attn_backend FLASHINFER: ")
    assert "secret" not in result.stdout


def test_refusals_end_it_with_status_1():
    result = run_check("--agent_percentage", "2", "--lora_prefetch_dir", "/adapters")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch("steadylm: 2 things .*\n.*for agents.*\n.*LoRA.*\n", result.stderr)


def test_it_takes_every_flag_of_serve():
    assert {flag for p in check.params for flag in p.opts} >= {flag for p in serve.params for flag in p.opts}


def test_serve_prints_each_notice_once(capsys):
    given_settings(serve.make_context("serve", ["--cp_size", "8", "--pp_size", "2"]).params)
    assert capsys.readouterr().err.startswith("Ignoring --cp_size 8, --pp_size 2: a model is spread only by")
