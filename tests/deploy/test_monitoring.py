"""The alerts and the dashboard, against a real Prometheus that scrapes a real server."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.support.triton import get_response
from tests.support.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
SEARCHED = f"{sys.prefix}/bin:{os.environ['PATH']}"
PROMETHEUS, PROMTOOL = (shutil.which(name, path=SEARCHED) for name in ("prometheus", "promtool"))

pytestmark = pytest.mark.skipif(not (PROMETHEUS and PROMTOOL), reason="needs prometheus and promtool")


def get(address):
    with urllib.request.urlopen(f"http://{address}", timeout=10) as response:
        return response.read().decode()


def promtool(*arguments, text=None):
    result = subprocess.run([PROMTOOL, *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def query(tiny_server, tmp_path):
    """The values that an expression has now, in a Prometheus with the committed configuration but for its pace."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config |= {"global": {"scrape_interval": "250ms"}, "rule_files": [str(DEPLOY / "alerts.yml")]}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [tiny_server.metrics_address]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def values(expression):
        try:
            results = json.loads(get(f"{address}/api/v1/query?query={urllib.parse.quote(expression)}"))["data"][
                "result"
            ]
        except urllib.error.URLError as error:
            if getattr(error, "code", 503) != 503:  # as while it starts
                raise
            return []
        return [value for each in results if not math.isnan(value := float(each["value"][1]))]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([PROMETHEUS, *flags], cwd=tmp_path) as process:
        try:
            yield values
        finally:
            process.kill()


def test_the_configuration_is_valid_and_each_alert_fires_only_when_it_should():
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_promtool_passes_our_metrics(tiny_server):
    """Triton's own families are left out: their names break its conventions, and are not ours to change."""
    get_response(tiny_server, input_ids=[9], max_tokens=3)
    lines = get(f"{tiny_server.metrics_address}/metrics").splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?(steadylm|nv_trt_llm|nv_llm)_", line))
    assert "steadylm_finding{" in ours
    promtool("check", "metrics", text=ours)


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(tiny_server, query):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    alerts = [rule["expr"] for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]]
    pending = {
        target["expr"].replace("$instance", tiny_server.metrics_address).replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    } | {selector for alert in alerts for selector in re.findall(r"\b(?:up|steadylm_\w+)(?:{.*?})?", alert)}

    def all_found():
        get_response(tiny_server, input_ids=[9] * 20, max_tokens=20, ignore_eos=True)
        pending.difference_update([expression for expression in pending if query(expression)])
        return not pending

    try:
        wait_until(all_found, timeout_s=60)
    finally:
        print("Without data:", pending)
