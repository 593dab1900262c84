"""A streaming client of /v1/completions that takes next to nothing from the cores that it shares with the server.

It has one thread and plain sockets, and parses only an answer's last event.
"""

import contextlib
import http.client
import io
import json
import selectors
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from perf.load.closed_loop import Counts, Load, Output, Request, RunFailed, Trace, drive

_SILENCE_TIMEOUT_S = 300
_OPTIONS = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
_TEXT_KEY = b'"text":'  # within a JSON string, the quotes would be escaped


def run_load(address: str, load: Load) -> list[Trace]:
    with contextlib.closing(_Client(address)) as client:
        return drive(client, load)


@dataclass
class _Answer:
    number: int
    received: bytearray = field(default_factory=bytearray)

    def makefile(self, mode: str) -> io.BytesIO:
        """So that http.client can read what was received."""
        return io.BytesIO(self.received)

    def counts(self: Any) -> Counts:
        response = http.client.HTTPResponse(self)
        try:
            response.begin()
            *_, last, _ = response.read().strip().split(b"\n\n")
            usage = json.loads(last.removeprefix(b"data: "))["usage"]
            cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        except (http.client.HTTPException, KeyError, TypeError, ValueError):
            raise RunFailed(f"the answer has no usage, and ends with {bytes(self.received[-400:])!r}") from None
        return Counts(usage["prompt_tokens"], cached_tokens, usage["completion_tokens"])


class _Client:
    def __init__(self, address: str) -> None:
        self._address, self._selector = address, selectors.DefaultSelector()

    def add(self, number: int, request: Request) -> None:
        body = json.dumps({"prompt": request.prompt, "max_tokens": request.output_tokens} | _OPTIONS)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {self._address}\r\nConnection: close\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        host, port = self._address.rsplit(":", 1)
        connection = socket.create_connection((host, int(port)), _SILENCE_TIMEOUT_S)
        self._selector.register(connection, selectors.EVENT_READ, _Answer(number))
        connection.sendall((head + body).encode())

    def step(self) -> Iterator[Output]:
        if not (ready := self._selector.select(_SILENCE_TIMEOUT_S)):
            raise RunFailed(f"no response for {_SILENCE_TIMEOUT_S} s")
        for key, _ in ready:
            connection, answer = key.fileobj, key.data
            assert isinstance(connection, socket.socket)
            if data := connection.recv(2**16):
                unsearched = max(len(answer.received) - len(_TEXT_KEY) + 1, 0)
                answer.received += data
                if answer.received.find(_TEXT_KEY, unsearched) >= 0:  # the headers alone are no first token
                    yield Output(answer.number)
            else:
                self._selector.unregister(connection)
                connection.close()
                yield Output(answer.number, answer.counts())

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()
        self._selector.close()
