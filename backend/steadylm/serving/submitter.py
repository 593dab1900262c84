"""Hands requests and stops to the dispatcher, and remembers a stop that arrives before its request.

A stop can reach `llm` before the dispatcher has its request. The request may still be in the tokenizer, or may be
waiting here for its turn, or for its grammar or its images to be validated.
"""

import dataclasses
import functools
import itertools
import math
import secrets
import threading
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from cachetools import FIFOCache, TTLCache

from steadylm.config.settings import Settings
from steadylm.frontend.adapter_registry import AdapterRegistry
from steadylm.frontend.dispatcher import Dispatcher
from steadylm.frontend.request_state import Caller, RequestState, SequenceState
from steadylm.protocol.fields import InputRow
from steadylm.protocol.images import check_image_tensor, image_tensor_bytes
from steadylm.protocol.request import ResponseOptions
from steadylm.serving.base_model import ErrorSender
from steadylm.system.worker import BackgroundWorker
from steadylm.text.sandbox import MAX_QUEUE_WAIT_S

_MIN_QUEUED_REQUESTS, _MAX_QUEUED_GRAMMARS = 4096, 1024
_MAX_EARLY_STOPS, _EARLY_STOP_TTL_S = 16384, 60


class RequestProcessor(Protocol):
    """Turns a request's tensors into sequences, as `InputProcessor` does for generation."""

    def needs_grammar_compile(self, rows: Sequence[InputRow], /) -> bool: ...

    def process(self, rows: Sequence[InputRow], user: str, /) -> tuple[ResponseOptions, list[SequenceState]]: ...


class RequestMetadata(NamedTuple):
    """What a request brings besides its input tensors."""

    client_id: str
    trace_context: Mapping[str, str]
    user: str
    timeout_s: float = 0
    """Triton's own request timeout, or 0."""


class _Stop(Enum):
    ASKED = auto()
    """The client has sent a stop, and waits for a last reply."""
    CLIENT_LEFT = auto()


@dataclasses.dataclass(eq=False)
class _Arrival:
    """A request that `llm` has received, and that the dispatcher does not have yet."""

    rows: Sequence[InputRow]
    metadata: RequestMetadata
    caller: Caller
    ticket: str
    stop: _Stop | None
    at_s: float = dataclasses.field(default_factory=time.monotonic)


class Submitter:
    """Safe to use from several threads."""

    def __init__(
        self, input_processor: RequestProcessor, dispatcher: Dispatcher, settings: Settings, adapters: AdapterRegistry
    ) -> None:
        self._input_processor, self._dispatcher, self._adapters = input_processor, dispatcher, adapters
        self._timeout_s = settings.request_timeout_s
        self._request_worker = BackgroundWorker(max(settings.max_live_sequences, _MIN_QUEUED_REQUESTS))
        self._grammar_worker = BackgroundWorker(_MAX_QUEUED_GRAMMARS, MAX_QUEUE_WAIT_S)
        self._image_worker = BackgroundWorker(_MIN_QUEUED_REQUESTS, max_bytes=settings.max_queued_image_bytes)
        self._max_image_bytes = settings.max_image_bytes
        self._request_numbers = itertools.count(secrets.randbits(32))  # an id from before a restart matches nothing
        self._lock = threading.Lock()
        self._arrivals: weakref.WeakSet[_Arrival] = weakref.WeakSet()  # each lives until it is added or refused
        self._early_stops: TTLCache[str, _Stop] = TTLCache(_MAX_EARLY_STOPS, _EARLY_STOP_TTL_S)
        # A stop for one of these came late, not early. Remembering it would end the next request with that ticket.
        self._recent_tickets: FIFOCache[str, bool] = FIFOCache(_MAX_EARLY_STOPS)

    def submit(self, rows: Sequence[InputRow], metadata: RequestMetadata, caller: Caller, errors: ErrorSender) -> None:
        """Raises RequestError. If the request has to wait for a grammar or images, a later refusal goes to `errors`."""
        arrival = self._arrive(rows, metadata, caller)
        if image_tensor_bytes(rows):
            self._queue_with_images(arrival, errors)
        else:
            self._submit(arrival, errors)

    def submit_in_background(
        self,
        rows: Sequence[InputRow],
        metadata: RequestMetadata,
        caller: Caller,
        errors: ErrorSender,
        worker: BackgroundWorker | None = None,
        queued_things: str = "new requests",
    ) -> None:
        """Queue a request from one of Triton's own clients, and return at once. A full queue refuses it.

        Those clients have no back-pressure. If their requests waited in Triton's queue instead, every stop and health
        check would wait behind them. Requests that are slow to process can be given a `worker` of their own.
        """
        arrival = self._arrive(rows, metadata, caller)
        if image_tensor_bytes(rows):
            self._queue_with_images(arrival, errors)
        else:
            job = functools.partial(self._submit, arrival, errors)
            errors.run_in_background(worker or self._request_worker, job, queued_things)

    def stop_ticket(self, ticket: str) -> None:
        """Abort the request with this ticket, now or when it arrives. It is sent what it has generated."""
        self._mark_stopped({ticket}, _Stop.ASKED)
        self._dispatcher.stop(ticket, "")

    def abandon(self, tickets: Collection[str]) -> None:
        """Abort the requests of clients that have left."""
        self._mark_stopped(set(tickets), _Stop.CLIENT_LEFT)
        for ticket in tickets:  # each takes the dispatcher's lock anew, so that a batch does not pause the streams
            self._dispatcher.abandon(ticket)

    def stop_client_id(self, client_id: str) -> None:
        """Abort the requests that have arrived with this id. Clients reuse ids, so this stop is not remembered."""
        asked_at_s = time.monotonic()
        with self._lock:
            for arrival in self._arrivals:
                if arrival.metadata.client_id == client_id:
                    arrival.stop = _Stop.ASKED
        self._dispatcher.stop("", client_id, asked_at_s)

    def _mark_stopped(self, tickets: set[str], stop: _Stop) -> None:
        with self._lock:
            for arrival in self._arrivals if tickets else ():
                if arrival.ticket in tickets:
                    arrival.stop = stop
            self._early_stops.update((ticket, stop) for ticket in tickets if ticket not in self._recent_tickets)

    def _arrive(self, rows: Sequence[InputRow], metadata: RequestMetadata, caller: Caller) -> _Arrival:
        ticket = rows[0].get("ticket", [b""])[0].decode(errors="replace")
        with self._lock:
            arrival = _Arrival(rows, metadata, caller, ticket, stop=self._early_stops.pop(ticket, None))
            self._arrivals.add(arrival)
            if ticket:
                self._recent_tickets[ticket] = True
        return arrival

    def _queue_with_images(self, arrival: _Arrival, errors: ErrorSender) -> None:
        """Such a request waits only in this queue, which counts its bytes. So its grammar is compiled here too."""

        def add() -> None:
            self._input_processor.needs_grammar_compile(arrival.rows)  # it refuses too many grammars
            self._add(arrival)

        check_image_tensor(arrival.rows, self._max_image_bytes)
        errors.run_in_background(self._image_worker, add, "requests with images", image_tensor_bytes(arrival.rows))

    def _submit(self, arrival: _Arrival, errors: ErrorSender) -> None:
        if self._input_processor.needs_grammar_compile(arrival.rows):
            errors.run_in_background(self._grammar_worker, functools.partial(self._add, arrival), "new grammars")
        else:
            self._add(arrival)

    def _add(self, arrival: _Arrival) -> None:
        with self._adapters.lease():
            self._process_and_add(arrival)

    def _process_and_add(self, arrival: _Arrival) -> None:
        metadata, caller = arrival.metadata, arrival.caller
        if arrival.stop is _Stop.CLIENT_LEFT:  # before its grammar is compiled
            caller.close()
            return
        options, sequences = self._input_processor.process(arrival.rows, metadata.user)
        timeouts_s = filter(None, (options.time_limit_s, metadata.timeout_s, self._timeout_s))
        request = RequestState(
            options,
            sequences,
            caller,
            metadata.client_id,
            arrived_at_s=arrival.at_s,
            deadline_s=arrival.at_s + min(timeouts_s, default=math.inf),
            id=f"{next(self._request_numbers) % 2**32:08x}",
            trace_context=metadata.trace_context,
        )
        if arrival.stop:
            for reply in request.cancelled_replies():
                caller.send(reply)
            return
        self._dispatcher.add_request(request)
        # A stop marks the arrival before it goes to the dispatcher, so it has either been seen there, or is seen here.
        if arrival.stop:
            self._dispatcher.stop(options.ticket, "")
