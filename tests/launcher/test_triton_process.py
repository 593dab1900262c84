import subprocess
import sys

# The handler outlasts the tick, as any handler can on a busy machine. The child stands in for a silent tritonserver.
WAIT_THROUGH_A_SIGNAL = """
import contextlib, os, signal, time
from steadylm.launcher.triton_process import TICK_S, TritonProcess
command = ["sh", "-c", "exec sleep 600"]
with contextlib.closing(TritonProcess(command, dict(os.environ), configure=None, verbose=False)) as triton:
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(2 * TICK_S))
    signal.setitimer(signal.ITIMER_REAL, TICK_S / 2)
    print(triton.next_message())
"""


def test_a_signal_that_is_handled_late_does_not_make_a_tick_endless():
    result = subprocess.run([sys.executable, "-c", WAIT_THROUGH_A_SIGNAL], capture_output=True, text=True, timeout=60)
    assert result.stdout == "('', None)\n", result.stderr
