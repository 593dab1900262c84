import contextlib
import os

import pytest

from steadylm.protocol.errors import RequestError
from steadylm.text.sandbox import Sandbox

JOBS = """
import ctypes
from steadylm.protocol.errors import RequestError

def prepare(setup):
    def job(argument):
        while argument == "spin":
            pass
        if argument == "refuse":
            raise RequestError("no")
        if argument == "crash":
            ctypes.string_at(0)
        return setup + argument + str(len(bytearray(2**30)) if argument == "swell" else "")
    return job
"""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    (tmp_path / "sandboxed_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    with contextlib.closing(Sandbox(__import__("sandboxed_jobs").prepare, "got ")) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("job", "message"), [("refuse", "^no$")] + [(job, "^x is too complex") for job in ("spin", "crash", "swell")]
)
def test_a_job_that_overruns_is_refused_and_the_next_is_served(sandbox, job, message):
    with pytest.raises(RequestError, match=message):
        sandbox.run(job, "x")
    assert sandbox.run("é", "x") == "got é"
