"""Reads a file in OpenAI's batch format a line at a time. Each line becomes a request, or the reason why it is none."""

import codecs
import contextlib
import hashlib
import io
import json
import os
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from steadylm.gateway.paths import canonical_path
from steadylm.system.errors import SetupError, did_you_mean, short_repr

_GENERATION_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_URLS = (*_GENERATION_URLS, "/v1/embeddings", "/v1/rerank", "/v1/score")
_OTHER_SPELLINGS = ("/rerank", "/v2/rerank", "/score")
_FIELDS = ("custom_id", "method", "url", "body")
_ENVELOPE_CHARACTERS = 2**16
_PADDING = "\ufeff\x1a\0\xa0 \t\n"  # with the byte order marks of joined files, and what old tools end a file with
_UNDECODED = "\ud800"  # valid text never decodes to a surrogate
_MARK_UNDECODED = "steadylm.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class BatchRequest:
    line_number: int
    custom_id: str
    url: str
    body: bytes


@dataclass(frozen=True)
class BadLine:
    line_number: int
    custom_id: str | None
    code: str
    message: str


class _Refusal(Exception):
    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class BatchInput:
    """The file is read twice: first for `num_lines` and `digest`, and then for its requests.

    Blank lines do not count, and neither the encoding nor the line ends change the digest.
    """

    def __init__(self, path: Path, max_body_bytes: int) -> None:
        self.path, self._max_body_bytes = path, max_body_bytes
        self._max_characters = max_body_bytes + _ENVELOPE_CHARACTERS
        try:
            file = _open_seekable(path)
        except OSError as error:
            raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
        head = os.pread(file.fileno(), 4, 0)
        self._text = io.TextIOWrapper(file, json.detect_encoding(head), _MARK_UNDECODED)
        self._stamp = self._read_stamp()
        if head.startswith(b"\x1f\x8b"):
            raise SetupError(f"{path} is compressed; unpack it, or pipe `zcat` into `--input -`.")
        self.num_lines, digest = 0, hashlib.sha256()
        for _, text in self._lines():
            self.num_lines += 1
            digest.update(f"{text}\n".encode(errors="surrogatepass"))
        self.digest = digest.hexdigest()
        if not self.num_lines:
            raise SetupError(f"{path} is empty; it needs one request on each line.")

    def requests(self) -> Iterator[BatchRequest | BadLine]:
        """The ids that have been seen are kept in a temporary database on disk, so that memory stays flat."""
        with contextlib.closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE ids (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for number, text in self._lines():
                custom_id = None
                try:
                    fields = self._parse(text)
                    custom_id = _string_field(fields, "custom_id")
                    _check_unique(custom_id, number, seen)
                    request = BatchRequest(number, custom_id, *self._url_and_body(fields))
                except _Refusal as refusal:
                    yield BadLine(number, custom_id, refusal.code, str(refusal))
                else:
                    yield request

    def close(self) -> None:
        self._text.close()

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line that is not blank, with its number. Of a line over the limit, only the start is kept."""
        self._text.seek(0)
        number = 0
        while text := self._read_line():
            number += 1
            if len(rest := text) > self._max_characters:
                while rest and not rest.endswith("\n"):
                    rest = self._read_line()
                yield number, text
            elif text := text.strip(_PADDING):
                yield number, text

    def _read_line(self) -> str:
        text = self._text.readline(self._max_characters + 1)
        if self._read_stamp() != self._stamp:
            raise SetupError(f"{self.path} was written to while the batch was reading it.")
        return text

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._text.fileno())
        return status.st_size, status.st_mtime_ns

    def _parse(self, text: str) -> dict[str, Any]:
        if len(text) > self._max_characters:
            raise self._too_large()
        if _UNDECODED in text:
            raise _Refusal("it is neither UTF-8 nor UTF-16; save the file as UTF-8", "invalid_json_line")
        advice = "write each request as one JSON object on a line of its own"
        try:
            fields = json.loads(text)
        except json.JSONDecodeError as error:
            problem = f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
            raise _Refusal(f"{problem}; {advice}", "invalid_json_line") from None
        except (ValueError, RecursionError):
            raise _Refusal("it is nested too deeply, or has too long a number", "invalid_json_line") from None
        if not isinstance(fields, dict):
            raise _Refusal(f"it is not a JSON object; {advice}", "invalid_json_line")
        return fields

    def _url_and_body(self, fields: dict[str, Any]) -> tuple[str, bytes]:
        for name, value in fields.items():
            if name not in _FIELDS and value is not None:
                hint = did_you_mean(name, _FIELDS)
                raise _Refusal(f"{short_repr(name)} is not a known field{hint}; a line has {', '.join(_FIELDS)}")
        if fields.get("method") not in (None, "POST", "post"):
            raise _Refusal(f"method must be POST, not {short_repr(fields['method'])}")
        given_url = _string_field(fields, "url")
        if (url := canonical_path(given_url)) not in (*_URLS, *_OTHER_SPELLINGS):
            raise _Refusal(f"url must be one of {', '.join(_URLS)}, not {short_repr(given_url)}", "invalid_url")
        if not isinstance(body := fields.get("body"), dict):
            raise _Refusal("body is required" if body is None else f"body must be an object, not {short_repr(body)}")
        if body.get("stream") not in (None, False):
            raise _Refusal("stream must be false, as a batch has one answer for each line")
        if url in _GENERATION_URLS and body.get("seed") is None:
            body = body | {"seed": _seed_for(fields["custom_id"])}
        if len(data := _encode(body)) > self._max_body_bytes:
            raise self._too_large()
        return url, data

    def _too_large(self) -> _Refusal:
        limit = f"the limit of {self._max_body_bytes} bytes, which grows with max_prompt_bytes and max_image_bytes"
        return _Refusal(f"it is over {limit}", "request_too_large")


def _open_seekable(path: Path) -> BinaryIO:
    """A pipe is copied to a temporary file."""
    source = open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb")  # noqa: SIM115
    if stat.S_ISREG(os.fstat(source.fileno()).st_mode):
        return source
    with source:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(source, copy)
        copy.flush()
        return copy


def _string_field(fields: dict[str, Any], name: str) -> str:
    if (value := fields.get(name)) is None:
        raise _Refusal(f"{name} is required")
    if not isinstance(value, str):
        raise _Refusal(f"{name} must be a string, not {short_repr(value)}")
    return value


def _check_unique(custom_id: str, line_number: int, seen: sqlite3.Connection) -> None:
    digest = hashlib.sha256(_encode(custom_id)).digest()[:16]
    if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (digest, line_number)).rowcount:
        (first,) = seen.execute("SELECT line FROM ids WHERE digest = ?", (digest,)).fetchone()
        raise _Refusal(f"custom_id {short_repr(custom_id)} is already that of line {first}", "duplicate_custom_id")


def _seed_for(custom_id: str) -> int:
    """The server would draw a random seed, and a resumed job would then differ from an undisturbed one."""
    return int.from_bytes(hashlib.sha256(_encode(custom_id)).digest()[:8])


def _encode(value: object) -> bytes:
    """A lone surrogate becomes the escape that it came from, for the gateway to refuse."""
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    except RecursionError:
        raise _Refusal("it is nested too deeply", "invalid_json_line") from None
