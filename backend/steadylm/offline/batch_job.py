"""One run of `steadylm batch`: it finds where the output file ends, and has a private server answer the rest."""

import asyncio
import contextlib
import io
import itertools
import resource
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from steadylm.config.settings import SETTINGS, Effect, Settings
from steadylm.gateway.middleware import max_body_bytes
from steadylm.gateway.upstream import TritonUpstream
from steadylm.launcher.tritonserver import raise_limits
from steadylm.offline.batch_input import BatchInput
from steadylm.offline.batch_output import DIGEST_LENGTH, BatchOutput, JobDigests
from steadylm.offline.batch_runner import BatchRunner
from steadylm.offline.private_server import PrivateServer
from steadylm.offline.retry import Retrier, max_in_flight
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fingerprint import digest_json
from steadylm.protocol.response import ServerInfo
from steadylm.system.errors import SetupError

_LOG_PERIOD_S = 10
_SPARE_FILES = 64
_show = partial(tqdm.write, file=sys.stderr)


@dataclass(frozen=True)
class BatchSummary:
    num_lines: int
    num_resumed: int
    """The lines that earlier runs had written."""
    num_errors: int
    first_error: str
    seconds: float
    """Without starting and stopping the server."""


def run_batch(settings: Settings, input_path: Path, output_path: Path) -> BatchSummary:
    """Raises `SetupError` if the job cannot start or cannot go on. The lines that it has written remain valid."""
    with contextlib.ExitStack() as stack:
        max_image_bytes = settings.max_image_bytes if settings.takes_images else 0
        source = BatchInput(input_path, max_body_bytes(settings.max_prompt_bytes, max_image_bytes))
        stack.callback(source.close)
        output = stack.enter_context(contextlib.closing(BatchOutput(output_path)))
        output.check_input(source.digest[:DIGEST_LENGTH])
        raise_limits()  # each request in flight has a connection
        # A stored response could be continued only until the next kill, and the store would grow with the job.
        server = stack.enter_context(contextlib.closing(PrivateServer(settings, _show, "--response_store_bytes=0")))
        output.resume(_job_digests(source, settings, asyncio.run(_describe(server))))
        num_resumed, seconds = output.num_lines, 0.0
        if num_resumed < source.num_lines:
            if num_resumed:
                _show(f"Resuming: {output_path} has {num_resumed:,} of {source.num_lines:,} lines.")
            seconds = _answer_the_rest(server, settings, source, output)
        return BatchSummary(output.num_lines, num_resumed, output.num_errors, output.first_error, seconds)


async def _describe(server: PrivateServer) -> ServerInfo:
    triton = TritonUpstream(server.grpc_address, host="llm" if server.task == "generate" else "pooling")
    try:
        return ServerInfo.from_json((await triton.ask("llm", {"describe": True}))["description"][0])
    except RequestError as error:
        raise SetupError(f"The server has not given its fingerprint: {error}. The same command tries again.") from None
    finally:
        await triton.close()


def _job_digests(source: BatchInput, settings: Settings, server_info: ServerInfo) -> JobDigests:
    """Hashes the input, the settings and the model separately, so that an error can say which has changed."""
    parts = server_info.fingerprint_parts
    chosen = {name: value for name, value in parts.items() if name in SETTINGS and name != "tokenizer"}
    others = {name: value for name, value in parts.items() if name not in chosen}
    settings_digest = digest_json(chosen | settings.changed_values(Effect.LIMIT))
    model_digest = digest_json([others, dict(server_info.adapter_digests), server_info.model_name])
    return JobDigests(*(digest[:DIGEST_LENGTH] for digest in (source.digest, settings_digest, model_digest)))


def _answer_the_rest(server: PrivateServer, settings: Settings, source: BatchInput, output: BatchOutput) -> float:
    """Returns the seconds that the requests took."""
    max_connections = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 1)
    with _progress_bar(output.num_lines, source.num_lines) as bar:
        started_at_s = time.monotonic()
        concurrency = min(max_in_flight(settings), max_connections)
        runner = BatchRunner(server.gateway_address, Retrier(server, _show), concurrency, output.append, bar.update)
        try:
            asyncio.run(runner.run(itertools.islice(source.requests(), output.num_lines, None)))
            output.sync()
        except SetupError as error:
            done = f"{output.path} has {output.num_lines:,} of {source.num_lines:,} lines"
            raise SetupError(f"{error}\n{done}, and the same command on the same input resumes.") from None
        return time.monotonic() - started_at_s


class _LoggedBar(tqdm):  # type: ignore[type-arg]
    """A log cannot redraw a line, so it gets whole lines."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(self, file=sys.stderr)


def _progress_bar(num_done: int, num_lines: int) -> "tqdm[Any]":
    options: dict[str, Any] = {"initial": num_done, "total": num_lines, "unit": "line", "smoothing": 0, "miniters": 1}
    if sys.stderr.isatty():
        return tqdm(dynamic_ncols=True, **options)
    return _LoggedBar(mininterval=_LOG_PERIOD_S, file=io.StringIO(), **options)  # `file` gets a final line break
