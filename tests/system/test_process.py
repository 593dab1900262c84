import subprocess
import sys

import pytest

CHILD = """
import time
from steadylm.system.process import kill_after_parent
killer = kill_after_parent(grace_s=0)
print("watching", flush=True)
time.sleep(100)
print("outlived")
"""
CHILD_THAT_HOLDS_THE_GIL = """
import ctypes
from steadylm.system.process import kill_after_parent
killer = kill_after_parent(grace_s=0)
print("watching", flush=True)
ctypes.PyDLL(None).sleep(100)
print("outlived")
"""


@pytest.mark.parametrize("child", [CHILD, CHILD_THAT_HOLDS_THE_GIL], ids=["sleeping", "holding-the-gil"])
def test_a_process_that_hangs_after_its_parent_has_died_exits(child):
    parent_code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", parent_code], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "watching\n"
        parent.kill()
        assert parent.stdout.read() == ""  # the pipe closes when the child has gone
