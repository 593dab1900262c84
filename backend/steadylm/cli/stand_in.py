"""The folder that Triton is given: the operator's repository if Triton can load that in full, or else a stand-in."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from steadylm.cli.tritonserver import is_plain
from steadylm.serving.repository import write_repository
from steadylm.serving.upgrade import our_models, upgraded_configs


@contextlib.contextmanager
def loadable(repository: Path | None) -> Iterator[Path]:
    upgraded = {} if repository is None else upgraded_configs(repository)
    if repository is not None and not upgraded and is_plain(repository.absolute()):
        yield repository
        return
    with tempfile.TemporaryDirectory(prefix="steadylm-") as scratch:
        stand_in = Path(scratch, "model_repository")
        if repository is None:
            write_repository(stand_in, {})
        else:
            _mirror(repository.absolute(), stand_in, upgraded)
        yield stand_in


def _mirror(repository: Path, stand_in: Path, upgraded: Mapping[str, str]) -> None:
    """Links to everything but the upgraded configs."""
    ours = our_models(repository)
    stand_in.mkdir()
    for entry in repository.iterdir():
        if entry.name in ours:
            _link_files(entry, stand_in / entry.name)
        else:
            (stand_in / entry.name).symlink_to(entry)
    for name, text in upgraded.items():
        config = stand_in / name / "config.pbtxt"
        config.unlink()
        config.write_bytes(text.encode(errors="surrogateescape"))


def _link_files(model: Path, target: Path) -> None:
    """The version folders are our own, or Python would write its bytecode into the operator's."""
    target.mkdir()
    for entry in model.iterdir():
        if entry.is_dir() and entry.name.isdigit():
            _link_files(entry, target / entry.name)
        elif entry.name != "__pycache__":
            (target / entry.name).symlink_to(entry)
