"""The process of a `PrivateServer`: `steadylm serve`, which stops once the process that started it has gone.

Its arguments are the owner's process id, a file descriptor for the cause of a failure, and then those of `serve`.
"""

import os
import signal
import sys
import threading
import time

from steadylm.cli.serve import serve
from steadylm.offline.private_server import STOP_TIMEOUT_S
from steadylm.system.errors import SetupError

_POLL_PERIOD_S = 0.2


def _stop_after(owner_pid: int) -> None:
    """Linux's parent-death signal would come when the owner's *thread* ends, and a fork would keep a pipe open."""
    while os.getppid() == owner_pid:
        time.sleep(_POLL_PERIOD_S)
    os.killpg(0, signal.SIGINT)
    time.sleep(STOP_TIMEOUT_S)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    owner_pid, cause_descriptor, *arguments = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    threading.Thread(target=_stop_after, args=(int(owner_pid),), daemon=True).start()
    try:
        serve(arguments, prog_name="steadylm serve")
    except SetupError as error:
        os.write(int(cause_descriptor), str(error).encode(errors="backslashreplace"))
        sys.exit(1)


if __name__ == "__main__":
    main()
