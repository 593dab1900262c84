"""The connection from each Python model to `steadylm serve`, over a Unix socket that only its user can open.

The launcher gives each model its settings. It learns that a model has died when the socket closes, and that it hangs
when its heartbeats stop. It also asks `llm` to drain before it stops Triton. Under a plain tritonserver there is no
launcher, and nothing is sent.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from steadylm.config.settings import Settings
from steadylm.serving.model_group import ModelGroup
from steadylm.system.errors import SetupError
from steadylm.system.ipc import Channel, Codec

ADDRESS_VARIABLE = "STEADYLM_LAUNCHER_SOCKET"


@dataclass(frozen=True)
class Hello:
    """The first message on a connection."""

    model: str


@dataclass(frozen=True)
class Configure:
    """The answer to `Hello`, unless that is `Failed`. The settings name files that the launcher has pinned."""

    group: ModelGroup
    settings: Settings


@dataclass(frozen=True)
class Beat:
    """The heartbeat that a loaded model sends every second."""


@dataclass(frozen=True)
class Notice:
    """A line for the launcher to print."""

    text: str


@dataclass(frozen=True)
class Failed:
    """The model cannot start, or cannot continue."""

    text: str


@dataclass(frozen=True)
class Drain:
    """Refuse new requests, and cancel those still running after the timeout."""

    timeout_s: float


@dataclass(frozen=True)
class Drained:
    """The answer to `Drain`, once no request is left."""


@dataclass(frozen=True)
class Unloading:
    """Triton is unloading the model, so the end of its process is no failure."""


Message = Hello | Configure | Beat | Notice | Failed | Drain | Drained | Unloading
CODEC: Codec[Message] = Codec(*get_args(Message))


class LauncherLink:
    """A model's end of the connection."""

    def __init__(self, model: str) -> None:
        self._channel: Channel[Message] | None = None
        self._beat_at_s = 0.0
        if address := os.environ.get(ADDRESS_VARIABLE):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)
            self._channel = Channel(connection, CODEC)
            self.send(Hello(model))

    def receive_configuration(self) -> Configure | None:
        """None without a launcher. Raises SetupError if the launcher refuses this model."""
        if self._channel is None:
            return None
        (answer,) = self._channel.receive()
        if isinstance(answer, Failed):
            raise SetupError(answer.text)
        assert isinstance(answer, Configure)
        return answer

    def send(self, message: Message) -> None:
        if self._channel is not None:
            with contextlib.suppress(OSError):  # the launcher is gone, and Triton is about to follow
                self._channel.send(message)

    def beat(self) -> None:
        """Call this at least once a second. More frequent calls send nothing."""
        if time.monotonic() - self._beat_at_s >= 1:
            self._beat_at_s = time.monotonic()
            self.send(Beat())

    def beat_in_background(self) -> None:
        def keep_beating() -> None:
            while True:
                self.beat()
                time.sleep(1)

        threading.Thread(target=keep_beating, daemon=True).start()

    def on_drain(self, drain: Callable[[float], None]) -> None:
        """Call `drain(timeout_s)` when the launcher asks for it, and exit if the launcher dies."""

        def listen(channel: Channel[Message]) -> None:
            with contextlib.suppress(EOFError):
                while True:
                    for message in channel.receive():
                        if isinstance(message, Drain):
                            drain(message.timeout_s)
            os._exit(1)  # Triton dies with the launcher, and our next call to it would never return

        if self._channel is not None:
            threading.Thread(target=listen, args=(self._channel,), daemon=True).start()
