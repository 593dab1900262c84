"""Runs a real `steadylm serve --replicas` on loopback, for benchmarks and tests."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from tests.support.server import Server, free_ports, serving


class ReplicatedServer(Server):
    @property
    def ray_address(self) -> str:
        (address,) = re.findall(r"^  Ray +(\S+)$", self.log(), re.MULTILINE)
        return str(address)

    def get(self, path: str) -> str:
        with urllib.request.urlopen(f"http://{self.gateway}{path}", timeout=60) as response:
            return str(response.read().decode())

    def status(self) -> Any:
        return json.loads(self.get("/status"))

    def series(self, name: str) -> Counter[str]:
        """Returns a metric's sum for each replica. The gateway's own series are summed under the empty name."""
        totals: Counter[str] = Counter()
        for labels, value in re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.get("/prometheus/metrics"), re.MULTILINE):
            totals["".join(re.findall('replica="(.*?)"', labels))] += round(float(value))
        return totals

    def actor(self, replica: str) -> psutil.Process:
        """Finds the Ray worker process of a replica, by the log file that it has open."""
        (actor,) = (
            each
            for each in self.processes()
            if each.name().startswith("ray::ServeRepl") and any(replica in file.path for file in each.open_files())
        )
        return actor

    def deploy(self, *arguments: str | Path) -> subprocess.Popen[bytes]:
        """`arguments` are those of `steadylm deploy`."""
        return subprocess.Popen(
            [sys.executable, "-m", "steadylm", "deploy", f"--ray-address={self.ray_address}", *arguments]
        )


@contextlib.contextmanager
def running_replicas(
    *arguments: str | Path, environment: Mapping[str, str] | None = None
) -> Iterator[ReplicatedServer]:
    """`arguments` are those of `steadylm serve`."""
    (port,) = free_ports(1)
    with serving([*arguments, f"--port={port}"], environment, exit_timeout_s=60) as (process, log_file):
        yield ReplicatedServer(process, log_file, "", "", "", f"127.0.0.1:{port}")
