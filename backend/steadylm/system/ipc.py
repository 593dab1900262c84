"""Typed messages between steadylm's processes: dataclasses and named tuples, as msgpack over a stream socket.

A message is `[class name, [field, ...]]`. Floats keep every bit, integers have any size, and strings may hold lone
surrogates. Unlike with pickle, decoding builds only the types that a message's annotations name.
"""

import contextlib
import dataclasses
import select
import socket
import struct
import threading
import time
import types
import typing
from collections.abc import Callable, Iterable
from functools import cache
from queue import Queue
from typing import Any, Generic, TypeVar

import msgpack

Message = TypeVar("Message")
_Converter = Callable[[Any], Any]

CREDENTIALS = struct.Struct("iII")  # a process's pid, uid and gid, as a Unix socket reports them

_BIG_INT = 0  # our msgpack extension type, for integers beyond 64 bits
_UNPACK_OPTIONS = {
    "use_list": False,
    "strict_map_key": False,
    "unicode_errors": "surrogatepass",
    "ext_hook": lambda code, digits: int(digits),
}


def peer_credentials(connection: socket.socket) -> tuple[int, int, int]:
    """Return the pid, uid and gid of the process at the other end of a Unix socket."""
    return CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))


class Codec(Generic[Message]):
    """Encodes and decodes a closed set of message types."""

    def __init__(self, *message_types: type[Message]) -> None:
        self._types: dict[str, type] = {each.__name__: each for each in message_types}

    def encode(self, message: Message) -> bytes:
        packer = msgpack.Packer(default=_to_packable, unicode_errors="surrogatepass", buf_size=1024)
        data: bytes = packer.pack((type(message).__name__, message))
        return data

    def decode(self, data: bytes) -> Message:
        return self.from_unpacked(msgpack.unpackb(data, **_UNPACK_OPTIONS))

    def from_unpacked(self, unpacked: Any) -> Message:
        name, fields = unpacked
        message: Message = _converter(self._types[name])(fields)
        return message


def _to_packable(value: Any) -> Any:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INT, b"%d" % value)
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _identity(value: Any) -> Any:
    return value


@cache
def _converter(annotation: Any) -> _Converter:
    """Return a function that turns what msgpack has unpacked into a value of the annotated type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType:
        members = [argument for argument in arguments if argument is not types.NoneType]
        convert = _converter(members[0]) if len(members) == 1 else _identity
        return _identity if convert is _identity else lambda value: None if value is None else convert(value)
    if origin is tuple:
        convert_item = _converter(arguments[0])
        return tuple if convert_item is _identity else lambda items: tuple(map(convert_item, items))
    if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
        return _record_converter(annotation)
    return _identity if annotation in (int, float, str, bool, bytes) else annotation


def _record_converter(record_type: Any) -> _Converter:
    converters = [_converter(hint) for hint in typing.get_type_hints(record_type).values()]
    # Every generated token comes this way. So plain fields, None and () are skipped, as is a named tuple's `__new__`.
    nested = [(index, convert) for index, convert in enumerate(converters) if convert is not _identity]
    is_named_tuple = issubclass(record_type, tuple)

    def convert_record(fields: Any) -> Any:
        if not isinstance(fields, tuple) or len(fields) != len(converters):
            raise ValueError(f"{record_type.__name__} has {len(converters)} fields")
        for index, convert in nested:
            if (value := fields[index]) is not None and value != ():
                fields = (*fields[:index], convert(value), *fields[index + 1 :])
        return tuple.__new__(record_type, fields) if is_named_tuple else record_type(*fields)

    return convert_record


class Channel(Generic[Message]):
    """One end of a connection. Any thread may send, but only one at a time may receive."""

    def __init__(self, connection: socket.socket, codec: Codec[Message]) -> None:
        self._connection, self._codec = connection, codec
        self._send_lock = threading.Lock()
        self._unpacker = msgpack.Unpacker(max_buffer_size=2**31 - 1, **_UNPACK_OPTIONS)

    def send(self, message: Message) -> None:
        self.send_to_all([self], message)

    def send_many(self, messages: Iterable[Message]) -> None:
        data = b"".join(map(self._codec.encode, messages))
        with self._send_lock:
            self._connection.sendall(data)

    @staticmethod
    def send_to_all(channels: "list[Channel[Message]]", message: Message) -> None:
        """Encode the message only once. The channels must share a codec."""
        data = channels[0]._codec.encode(message)
        for channel in channels:
            with channel._send_lock:
                channel._connection.sendall(data)

    def fileno(self) -> int:
        return self._connection.fileno()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether there is something to read within the timeout. Any thread may call this."""
        poller = select.poll()  # select.select fails for descriptors above 1023
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))

    def receive(self, timeout_s: float | None = None) -> list[Message]:
        """Return the messages that have arrived, or [] after the timeout. Raises EOFError once the peer is gone."""
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        while self.wait(None if deadline_s is None else max(deadline_s - time.monotonic(), 0)):
            try:
                data = self._connection.recv(1 << 18)
            except OSError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._unpacker.feed(data)
            if messages := list(map(self._codec.from_unpacked, self._unpacker)):
                return messages
        return []

    def shutdown(self) -> None:
        """Make `receive` raise EOFError at both ends, even in a thread that is already waiting."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()


class Outbox(Generic[Message]):
    """Sends on a channel from a thread, so that a slow or frozen peer holds up nobody. Waiting messages go together.

    The channel's send timeout bounds how long messages can gather. After an error, they are dropped.
    """

    def __init__(self, channel: Channel[Message], on_error: Callable[[OSError], None]) -> None:
        self._channel, self._on_error = channel, on_error
        self._messages: Queue[Message | None] = Queue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        self._messages.put(message)

    def close(self) -> None:
        """Also closes the channel. Messages that have not been sent are lost."""
        self._messages.put(None)
        self._channel.shutdown()
        self._thread.join()
        self._channel.close()

    def _run(self) -> None:
        has_failed = False
        while True:
            waiting = [self._messages.get(), *(self._messages.get() for _ in range(self._messages.qsize()))]
            messages = [message for message in waiting if message is not None]
            if len(messages) < len(waiting):
                return
            try:
                if not has_failed:
                    self._channel.send_many(messages)
            except OSError as error:
                has_failed = True
                self._on_error(error)
