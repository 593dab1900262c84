"""Polls a gateway's routes, as a load balancer does. It has its own process, so the load generator cannot delay it."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from perf.reliability.checks import Check

TARGET_S = 0.5
_PERIOD_S, _TIMEOUT_S = 0.1, 10


@dataclass
class Probes:
    path: str
    count: int = 0
    failures: int = 0
    """Answers other than 200, and probes that got no answer."""
    slowest_s: float = 0

    def check(self) -> Check:
        text = f"{self.path}: {self.failures} of {self.count:,} probes failed, and the slowest took"
        return Check(not self.failures and self.slowest_s <= TARGET_S, f"{text} {self.slowest_s:.3f} s ({TARGET_S} s)")


@contextlib.contextmanager
def probing(address: str, *paths: str) -> Iterator[list[Probes]]:
    """The list is filled when the block ends."""
    results: list[Probes] = []
    command = [sys.executable, "-m", "perf.reliability.prober", address, *paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin
        assert process.stdout
        process.stdout.readline()  # it has started
        yield results
        process.stdin.close()
        results += [Probes(**fields) for fields in json.load(process.stdout)]


def _is_ok(address: str, path: str) -> bool:
    """Each probe makes a new connection, so the wait to be accepted counts."""
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            response.read()
            return response.status == 200
    except (OSError, http.client.HTTPException):
        return False


def _poll(address: str, path: str, stopping: threading.Event) -> Probes:
    probes = Probes(path)
    while not probes.count or not stopping.wait(_PERIOD_S):
        began_at_s = time.monotonic()
        if not _is_ok(address, path):
            probes.failures += 1
        probes.count += 1
        probes.slowest_s = max(probes.slowest_s, time.monotonic() - began_at_s)
    return probes


def _main(address: str, *paths: str) -> None:
    stopping = threading.Event()
    with ThreadPoolExecutor(len(paths)) as pool:
        polls = [pool.submit(_poll, address, path, stopping) for path in paths]
        print(flush=True)
        sys.stdin.read()
        stopping.set()
    print(json.dumps([vars(poll.result()) for poll in polls]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
