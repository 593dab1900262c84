import math
import socket
import struct
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from steadylm.protocol.outputs import FinishReason
from steadylm.system.ipc import Channel, Codec


class Item(NamedTuple):
    number: int = 0
    real: float = 0.0
    text: str = ""
    reason: FinishReason | None = None


@dataclass(frozen=True)
class Batch:
    items: tuple[Item, ...]


CODEC = Codec(Batch)


def round_trip(item):
    return CODEC.decode(CODEC.encode(Batch((item,)))).items[0]


@pytest.mark.parametrize(
    "item",
    [
        *(Item(number=number) for number in (2**64 - 1, 2**64, -(2**63) - 1, 10**40)),
        Item(text="\ud800 é \0 \n \udfff"),
        Item(reason=FinishReason.STOP),
    ],
    ids=ascii,
)
def test_values_and_their_types_survive(item):
    assert repr(round_trip(item)) == repr(item)


@pytest.mark.parametrize("real", [0.1, -0.0, 5e-324, -math.inf, math.nan])
def test_floats_keep_every_bit(real):
    assert struct.pack("d", round_trip(Item(real=real)).real) == struct.pack("d", real)


def test_a_type_outside_the_codec_is_not_built():
    with pytest.raises(KeyError):
        CODEC.decode(Codec(Item).encode(Item()))


def test_a_channel_reassembles_messages_and_reports_the_close():
    ours, theirs = socket.socketpair()
    channel, message = Channel(ours, CODEC), Batch((Item(text="é" * 100),))
    data = CODEC.encode(message)
    with ours, theirs:
        theirs.sendall(data[:50])
        assert channel.receive(0) == []
        theirs.sendall(data[50:] + data)
        assert channel.receive(0) == [message, message]
        theirs.close()
        with pytest.raises(EOFError):
            channel.receive(0)
