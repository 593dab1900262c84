"""The folders from which the operator lets a running server read new adapters or weights."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from steadylm.system.errors import SetupError, short_repr


class AllowedFolders:
    """A path is judged by where it leads, after its symbolic links and its `..`."""

    def __init__(self, setting: str, value: str | None) -> None:
        """`value` is that of the setting: paths with `:` between them."""
        self._setting = setting
        self._folders = [_resolve(each) for each in (value or "").split(":") if each]

    def __bool__(self) -> bool:
        return bool(self._folders)

    def __contains__(self, path: Path) -> bool:
        """`path` must be resolved already."""
        return any(map(path.is_relative_to, self._folders))

    def find_folder(self, path: str) -> Path:
        """The refusal of a path outside does not tell whether it exists."""
        if "\0" in path or (folder := _resolve(path)) not in self:
            raise self._outside_error(path)
        if not os.path.isdir(folder):
            raise SetupError(f"{short_repr(path, 200)} is not a folder on the server's machine.")
        return folder

    def open(self, path: Path) -> BinaryIO:
        """Checks the file that was really opened, as a link can change between a check and a read."""
        handle = os.open(path, os.O_PATH)  # this reads nothing, and does not wait for a pipe's writer
        try:
            opened = f"/proc/self/fd/{handle}"
            if Path(os.readlink(opened)) not in self:
                raise self._outside_error(str(path))
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise SetupError(f"{path} is not a regular file.")
            return open(path, "rb", opener=lambda _, flags: os.open(opened, flags))
        finally:
            os.close(handle)

    def _outside_error(self, path: str) -> SetupError:
        folders = ":".join(map(str, self._folders))
        return SetupError(f"{short_repr(path, 200)} leads outside of {self._setting}, which is {folders}.")


def _resolve(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
