"""Writes OpenAI's batch output format, in the input's order. The file is also the job's only record of its progress.

Each line's `id` holds the job's fingerprint and the line's place, so there is no second file to keep in step with it.
To resume, the lines are checked against the job, and an unfinished last line is cut off.
"""

import fcntl
import json
import os
import re
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from steadylm.system.errors import SetupError

DIGEST_LENGTH = 12
_DIGEST = f"([0-9a-f]{{{DIGEST_LENGTH}}})"
_FIRST_BYTES = b'{"id":"batch_req_'
_LINE_START = re.compile(rf'\{{"id":"batch_req_{_DIGEST * 3}_\d+"'.encode())
_LINE_SEPARATORS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
"""JSON allows these in a string, but readers such as Python's `splitlines` end a line at them."""
_SYNC_PERIOD_S = 5
_START_OVER = "give another --output, or delete this one to start over"


class Fingerprint(NamedTuple):
    """Hashes of all that a job's outputs depend on."""

    input: str
    settings: str
    model: str


_DIFFERENCES = Fingerprint(
    input="for another input, or the input has changed since",
    settings="with other values for the settings that affect answers",
    model="with another model, adapter or tokenizer, or by another version of steadylm or its libraries",
)


@dataclass(frozen=True)
class Outcome:
    """What becomes of one input line. `status` and `body` are the gateway's, if the line got that far."""

    custom_id: str | None
    status: int | None = None
    body: bytes = b""
    error: dict[str, str] | None = None


class BatchOutput:
    """Holds a lock on the file, which the kernel releases however this process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.num_lines = self.num_errors = 0
        self.first_error = ""
        self._job_id, self._synced_at_s = "", time.monotonic()
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            self._lock()
            self._check_is_batch_output()
        except SetupError:
            self.close()
            raise

    def resume(self, job: Fingerprint) -> None:
        """Counts the lines that the job has already written. If the file has anything else, it is left untouched."""
        self._job_id, size = "".join(job), 0
        with open(self._descriptor, "rb", closefd=False) as file:
            while head := file.readline(len(start := self._line_start())):
                if not start.startswith(head.rstrip(b"\0")):  # a power failure can leave zeros
                    raise self._foreign_line(head + file.readline(100), job)
                line = head + file.readline()
                if not line.endswith(b"\n"):
                    break
                try:
                    self._count(json.loads(line)["error"])
                except (ValueError, KeyError, TypeError):
                    raise self._foreign_line(line, job) from None
                size += len(line)
        if size < os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, size)

    def append(self, outcome: Outcome) -> None:
        """The gateway's JSON is on one line, and passes through unparsed."""
        response = b"null"
        if outcome.status is not None:
            request_id = _json(f"req_{self._job_id}_{self.num_lines + 1}")
            response = b'{"status_code":%d,"request_id":%b,"body":%b}' % (outcome.status, request_id, outcome.body)
        fields = _json(outcome.custom_id), response, _json(outcome.error)
        line = self._line_start() + b',"custom_id":%b,"response":%b,"error":%b}\n' % fields
        for character, escape in _LINE_SEPARATORS.items():
            line = line.replace(character, escape)
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:
            raise self._unwritable(error) from None
        self._count(outcome.error)
        if time.monotonic() - self._synced_at_s > _SYNC_PERIOD_S:
            self.sync()

    def sync(self) -> None:
        try:
            os.fsync(self._descriptor)
        except OSError as error:
            raise self._unwritable(error) from None
        self._synced_at_s = time.monotonic()

    def close(self) -> None:
        os.close(self._descriptor)

    def _lock(self) -> None:
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise SetupError(f"{self.path} is not a regular file, which a batch needs in order to resume.")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another steadylm batch is writing {self.path}; wait for it, or stop it first.") from None
        except OSError as error:
            raise SetupError(
                f"{self.path} cannot be locked ({error.strerror}); write to another file system."
            ) from None

    def _line_start(self) -> bytes:
        return f'{{"id":"batch_req_{self._job_id}_{self.num_lines + 1}"'.encode()

    def _count(self, error: dict[str, str] | None) -> None:
        if error:
            self.first_error = self.first_error or error["message"]
            self.num_errors += 1
        self.num_lines += 1

    def _check_is_batch_output(self) -> None:
        """This needs no fingerprint, so a wrong path is refused before any model is downloaded."""
        head = os.pread(self._descriptor, len(_FIRST_BYTES), 0)
        if head and not (head.strip(b"\0") and _FIRST_BYTES.startswith(head.rstrip(b"\0"))):
            raise self._unrelated()

    def _unrelated(self) -> SetupError:
        return SetupError(f"{self.path} exists, and is not the output of a steadylm batch; give another --output.")

    def _foreign_line(self, line: bytes, job: Fingerprint) -> SetupError:
        if not self.num_lines:
            if not (match := _LINE_START.match(line)):
                return self._unrelated()
            for theirs, ours, difference in zip(match.groups(), job, _DIFFERENCES, strict=True):
                if theirs.decode() != ours:
                    return SetupError(f"{self.path} was written {difference}; {_START_OVER}.")
        return SetupError(
            f"Line {self.num_lines + 1} of {self.path} is not what the batch wrote there;"
            " delete it and the lines after it to resume from there, or give another --output."
        )

    def _unwritable(self, error: OSError) -> SetupError:
        return SetupError(f"{self.path} cannot be written: {error.strerror}.")


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
