import re
import subprocess
import sys

PROGRAM = """
import subprocess, sys
from steadylm.launcher.log_pipe import nonblocking_stderr
with nonblocking_stderr():
    subprocess.run("seq 100000 >&2", shell=True)
    print("went on", flush=True)
    for _ in sys.stdin:
        print("more", file=sys.stderr)
"""


def test_an_unread_log_holds_nobody_up_and_says_what_it_lost():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as process:
        assert process.stdout.readline() == "went on\n"
        assert [process.stderr.readline() for _ in range(8000)] == [f"{n}\n" for n in range(1, 8001)]
        lines = ""
        while not lines.endswith("more\n"):  # which is dropped too, until our reading has left room in the queue
            print(file=process.stdin, flush=True)
            lines += process.stderr.readline()
        process.stdin.close()
        lines += process.stderr.read()
    assert re.search(r"^\d+ lines were dropped", lines, re.MULTILINE)
    assert lines.endswith("more\n")
