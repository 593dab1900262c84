"""Workarounds for Triton 2.51, the server that `pip install` provides. Newer servers tolerate them.

| What Triton does | Workaround |
|---|---|
| Corrupts tensors under NumPy 2 (fixed in 24.11) | `check_numpy_compatible` |
| Frees an output that was not requested without holding the GIL | `only_requested` |
| Frees a finished BLS iterator without holding the GIL | `IteratorKeeper` |
| Reads freed memory if asked about a cancel during or after the final response | `GuardedSender` |
| Queues replies between ensemble steps without limit | `Backlog` |

Five more shape a protocol, and so have no code of their own here:

- A cancel never reaches a running ensemble step, or a BLS call. So `detokenizer` and `unary` send `llm` a stop,
  over the `sideband`.
- An error that `llm` raises in mid-stream leaks the ensemble request. So errors travel in `Reply.error`, and
  `detokenizer` raises them.
- A BLS caller never sees an error that follows a response. So with `acknowledge`, errors travel in `error_message`.
- A gRPC cancel that meets the end of a call can crash the server. So the gateway sends a `stop` and never cancels.
- Triton neither notices a dead model process nor drains gRPC streams. The launcher does both, over `launcher_link`.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.system.errors import SetupError

_KEEP_ITERATORS_S = 10
_MAX_BACKLOG = 96
RECEIPT_INTERVAL = 8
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


class GuardedSender:
    """Wraps Triton's response sender, so that several threads may use it.

    The final response frees the request's response factory in the server. Triton's `is_cancelled` reads that factory
    without checking, which can crash the server.
    """

    def __init__(self, sender: Any, final_flag: int) -> None:
        self._sender, self._final_flag = sender, final_flag
        self._lock = threading.Lock()
        self._has_sent_final = False

    def send(self, response: Any, final: bool) -> None:
        """`response` may be None if `final` is set, to complete the request without one."""
        with self._lock:
            self._has_sent_final |= final
            self._sender.send(response, flags=self._final_flag if final else 0)

    def is_cancelled(self) -> bool:
        """A request that has had its final response does not count as cancelled."""
        with self._lock:
            return not self._has_sent_final and bool(self._sender.is_cancelled())


class Backlog:
    """Tells `llm` how many of its replies are still queued for `detokenizer`.

    `llm` numbers the replies, and `detokenizer` sends every eighth number back over the sideband. Until the first
    receipt proves that it does, the backlog never counts as full.
    """

    def __init__(self) -> None:
        self._num_sent = self._num_received = 0
        self._had_room_at_s = 0.0

    def next_number(self) -> int:
        self._num_sent += 1
        return self._num_sent

    def on_receipt(self, number: int) -> None:
        self._num_received = max(self._num_received, min(number, self._num_sent))

    def is_full(self, now_s: float) -> bool:
        if self._num_received and self._num_sent - self._num_received >= _MAX_BACKLOG:
            if now_s - self._had_room_at_s < _LOST_RECEIPT_TIMEOUT_S:
                return True
            # A receipt may have been lost. Let enough replies through to produce another.
            self._num_received = self._num_sent - _MAX_BACKLOG + RECEIPT_INTERVAL
        self._had_room_at_s = now_s
        return False
