"""Model repositories as earlier releases wrote them."""

import shutil
from pathlib import Path

RELEASED = Path(__file__).parent.parent / "fixtures" / "repository_0.1.0"
"""Never regenerate it: operators have such copies."""


def released_repository(folder):
    return shutil.copytree(RELEASED, folder / "repository")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
