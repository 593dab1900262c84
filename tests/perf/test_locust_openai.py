"""The real Locust over HTTP, against a server that must queue and preempt to hold 16 chats."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ACCEPTED = "steadylm_requests_accepted_total"


def locust(server, output_tokens):
    command = [sys.executable, "-m", "locust", "-f", "perf/locustfile_openai.py", "--headless", "--only-summary"]
    command += ["-H", f"http://{server.gateway}", "-u", "16", "-r", "16", "-t", "1s", "--stop-timeout", "60"]
    command += ["--prompt-words=8", f"--output-tokens={output_tokens}"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200)


def test_locust_streams_chats_at_concurrency_16(tiny_server):
    before = tiny_server.metrics()[ACCEPTED]
    result = locust(tiny_server, output_tokens=8)
    assert result.returncode == 0, result.stdout
    finished = int(re.search(r"Requests: (\d+) finished, 0 failed", result.stdout)[1])
    assert finished == tiny_server.metrics()[ACCEPTED] - before >= 16
    assert re.search(r"Time to first token: median \d", result.stdout)
    assert re.search(r"Output tokens a second: [1-9]", result.stdout)


def test_refused_chats_fail_the_run(tiny_server):
    result = locust(tiny_server, output_tokens=0)
    assert result.returncode != 0
    assert re.search(r"400 .*max_tokens", result.stdout)
