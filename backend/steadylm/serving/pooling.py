"""A pooling model, which embeds texts or scores pairs of texts. It holds the tokenizer, the frontend and the engines.

Triton's thread only queues a request. It is tokenized on another thread, so that stops and health checks do not wait.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
import numpy as np

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.checkpoint.pooling import PoolingConfig, read_pooling_config
from steadylm.config.settings import Settings
from steadylm.frontend.engine_client import EnginePool, total_capacity
from steadylm.frontend.fingerprint_parts import pinned_checkpoint_parts, pooling_parts, pooling_tokenizer_parts
from steadylm.frontend.pacer import TRITON_BUDGET, Pacer
from steadylm.frontend.pooling_processor import PoolingProcessor
from steadylm.frontend.request_state import Caller
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import InputRow, check_request_size, input_fields, string_array
from steadylm.protocol.outputs import FinishReason
from steadylm.protocol.pooling_request import EmbedInputs, PoolMessage, PoolRequest, PoolResult, PoolStop, PoolTokenize
from steadylm.protocol.response import Reply, SequenceUpdate, ServerInfo
from steadylm.protocol.session import LONG_PROMPTS, MEDIUM_PROMPTS, SHORT_PROMPTS, tokenizer_lane
from steadylm.serving.base_model import (
    InferenceRequest,
    Responder,
    batch_output,
    check_parameters,
    read_batch,
    read_rows,
    trace_context,
    user_of,
)
from steadylm.serving.engine_host import EngineHost, served_name
from steadylm.serving.model_config import BATCH
from steadylm.serving.pooling_config import EMBEDDING, NUM_INPUT_TOKENS, POOLING_CONFIGS, SCORE, SYSTEM_FINGERPRINT
from steadylm.serving.submitter import RequestMetadata
from steadylm.serving.triton_workarounds import only_requested
from steadylm.system.errors import SetupError
from steadylm.system.worker import BackgroundWorker, run_in_thread
from steadylm.text.pooling_tokenizer import PoolingTokenizer
from steadylm.text.tokenizer import load_tokenizer
from steadylm.text.tool_parsers.output_format import OutputFormat

_MESSAGE_DECODER = msgspec.msgpack.Decoder(PoolMessage)
_TEXT_INPUTS = ("text_input", "input_ids", "query", "documents")


class TritonPythonModel(EngineHost):
    is_decoupled = False

    def load(self, settings: Settings) -> None:
        pins = Pins.of_server()
        settings = pins.pin(pins.pin(settings, Reader.TOKENIZER), Reader.ENGINE)
        with pins.reading(settings, Reader.ENGINE):
            config = _read_config(settings)
            self._vocab_size = Checkpoint.open(Path(settings.model)).size("vocab_size")
        self._task, self._max_bytes = config.task, settings.max_prompt_bytes
        pool = EnginePool(Path(settings.model), settings)
        with pins.reading(settings, Reader.TOKENIZER):  # while the engine processes start
            hf_tokenizer = load_tokenizer(Path(settings.tokenizer or settings.model))
        self._tokenizer = PoolingTokenizer(hf_tokenizer, config.do_lower_case, is_for_pairs=config.task == "score")
        hashing = run_in_thread(
            lambda: pooling_tokenizer_parts(hf_tokenizer, self._tokenizer) | pinned_checkpoint_parts(settings, config)
        )
        one_engine = pool.wait_until_ready(self.announce, None)
        capacity = total_capacity(one_engine, settings.dp_size).capacity
        self.announce(f"An input may have {capacity.max_seq_len:,} tokens")
        served = dataclasses.replace(config, max_seq_len=capacity.max_seq_len)  # a small KV cache may lower it
        self.take_fingerprint(one_engine, hashing, other_parts=pooling_parts(served, settings))

        processor = PoolingProcessor(self._tokenizer, config, self._vocab_size, settings, capacity)
        self.attach_engines(settings, pool, one_engine, processor, self._tokenizer)
        self._pacer = Pacer(1, TRITON_BUDGET, is_congested=lambda now_s: False)  # nothing is streamed
        lanes = (SHORT_PROMPTS, MEDIUM_PROMPTS, LONG_PROMPTS)
        self._workers = {lane: BackgroundWorker(lane.max_queued) for lane in lanes}
        server_info = ServerInfo(
            served_name(settings),
            capacity.max_seq_len,
            settings.max_prompt_bytes,
            tool_format=OutputFormat().basic_tool_format,
            reasons=False,
            max_sequences=capacity.max_batch_size + settings.max_queued_requests,
            max_queued_requests=settings.max_queued_requests,
            output_format=OutputFormat().to_json(),
            task=config.task,
        )
        self.start(server_info)

    def handle(self, request: InferenceRequest, responder: Responder) -> None:
        check_parameters(request, POOLING_CONFIGS[self._task].signature)
        rows = read_rows(request)
        if (batch := read_batch(rows)) is not None:
            self._handle_message(batch, responder)
        elif not self.handle_control(request, responder, rows[0]):
            result_name = EMBEDDING.name if self._task == "embed" else SCORE.name
            requested = set(request.requested_output_names())
            caller = _TensorCaller(responder, self._pacer, self.fingerprints.base.digest, result_name, requested)
            timeout_s = request.timeout() / 1e6
            metadata = RequestMetadata(request.request_id(), trace_context(request), user_of(request), timeout_s)
            self._submit(rows, metadata, caller, responder)

    def _handle_message(self, data: bytes, responder: Responder) -> None:
        try:
            message = _MESSAGE_DECODER.decode(data)
        except msgspec.DecodeError:
            raise RequestError.invalid(BATCH.name, "must come from steadylm's gateway; leave it out") from None
        match message:
            case PoolRequest():
                metadata = RequestMetadata(message.client_id, message.trace_context, message.user)
                caller = _GatewayCaller(responder, self._pacer, self.fingerprints.base.digest)
                self._submit(message.rows or [{}], metadata, caller, responder)
            case PoolStop():
                self.submitter.abandon([message.ticket])
                responder.send(batch_output(None))
            case PoolTokenize():
                source = message.source
                row: InputRow = {"text_input": [source.encode()]} if isinstance(source, str) else {"input_ids": source}
                responder.run_in_background(
                    self._worker_for([row])[0], functools.partial(self._tokenize, message, responder), "texts"
                )

    def _submit(
        self, rows: Sequence[InputRow], metadata: RequestMetadata, caller: Caller, responder: Responder
    ) -> None:
        self.submitter.submit_in_background(rows, metadata, caller, responder, *self._worker_for(rows))

    def _worker_for(self, rows: Sequence[InputRow]) -> tuple[BackgroundWorker, str]:
        """A query does not wait while a large batch is tokenized. Also returns what the worker's queue holds."""
        names = [name for name in _TEXT_INPUTS if name in rows[0]]
        texts = [{name: row[name] for name in names} for row in rows]  # the gateway repeats the options in every row
        lane = tokenizer_lane((), check_request_size(texts, self._max_bytes))
        return self._workers[lane], lane.name

    def _tokenize(self, message: PoolTokenize, responder: Responder) -> None:
        if isinstance(message.source, str):
            (token_ids,) = self._tokenizer.encode([message.source], message.add_special_tokens)
            responder.send(batch_output(token_ids))
        else:
            token_ids = input_fields(EmbedInputs)["input_ids"].parse("input_ids", message.source, self._vocab_size)
            responder.send(batch_output(self._tokenizer.decode(token_ids, skip_special_tokens=False)))


class _PoolingCaller:
    """Each request has a Triton request of its own, which gets exactly one response."""

    needs_probes, probed_by_replies = True, False

    def __init__(self, responder: Responder, pacer: Pacer, fingerprint: str) -> None:
        self._responder, self.pacer, self._fingerprint = responder, pacer, fingerprint
        self.counts_own_refusals = responder.is_gateway

    def close(self) -> None:
        self._responder.send_error(_ended_early(FinishReason.CANCELLED))

    def probe(self, heartbeat: Reply) -> bool:
        return not self._responder.is_cancelled()


class _GatewayCaller(_PoolingCaller):
    def send(self, reply: Reply) -> None:
        if reply.error:
            self._responder.send_error(RequestError.from_wire(reply.error))
        elif unfinished := _first_unfinished(reply):
            result = PoolResult(finish_reason=str(unfinished.finish_reason), stop_reason=unfinished.stop_reason)
            self._responder.send(batch_output(result))
        else:
            values = b"".join(update.pooled for update in reply.updates)
            num_tokens = sum(update.num_input_tokens for update in reply.updates)
            self._responder.send(batch_output(PoolResult(values, num_tokens, system_fingerprint=self._fingerprint)))


class _TensorCaller(_PoolingCaller):
    """One of Triton's own clients, or an ensemble."""

    def __init__(
        self, responder: Responder, pacer: Pacer, fingerprint: str, result_name: str, requested: Collection[str]
    ) -> None:
        super().__init__(responder, pacer, fingerprint)
        self._result_name, self._requested = result_name, requested

    def send(self, reply: Reply) -> None:
        if reply.error:
            self._responder.send_error(RequestError.from_wire(reply.error))
        elif unfinished := _first_unfinished(reply):
            self._responder.send_error(_ended_early(unfinished.finish_reason))
        else:
            values = np.frombuffer(bytearray().join(update.pooled for update in reply.updates), np.float32)
            num_tokens = np.array([update.num_input_tokens for update in reply.updates], np.int32)
            arrays = {
                self._result_name: values.reshape(reply.num_rows, -1),
                NUM_INPUT_TOKENS.name: num_tokens.reshape(reply.num_rows, -1),
                SYSTEM_FINGERPRINT.name: string_array([self._fingerprint] * reply.num_rows)[:, None],
            }
            self._responder.send(only_requested(arrays, self._requested))


def _first_unfinished(reply: Reply) -> SequenceUpdate | None:
    return next((update for update in reply.updates if not update.pooled), None)


def _ended_early(reason: FinishReason | None) -> RequestError:
    if reason is FinishReason.TIMEOUT:  # not UNAVAILABLE, which clients retry
        return RequestError("the request ran out of time before all of its inputs were done", ErrorCode.TIMED_OUT)
    return RequestError("the request was cancelled before all of its inputs were done", ErrorCode.UNAVAILABLE)


def _read_config(settings: Settings) -> PoolingConfig:
    config = read_pooling_config(Path(settings.model), settings)
    if config is None:
        raise SetupError(
            f"{served_name(settings)} generates text, and this repository was written for an embedding model or a"
            " reranker; set task to embed, or write the repository anew with `steadylm init`."
        )
    config.check_has_api()
    return config
