"""The `llm` model: starts the engines, hands requests to the frontend, and sends its replies through Triton."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from steadylm.checkpoint.lora import open_lora_adapters, snapshot_lora_adapters
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.config.settings import Settings
from steadylm.engine.messages import EngineReady
from steadylm.frontend.engine_client import EnginePool, total_capacity
from steadylm.frontend.fingerprint_parts import adapter_digest, generation_parts, pinned_checkpoint_parts
from steadylm.frontend.image_inputs import ImageInputs
from steadylm.frontend.input_processor import InputProcessor
from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.frontend.request_state import Caller, SequenceState
from steadylm.frontend.sampling_defaults import SamplingDefaults
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import InputRow
from steadylm.protocol.request import ResponseOptions
from steadylm.protocol.response import Reply, ServerInfo
from steadylm.protocol.session import SESSION_VERSION
from steadylm.protocol.updates import Update
from steadylm.serving.base_model import (
    InferenceRequest,
    Responder,
    check_parameters,
    read_batch,
    read_rows,
    trace_context,
    user_of,
)
from steadylm.serving.engine_host import EngineHost, served_name
from steadylm.serving.model_config import REPLY, SIGNATURES
from steadylm.serving.model_updater import ModelUpdater, check_allowed
from steadylm.serving.output_tensors import REPLY_CODEC, output_arrays
from steadylm.serving.repository import predates_images, predates_replay, why_no_sessions
from steadylm.serving.session import SessionManager
from steadylm.serving.sideband import Report, SidebandReceiver, sideband_address
from steadylm.serving.submitter import RequestMetadata
from steadylm.serving.triton_workarounds import Backlog
from steadylm.serving.update_store import UpdateStore
from steadylm.system.worker import BackgroundWorker, run_in_thread
from steadylm.text.structured_output.validator import GrammarValidator
from steadylm.text.tokenizer import ModelTokenizer
from steadylm.text.vocabulary import Vocabulary

_MAX_QUEUED_UPDATES = 16


class TritonPythonModel(EngineHost):
    def load(self, settings: Settings) -> None:
        settings = snapshot_lora_adapters(settings)
        for adapter in (adapters := open_lora_adapters(settings)):
            self.announce(adapter.summary())

        self._settings = settings = Pins.of_server().pin(settings, Reader.ENGINE)
        store = self._open_update_store(settings)
        sampling_defaults = self._read_sampling_defaults(settings)
        pool = EnginePool(Path((store and store.state.weights_folder) or settings.model), settings)
        tokenizer = ModelTokenizer.load(settings)  # while the engine processes start
        for notice in tokenizer.output_format.notices:
            self.announce(notice)
        tokenizer_info = tokenizer.tokenizer_info()
        updated_parts = store.state.checkpoint_parts if store else {}
        hashing = run_in_thread(
            lambda: (
                generation_parts(tokenizer, sampling_defaults) | (updated_parts or pinned_checkpoint_parts(settings))
            )
        )
        hashing_adapters = run_in_thread(lambda: {adapter.name: adapter_digest(adapter) for adapter in adapters})
        one_engine = pool.wait_until_ready(self.announce, tokenizer_info)
        all_engines = total_capacity(one_engine, settings.dp_size)
        self.announce(_describe_capacity(all_engines))
        self.take_fingerprint(one_engine, hashing, hashing_adapters.result())

        name, max_seq_len = served_name(settings), all_engines.capacity.max_seq_len
        if cause := why_no_sessions(self.repository, self.group):
            self.announce(f"The gateway will call the ensemble for each request, which is far slower, as {cause}.")
        server_info = ServerInfo(
            name,
            max_seq_len,
            settings.max_prompt_bytes,
            tokenizer.output_format.basic_tool_format,
            tokenizer.output_format.has_reasoning,
            session_version=0 if cause else SESSION_VERSION,
            max_sequences=all_engines.capacity.max_batch_size + settings.max_queued_requests,
            max_queued_requests=settings.max_queued_requests,
            output_format=tokenizer.output_format.to_json(),
            sampling_defaults=sampling_defaults,
            skip_special_tokens=settings.skip_special_tokens,
            loads_adapters=bool(settings.lora_update_dir),
            ensemble_has_replay=not predates_replay(self.repository, self.group),
        )
        images = ImageInputs(settings, one_engine.capacity.max_tile_tokens if one_engine.capacity.vision else 0)
        server_info = self._with_image_limits(server_info, images)
        self._vocabulary, self._backlog = tokenizer.vocabulary, Backlog()
        self._pacer = Pacer(settings.stream_interval, TRITON_BUDGET, self._backlog.is_full)

        validator = None
        if tokenizer_info:
            validator = GrammarValidator(tokenizer_info, tokenizer.vocabulary, tokenizer.output_format)
        self._input_processor = InputProcessor(
            tokenizer, validator, settings, max_seq_len, sampling_defaults, images, self.fingerprints.digest
        )
        self.attach_engines(settings, pool, one_engine, self, self._vocabulary)
        if store:
            self._updater = ModelUpdater(self, settings, store, tokenizer, sampling_defaults)
            self._update_worker = BackgroundWorker(_MAX_QUEUED_UPDATES)
        for lora_name in self.adapters.keys:
            self.metrics.add_adapter(lora_name)
        self._sessions = SessionManager(self.submitter, self.abandon, settings.stream_interval, self._vocabulary)
        self._sideband = SidebandReceiver(sideband_address(self.repository, self.group.host), self._on_report)
        self.start(server_info)

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, SIGNATURES["llm"])
        rows = read_rows(request)
        if (batch := read_batch(rows)) is not None:
            self._sessions.handle(batch, responder)
        elif not self.handle_control(request, responder, rows[0]):
            self._generate(request, responder, rows)

    def update(self, update: Update, responder: Responder, answer: Callable[[str], None]) -> None:
        check_allowed(update, self._settings)
        responder.run_in_background(self._update_worker, lambda: answer(self._updater.apply(update)), "updates")

    def _open_update_store(self, settings: Settings) -> UpdateStore | None:
        allows_updates = bool(settings.lora_update_dir or settings.weights_update_dir)
        if not allows_updates and not Pins.of_server().has_temporary_folder():  # so there never was an update
            return None
        store = UpdateStore(self.repository / self.name, settings)
        if store.has_dropped_updates:
            self.announce("The settings have changed, so the earlier updates of adapters and weights no longer apply.")
        return store if allows_updates else None

    def _with_image_limits(self, server_info: ServerInfo, images: ImageInputs) -> ServerInfo:
        if images.refusal:
            return dataclasses.replace(server_info, why_no_images=images.refusal)
        if predates_images(self.repository, self.group):
            cause = "the model repository predates images; run `steadylm upgrade` on it"
            self.announce(f"Images will be refused, as {cause}.")
            return dataclasses.replace(server_info, why_no_images=cause)
        for option in images.unused_options:
            self.announce(f"mm_processor_kwargs.{option} has no effect, as this model's image processor lacks it.")
        return dataclasses.replace(
            server_info,
            why_no_images="",
            max_images=self._settings.max_images_per_request,
            max_image_bytes=self._settings.max_image_bytes,
            allowed_media_domains=self._settings.allowed_media_domains,
        )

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
        self.submitter.submit_in_background(rows, metadata, caller, responder)

    def _on_report(self, report: Report) -> None:
        self._backlog.on_receipt(report.reply_number)
        self.count_refusals(report.refusals)
        self.abandon(report.stops)

    # The submitter's `RequestProcessor` interface.

    def needs_grammar_compile(self, rows: Sequence[InputRow]) -> bool:
        return self._input_processor.needs_grammar_compile(rows)

    def process(self, rows: Sequence[InputRow], user: str) -> tuple[ResponseOptions, list[SequenceState]]:
        return self._input_processor.process(rows, user, self.adapters.keys)

    # The dispatcher's `Host` interface.

    def trouble(self) -> str:
        silent = next(filter(self._sideband.is_silent, (self.group.tokenizer, self.group.detokenizer)), None)
        return f"the {silent} model does not answer" if silent else ""

    def flush_replies(self) -> None:
        self._sessions.flush()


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


def _describe_capacity(ready: EngineReady) -> str:
    capacity = ready.capacity
    text = f"The KV cache holds {capacity.kv_cache_tokens:,} tokens in up to {ready.kv_cache_bytes / 1e6:,.0f} MB"
    text += f"; a request may have {capacity.max_seq_len:,} tokens"
    if (window := capacity.groups[-1].window) > 1:  # a model without attention layers has a window of 1
        text += f". Sequences longer than the sliding window of {window:,} take less room for each token"
    if capacity.cpu_cache_tokens:
        text += f". The host cache holds {capacity.cpu_cache_tokens:,} tokens"
    return text
