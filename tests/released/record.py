"""Stores what a release offers, for the tests in this folder to hold later code to.

Run it from this checkout, with the Python of an environment that has the release installed in editable mode:

    RELEASE/.venv/bin/python -m tests.released.record tests/released/COMMIT

The folder must hold a `settings.yaml`. Never record a folder again from newer code.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.released import interfaces
from tests.released.stored_requests import record_answers
from tests.support.server import running_server


def record(folder):
    interfaces.run_steadylm("init", folder / "repository", "--trtllm-names", "--kv_cache_max_tokens=16384")
    with tempfile.TemporaryDirectory() as scratch:
        listed = interfaces.static_interfaces(Path(scratch), folder / "settings.yaml")
    with running_server("--model-repository", folder / "repository") as server:
        record_answers(server, folder / "answers.json")
        listed |= interfaces.server_interfaces(server)
    (folder / "interfaces.json").write_text(json.dumps(listed, indent=0) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
