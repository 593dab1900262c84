"""`llm`'s end of the gateways' sessions. `protocol/session.py` describes the messages."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

from steadylm.frontend.pacer import SESSION_BUDGET, Pacer
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import Reply
from steadylm.protocol.session import (
    BATCH_TENSOR,
    MAX_UNACKNOWLEDGED,
    NO_SESSION,
    Rows,
    SessionInputs,
    SessionOutputs,
    Submission,
    decode,
)
from steadylm.serving.base_model import ErrorSender, Responder, batch_output, to_request_error
from steadylm.serving.output_tensors import sequence_delta
from steadylm.serving.submitter import RequestMetadata, Submitter
from steadylm.text.vocabulary import Vocabulary

_MAX_SESSIONS = 1024
_CANCEL_CHECK_PERIOD_S = 0.1
_SILENCE_S = 3
_SILENT_GAP_S = 1
"""A silent gateway acknowledges nothing. Its streams go on, with this long between their chunks."""


class Session:
    """Gathers the replies to one gateway's requests, and sends them as one Triton response.

    Only the dispatcher's thread may call `flush` and `is_over`. Any thread may call the rest.
    """

    def __init__(self, responder: Responder, stream_interval: int | str, vocabulary: Vocabulary) -> None:
        self._responder, self._vocabulary = responder, vocabulary
        self.pacer = Pacer(stream_interval, SESSION_BUDGET, self._is_congested)
        self.is_closed = False
        self.tickets: set[str] = set()
        """The requests that have not ended, and that must be stopped if the session does."""
        self.replies: deque[tuple[str, Reply]] = deque()
        self.refusals: deque[tuple[str, RequestError]] = deque()
        self._num_sent = self._num_acknowledged = 0
        self._heard_at_s = self._checked_at_s = self._sent_deltas_at_s = time.monotonic()
        self._send_lock = threading.Lock()

    def acknowledge(self, num_received: int) -> None:
        self._num_acknowledged, self._heard_at_s = num_received, time.monotonic()

    def flush(self) -> list[str]:
        """Returns the tickets of the requests whose replies could not be encoded. The caller must stop them."""
        self.flush_refusals()
        outputs, failed = SessionOutputs([], {}), []
        while self.replies:
            ticket, reply = self.replies.popleft()
            try:
                outputs.deltas += [sequence_delta(ticket, update, self._vocabulary) for update in reply.updates]
            except Exception as error:  # it must end this request, and not the dispatcher's thread
                outputs.ended[ticket] = to_request_error(error).to_wire()
                failed.append(ticket)
            if reply.last:
                outputs.ended.setdefault(ticket, reply.error)
        if outputs.deltas:
            self._num_sent, self._sent_deltas_at_s = self._num_sent + len(outputs.deltas), time.monotonic()
        if outputs.deltas or outputs.ended:
            self.send(outputs)
        return failed

    def flush_refusals(self) -> None:
        """Send the refusals only. They are small, so Triton's thread can do this without delaying other calls."""
        refused = {}
        with contextlib.suppress(IndexError):
            while True:
                ticket, error = self.refusals.popleft()
                refused[ticket] = error.to_wire()
        if refused:
            self.send(SessionOutputs([], refused))

    def send(self, outputs: SessionOutputs) -> None:
        self.tickets.difference_update(outputs.ended)
        tensors = batch_output(outputs)
        with self._send_lock:
            if not self.is_closed:
                self._responder.send(tensors, final=False)

    def is_over(self, now_s: float) -> bool:
        """Whether the gateway has died, which cancels its request, or has gone silent and has no requests left."""
        if now_s - self._checked_at_s < _CANCEL_CHECK_PERIOD_S:
            return False
        self._checked_at_s = now_s
        with self._send_lock:
            return self.is_closed or (self._is_silent(now_s) and not self.tickets) or self._responder.is_cancelled()

    def close(self) -> None:
        with self._send_lock:
            if not self.is_closed:
                self.is_closed = True
                self._responder.close()

    def _is_silent(self, now_s: float) -> bool:
        """The gateway may be frozen. Or it may still be reading, while Triton unloads this model."""
        return now_s - self._heard_at_s > _SILENCE_S

    def _is_congested(self, now_s: float) -> bool:
        if self._num_sent - self._num_acknowledged < MAX_UNACKNOWLEDGED:
            return False
        return not self._is_silent(now_s) or now_s - self._sent_deltas_at_s < _SILENT_GAP_S


class _SessionCaller(ErrorSender):
    """One request of a session. The gateway sends a stop when its client leaves, so it is never probed for that."""

    needs_probes = probed_by_replies = False
    counts_own_refusals = True

    def __init__(self, session: Session, ticket: str) -> None:
        self._session, self.pacer, self._ticket = session, session.pacer, ticket

    def send(self, reply: Reply) -> None:
        self._session.replies.append((self._ticket, reply))

    def refuse(self, error: RequestError) -> None:
        self._session.refusals.append((self._ticket, error))

    def close(self) -> None:
        self._session.tickets.discard(self._ticket)

    def probe(self, heartbeat: Reply) -> bool:
        return not self._session.is_closed


class SessionManager:
    """Triton's thread calls `handle`, and the dispatcher's thread calls `flush`."""

    def __init__(
        self,
        submitter: Submitter,
        abandon_anywhere: Callable[[Collection[str]], None],
        stream_interval: int | str,
        vocabulary: Vocabulary,
    ) -> None:
        """`abandon_anywhere` also reaches the requests of a process that Triton is replacing with this one."""
        self._submitter, self._abandon_anywhere = submitter, abandon_anywhere
        self._stream_interval, self._vocabulary = stream_interval, vocabulary
        self._sessions: dict[str, Session] = {}

    def handle(self, data: bytes, responder: Responder) -> None:
        inputs = decode(data, SessionInputs)
        if inputs.session_id == NO_SESSION:
            self._abandon_anywhere(inputs.stops)
            responder.close()
            return
        session = self._open(inputs.session_id, responder) if inputs.opens else self._sessions.get(inputs.session_id)
        if session is None:
            raise RequestError("the model has ended the gateway's session", ErrorCode.UNAVAILABLE)
        session.acknowledge(inputs.num_received)
        self._submitter.abandon(inputs.stops)
        for submission in inputs.submissions:
            self._submit(session, submission)
        if session.is_closed:  # the other thread has closed it meanwhile
            self._submitter.abandon(session.tickets.copy())
        if inputs.opens:
            session.send(SessionOutputs([], {}))  # the first response tells the gateway that the session is open
        else:
            responder.close()
        session.flush_refusals()
        if inputs.closes:
            self._close(inputs.session_id)

    def flush(self) -> None:
        now_s = time.monotonic()
        for session_id, session in self._sessions.copy().items():
            if failed := session.flush():
                self._submitter.abandon(failed)
            if session.is_over(now_s):
                self._close(session_id)

    def _open(self, session_id: str, responder: Responder) -> Session:
        if session_id in self._sessions:
            raise RequestError.invalid(BATCH_TENSOR, "opens a session that is open already")
        if len(self._sessions) >= _MAX_SESSIONS:
            raise RequestError.overloaded(f"{_MAX_SESSIONS} gateways are connected, which is the limit")
        session = self._sessions[session_id] = Session(responder, self._stream_interval, self._vocabulary)
        return session

    def _submit(self, session: Session, submission: Submission) -> None:
        caller, ticket = _SessionCaller(session, submission.ticket), {"ticket": [submission.ticket.encode()]}
        metadata = RequestMetadata(submission.client_id, submission.trace_context, submission.user)
        session.tickets.add(submission.ticket)
        with caller.sending_errors():
            pairs = zip(submission.rows, decode(submission.tokenized, Rows), strict=True)
            self._submitter.submit(
                [row | tokenized | ticket for row, tokenized in pairs], metadata, caller, errors=caller
            )

    def _close(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            session.close()
            self._submitter.abandon(session.tickets.copy())
