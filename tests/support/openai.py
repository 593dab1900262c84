"""Clients of the gateway: the `openai` package, plain HTTP and a raw socket."""

import contextlib
import http.client
import json
import socket
import threading
from typing import NamedTuple

import openai
import uvicorn

from tests.support.server import Server
from tests.support.waiting import wait_until

HELLO = [{"role": "user", "content": "Hello"}]


def openai_client(server, kind=openai.OpenAI, api_key="unused"):
    return kind(base_url=server.openai_url, api_key=api_key, max_retries=0, timeout=120)


@contextlib.contextmanager
def serving_app(app):
    """Runs the gateway's application on a thread of this process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        thread = threading.Thread(target=gateway.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: gateway.started)
            yield Server(None, None, "", "", "", f"127.0.0.1:{listener.getsockname()[1]}")
        finally:
            gateway.should_exit = True
            thread.join()


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)

    def events(self):
        return [line.removeprefix("data: ") for line in self.text.splitlines() if line.startswith("data: ")]


def call_gateway(server, path, body=None, **headers):
    """Sends a POST, or a GET if `body` is None. A body of bytes is sent unchanged. No Content-Type is added."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    with contextlib.closing(http.client.HTTPConnection(server.gateway, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read().decode())


def send_without_reading(server, path, body):
    """Writes a POST request to a new socket and returns the socket, without reading the response."""
    host, _, port = server.gateway.partition(":")
    connection, data = socket.create_connection((host, int(port))), json.dumps(body).encode()
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection
