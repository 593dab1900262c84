"""One streamed completion on a connection of its own, light enough to have thousands open beside the server.

It parses nothing but the status line, and keeps only the end of the response.
"""

import asyncio
import json
from enum import Enum
from typing import Any

from perf.load.prompts import TokenIds

_OPTIONS = {"temperature": 0, "ignore_eos": True, "stream": True}
_TAIL_BYTES = 512


class Outcome(Enum):
    COMPLETED = "completed"
    REFUSED = "refused"
    """The status was 429."""
    FAILED = "failed"


class _Response(asyncio.Protocol):
    def __init__(self) -> None:
        self.head, self.tail, self.ended = b"", b"", asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.head = self.head or data[: len(b"HTTP/1.1 200")]
        self.tail = (self.tail + data)[-_TAIL_BYTES:]

    def connection_lost(self, error: Any) -> None:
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
    try:
        transport, response = await asyncio.get_running_loop().create_connection(_Response, host, int(port))
    except OSError:
        return Outcome.FAILED
    try:
        transport.write((head + body).encode())
        await response.ended.wait()
    finally:
        transport.abort()
    return response.outcome()
