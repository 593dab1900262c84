"""The JSON in the `token_scores` and `prompt_scores` output tensors: a list of `LogprobEntry`."""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec

from steadylm.protocol.outputs import TokenLogprobs, TopLogprob

_ABSENT = msgspec.Raw()


class LogprobEntry(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """For example, `{"id":7,"bytes":"6869","log_prob":-0.5,"top":[{"id":7,"bytes":"6869","log_prob":-0.5}]}`."""

    id: int
    hex_bytes: str = msgspec.field(name="bytes")
    special: bool = False
    logprob: float | None = msgspec.field(name="log_prob")
    """None for the first token of a prompt, and for a logprob that is not finite."""
    top: msgspec.Raw = _ABSENT
    """The likeliest tokens at this position. They are most of the JSON, so only `top_logprobs` decodes them."""

    @property
    def token_bytes(self) -> bytes:
        return bytes.fromhex(self.hex_bytes)

    def top_logprobs(self) -> list["LogprobEntry"]:
        return _DECODER.decode(self.top)


_DECODER = msgspec.json.Decoder(list[LogprobEntry])


def decode_logprobs(text: str) -> list[LogprobEntry]:
    return _DECODER.decode(text) if text else []


def encode_logprobs(
    logprobs: Iterable[TokenLogprobs], token_bytes: Callable[[int], bytes], special_ids: Collection[int]
) -> str:
    hex_bytes = functools.cache(lambda token: token_bytes(token).hex())  # a long prompt repeats few tokens

    def entry(source: TokenLogprobs | TopLogprob, top: msgspec.Raw = _ABSENT) -> LogprobEntry:
        token, logprob = source.token, _in_python_notation(source.logprob)
        return LogprobEntry(
            id=token, hex_bytes=hex_bytes(token), special=token in special_ids, logprob=logprob, top=top
        )

    encode = msgspec.json.encode
    entries = [entry(each, msgspec.Raw(encode(list(map(entry, each.top_logprobs))))) for each in logprobs]
    return encode(entries).decode()


def _in_python_notation(value: float) -> Any:
    """The tensors write exponents as Python does: `-1e-07`, where msgspec would write `-1e-7`."""
    if 1e-4 <= abs(value) < 1e16 or not math.isfinite(value):
        return value
    return msgspec.Raw(repr(value))
