"""Workarounds for Triton 2.51, the server that `pip install` provides. Newer servers tolerate them.

| What Triton does | Workaround |
|---|---|
| Corrupts tensors under NumPy 2 (fixed in 24.11) | `check_numpy_compatible` |
| Frees an output that was not requested without holding the GIL | `only_requested` |
| Frees a finished BLS iterator without holding the GIL | `IteratorKeeper` |
| Never passes a cancel to a running ensemble step, and cannot cancel a BLS call | `StopRelay`, `send_stop` |
| Queues replies between ensemble steps without limit | `Backlog`, `Receipts` |

Four more shape a protocol, and so have no code of their own here:

- An error that `llm` raises in mid-stream leaks the ensemble request. So errors travel in `Reply.error`, and
  `detokenizer` raises them.
- A BLS caller never sees an error that follows a response. So with `acknowledge`, errors travel in `error_message`.
- A gRPC cancel that meets the end of a call can crash the server. So the gateway sends a `stop` and never cancels.
- Triton neither notices a dead model process nor drains gRPC streams. The launcher does both, over `launcher_link`.
"""

import contextlib
import os
import socket
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.system.errors import SetupError
from steadylm.system.worker import BackgroundWorker

_KEEP_ITERATORS_S = 10
_MAX_QUEUED_STOPS = 4096
_MAX_BACKLOG = 96
_RECEIPT_INTERVAL = 8
_LOST_RECEIPT_TIMEOUT_S = 1


def check_numpy_compatible() -> None:
    """An affected server repeats the first element of every array, with no error."""
    import triton_python_backend_utils as pb_utils

    probe = pb_utils.Tensor("probe", np.arange(3, dtype=np.int32))
    if pb_utils.Tensor.from_dlpack("probe", probe.to_dlpack()).as_numpy().tolist() != [0, 1, 2]:
        raise SetupError(
            f"This tritonserver corrupts tensors under NumPy {np.__version__};"
            " run `pip install 'numpy<2'`, or use Triton 24.11 or newer."
        )


def only_requested(arrays: Mapping[str, NDArray[Any]], requested: Collection[str]) -> dict[str, NDArray[Any]]:
    return {name: array for name, array in arrays.items() if name in requested}


class IteratorKeeper:
    """Keeps finished BLS iterators alive for a while.

    Triton drops its reference to one on a thread without the GIL. If that were the last reference, the responses'
    arrays would be freed there, and corrupt the heap.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[float, object]] = deque()

    def keep(self, iterator: object) -> None:
        self._kept.append((time.monotonic(), iterator))

    def release_old(self) -> None:
        while self._kept and time.monotonic() - self._kept[0][0] > _KEEP_ITERATORS_S:
            self._kept.popleft()


def send_stop(ticket: str) -> None:
    """Ask `llm` to abort a request. This blocks, so never call it on a model's execute thread."""
    import triton_python_backend_utils as pb_utils

    arrays = {"stop": np.array([[True]]), "ticket": np.array([[ticket.encode()]], dtype=object)}
    inputs = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
    for _ in pb_utils.InferenceRequest(model_name="llm", inputs=inputs, requested_output_names=[]).exec(decoupled=True):
        pass


class StopRelay:
    """Passes a client's cancel from `detokenizer` back to `llm`.

    Triton flags a cancel only on ensemble steps that start after it. Each reply from `llm` starts a `detokenizer`
    step, so that model sees the flag. For a request with nothing to send, `llm` sends heartbeats.
    """

    def __init__(self) -> None:
        self._worker = BackgroundWorker(_MAX_QUEUED_STOPS)
        self._pending_tickets: set[str] = set()

    def stop(self, ticket: str) -> None:
        """Replies keep coming until the stop arrives. Their duplicate stops are dropped, so as not to delay others."""

        def send() -> None:
            try:
                send_stop(ticket)
            finally:
                self._pending_tickets.discard(ticket)

        if ticket not in self._pending_tickets:
            self._pending_tickets.add(ticket)
            if not self._worker.try_submit(send):
                self._pending_tickets.discard(ticket)  # the next reply tries again


class Backlog:
    """Tells `llm` how many of its replies are still queued for `detokenizer`.

    `llm` numbers the replies. `detokenizer` sends every eighth number back as a datagram, which is far cheaper than a
    call through Triton. Until the first receipt proves that datagrams arrive, the backlog never counts as full.
    """

    def __init__(self) -> None:
        self._socket, address = _receipt_socket()
        with contextlib.suppress(OSError):
            self._socket.bind(address)
        self._num_sent = self._num_received = 0
        self._had_room_at_s = 0.0

    def next_number(self) -> int:
        self._num_sent += 1
        if self._num_sent % _RECEIPT_INTERVAL == 0:  # the socket buffers only a few datagrams
            self._read_receipts()
        return self._num_sent

    def is_full(self, now_s: float) -> bool:
        self._read_receipts()
        if self._num_received and self._num_sent - self._num_received >= _MAX_BACKLOG:
            if now_s - self._had_room_at_s < _LOST_RECEIPT_TIMEOUT_S:
                return True
            # A receipt may have been lost. Let enough replies through to produce another.
            self._num_received = self._num_sent - _MAX_BACKLOG + _RECEIPT_INTERVAL
        self._had_room_at_s = now_s
        return False

    def _read_receipts(self) -> None:
        with contextlib.suppress(BlockingIOError, ValueError):
            while True:
                self._num_received = max(self._num_received, min(int(self._socket.recv(32)), self._num_sent))


class Receipts:
    """The `detokenizer` end of `Backlog`."""

    def __init__(self) -> None:
        self._socket, self._address = _receipt_socket()

    def on_reply(self, number: int) -> None:
        if number % _RECEIPT_INTERVAL == 0:
            with contextlib.suppress(OSError):
                self._socket.sendto(str(number).encode(), self._address)


def _receipt_socket() -> tuple[socket.socket, str]:
    """Both models are children of one tritonserver, whose pid names the address. An abstract address leaves no file."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK), f"\0steadylm-backlog-{os.getppid()}"
