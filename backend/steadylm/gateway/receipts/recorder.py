"""Makes a receipt from a request's inputs and its deltas.

The gateway does this, and not the engine. So a receipt is whole even if engines or replicas fail along the way.
"""

import base64
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from steadylm.gateway.errors import ApiError
from steadylm.gateway.receipts.format import (
    MAX_RECEIPT_BYTES,
    RECEIPT_OBJECT,
    RECEIPT_VERSION,
    Chat,
    Inputs,
    Prompt,
    Receipt,
    Sample,
    encode_logprob_bits,
    prompt_digest,
)
from steadylm.gateway.request_body import JsonObject, json_text
from steadylm.gateway.triton_client import InputValues
from steadylm.protocol.grammar import SCHEMA_MISMATCH
from steadylm.protocol.logprobs import decode_logprobs
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta

RECEIPT_FIELD = "return_receipt"
RECORDED_OUTPUTS: dict[str, dict[str, Any]] = {
    "return_output_ids": {"output_ids": ()},
    "return_token_ids": {"prompt_token_ids": (), "end_token_id": NO_TOKEN},
    "return_token_scores": {"token_scores": ""},
}
"""Maps each option that a receipt needs to the fields of a delta that it fills, with their empty values."""
_KNOWN_INPUTS = {
    *Inputs.model_fields,
    *("text_input", "messages", "input_ids", "images", "seed", "max_tokens"),  # in each `Prompt`
    *("input_lengths", "num_return_sequences", "tools", "kept_special_tokens", "prompt_text_tokens"),  # derived
    *(*RECORDED_OUTPUTS, "stream", "num_top_tokens", "return_prompt_scores"),  # they only shape the response
    *("priority", "time_limit_s", "cache_salt"),  # they change no token, and a salt is a secret
}


@dataclass
class RecordedSample:
    """Gathers the deltas of one sample."""

    num_prompt_tokens: int = 0
    prompt_sha256: str = ""
    system_fingerprint: str = ""
    _token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    _logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    _texts: list[str] = field(default_factory=list)
    _ending: tuple[str, str] = ("", "")

    def add(self, delta: SequenceDelta) -> None:
        if delta.prompt_token_ids:
            self.num_prompt_tokens = len(delta.prompt_token_ids)
            self.prompt_sha256 = prompt_digest(delta.prompt_token_ids)
        self.system_fingerprint = self.system_fingerprint or delta.system_fingerprint
        for entry in decode_logprobs(delta.token_scores):
            self._token_ids.append(entry.id)
            self._logprobs.append(math.nan if entry.logprob is None else entry.logprob)
        self._texts.append(delta.text)
        self._ending = delta.finish_reason, delta.stop_reason

    def finish(self) -> Sample:
        finish_reason, stop_reason = self._ending[0], json.loads(self._ending[1] or "null")
        if str(stop_reason).startswith(f"{SCHEMA_MISMATCH}: "):  # the rest is wording, which a release may change
            stop_reason = SCHEMA_MISMATCH
        return Sample.model_validate(
            {
                "token_ids": self._token_ids.tolist(),
                "logprobs": encode_logprob_bits(self._logprobs),
                "text": "".join(self._texts),
                "finish_reason": finish_reason,
                "stop_reason": stop_reason,
            }
        )


class ReceiptRecorder:
    """Send `rows` in place of the request's own, and pass each delta through `record`."""

    def __init__(
        self, rows: Sequence[InputValues], server_info: ServerInfo, chat: Chat | None, echo: bool, **overrides: Any
    ) -> None:
        """Each row must have its seed. `overrides` replace the inputs of the same names in the receipt."""
        _check_possible(rows[0], server_info)
        unknown = {name for name, value in rows[0].items() if value is not None} - _KNOWN_INPUTS
        assert not unknown, f"a receipt would leave out {unknown}"
        added: dict[str, Any] = dict.fromkeys(RECORDED_OUTPUTS, True)
        if rows[0].get("messages"):
            added["template_time"] = datetime.now().astimezone().isoformat()
        self.rows = [{**row, **added} for row in rows]
        self.fingerprint_parts: Mapping[str, str] = {}
        self._cleared_fields = {
            name: absent
            for option, fields in RECORDED_OUTPUTS.items()
            if not rows[0].get(option)
            for name, absent in fields.items()
        }
        """The delta's fields that only the receipt needs, each with the value that stands for its absence."""
        self._model, self._chat, self._echo, self._overrides = server_info.model_name, chat, echo, overrides
        self._samples: list[dict[int, RecordedSample]] = [defaultdict(RecordedSample) for _ in rows]

    def record(self, delta: SequenceDelta) -> SequenceDelta:
        """Returns the delta without what only the receipt has asked for."""
        self._samples[delta.batch_index][delta.sequence_index].add(delta)
        return msgspec.structs.replace(delta, **self._cleared_fields)

    def finish(self) -> JsonObject:
        """The receipt, once every sample has ended."""
        shared = self.rows[0] | self._overrides
        receipt = Receipt.model_validate(
            {
                "object": RECEIPT_OBJECT,
                "version": RECEIPT_VERSION,
                "model": self._model,
                "system_fingerprint": self._samples[0][0].system_fingerprint,
                "fingerprint_parts": self.fingerprint_parts,
                "inputs": {name: shared.get(name) for name in Inputs.model_fields},
                "chat": self._chat,
                "echo": self._echo,
                "prompts": list(map(_prompt, self.rows, self._samples)),
            }
        ).model_dump(exclude_defaults=True)
        if (size := len(json_text(receipt).encode())) > MAX_RECEIPT_BYTES:
            problem = f"{RECEIPT_FIELD} asks for a receipt of {size} bytes; the limit is {MAX_RECEIPT_BYTES}"
            raise ApiError(413, problem, RECEIPT_FIELD, "request_too_large")
        return receipt


def _check_possible(row: InputValues, server_info: ServerInfo) -> None:
    if not server_info.system_fingerprint:
        problem = "the server behind this gateway runs an older release of steadylm; upgrade the server"
    elif server_info.why_not_reproducible:
        problem = f"this server's answers are not reproducible: {server_info.why_not_reproducible}"
    elif row.get("beam_width"):
        problem = "a beam search cannot be checked in one prefill; leave out use_beam_search"
    else:
        return
    raise ApiError.invalid(RECEIPT_FIELD, f"cannot be honoured, as {problem}")


def _prompt(row: InputValues, recorded: Mapping[int, RecordedSample]) -> Prompt:
    samples = [recorded[index].finish() for index in range(len(recorded))]
    at_limit = (len(sample.token_ids) for sample in samples if sample.finish_reason == "length")
    return Prompt(
        text_input=row.get("text_input"),
        messages=row.get("messages"),
        input_ids=row.get("input_ids", []),
        images=[base64.b64encode(file).decode() for file in row.get("images", ())],
        num_tokens=recorded[0].num_prompt_tokens,
        sha256=recorded[0].prompt_sha256,
        seed=str(row["seed"]),
        max_tokens=next(at_limit, row.get("max_tokens")),
        samples=samples,
    )
