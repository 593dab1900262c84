"""The engine's end of the messages from its parent."""

import os
import threading
import traceback
from typing import NoReturn

from steadylm.core.channel import Channel
from steadylm.engine.protocol import Message


class Inbox:
    """A thread keeps reading, so that the parent's writes never wait for a step and we never outlive the parent."""

    def __init__(self, channel: Channel[Message]) -> None:
        self._channel = channel
        self._messages: list[Message] = []
        self._arrival = threading.Condition()
        threading.Thread(target=self._listen, daemon=True).start()

    def wait(self) -> None:
        with self._arrival:
            self._arrival.wait_for(lambda: self._messages)

    def take(self) -> list[Message]:
        """All that the parent has sent. We read too: with every core busy, the thread can be a step behind."""
        with self._arrival:
            self._read()
            messages, self._messages = self._messages, []
        return messages

    def _listen(self) -> NoReturn:
        while True:
            self._channel.wait()
            with self._arrival:
                self._read()
                self._arrival.notify()

    def _read(self) -> None:
        try:
            while messages := self._channel.receive(0):
                self._messages += messages
        except EOFError:
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)
