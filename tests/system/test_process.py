import subprocess
import sys

CHILD = """
import time
from steadylm.system.process import exit_after_parent
exit_after_parent(grace_s=0)
print("watching", flush=True)
time.sleep(100)
print("outlived")
"""


def test_a_process_that_hangs_after_its_parent_has_died_exits():
    parent_code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}])"
    with subprocess.Popen([sys.executable, "-c", parent_code], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "watching\n"
        parent.kill()
        assert parent.stdout.read() == ""  # the pipe closes when the child has gone
