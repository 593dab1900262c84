"""Generates with one call to the ensemble for each request.

This is the slow route, for a server that offers no session. Its repository may need `steadylm upgrade`, or its operator
may have added a step to the ensemble, which a session would skip.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence

from steadylm.gateway.triton_client import InputValues, OutputValues, RequestOrigin, TritonClient
from steadylm.protocol.errors import RequestError
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.session import SequenceDelta

_FOR_DELTAS = dict.fromkeys(("return_num_input_tokens", "return_num_output_tokens", "return_stop_reason"), True)
_PADDED_OUTPUTS = ("output_ids", "prompt_token_ids")
_FIRST_STOP_RETRY_S, _LAST_STOP_RETRY_S = 1, 8


class EnsembleClient:
    def __init__(self, triton: TritonClient) -> None:
        self._triton = triton
        self._stopping: set[asyncio.Task[None]] = set()

    async def generate(
        self, rows: Sequence[InputValues], origin: RequestOrigin, on_delta: Callable[[SequenceDelta], None]
    ) -> None:
        """A separate task reads the responses, so the call is read to its end even if this coroutine is cancelled."""
        ticket, is_wanted = uuid.uuid4().hex, True

        async def read() -> None:
            inputs = [{**row, **_FOR_DELTAS, "ticket": ticket} for row in rows]
            async for response in self._triton.stream("ensemble", inputs, origin=origin):
                for delta in _to_deltas(response, ticket) if response and is_wanted else ():
                    on_delta(delta)

        reading = asyncio.create_task(read())
        try:
            await asyncio.wait([reading])
        except asyncio.CancelledError:
            is_wanted = False
            self._stopping.add(stopping := asyncio.create_task(self._stop(ticket, reading)))
            stopping.add_done_callback(self._stopping.discard)
            raise
        reading.result()

    async def close(self) -> None:
        if self._stopping:
            await asyncio.wait(self._stopping, timeout=1)

    async def _stop(self, ticket: str, reading: asyncio.Task[None]) -> None:
        """The stop is repeated, because `llm` remembers only so many stops that have overtaken their requests."""
        retry_s = _FIRST_STOP_RETRY_S
        while not reading.done():
            with contextlib.suppress(RequestError):
                await self._triton.ask("llm", {"stop": True, "ticket": ticket})
            await asyncio.wait([reading], timeout=retry_s)
            retry_s = min(2 * retry_s, _LAST_STOP_RETRY_S)
        with contextlib.suppress(RequestError):
            reading.result()


def _to_deltas(response: OutputValues, ticket: str) -> Iterator[SequenceDelta]:
    num_samples = len(response["text_output"])

    def token_ids(name: str, sample: int) -> tuple[int, ...]:
        """The tensor is flattened, and has one padded row for each sample."""
        ids = response.get(name, [])
        width = len(ids) // num_samples
        return tuple(token for token in ids[sample * width : (sample + 1) * width] if token != NO_TOKEN)

    for sample in range(num_samples):
        values = {name: column[sample] for name, column in response.items() if name not in _PADDED_OUTPUTS}
        yield SequenceDelta(
            ticket=ticket,
            batch_index=values.get("batch_index", 0),
            sequence_index=values.get("sequence_index", 0),
            text=values["text_output"],
            finish_reason=values["finish_reason"],
            stop_reason=values.get("stop_reason", ""),
            num_input_tokens=values["num_input_tokens"],
            num_cached_tokens=values["num_cached_tokens"],
            num_output_tokens=values["num_output_tokens"],
            output_ids=token_ids("output_ids", sample),
            token_scores=values.get("token_scores", ""),
            prompt_scores=values.get("prompt_scores", ""),
            prompt_text=values.get("prompt_text", ""),
            num_reasoning_tokens=values.get("num_reasoning_tokens", 0),
            prompt_token_ids=token_ids("prompt_token_ids", sample),
            end_token_id=values.get("end_token_id", NO_TOKEN),
            used_seed=values.get("used_seed"),
            system_fingerprint=values.get("system_fingerprint", ""),
        )
