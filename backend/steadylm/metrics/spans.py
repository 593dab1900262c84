"""OpenTelemetry spans. They are built from a request's record after it finishes, so a live request costs nothing."""

import os
import time
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from steadylm.metrics.stats import RequestRecord
from steadylm.protocol.outputs import FinishReason
from steadylm.system.worker import BackgroundWorker

_MAX_QUEUED = 2048
_HTTP_PORT = 4318
_FLUSH_TIMEOUT_S = 2


class RequestTracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "steadylm")})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model_name = self._provider.get_tracer("steadylm"), model_name
        self._worker = BackgroundWorker(_MAX_QUEUED)

    def add(self, record: RequestRecord, trace_context: Mapping[str, str]) -> None:
        self._worker.try_submit(partial(self._export, record, trace_context))

    def close(self) -> None:
        """Flushes on the worker thread, because the SDK's flush ignores its timeout."""
        self._worker.try_submit(self._provider.shutdown)
        self._worker.wait(_FLUSH_TIMEOUT_S)

    def _export(self, record: RequestRecord, trace_context: Mapping[str, str]) -> None:
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def wall_ns(at_s: float) -> int:
            return epoch_ns + round(at_s * 1e9)

        attributes = {
            "gen_ai.request.id": record.id,
            "gen_ai.request.n": record.num_samples,
            "gen_ai.response.model": self._model_name,
            "gen_ai.response.finish_reasons": [record.state],
            "gen_ai.usage.prompt_tokens": record.prompt_tokens,
            "gen_ai.usage.completion_tokens": record.output_tokens,
            "gen_ai.latency.time_in_queue": record.queue_s,
            "gen_ai.latency.time_to_first_token": record.first_token_s,
            "gen_ai.latency.e2e": record.age_s,
            "steadylm.client_id": record.client_id or None,
            "steadylm.cached_tokens": record.cached_tokens,
            "steadylm.preemptions": record.preemptions,
        }
        caller = TraceContextTextMapPropagator().extract(trace_context)
        span = self._tracer.start_span("llm_request", caller, SpanKind.SERVER, start_time=wall_ns(record.arrived_at_s))
        for name, value in attributes.items():
            if value is not None:
                span.set_attribute(name, value)  # type: ignore[arg-type]
        for name, began_at_s, ended_at_s in record.phases():
            self._tracer.start_span(name, set_span_in_context(span), start_time=wall_ns(began_at_s)).end(
                wall_ns(ended_at_s)
            )
        if record.state == FinishReason.ERROR:
            span.set_status(StatusCode.ERROR)
        span.end(wall_ns(record.recorded_at_s))


def _exporter(endpoint: str) -> SpanExporter:
    """Uses gRPC, as trtllm-serve does, unless the URL or OpenTelemetry's protocol variable indicates HTTP."""
    url = urlsplit(endpoint)
    path, protocol = url.path.strip("/"), os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    if url.scheme != "grpc" and (path or url.port == _HTTP_PORT or protocol == "http/protobuf"):
        return HttpExporter(endpoint if path else url._replace(path="/v1/traces").geturl())
    return GrpcExporter(url.netloc, insecure=url.scheme != "https")
