"""SHA-256 digests of a model's files. A safetensors file is hashed tensor by tensor.

So several threads can share one large file, and a model's digest does not depend on how its tensors are sharded.
"""

import collections
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from steadylm.checkpoint.checkpoint import TensorInfo, damaged_file_error, read_headers
from steadylm.system.host import allowed_cores
from steadylm.system.worker import run_in_thread

_MAX_THREADS = 16
_CHUNK_BYTES = 2**20


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensor_digests(files: Iterable[Path]) -> list[str]:
    """Returns a digest of each tensor's name, dtype, shape and bytes, in sorted order.

    Raises OSError, or SetupError for a damaged file.
    """
    largest_first = sorted(read_headers(files).items(), key=lambda item: -item[1].size_bytes)
    remaining, digests = collections.deque(largest_first), []

    def hash_remaining() -> None:
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        while True:
            try:
                name, info = remaining.popleft()
            except IndexError:
                return
            digests.append(_tensor_digest(name, info, buffer))

    # Not a `ThreadPoolExecutor`, whose threads would keep a process that is told to end alive until they are done.
    for thread in [run_in_thread(hash_remaining) for _ in range(min(allowed_cores(), _MAX_THREADS))]:
        thread.result()
    return sorted(digests)


def _tensor_digest(name: str, info: TensorInfo, buffer: memoryview) -> str:
    """Reading and hashing both release the GIL."""
    digest = hashlib.sha256(json.dumps([name, info.dtype, info.shape], separators=(",", ":")).encode())
    with info.path.open("rb", buffering=0) as file:
        file.seek(info.offset)
        remaining_bytes = info.size_bytes
        while remaining_bytes:
            if not (size := file.readinto(buffer[:remaining_bytes])):
                raise damaged_file_error(info.path, "it ends within a tensor")
            digest.update(buffer[:size])
            remaining_bytes -= size
    return digest.hexdigest()
