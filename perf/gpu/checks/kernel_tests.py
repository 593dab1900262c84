"""Runs the project's own kernel tests, which add real sizes and types when they find a card.

Every test under tests/kernels is selected unless it is excluded here, so a new one cannot be missed.
"""

import signal
import subprocess
import sys
from importlib.util import find_spec

from perf.gpu.job import Job
from perf.gpu.stand_ins import stand_in_for_children
from steadylm.system.host import allowed_cores

EXCLUDED = (
    "tests/kernels/test_cpu.py",
    "tests/kernels/cuda/test_on_card.py",
    "tests/kernels/machine_code",
)
"""These launch nothing on a GPU."""
_HUGE = "tests/kernels/cuda/test_offsets.py"
"""Its tests take tens of gigabytes each, so they run one at a time."""
SELECTIONS = {
    "most": ("tests/kernels", *(f"--ignore={path}" for path in (*EXCLUDED, _HUGE))),
    "huge tensors": (_HUGE,),
}
OPTIONS = ("--confcutdir=tests/kernels", "--continue-on-collection-errors")
"""The conftest.py above that folder starts servers, and needs packages that a bare GPU machine lacks."""

_MOST_PROCESSES = 14
_SUMMING_UP_S = 25
_OUTPUT_CHARACTERS = 20_000


def run_kernel_tests(job: Job, tests: str) -> None:
    arguments = [*OPTIONS, *SELECTIONS[tests]]
    if job.toy:  # the test suite interprets them all
        arguments = [*OPTIONS, "tests/kernels/cuda/test_elementwise.py", "-k", "norm"]
    elif job.dry_run:  # and it runs them against the stub
        arguments.append("--collect-only")
    elif tests == "most" and find_spec("xdist"):  # nearly all of their time goes to compiling, which takes one core
        arguments += [f"--numprocesses={min(allowed_cores(), _MOST_PROCESSES)}", "--dist=worksteal"]
    with stand_in_for_children(job):
        status, output = run_pytest(arguments, job.limit_s - _SUMMING_UP_S)
    if status or not job.dry_run:
        job.say(f"```\n{output[-_OUTPUT_CHARACTERS:]}\n```")
    job.expect(status == 0, f"pytest ended with status {status}", needs_values=False)


def run_pytest(arguments: list[str], limit_s: float) -> tuple[int, str]:
    """Returns pytest's status and output. When time is up it is interrupted, and lists the failures so far."""
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(limit_s, 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate()
    return process.returncode, output
