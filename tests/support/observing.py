"""Ways to observe a server as an operator does: the CLI, the status report and OTLP traces."""

import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from click.testing import CliRunner
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from steadylm.cli.admin import AdminClient
from steadylm.cli.main import commands
from tests.support.waiting import wait_until


def run_cli(*arguments):
    """Runs a `steadylm` command in this process and returns its stdout. A `SetupError` is raised to the caller."""
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False).stdout


def get_status(server):
    return json.loads(AdminClient(server.http, None).report("status"))


def wait_for_finding(server, rule):
    """Waits until the server's status lists a finding of `rule`, and returns that finding."""
    return wait_until(lambda: next((each for each in get_status(server)["findings"] if each["rule"] == rule), None))


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP trace receiver, built on OpenTelemetry's own protobuf definitions."""

    def __init__(self):
        self.spans, self.endpoint = [], ""

    def Export(self, request, context):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Waits for a trace's `llm_request` span, and then returns the trace's spans by name."""

        def arrived():
            spans = {span.name: span for span in self.spans if span.trace_id.hex() == trace_id}
            return "llm_request" in spans and spans

        return wait_until(arrived)


@contextlib.contextmanager
def grpc_collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)


@contextlib.contextmanager
def http_collector():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()
