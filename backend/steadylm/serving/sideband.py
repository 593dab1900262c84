"""The sideband: a Unix socket over which the other models report to `llm`, past Triton's queues.

A call through Triton would wait behind every request that is queued for `llm`. From Triton 26.03 on, it would also be
refused while `llm` drains. A report is one datagram. Each model sends one whenever it has news, and at least once a
second, so that `llm` also notices a model that has died or frozen.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from steadylm.protocol.errors import RefusalReason
from steadylm.system.ipc import CREDENTIALS

_HEARTBEAT_S = 1
_MAX_SILENCE_S = 4
_MAX_STOPS_IN_REPORT, _MAX_UNSENT_STOPS = 256, 16384
_MAX_REPORT_BYTES = 2**18


class Report(msgspec.Struct, array_like=True):
    model: str
    stops: list[str]
    """The tickets of requests whose clients have cancelled."""
    refusals: dict[RefusalReason, int]
    reply_number: int
    """The `Reply.number` that `detokenizer` has reached, or 0."""


def sideband_address(repository: Path, host: str = "llm") -> str:
    """The models are children of one tritonserver, so its pid names the socket. An abstract address leaves no file.

    Containers can share a network namespace, and then also its addresses. So the name includes the pid's namespace.
    It includes the repository and the name of its `llm` model too, because one Triton can serve several of each.
    """
    model = hashlib.sha256(bytes(repository / host)).hexdigest()[:16]
    return f"\0steadylm-{os.stat('/proc/self/ns/pid').st_ino}-{os.getppid()}-{model}"


class SidebandSender:
    """The end in `tokenizer`, `detokenizer` and `unary`. Its methods never block, and any thread may call them."""

    def __init__(self, model: str, address: str) -> None:
        self._model, self._address = model, address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._stops: dict[str, None] = {}
        self._refusals: Counter[RefusalReason] = Counter()
        self._reply_number = 0
        self._lock, self._has_news = threading.Lock(), threading.Event()
        threading.Thread(target=self._send_reports, daemon=True).start()

    def stop(self, ticket: str) -> None:
        """A stop can be lost, if `llm` is far behind or is not loaded. The caller repeats it until the request ends."""
        with self._lock:
            if len(self._stops) < _MAX_UNSENT_STOPS:
                self._stops[ticket] = None
            self._has_news.set()

    def count_refusal(self, reason: RefusalReason) -> None:
        """The count goes with the next report."""
        with self._lock:
            self._refusals[reason] += 1

    def acknowledge_reply(self, number: int) -> None:
        with self._lock:
            self._reply_number = number
            self._has_news.set()

    def _send_reports(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # `llm` is not loaded
                self._socket.sendto(msgspec.msgpack.encode(self._take_report()), self._address)
            self._has_news.wait(_HEARTBEAT_S)

    def _take_report(self) -> Report:
        with self._lock:
            stops = list(itertools.islice(self._stops, _MAX_STOPS_IN_REPORT))
            for ticket in stops:
                del self._stops[ticket]
            if not self._stops:
                self._has_news.clear()
            report = Report(self._model, stops, dict(self._refusals), self._reply_number)
            self._refusals.clear()
            self._reply_number = 0
        return report


class SidebandReceiver:
    """The end in `llm`. It calls `on_report` on a thread of its own."""

    def __init__(self, address: str, on_report: Callable[[Report], None]) -> None:
        self._address, self._on_report = address, on_report
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.settimeout(_HEARTBEAT_S)
        self._heard_at_s: dict[str, float] = {}
        self._listened_for_s = 0.0
        """The clock for `_heard_at_s`. It stands still while this process is suspended, or is behind with reports."""
        threading.Thread(target=self._receive_reports, daemon=True).start()

    def is_silent(self, model: str) -> bool:
        """A model that has never reported is not silent. It may be an operator's own, or may not be loaded at all."""
        return self._listened_for_s - self._heard_at_s.get(model, self._listened_for_s) > _MAX_SILENCE_S

    def _receive_reports(self) -> None:
        self._bind()
        while True:
            began_at_s = time.monotonic()
            report = self._receive()
            self._listened_for_s += min(time.monotonic() - began_at_s, _HEARTBEAT_S)
            if report is not None:
                self._heard_at_s[report.model] = self._listened_for_s
                self._on_report(report)

    def _bind(self) -> None:
        """When Triton reloads `llm`, the old process has the address until its last request has ended."""
        while True:
            try:
                return self._socket.bind(self._address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(_HEARTBEAT_S)

    def _receive(self) -> Report | None:
        """An abstract address has no file permissions, so the sender's user is checked here."""
        with contextlib.suppress(TimeoutError, msgspec.DecodeError):
            data, ancillary, _, _ = self._socket.recvmsg(_MAX_REPORT_BYTES, socket.CMSG_SPACE(CREDENTIALS.size))
            _, uid, _ = CREDENTIALS.unpack(ancillary[0][2])
            if uid == os.getuid():
                return msgspec.msgpack.decode(data, type=Report)
        return None
