"""One run of `steadylm batch`: it finds where the output file ends, and has a private server answer the rest."""

import asyncio
import contextlib
import dataclasses
import hashlib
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

from steadylm.checkpoint.pins import hold_pins
from steadylm.config.settings import SETTINGS, Settings
from steadylm.gateway.middleware import max_body_bytes
from steadylm.launcher.model_files import prepare_model_files
from steadylm.launcher.tritonserver import raise_limits
from steadylm.offline.batch_input import BatchInput
from steadylm.offline.batch_output import DIGEST_LENGTH, BatchOutput, Fingerprint
from steadylm.offline.batch_runner import BatchRunner
from steadylm.offline.private_server import PrivateServer
from steadylm.offline.retry import Retrier, max_in_flight
from steadylm.replicas.config_hash import config_hash
from steadylm.system.errors import SetupError

_HASHED_WITH_THE_MODEL = ("model", "revision", "served_model_name", "tokenizer", "chat_template", "lora", "tile_table")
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
        hold_pins()
        settings = prepare_model_files(settings)  # so that the server reads the files that are hashed
        output.resume(_fingerprint(source, settings))
        num_resumed, seconds = output.num_lines, 0.0
        if num_resumed < source.num_lines:
            if num_resumed:
                _show(f"Resuming: {output_path} has {num_resumed:,} of {source.num_lines:,} lines.")
            seconds = _answer_the_rest(settings, source, output)
        return BatchSummary(output.num_lines, num_resumed, output.num_errors, output.first_error, seconds)


def _fingerprint(source: BatchInput, settings: Settings) -> Fingerprint:
    """`config_hash` covers the settings too. Their own hash lets an error tell the two apart."""
    values = {
        name: value
        for name, value in dataclasses.asdict(settings).items()
        if SETTINGS[name].affects_answers and name not in _HASHED_WITH_THE_MODEL and value != SETTINGS[name].default
    }
    digests = source.digest, hashlib.sha256(repr(values).encode()).hexdigest(), config_hash(settings)
    return Fingerprint(*(digest[:DIGEST_LENGTH] for digest in digests))


def _answer_the_rest(settings: Settings, source: BatchInput, output: BatchOutput) -> float:
    """Returns the seconds that the requests took."""
    raise_limits()  # each request in flight has a connection
    max_connections = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 1)
    # A stored response could be continued only until the next kill, and the store would grow with the job.
    server = PrivateServer(settings, _show, "--response_store_bytes=0")
    with contextlib.closing(server), _progress_bar(output.num_lines, source.num_lines) as bar:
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
