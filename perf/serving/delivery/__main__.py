"""`python -m perf.serving.delivery`."""

import itertools
import os
import queue
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import grpc
from tritonclient.grpc import service_pb2_grpc

from perf.serving.delivery.stand_in import STEP_S
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.raw_grpc import raw_request
from tests.support.server import Server, running_server

_STREAMS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 256, 128, 512
_TARGET_RATE, _TARGET_GAP_S = 12_000, 0.5


@dataclass
class _Stream:
    sent_at_s: float
    responses: list[tuple[float, int]] = field(default_factory=list)
    """When each came, and its tokens."""


def _drive(server: Server, seconds: float) -> list[_Stream]:
    """A closed loop, whose clients join one by one over the length of a request, as they would not end together."""
    streams: list[_Stream] = []
    turns, began_at_s = queue.SimpleQueue[bool](), time.monotonic()

    def requests() -> Iterator[Any]:
        for index in itertools.count():
            if index < _STREAMS:
                time.sleep(max(began_at_s + index * _OUTPUT_TOKENS * STEP_S / _STREAMS - time.monotonic(), 0))
            elif not turns.get() or time.monotonic() > began_at_s + seconds:
                return
            fields = {"input_ids": random.choices(range(1000), k=_PROMPT_TOKENS), "max_tokens": _OUTPUT_TOKENS}
            request = raw_request(
                "ensemble", fields | dict.fromkeys(("stream", "ignore_eos", "return_num_output_tokens"), True)
            )
            request.id = str(index)
            streams.append(_Stream(time.monotonic()))
            yield request

    with grpc.insecure_channel(server.grpc) as channel:
        for message in service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            requests(), timeout=seconds + 120
        ):
            if message.error_message:
                raise click.ClickException(message.error_message)
            response = message.infer_response
            contents = dict(
                zip((output.name for output in response.outputs), response.raw_output_contents, strict=True)
            )
            streams[int(response.id)].responses.append(
                (time.monotonic(), int.from_bytes(contents["num_output_tokens"], "little"))
            )
            if response.parameters["triton_final_response"].bool_param:
                turns.put(True)
    return streams


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="A hub name or a folder, for its tokenizer.")
@click.option("--seconds", type=click.IntRange(1, 600), default=30, help="How long to measure, once all have joined.")
def main(model: str, seconds: int) -> None:
    """Stream from a stand-in engine that makes 12,800 tokens a second. Keep the machine otherwise idle."""
    ramp_s = _OUTPUT_TOKENS * STEP_S + 1
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text("from perf.serving.delivery.stand_in import plant\nplant()\n")
        environment = {"PYTHONPATH": f"{folder}:{os.getcwd()}"}
        with running_server(
            model, "--device=cpu", "--kernels=reference", "--threads=1", environment=environment
        ) as server:
            streams = _drive(server, ramp_s + seconds)
    if any(sum(tokens for _, tokens in stream.responses) != _OUTPUT_TOKENS for stream in streams):
        raise click.ClickException("a stream got the wrong number of tokens")

    start_s = streams[0].sent_at_s + ramp_s
    window = [tokens for stream in streams for at_s, tokens in stream.responses if start_s <= at_s < start_s + seconds]
    firsts_ms = [1000 * (stream.responses[0][0] - stream.sent_at_s) for stream in streams]
    gap_s = max(b[0] - a[0] for stream in streams for a, b in itertools.pairwise(stream.responses))
    merged = sum(stream.responses[0][1] != 1 for stream in streams)
    click.echo(
        f"{sum(window) / seconds:,.0f} tokens/s in {len(window) / seconds:.0f} responses/s, over {_STREAMS} streams"
    )
    click.echo(f"First token: median {statistics.median(firsts_ms):.0f} ms, longest {max(firsts_ms):.0f} ms")
    click.echo(f"First tokens that waited for another: {merged} of {len(streams)}")
    click.echo(f"Longest gap: {gap_s:.3f} s")
    raise SystemExit(sum(window) / seconds < _TARGET_RATE or gap_s > _TARGET_GAP_S or merged > 0)


if __name__ == "__main__":
    main()
