import contextlib
import os
import signal

import pytest

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.text.sandbox import Sandbox

JOBS = """
import ctypes, os, pathlib, subprocess
from steadylm.protocol.errors import RequestError

def prepare(setup):
    def job(argument):
        while argument == "spin":
            pass
        if argument == "refuse":
            raise RequestError("no")
        if argument.startswith("signal ") and (left := pathlib.Path(argument[7:]).read_text().split()):
            pathlib.Path(argument[7:]).write_text(" ".join(left[1:]))
            subprocess.run(f"kill -{left[0]} {os.getpid()}", shell=True)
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


def signals(tmp_path, number, times):
    """A job whose child gets a signal from another process, the first `times` that it runs."""
    (tmp_path / "signals").write_text(f"{number:d} " * times)
    return f"signal {tmp_path / 'signals'}"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP])
def test_a_job_outlives_a_signal_from_outside(sandbox, tmp_path, monkeypatch, number):
    monkeypatch.setattr("steadylm.text.sandbox._REPLY_TIMEOUT_S", 3 if number == signal.SIGSTOP else 60)
    job = signals(tmp_path, number, times=1)
    assert sandbox.run(job, "x") == f"got {job}"


def test_a_job_whose_children_keep_being_killed_is_not_blamed(sandbox, tmp_path):
    job = signals(tmp_path, signal.SIGKILL, times=2)
    with pytest.raises(RequestError, match=r"^x could not be checked") as error:
        sandbox.run(job, "x")
    assert error.value.code is ErrorCode.UNAVAILABLE
    assert sandbox.run(job, "x") == f"got {job}"
