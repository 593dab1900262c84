"""One streamed completion on a connection of its own, light enough to have thousands open beside the server.

It parses nothing but the status line, and keeps only the end of the response.
"""

import asyncio
import contextlib
import json
import socket
from enum import Enum

from perf.load.prompts import TokenIds

_OPTIONS = {"temperature": 0, "ignore_eos": True, "stream": True}
_READ_BYTES, _TAIL_BYTES = 2**16, 512


class Outcome(Enum):
    COMPLETED = "completed"
    REFUSED = "refused"
    """The status was 429."""
    FAILED = "failed"


class _Response:
    """Reads straight from the socket, which costs less than an asyncio transport."""

    def __init__(self, connection: socket.socket) -> None:
        self.head, self.tail, self.ended = b"", b"", asyncio.Event()
        self._connection = connection

    def read(self) -> None:
        try:
            while data := self._connection.recv(_READ_BYTES):
                self.head = self.head or data[: len(b"HTTP/1.1 200")]
                self.tail = (self.tail + data)[-_TAIL_BYTES:]
        except BlockingIOError:
            return
        except OSError:
            pass  # `outcome` sees what is missing
        self.ended.set()

    def outcome(self) -> Outcome:
        if self.head.endswith(b"429"):
            return Outcome.REFUSED
        is_whole = self.head.endswith(b"200") and b'"length"' in self.tail and b"[DONE]" in self.tail
        return Outcome.COMPLETED if is_whole else Outcome.FAILED


async def stream_completion(address: str, prompt: TokenIds, max_tokens: int) -> Outcome:
    """Greedy, and past any end token. Cancelling the call hangs up."""
    body = json.dumps({"prompt": prompt, "max_tokens": max_tokens} | _OPTIONS)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    host, port = address.rsplit(":", 1)
    loop = asyncio.get_running_loop()
    with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        response = _Response(connection)
        try:
            with contextlib.suppress(BlockingIOError):  # sending waits for the connection
                connection.connect((host, int(port)))
            await loop.sock_sendall(connection, (head + body).encode())
            loop.add_reader(connection.fileno(), response.read)
            await response.ended.wait()
        except OSError:
            return Outcome.FAILED
        finally:
            loop.remove_writer(connection.fileno())
            loop.remove_reader(connection.fileno())
    return response.outcome()
