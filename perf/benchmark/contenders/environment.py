"""A peer's own Python environment, and the models converted for it. Both outlast the checkout, in the cache folder."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from steadylm.system.errors import SetupError
from steadylm.system.host import cache_folder


@dataclass(frozen=True)
class Environment:
    name: str
    pip_commands: tuple[str, ...]
    """Run in order. pip's own settings choose the index."""

    @property
    def folder(self) -> Path:
        """Other pins give another folder, so nothing made by other versions is ever used."""
        return cache_folder("peers") / f"{self.name}-{_digest(*self.pip_commands, *sys.version_info[:2])}"

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def install(self) -> None:
        pip = ([str(self.python), "-m", "pip", *command.split()] for command in self.pip_commands)
        _make_once(self.folder, f"Installing {self.name}", [[sys.executable, "-m", "venv", self.folder], *pip])

    def convert(self, sources: Sequence[Path], form: str, command: Callable[[Path], Sequence[str | Path]]) -> Path:
        """`command` is given the folder to write to, and runs in it. It runs again only if a source has changed."""
        stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
        target = self.folder / "models" / f"{form}-{_digest(*stamps)}"
        _make_once(target, f"Converting the model to {form} for {self.name}", [command(target)])
        return target


def _make_once(folder: Path, what: str, commands: Sequence[Sequence[str | Path]]) -> None:
    finished, log_file = folder / ".finished", folder / "setup.log"
    if finished.exists():
        return
    print(f"{what}, once, in {folder}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted attempt has left
    folder.mkdir(parents=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with log_file.open("w") as log:
        for command in commands:
            if subprocess.run(command, stdout=log, stderr=log, env=variables, cwd=folder).returncode:
                last_lines = "\n".join(log_file.read_text(errors="replace").splitlines()[-15:])
                raise SetupError(f"{what} failed; leave that contender out, or see {log_file}:\n{last_lines}")
    finished.touch()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
