"""Runs the calls that the README and the getting-started page show, against the server that `scripts/serve` starts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def examples(page):
    """The curl commands and Python programs of a page. The other shell blocks start the server or the tests."""
    found = []
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
        if language == "python":
            found.append([sys.executable, "-c", code])
        else:
            commands = code.replace("\\\n", "").splitlines()
            found += [["bash", "-c", f"{line} --fail --silent"] for line in commands if line.startswith("curl")]
    return found


def run(example, server):
    *program, code = example
    for port, address in ((9000, server.gateway), (8000, server.http), (8001, server.grpc)):
        code = code.replace(f"localhost:{port}", address)
    return subprocess.run([*program, code], capture_output=True, text=True, check=True, timeout=120).stdout


def test_the_readme_examples_get_answers(server):
    chat, stream = (run(example, server) for example in examples("README.md"))
    assert '"object":"chat.completion"' in chat
    assert "Paris" in stream


@pytest.mark.parametrize("example", examples("docs/getting-started.md"), ids=["chat", "triton", "openai", "grpc"])
def test_each_getting_started_example_answers_its_question(server, example):
    assert "Paris" in run(example, server)
