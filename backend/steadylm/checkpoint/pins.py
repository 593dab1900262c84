"""Pins a server's model: after any restart inside the server it reads the same files, or fails and names the file.

Pinning a file records its size, inode and timestamps, which takes no time. A background thread then hashes it. A file
whose stamp has moved is still accepted if its hash has not, so `touch` and an identical copy are harmless.
The fingerprint uses the same hashes.

The records are in an in-memory file that the server's first process holds, so they last exactly as long as the server.
Its other processes reach that file through `PINS_VARIABLE`. LoRA adapters are small, and `lora.py` copies them instead.
A model that is within `weights_update_dir` is expected to be overwritten, so it is copied too, and the copy is pinned.
"""

import contextlib
import fcntl
import glob
import json
import os
import struct
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from steadylm.checkpoint.allowed_folders import AllowedFolders
from steadylm.checkpoint.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint
from steadylm.checkpoint.file_digests import file_digest, tensor_digests
from steadylm.checkpoint.hub import find_folder, is_folder, open_checkpoint, open_draft, short_name
from steadylm.checkpoint.module_list import MODULES_FILE, module_configs, module_weights
from steadylm.checkpoint.snapshot import CONFIG_FILES, TOKENIZER_FILES, copy_checkpoint
from steadylm.config.settings import DEFAULT_REVISION, Settings
from steadylm.system.errors import SetupError
from steadylm.system.temporary_folder import create_temporary_folder, is_in_temporary_folder

PINS_VARIABLE = "STEADYLM_PINS"

_MEMFD_NAME = "steadylm-pins"
_SERVER_PID_KEY, _TEMPORARY_FOLDER_KEY = "server pid", "temporary folder"
_POOLING_FILES = (MODULES_FILE, "sentence_*_config.json", "config_sentence_transformers.json")


class ModelChangedError(SetupError):
    """A pinned file is no longer what the server started with. Trying again will not help."""

    def __init__(self, path: Path | str, change: str) -> None:
        super().__init__(
            f"{path} {change}, and a server never changes its model while it runs;"
            " start steadylm again to serve the files as they are now."
        )


class Reader(StrEnum):
    """Each checks only the files that it reads. So an engine can restart after the tokenizer has changed."""

    TOKENIZER = "tokenizer"
    ENGINE = "engine"


class _Stamp(NamedTuple):
    size: int
    inode: int
    modified_ns: int
    changed_ns: int
    """Unlike `modified_ns`, no program can set this back. But `chmod` and `chown` move it too."""

    @classmethod
    def of(cls, path: str) -> "_Stamp":
        status = os.stat(path)
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class Pins:
    """A table that only grows, a line for each record. The first record of a key wins, so writing needs no lock."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    @classmethod
    def of_server(cls) -> "Pins":
        """Outside a server, as in a benchmark, this returns an empty table of its own."""
        return cls(os.fdopen(_open_table(os.environ.get(PINS_VARIABLE)), "ab", buffering=0))

    def __del__(self) -> None:
        self._file.close()

    def pin(self, settings: Settings, reader: Reader) -> Settings:
        """Fetches and pins what `reader` reads, or checks it if it is pinned already.

        Returns settings that name folders, so that no later process needs the hub or this working directory.
        """
        resolved = self._resolve_folders(settings)
        self.check(resolved, reader)
        if reader is Reader.ENGINE:
            resolved = self._fetch_weights(settings, resolved)
            self.check(resolved, reader)
        for name, list_patterns in _file_groups(resolved, reader).items():
            self._set_default(f"{reader} {name}", partial(self._stamp_and_hash, list_patterns))
        return resolved

    def check(self, settings: Settings, reader: Reader) -> dict[str, _Stamp]:
        """Raises `ModelChangedError`, or returns the files' present stamps. `settings` must come from `pin`."""
        records = self._read()
        pinned: dict[str, _Stamp] = {}
        present: dict[str, _Stamp] = {}
        for name in _file_groups(settings, reader):
            patterns, stamps = records.get(f"{reader} {name}", ([], {}))
            pinned |= {path: _Stamp(*stamp) for path, stamp in stamps.items()}
            present |= _stamp_files(patterns)
        for path in sorted(pinned.keys() | present.keys()):  # first what shows without reading a file
            if path not in present:
                raise ModelChangedError(path, "has been removed since the server started")
            if path not in pinned:
                raise ModelChangedError(path, "has been added since the server started")
            if present[path].size != pinned[path].size:
                raise ModelChangedError(path, "has changed since the server started")
        for path, stamp in pinned.items():
            if present[path] != stamp:
                self._compare_contents(path, records.get(_digest_key(path, stamp)))
        return present

    @contextlib.contextmanager
    def reading(self, settings: Settings, reader: Reader) -> Iterator[None]:
        """Checks the files, and afterwards that nothing has written to them meanwhile, even to put them back."""
        before = self.check(settings, reader)
        yield
        after = _stamp_files([glob.escape(path) for path in before])
        for path, stamp in before.items():
            if path not in after or after[path]._replace(changed_ns=0) != stamp._replace(changed_ns=0):
                raise SetupError(f"{path} was written to while it was being loaded; start again once it is complete.")

    def digest(self, path: Path | str) -> str:
        """Returns a digest of the file's contents. A server hashes a file once, and concurrent callers wait for it."""
        stamp = _Stamp.of(str(path))
        key = _digest_key(str(path), stamp)
        with self._locking(key):
            if (digest := self._read().get(key)) is None:
                digest = _content_digest(Path(path))
                if _Stamp.of(str(path)) == stamp:
                    self._append(key, digest)
        return str(digest)

    def tensor_digests(self, files: Iterable[Path]) -> list[str]:
        """Like `file_digests.tensor_digests`, but it reuses the hashes that this server has already computed."""
        return sorted(each for file in files for each in self.digest(file).split())

    def has_temporary_folder(self) -> bool:
        return _TEMPORARY_FOLDER_KEY in self._read()

    def temporary_folder(self) -> Path:
        """A private folder that the server's processes share, and that is removed when the server ends."""
        server_pid = self._read().get(_SERVER_PID_KEY, os.getpid())
        try:
            return Path(self._set_default(_TEMPORARY_FOLDER_KEY, lambda: str(create_temporary_folder(server_pid))))
        except OSError as error:
            raise SetupError(f"Updates need a folder in TMPDIR, and none can be made: {error}.") from None

    def _resolve_folders(self, settings: Settings) -> Settings:
        """A hub branch keeps the commit, and a symbolic link the folder, that it had at first."""

        def folder(name: str, revision: str) -> str:
            key = f"folder {name} {revision}"
            return str(self._set_default(key, lambda: str(find_folder(name, revision=revision).resolve())))

        tokenizer_revision = settings.revision if settings.tokenizer == settings.model else DEFAULT_REVISION
        model = folder(settings.model, settings.revision)
        tokenizer = settings.tokenizer and folder(settings.tokenizer, tokenizer_revision)
        first_name = self._set_default(f"name {settings.model}", lambda: short_name(settings.model))
        served_name = settings.served_model_name or first_name
        may_be_overwritten = Path(model) in AllowedFolders("weights_update_dir", settings.weights_update_dir)
        if may_be_overwritten and self._was_folder(settings.model) and not is_in_temporary_folder(Path(model)):
            copy = self._copy_once(model, served_name)
            model, tokenizer = copy, copy if tokenizer == model else tokenizer
        return replace(
            settings,
            model=model,
            revision=DEFAULT_REVISION,
            served_model_name=served_name,
            tokenizer=tokenizer,
        )

    def _was_folder(self, model: str) -> bool:
        """Whether `model` was a folder at first, and not a hub name. A folder that is copied may be deleted later."""
        return bool(self._set_default(f"is folder {model}", lambda: is_folder(model)))

    def _copy_once(self, model: str, served_name: str) -> str:
        """Each served model has its own copy, so that one that is loaded later gets the files as they are then."""

        def copy() -> str:
            folder = tempfile.mkdtemp(dir=self.temporary_folder())
            copy_checkpoint(Path(model), Path(folder))
            return folder

        with open(self.temporary_folder() / "copying", "w") as lock:  # a plain tritonserver loads its models together
            fcntl.flock(lock, fcntl.LOCK_EX)
            return str(self._set_default(f"copy {model} {served_name}", copy))

    def _fetch_weights(self, given: Settings, resolved: Settings) -> Settings:
        """Returns `resolved` with the draft model's folder."""
        if self._was_folder(given.model):
            target = open_checkpoint(resolved.model, weights=True)
        else:  # the hub's cache names a snapshot after its commit
            target = open_checkpoint(given.model, weights=True, revision=Path(resolved.model).name)

        if given.speculative_decoding_type != "DraftTarget":
            return resolved

        def draft_folder() -> str:
            draft = open_draft(target, given)
            assert draft
            return str(draft.folder.resolve())

        key = f"draft {given.speculative_model} {resolved.model}"
        return replace(resolved, speculative_model=self._set_default(key, draft_folder))

    def _stamp_and_hash(self, list_patterns: Callable[[], list[str]]) -> tuple[list[str], dict[str, _Stamp]]:
        patterns = list_patterns()
        stamps = _stamp_files(patterns)

        def hash_files() -> None:
            for path in sorted(stamps, key=lambda path: stamps[path].size):
                with contextlib.suppress(OSError):  # whoever reads the file will report this
                    self.digest(path)

        threading.Thread(target=hash_files, daemon=True).start()
        return patterns, stamps

    def _compare_contents(self, path: str, pinned_digest: str | None) -> None:
        if not pinned_digest:
            raise ModelChangedError(path, "was modified before the server had finished hashing it")
        try:
            is_same = self.digest(path) == pinned_digest
        except OSError as error:
            raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
        if not is_same:
            raise ModelChangedError(path, "has changed since the server started")

    @contextlib.contextmanager
    def _locking(self, key: str) -> Iterator[None]:
        """Locks `key` against other threads and processes, by one byte of the table's file. A crash releases it."""
        request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, zlib.crc32(key.encode(errors="replace")), 1, 0)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # in a sandbox without such locks, a file is only hashed twice
                file = stack.enter_context(open(f"/proc/self/fd/{self._file.fileno()}", "ab", buffering=0))
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW, request)
            yield

    def _set_default(self, key: str, make_value: Callable[[], Any]) -> Any:
        if key not in self._read():
            self._append(key, make_value())
        return self._read()[key]

    def _append(self, key: str, value: Any) -> None:
        self._file.write(json.dumps([key, value]).encode() + b"\n")

    def _read(self) -> dict[str, Any]:
        descriptor = self._file.fileno()
        *lines, _unfinished = os.pread(descriptor, os.fstat(descriptor).st_size, 0).split(b"\n")
        return dict(map(json.loads, reversed(lines)))


def _content_digest(path: Path) -> str:
    """Returns the file's SHA-256, or for a safetensors file its tensors' digests, with spaces between them."""
    if path.suffix == ".safetensors":
        with contextlib.suppress(SetupError):  # whoever loads a damaged file will report it
            return " ".join(tensor_digests([path]))
    return file_digest(path)


def _digest_key(path: str, stamp: _Stamp) -> str:
    return f"digest {path} {tuple(stamp)}"


def _file_groups(settings: Settings, reader: Reader) -> dict[str, Callable[[], list[str]]]:
    """Maps a name for each group of files to a function that lists their glob patterns, which may need to read them."""
    groups: dict[str, Callable[[], list[str]]]
    if reader is Reader.TOKENIZER:
        tokenizer = settings.tokenizer or settings.model
        groups = {
            f"config {settings.model}": partial(_config_patterns, settings.model),
            f"vocabulary {tokenizer}": partial(_patterns, tokenizer, "config.json", *TOKENIZER_FILES),
        }
        file = settings.chat_template
    else:
        groups = {f"checkpoint {settings.model}": partial(_checkpoint_patterns, settings.model)}
        if settings.speculative_decoding_type == "DraftTarget":
            for folder in (settings.model, str(settings.speculative_model)):
                groups[f"checkpoint {folder}"] = partial(_checkpoint_patterns, folder)
                groups[f"vocabulary {folder}"] = partial(_patterns, folder, "tokenizer.json")  # the two are compared
        file = settings.tile_table
    if file:  # a value that names no file, such as a template's text, makes an empty group
        path = os.path.abspath(os.path.expanduser(file))
        groups[f"file {path}"] = partial(list, [glob.escape(path)] if os.path.isfile(path) else [])
    return groups


def _checkpoint_patterns(folder: str) -> list[str]:
    shards = [glob.escape(path.name) for path in Checkpoint.open(Path(folder)).weight_files()]
    return [
        *_config_patterns(folder),
        *_patterns(folder, INDEX_FILE, SINGLE_FILE, *shards, *module_weights(Path(folder))),
    ]


def _config_patterns(folder: str) -> list[str]:
    return _patterns(folder, *CONFIG_FILES, *_POOLING_FILES, *module_configs(Path(folder)))


def _patterns(folder: str, *names: str) -> list[str]:
    return [os.path.join(glob.escape(folder), name) for name in names]


def _stamp_files(patterns: list[str]) -> dict[str, _Stamp]:
    stamps = {}
    for pattern in patterns:
        for path in glob.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # a link to nothing
                stamps[path] = _Stamp.of(path)
    return stamps


def hold_pins(address: str | None = None, server_pid: int | None = None) -> None:
    """Keeps a new table, or the one at `address`, for as long as this process runs. Its children will use it too."""
    os.environ[PINS_VARIABLE] = f"/proc/{os.getpid()}/fd/{_open_table(address)}"
    Pins.of_server()._append(_SERVER_PID_KEY, server_pid or os.getpid())


def hold_pins_with_siblings() -> None:
    """For the models of a plain tritonserver. The first to load makes a table, and the others join it."""
    parent = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a sandbox that cannot lock this folder
            fcntl.flock(parent, fcntl.LOCK_EX)
        hold_pins(next(_siblings_tables(), None), os.getppid())
    finally:
        os.close(parent)


def _siblings_tables() -> Iterator[str]:
    for status in glob.glob("/proc/[0-9]*/status"):
        with contextlib.suppress(OSError):  # the process has ended
            if b"\nPPid:\t%d\n" % os.getppid() in Path(status).read_bytes():
                links = glob.glob(f"{os.path.dirname(status)}/fd/*")
                yield from (link for link in links if _MEMFD_NAME in os.path.realpath(link))


def _open_table(address: str | None) -> int:
    descriptor = os.open(address, os.O_RDWR) if address else os.memfd_create(_MEMFD_NAME)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor
