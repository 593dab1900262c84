"""Closed loops of streams, through the gateway or through Triton's gRPC port. They take as little CPU as they can.

The clients of a loop join one by one over the length of a request, because real requests do not all end together.
"""

import itertools
import json
import queue
import random
import re
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import click
import grpc
from tritonclient.grpc import service_pb2_grpc

from tests.support.raw_grpc import raw_request
from tests.support.server import Server

_PROMPT_TOKENS = 128
_WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "on")
_SILENCE_TIMEOUT_S = 120
_TOKENS_SO_FAR = re.compile(rb'"finish_reason".*?"completion_tokens":(\d+)')


class StreamLoad(NamedTuple):
    num_streams: int
    output_tokens: int
    ramp_s: float
    """The time over which the clients join."""
    duration_s: float
    """No request starts after this."""


@dataclass
class Stream:
    sent_at_s: float
    chunks: list[tuple[float, int]] = field(default_factory=list)
    """When each chunk came, and its tokens."""


class _ChatReader:
    """Reads one streamed chat from a socket. Every chunk has the usage so far, which gives its number of tokens."""

    def __init__(self, server: Server, output_tokens: int) -> None:
        messages = [{"role": "user", "content": " ".join(random.choices(_WORDS, k=_PROMPT_TOKENS))}]
        options = {"stream": True, "stream_options": {"continuous_usage_stats": True}, "ignore_eos": True}
        body = json.dumps({"messages": messages, "max_tokens": output_tokens} | options)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {server.gateway}\r\nConnection: close\r\n"
        host, port = server.gateway.rsplit(":", 1)
        self.stream, self._num_tokens, self._partial_line = Stream(time.monotonic()), 0, b""
        self.connection = socket.create_connection((host, int(port)), _SILENCE_TIMEOUT_S)
        self.connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())

    def read(self) -> bool:
        """Returns False at the end of the response."""
        data = self.connection.recv(2**16)
        lines, _, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        for count in map(int, _TOKENS_SO_FAR.findall(lines)):
            if count > self._num_tokens:
                self.stream.chunks.append((time.monotonic(), count - self._num_tokens))
                self._num_tokens = count
        return bool(data)


def stream_through_gateway(server: Server, load: StreamLoad) -> list[Stream]:
    streams: list[Stream] = []
    began_at_s, num_joined = time.monotonic(), 0

    with selectors.DefaultSelector() as selector:

        def start() -> None:
            reader = _ChatReader(server, load.output_tokens)
            selector.register(reader.connection, selectors.EVENT_READ, reader)
            streams.append(reader.stream)

        while num_joined < load.num_streams or selector.get_map():
            is_joining = num_joined < load.num_streams
            if is_joining and time.monotonic() >= began_at_s + num_joined * load.ramp_s / load.num_streams:
                num_joined += 1
                start()
                continue
            ready = selector.select(0.005 if is_joining else _SILENCE_TIMEOUT_S)
            if not ready and not is_joining:
                raise click.ClickException(f"no response for {_SILENCE_TIMEOUT_S} s")
            for key, _ in ready:
                if not key.data.read():
                    selector.unregister(key.fileobj)
                    key.data.connection.close()
                    if time.monotonic() < began_at_s + load.duration_s:
                        start()
            time.sleep(0.002)  # reading many sockets for each wake-up leaves more of the cores to the server
    return streams


def stream_through_grpc(server: Server, load: StreamLoad) -> list[Stream]:
    streams: list[Stream] = []
    turns, began_at_s = queue.Queue[bool](), time.monotonic()

    def requests() -> Iterator[Any]:
        for index in itertools.count():
            if index < load.num_streams:
                time.sleep(max(began_at_s + index * load.ramp_s / load.num_streams - time.monotonic(), 0))
            elif not turns.get() or time.monotonic() > began_at_s + load.duration_s:
                return
            fields = {"input_ids": random.choices(range(300), k=_PROMPT_TOKENS), "max_tokens": load.output_tokens}
            request = raw_request(
                "ensemble", fields | dict.fromkeys(("stream", "ignore_eos", "return_num_output_tokens"), True)
            )
            request.id = str(index)
            streams.append(Stream(time.monotonic()))
            yield request

    with grpc.insecure_channel(server.grpc) as channel:
        for message in service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            requests(), timeout=load.duration_s + _SILENCE_TIMEOUT_S
        ):
            if message.error_message:
                raise click.ClickException(message.error_message)
            response = message.infer_response
            contents = dict(
                zip((output.name for output in response.outputs), response.raw_output_contents, strict=True)
            )
            streams[int(response.id)].chunks.append(
                (time.monotonic(), int.from_bytes(contents["num_output_tokens"], "little"))
            )
            if response.parameters["triton_final_response"].bool_param:
                turns.put(True)
    return streams
