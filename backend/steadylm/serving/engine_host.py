"""The base class of the Triton models that run an engine: `llm`, and the embedding and reranking models."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Annotated

import msgspec
import triton_python_backend_utils as pb_utils

from steadylm.checkpoint.hub import short_name
from steadylm.config.settings import Settings, parse_lora_setting
from steadylm.engine.messages import EngineReady
from steadylm.frontend.adapter_registry import AdapterRegistry
from steadylm.frontend.dispatcher import Dispatcher
from steadylm.frontend.engine_client import EnginePool, total_capacity
from steadylm.frontend.fingerprint_parts import Parts
from steadylm.frontend.served_fingerprints import ServedFingerprints
from steadylm.metrics.collector import MetricsCollector, TokenDecoder
from steadylm.metrics.prometheus import PrometheusMetrics
from steadylm.metrics.status import StatusReporter, merge_status
from steadylm.protocol.errors import RefusalReason, RequestError
from steadylm.protocol.fields import InputRow, parse_inputs, string_array
from steadylm.protocol.request import ControlInputs, ResponseOptions
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.updates import Update, parse_update
from steadylm.serving.base_model import InferenceRequest, Model, Responder
from steadylm.serving.launcher_link import Drained, Failed
from steadylm.serving.model_config import DESCRIPTION
from steadylm.serving.reload_peers import Command, ReloadPeers
from steadylm.serving.sideband import sideband_address
from steadylm.serving.submitter import RequestProcessor, Submitter
from steadylm.serving.triton_flags import has_model_namespaces
from steadylm.system.worker import BackgroundWorker

_MAX_QUEUED_REPORTS = 32
_MAX_REPORT_WAIT_S = 5
_QUIET_HASHING_S = 2
_GIL_SWITCH_INTERVAL_S = 0.001
"""Triton's thread gives up the GIL many times for each request. By default, it would wait 5 ms to get it back."""


class EngineHost(Model):
    """Holds the dispatcher and the metrics, and answers the control inputs.

    A subclass's `load` starts an `EnginePool`, and then calls `take_fingerprint`, `attach_engines` and `start`. Its
    `handle` begins with `handle_control`. Heartbeats come from the dispatcher's loop, so that the launcher notices if
    that loop hangs.
    """

    is_decoupled = True
    """A model that is not decoupled must send exactly one response to each request."""

    def take_fingerprint(
        self,
        one_engine: EngineReady,
        hashing: Future[Parts],
        adapter_digests: Mapping[str, str] | None = None,
        other_parts: Parts | None = None,
    ) -> None:
        """Makes `fingerprints`. `hashing` gives the parts that are slow to compute, and runs while the engines load."""
        if not wait([hashing], _QUIET_HASHING_S).done:
            self.announce("Hashing the rest of the weights, for the fingerprint")
        parts = hashing.result() | (other_parts or {}) | one_engine.fingerprint_parts
        self.fingerprints = ServedFingerprints(parts, adapter_digests or {})
        self._why_not_reproducible = one_engine.why_not_reproducible

    def attach_engines(
        self,
        settings: Settings,
        pool: EnginePool,
        one_engine: EngineReady,
        processor: RequestProcessor,
        decoder: TokenDecoder,
    ) -> None:
        """Makes `dispatcher` and `submitter`. `one_engine` is what the pool's `wait_until_ready` has returned."""
        all_engines = total_capacity(one_engine, settings.dp_size)
        labels = {"model": self.name, "version": self.version}
        if has_model_namespaces():  # another repository may have a model of this name
            labels["namespace"] = str(self.repository)
        self.metrics = PrometheusMetrics(labels, all_engines, pool.resident_bytes)
        self.collector = MetricsCollector(
            settings, served_name(settings), all_engines, self.metrics, decoder, pool.resident_bytes, self.group.name
        )
        self.dispatcher = Dispatcher(settings, pool, one_engine, self, self.collector, self.metrics)
        self.adapters = AdapterRegistry(parse_lora_setting(settings.lora))
        self.submitter = Submitter(processor, self.dispatcher, settings, self.adapters)
        self._reporter = StatusReporter(
            settings,
            all_engines,
            self.collector,
            self.dispatcher.live,
            self.dispatcher.why_not_ready,
            lambda: self.fingerprints.base,
        )
        self._report_worker = BackgroundWorker(_MAX_QUEUED_REPORTS, _MAX_REPORT_WAIT_S)
        self._peers = ReloadPeers(sideband_address(self.repository, self.group.host), self._answer_peer)

    def start(self, server_info: ServerInfo) -> None:
        """Starts the dispatcher's thread, which calls `trouble` and `flush_replies` from now on."""
        callable_models = {"tokenizer": self.group.tokenizer, "ensemble": self.group.ensemble}
        self._server_info = dataclasses.replace(
            server_info,
            triton_models={role: name for role, name in callable_models.items() if name},
            has_siblings=self.group.has_siblings,
            why_not_reproducible=self._why_not_reproducible,
        )
        caveat = self._why_not_reproducible and f"; answers may still differ, as {self._why_not_reproducible}"
        self.announce(f"The system_fingerprint is {self.fingerprints.base.digest}{caveat}")
        self.link.on_drain(self.dispatcher.drain)
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        self.dispatcher.start()

    def describe(self) -> ServerInfo:
        adapter_keys = self.adapters.keys
        return dataclasses.replace(
            self.fingerprints.describe(self._server_info, adapter_keys),
            adapters=list(adapter_keys),
            trouble=self.dispatcher.why_not_ready(),
            weights_version=self.collector.weights_version,
        )

    def update(self, update: Update, responder: Responder, answer: Callable[[str], None]) -> None:
        """Begins an update, and calls `answer` with its result later."""
        raise RequestError.invalid("update", "is only for a model that generates text")

    def handle_control(self, request: InferenceRequest, responder: Responder, row: InputRow) -> bool:
        """Answers the request if its first row has a control input, and returns whether it has."""
        control = parse_inputs(ControlInputs, row)
        wants_description = DESCRIPTION.name in request.requested_output_names()

        def answer(text: str) -> None:
            responder.send({DESCRIPTION.name: string_array([text])[None]} if wants_description else {})

        if control.stop:
            self._stop(parse_inputs(ResponseOptions, row).ticket, request.request_id())
            self._complete(responder)
        elif control.describe:
            answer(self.describe().to_json())
        elif report := control.inspect:
            responder.run_in_background(self._report_worker, lambda: answer(self._write_report(report)), "reports")
        elif control.cancel:
            self._cancel(control.cancel, responder, answer)
        elif control.update:
            self.update(parse_update(control.update), responder, answer)
        elif control.stalled_readers:
            self.collector.on_stalled_readers(time.monotonic(), control.stalled_readers)
            self._complete(responder)
        elif control.refused:
            self.count_refusals(_parse_refusals(control.refused))
            self._complete(responder)
        else:
            return False
        return True

    def abandon(self, tickets: Collection[str]) -> None:
        """Aborts the requests of clients that have left, whichever of this model's processes has them."""
        self.submitter.abandon(tickets)
        self._peers.tell(Command.ABANDON, *tickets)

    def count_refusal(self, reason: RefusalReason) -> None:
        self.collector.on_refused(reason)

    def count_refusals(self, counts: Mapping[RefusalReason, int]) -> None:
        for reason, count in counts.items():
            self.collector.on_refused(reason, count)

    def is_ready(self) -> bool:
        """Triton calls this from release 26.03 on."""
        return self.dispatcher.is_ready()

    def finalize(self) -> None:
        super().finalize()
        self.dispatcher.close()
        self.collector.close()

    def _complete(self, responder: Responder) -> None:
        if self.is_decoupled:
            responder.close()
        else:
            responder.send({})

    def _stop(self, ticket: str, client_id: str) -> None:
        if ticket:
            self.submitter.stop_ticket(ticket)
            self._peers.tell(Command.STOP_TICKET, ticket)
        elif client_id:
            self.submitter.stop_client_id(client_id)
            self._peers.tell(Command.STOP_CLIENT_ID, client_id)
        else:
            raise RequestError.invalid("stop", "needs the ticket or the request id of the request to end")

    def _cancel(self, request_id: str, responder: Responder, answer: Callable[[str], None]) -> None:
        def ask_peers() -> None:
            answer(json.dumps({"cancelled": bool(self._peers.ask(Command.CANCEL, request_id))}))

        if self.dispatcher.cancel(request_id):
            answer(json.dumps({"cancelled": True}))
        else:
            responder.run_in_background(self._report_worker, ask_peers, "reports")

    def _write_report(self, name: str) -> str:
        report = self._reporter.write(name)
        return merge_status(report, self._peers.ask(Command.STATUS)) if name == "status" else report

    def _answer_peer(self, command: Command, arguments: Sequence[str]) -> str:
        match command:
            case Command.STOP_TICKET:
                self.submitter.stop_ticket(arguments[0])
            case Command.STOP_CLIENT_ID:
                self.submitter.stop_client_id(arguments[0])
            case Command.ABANDON:
                self.submitter.abandon(arguments)
            case Command.CANCEL:
                return "cancelled" if self.dispatcher.cancel(arguments[0]) else ""
            case Command.STATUS:
                return self._reporter.write("status")
        return ""

    # The dispatcher's `Host` interface.

    def trouble(self) -> str:
        return ""

    def flush_replies(self) -> None:
        """Only a model that holds replies back has any to send."""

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


def served_name(settings: Settings) -> str:
    return settings.served_model_name or short_name(settings.model)


def _parse_refusals(text: str) -> dict[RefusalReason, int]:
    try:
        return msgspec.json.decode(text, type=dict[RefusalReason, Annotated[int, msgspec.Meta(ge=0, le=2**32)]])
    except msgspec.DecodeError as error:
        raise RequestError.invalid("refused", f"must be a JSON object of counts by reason: {error}") from None
