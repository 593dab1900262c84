"""Writes OpenAI's batch output format, in the input's order. The file is also the job's only record of its progress.

Each line's `id` holds the job's digests and the line's place, so there is no second file to keep in step with it.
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
_LINE_START = re.compile(rf'\{{"id":"batch_req_{_DIGEST}_{_DIGEST}_{_DIGEST}_\d+"'.encode())
_EARLIER_LINE_START = re.compile(rf'\{{"id":"batch_req_{_DIGEST * 3}_1"'.encode())
"""Before servers had fingerprints, a job's digests covered steadylm's source text, and had nothing between them."""
_MAX_ID_BYTES = 100
_LINE_SEPARATORS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
"""JSON allows these in a string, but readers such as Python's `splitlines` end a line at them."""
_SYNC_PERIOD_S = 5
_START_OVER = "give another --output, or delete this one to start over"


class JobDigests(NamedTuple):
    """All that a job's outputs depend on."""

    input: str
    settings: str
    model: str


_DIFFERENCES = JobDigests(
    input="for another input, or the input has changed since",
    settings="with other values for the settings that affect answers, or on another kind of device",
    model="with another model, adapter or tokenizer, or with another version of the arithmetic or of a library",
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

    def check_input(self, input_digest: str) -> None:
        """Refuses what shows before a server has started: the output of another input, or of an earlier version."""
        head = os.pread(self._descriptor, _MAX_ID_BYTES, 0)
        match = _LINE_START.match(head) or _EARLIER_LINE_START.match(head)
        if match and match[1].decode() != input_digest:
            raise self._other_job(_DIFFERENCES.input)
        if match and match.re is _EARLIER_LINE_START:
            with open(self._descriptor, "rb", closefd=False) as file:
                count = sum(line.endswith(b"\n") for line in file)
            raise SetupError(
                f"{self.path} was written by an earlier version of steadylm, whose answers may differ, so it cannot be"
                f" resumed. It keeps its {count:,} complete lines, which answer the input's first {count:,} requests;"
                " give any others to a new job with another --output, or delete this one to start over."
            )

    def resume(self, job: JobDigests) -> None:
        """Counts the lines that the job has already written. If the file has anything else, it is left untouched."""
        self._job_id, size = "_".join(job), 0
        with open(self._descriptor, "rb", closefd=False) as file:
            while head := file.readline(len(start := self._line_start())):
                if not start.startswith(head.rstrip(b"\0")):  # a power failure can leave zeros
                    raise self._foreign_line(head + file.readline(_MAX_ID_BYTES), job)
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
        """This needs no digests, so a wrong path is refused before any model is downloaded."""
        head = os.pread(self._descriptor, len(_FIRST_BYTES), 0)
        if head and not (head.strip(b"\0") and _FIRST_BYTES.startswith(head.rstrip(b"\0"))):
            raise self._unrelated()

    def _unrelated(self) -> SetupError:
        return SetupError(f"{self.path} exists, and is not the output of a steadylm batch; give another --output.")

    def _foreign_line(self, line: bytes, job: JobDigests) -> SetupError:
        if not self.num_lines:
            if not (match := _LINE_START.match(line)):
                return self._unrelated()
            for theirs, ours, difference in zip(match.groups(), job, _DIFFERENCES, strict=True):
                if theirs.decode() != ours:
                    return self._other_job(difference)
        return SetupError(
            f"Line {self.num_lines + 1} of {self.path} is not what the batch wrote there;"
            " delete it and the lines after it to resume from there, or give another --output."
        )

    def _other_job(self, difference: str) -> SetupError:
        return SetupError(f"{self.path} was written {difference}; {_START_OVER}.")

    def _unwritable(self, error: OSError) -> SetupError:
        return SetupError(f"{self.path} cannot be written: {error.strerror}.")


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
