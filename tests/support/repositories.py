"""Model repositories as earlier releases wrote them."""

import shutil
from pathlib import Path

RELEASED = Path(__file__).parent.parent / "released" / "0.1.0-repository"
"""The model repository that release 0.1.0 wrote. Never regenerate it, because operators have such copies."""


def copy_released_repository(folder):
    return shutil.copytree(RELEASED, folder / "repository")


def read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
