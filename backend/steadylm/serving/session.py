"""`llm`'s end of the gateways' sessions. `protocol/session.py` describes the messages."""

import threading
import time
from collections import deque

from steadylm.frontend.pacer import SESSION_BUDGET, Pacer
from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.response import Reply
from steadylm.protocol.session import (
    BATCH_TENSOR,
    MAX_UNACKNOWLEDGED,
    SESSION_TIMEOUT_S,
    Rows,
    SessionInputs,
    SessionOutputs,
    Submission,
    decode,
)
from steadylm.serving.base_model import ErrorSender, Responder, batch_output
from steadylm.serving.output_tensors import sequence_delta
from steadylm.serving.submitter import RequestMetadata, Submitter
from steadylm.text.vocabulary import Vocabulary

_MAX_SESSIONS = 1024
_CANCEL_CHECK_PERIOD_S = 0.1


class Session:
    """Gathers the replies to one gateway's requests, and sends them as one Triton response. It is thread-safe."""

    def __init__(self, responder: Responder, stream_interval: int | str, vocabulary: Vocabulary) -> None:
        self._responder, self._vocabulary = responder, vocabulary
        self.pacer = Pacer(stream_interval, SESSION_BUDGET, self._is_congested)
        self.is_closed = False
        self.tickets: set[str] = set()
        """The requests that have not ended, and that must be stopped if the session does."""
        self._unsent: deque[tuple[str, Reply | RequestError]] = deque()
        self._num_sent = self._num_acknowledged = 0
        self._heard_at_s = self._checked_at_s = time.monotonic()
        self._send_lock = threading.Lock()

    def add(self, ticket: str, reply: Reply | RequestError) -> None:
        self._unsent.append((ticket, reply))

    def acknowledge(self, num_received: int) -> None:
        self._num_acknowledged, self._heard_at_s = num_received, time.monotonic()

    def flush(self, even_if_empty: bool = False) -> None:
        if not self._unsent and not even_if_empty:
            return
        with self._send_lock:
            outputs = self._take_outputs()
            if not self.is_closed and (outputs.deltas or outputs.ended or even_if_empty):
                self._num_sent += len(outputs.deltas)
                self._responder.send(batch_output(outputs), final=False)

    def is_abandoned(self, now_s: float) -> bool:
        """Whether the gateway has died, which cancels its request, or has frozen or lost its network."""
        if now_s - self._checked_at_s < _CANCEL_CHECK_PERIOD_S:
            return False
        self._checked_at_s = now_s
        with self._send_lock:
            return self.is_closed or now_s - self._heard_at_s > SESSION_TIMEOUT_S or self._responder.is_cancelled()

    def close(self) -> None:
        with self._send_lock:
            if not self.is_closed:
                self.is_closed = True
                self._responder.close()

    def _is_congested(self, now_s: float) -> bool:
        return self._num_sent - self._num_acknowledged >= MAX_UNACKNOWLEDGED

    def _take_outputs(self) -> SessionOutputs:
        outputs = SessionOutputs([], {})
        for _ in range(len(self._unsent)):
            ticket, reply = self._unsent.popleft()
            if isinstance(reply, RequestError):
                outputs.ended[ticket] = reply.to_wire()
                continue
            outputs.deltas += [sequence_delta(ticket, update, self._vocabulary) for update in reply.updates]
            if reply.last:
                outputs.ended[ticket] = reply.error
        self.tickets.difference_update(outputs.ended)
        return outputs


class _SessionCaller(ErrorSender):
    """One request of a session. The gateway sends a stop when its client leaves, so it is never probed for that."""

    needs_probes = probed_by_replies = False
    counts_own_refusals = True

    def __init__(self, session: Session, ticket: str) -> None:
        self._session, self.pacer, self._ticket = session, session.pacer, ticket

    def send(self, reply: Reply) -> None:
        self._session.add(self._ticket, reply)

    def refuse(self, error: RequestError) -> None:
        self._session.add(self._ticket, error)

    def close(self) -> None:
        self._session.tickets.discard(self._ticket)

    def probe(self, heartbeat: Reply) -> bool:
        return not self._session.is_closed


class SessionManager:
    """Triton's thread calls `handle`, and the dispatcher's thread calls `flush`."""

    def __init__(self, submitter: Submitter, stream_interval: int | str, vocabulary: Vocabulary) -> None:
        self._submitter = submitter
        self._stream_interval, self._vocabulary = stream_interval, vocabulary
        self._sessions: dict[str, Session] = {}

    def handle(self, data: bytes, responder: Responder) -> None:
        inputs = decode(data, SessionInputs)
        session = self._open(inputs.session_id, responder) if inputs.opens else self._sessions.get(inputs.session_id)
        if session is None:
            raise RequestError("the model has ended the gateway's session", ErrorCode.UNAVAILABLE)
        session.acknowledge(inputs.num_received)
        self._submitter.abandon(inputs.stops)
        for submission in inputs.submissions:
            self._submit(session, submission)
        if session.is_closed:  # the other thread has closed it meanwhile
            self._submitter.abandon(session.tickets.copy())
        if not inputs.opens:
            responder.close()
        session.flush(even_if_empty=inputs.opens)  # the first response tells the gateway that the session is open
        if inputs.closes:
            self._close(inputs.session_id)

    def flush(self) -> None:
        now_s = time.monotonic()
        for session_id, session in self._sessions.copy().items():
            session.flush()
            if session.is_abandoned(now_s):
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
            self._submitter.submit([row | tokenized | ticket for row, tokenized in pairs], metadata, caller, caller)

    def _close(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            session.close()
            self._submitter.abandon(session.tickets.copy())
