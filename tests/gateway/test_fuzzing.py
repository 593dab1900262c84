"""schemathesis against the gateway's own OpenAPI schema, and mutations of agents' requests."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from perf.reliability.api_fuzz import APIS, SERVER_FLAGS, fuzz
from tests.support.models import write_tiny_model
from tests.support.server import running_server

# Left to chance, a request nearly always has some field that is refused, and never reaches the model.
# So coverage, which varies one field of a minimal request at a time, does most of the work.
ARGUMENTS = (
    "--checks=not_a_server_error --phases=coverage,fuzzing --max-examples=15 --seed=1 --generation-database=none"
)
HOOKS = {"SCHEMATHESIS_HOOKS": "tests.support.short_outputs", "PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.mark.long
def test_no_input_yields_a_500(tiny_server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"http://{tiny_server.gateway}/openapi.json"]
    before = tiny_server.metrics()["steadylm_requests_accepted_total"]
    result = subprocess.run(
        [*command, *ARGUMENTS.split()], cwd=tmp_path, env=os.environ | HOOKS, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert tiny_server.metrics()["steadylm_requests_accepted_total"] > before + 50
    assert "Traceback" not in tiny_server.log()


@pytest.mark.long
def test_no_mutation_of_a_tool_loop_yields_a_500(tmp_path):
    with running_server(write_tiny_model(tmp_path, max_position_embeddings=8192), *SERVER_FLAGS) as server:
        for path in APIS:
            statuses = list(itertools.islice(fuzz(server, path, seed=1), 100))
            assert statuses.count(200) > 20, path
            assert statuses.count(400) > 20, path
        assert "Traceback" not in server.log()
