"""The `llm` model: starts the engines, hands requests to the frontend, and sends its replies through Triton."""

import dataclasses
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from steadylm.checkpoint.hub import short_name
from steadylm.checkpoint.lora import open_lora_adapters, snapshot_lora_adapters
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.dispatcher import Dispatcher
from steadylm.frontend.engine_client import EnginePool, total_capacity
from steadylm.frontend.input_processor import InputProcessor
from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.frontend.request_state import Caller
from steadylm.frontend.sampling_defaults import SamplingDefaults
from steadylm.metrics.collector import MetricsCollector
from steadylm.metrics.prometheus import PrometheusMetrics
from steadylm.metrics.status import StatusReporter
from steadylm.protocol.errors import RefusalReason, RequestError
from steadylm.protocol.fields import InputRow, parse_inputs, string_array
from steadylm.protocol.request import ControlInputs, ResponseOptions
from steadylm.protocol.response import Reply, ServerInfo
from steadylm.protocol.session import SESSION_VERSION
from steadylm.serving.base_model import (
    InferenceRequest,
    Model,
    Responder,
    check_parameters,
    read_batch,
    read_rows,
    trace_context,
    user_of,
)
from steadylm.serving.launcher_link import Drained, Failed
from steadylm.serving.model_config import DESCRIPTION, REPLY, SIGNATURES
from steadylm.serving.output_tensors import REPLY_CODEC, output_arrays
from steadylm.serving.repository import why_no_sessions
from steadylm.serving.session import SessionManager
from steadylm.serving.sideband import Report, SidebandReceiver, sideband_address
from steadylm.serving.submitter import RequestMetadata, Submitter
from steadylm.serving.triton_workarounds import Backlog
from steadylm.system.worker import BackgroundWorker
from steadylm.text.structured_output.validator import GrammarValidator
from steadylm.text.tokenizer import ModelTokenizer
from steadylm.text.vocabulary import Vocabulary

_MAX_QUEUED_REPORTS = 32
_MAX_REPORT_WAIT_S = 5
_GIL_SWITCH_INTERVAL_S = 0.001
"""Triton's thread gives up the GIL many times for each request. By default, it would wait 5 ms to get it back."""


class TritonPythonModel(Model):
    """Its heartbeats come from the dispatcher's loop, so that the launcher notices if that loop hangs."""

    def load(self, settings: Settings) -> None:
        settings = snapshot_lora_adapters(settings)
        lora_names = []
        for adapter in open_lora_adapters(settings):
            self.announce(adapter.summary())
            lora_names.append(adapter.name)

        settings = Pins.of_server().pin(settings, Reader.ENGINE)
        sampling_defaults = self._read_sampling_defaults(settings)
        pool = EnginePool(Path(settings.model), settings)
        tokenizer = ModelTokenizer.load(settings)  # while the engine processes start
        for notice in tokenizer.output_format.notices:
            self.announce(notice)
        tokenizer_info = tokenizer.tokenizer_info()
        one_engine = pool.wait_until_ready(self.announce, tokenizer_info)
        all_engines = total_capacity(one_engine, settings.dp_size)
        self.announce(_describe_capacity(all_engines))

        name, max_seq_len = settings.served_model_name or short_name(settings.model), all_engines.capacity.max_seq_len
        if cause := why_no_sessions(self.repository):
            self.announce(f"The gateway will call the ensemble for each request, which is far slower, as {cause}.")
        self._server_info = ServerInfo(
            name,
            max_seq_len,
            settings.max_prompt_bytes,
            tokenizer.output_format.basic_tool_format,
            tokenizer.output_format.has_reasoning,
            lora_names,
            session_version=0 if cause else SESSION_VERSION,
            max_sequences=all_engines.capacity.max_batch_size + settings.max_queued_requests,
            max_queued_requests=settings.max_queued_requests,
            output_format=tokenizer.output_format.to_json(),
            sampling_defaults=sampling_defaults,
            skip_special_tokens=settings.skip_special_tokens,
        )
        self._vocabulary, self._backlog = tokenizer.vocabulary, Backlog()
        self._pacer = Pacer(settings.stream_interval, TRITON_BUDGET, self._backlog.is_full)

        metrics = PrometheusMetrics(self.name, self.version, all_engines, pool.resident_bytes, lora_names)
        self._collector = MetricsCollector(settings, name, all_engines, metrics, self._vocabulary, pool.resident_bytes)
        self._dispatcher = dispatcher = Dispatcher(settings, pool, one_engine, self, self._collector, metrics)
        self._reporter = StatusReporter(
            settings, all_engines, self._collector, dispatcher.live, dispatcher.why_not_ready
        )
        self._report_worker = BackgroundWorker(_MAX_QUEUED_REPORTS, _MAX_REPORT_WAIT_S)

        validator = None
        if tokenizer_info:
            validator = GrammarValidator(tokenizer_info, tokenizer.vocabulary, tokenizer.output_format)
        input_processor = InputProcessor(tokenizer, validator, settings, max_seq_len, sampling_defaults)
        self._submitter = Submitter(input_processor, dispatcher, settings)
        self._sessions = SessionManager(self._submitter, settings.stream_interval, self._vocabulary)
        self._sideband = SidebandReceiver(sideband_address(self.repository), self._on_report)
        self.link.on_drain(dispatcher.drain)
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        dispatcher.start()

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, SIGNATURES["llm"])
        rows = read_rows(request)
        if (batch := read_batch(rows)) is not None:
            self._sessions.handle(batch, responder)
            return
        control = parse_inputs(ControlInputs, rows[0])
        wants_description = DESCRIPTION.name in request.requested_output_names()

        def answer(text: str) -> None:
            responder.send({DESCRIPTION.name: string_array([text])[None]} if wants_description else {})

        if control.stop:
            self._stop(parse_inputs(ResponseOptions, rows[0]).ticket, request.request_id())
            responder.close()
        elif control.describe:
            answer(dataclasses.replace(self._server_info, trouble=self._dispatcher.why_not_ready()).to_json())
        elif report := control.inspect:
            responder.run_in_background(self._report_worker, lambda: answer(self._reporter.write(report)), "reports")
        elif control.cancel:
            answer(json.dumps({"cancelled": self._dispatcher.cancel(control.cancel)}))
        elif control.stalled_readers:
            self._collector.on_stalled_readers(time.monotonic(), control.stalled_readers)
            responder.close()
        elif control.refused:
            self._count_refusals(_parse_refusals(control.refused))
            responder.close()
        else:
            self._generate(request, responder, rows)

    def count_refusal(self, reason: RefusalReason) -> None:
        self._collector.on_refused(reason)

    def is_ready(self) -> bool:
        """Triton calls this from release 26.03 on."""
        return self._dispatcher.is_ready()

    def finalize(self) -> None:
        self._dispatcher.close()
        self._collector.close()

    def _read_sampling_defaults(self, settings: Settings) -> Mapping[str, float]:
        if settings.generation_config != "auto":
            return {}
        with Pins.of_server().reading(settings, Reader.ENGINE):
            defaults = SamplingDefaults.read(Path(settings.model))
        self.announce(defaults.summary)
        return defaults.values

    def _generate(self, request: InferenceRequest, responder: Responder, rows: list[InputRow]) -> None:
        requested = set(request.requested_output_names())
        caller: Caller
        if requested == {REPLY.name}:
            caller = _EnsembleCaller(responder, self._pacer, self._backlog)
        else:
            caller = _DirectCaller(responder, self._pacer, requested, self._vocabulary)
        metadata = RequestMetadata(
            request.request_id(), trace_context(request), user_of(request), request.timeout() / 1e6
        )
        self._submitter.submit_in_background(rows, metadata, caller, responder)

    def _stop(self, ticket: str, client_id: str) -> None:
        if ticket:
            self._submitter.stop_ticket(ticket)
        elif client_id:
            self._submitter.stop_client_id(client_id)
        else:
            raise RequestError.invalid("stop", "needs the ticket or the request id of the request to end")

    def _on_report(self, report: Report) -> None:
        self._backlog.on_receipt(report.reply_number)
        self._count_refusals(report.refusals)
        self._submitter.abandon(report.stops)

    def _count_refusals(self, counts: Mapping[RefusalReason, int]) -> None:
        for reason, count in counts.items():
            self._collector.on_refused(reason, count)

    # The dispatcher's `Host` interface.

    def trouble(self) -> str:
        silent = next(filter(self._sideband.is_silent, ("tokenizer", "detokenizer")), None)
        return f"the {silent} model does not answer" if silent else ""

    def flush_replies(self) -> None:
        self._sessions.flush()

    def log_warning(self, text: str) -> None:
        pb_utils.Logger.log_warn(text)

    def log_error(self, text: str) -> None:
        pb_utils.Logger.log_error(text)

    def on_alive(self) -> None:
        self.link.beat()

    def on_drained(self) -> None:
        self.link.send(Drained())

    def on_fatal_error(self, cause: str) -> None:
        self.link.send(Failed(cause))


class _TritonCaller:
    """A request that has a Triton request of its own, unlike those of a session."""

    needs_probes = True

    def __init__(self, responder: Responder, pacer: Pacer) -> None:
        self._responder, self.pacer = responder, pacer
        self.counts_own_refusals = responder.is_gateway

    def close(self) -> None:
        self._responder.close()


class _EnsembleCaller(_TritonCaller):
    """Every reply, even an error, goes whole to `detokenizer`. That model sends a stop if the client has cancelled."""

    probed_by_replies = True

    def __init__(self, responder: Responder, pacer: Pacer, backlog: Backlog) -> None:
        super().__init__(responder, pacer)
        self._backlog = backlog

    def send(self, reply: Reply) -> None:
        data = REPLY_CODEC.encode(dataclasses.replace(reply, number=self._backlog.next_number()))
        self._responder.send({REPLY.name: np.array([[data]], dtype=object)}, reply.last)

    def probe(self, heartbeat: Reply) -> bool:
        self.send(heartbeat)
        return True


class _DirectCaller(_TritonCaller):
    """A client that calls `llm` itself. It gets output tensors, and must never see a heartbeat."""

    probed_by_replies = False

    def __init__(self, responder: Responder, pacer: Pacer, requested: set[str], vocabulary: Vocabulary) -> None:
        super().__init__(responder, pacer)
        self._requested, self._vocabulary = requested, vocabulary

    def send(self, reply: Reply) -> None:
        if reply.error:
            self._responder.send_error(RequestError.from_wire(reply.error))
        else:
            self._responder.send(output_arrays(reply, self._requested, self._vocabulary), reply.last)

    def probe(self, heartbeat: Reply) -> bool:
        return not self._responder.is_cancelled()


def _parse_refusals(text: str) -> dict[RefusalReason, int]:
    try:
        return msgspec.json.decode(text, type=dict[RefusalReason, Annotated[int, msgspec.Meta(ge=0, le=2**32)]])
    except msgspec.DecodeError as error:
        raise RequestError.invalid("refused", f"must be a JSON object of counts by reason: {error}") from None


def _describe_capacity(ready: EngineReady) -> str:
    capacity = ready.capacity
    text = f"The KV cache holds {capacity.kv_cache_tokens:,} tokens in up to {ready.kv_cache_bytes / 1e6:,.0f} MB"
    text += f"; a request may have {capacity.max_seq_len:,} tokens"
    if window := capacity.groups[-1].window:
        text += f". Sequences longer than the sliding window of {window:,} take less room for each token"
    if capacity.cpu_cache_tokens:
        text += f". The host cache holds {capacity.cpu_cache_tokens:,} tokens"
    return text
