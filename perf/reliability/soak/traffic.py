"""Runs the soak's Locust users against a server."""

import contextlib
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import Server

MAX_SEQ_LEN = 2048
_USERS, _TIME_LIMIT_S = 24, 1800


@dataclass(frozen=True)
class Traffic:
    locust: subprocess.Popen[bytes]
    tally_file: Path

    @property
    def is_running(self) -> bool:
        return self.locust.poll() is None

    def wait(self) -> Counter[str]:
        """Waits for the last request, and returns how many requests ended in each way."""
        self.locust.wait()
        return Counter(json.loads(self.tally_file.read_text()))


@contextlib.contextmanager
def running_traffic(server: Server, requests: int, tally_file: Path) -> Iterator[Traffic]:
    tally_file.unlink(missing_ok=True)
    command = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py")), "--headless"]
    command += ["--only-summary", f"--host={server.grpc}", f"--users={_USERS + 1}", "--spawn-rate=100"]
    command += [
        f"--run-time={_TIME_LIMIT_S}",
        f"--requests={requests}",
        f"--context={MAX_SEQ_LEN}",
        f"--tally-file={tally_file}",
    ]
    with subprocess.Popen(command) as locust:
        try:
            yield Traffic(locust, tally_file)
        finally:
            locust.terminate()
