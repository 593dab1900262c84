"""sentence-transformers' modules.json, which lists the stages of an embedding model and the folder of each."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from steadylm.system.errors import SetupError, short_repr

MODULES_FILE = "modules.json"
_FOLDER_NAME = re.compile(r"(\w[\w.-]*)?")  # it cannot lead out of the model's folder, or be taken for a pattern


class Module(NamedTuple):
    kind: str
    """The name of one of sentence-transformers' classes, such as "Pooling". For any other class, its whole path."""
    path: str
    """The subfolder with the module's files. Empty for the model's own folder."""


def read_modules(folder: Path) -> list[Module]:
    """Returns nothing for a model that sentence-transformers did not save."""
    if not (file := folder / MODULES_FILE).exists():
        return []
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(file.read_bytes())]
    except OSError as error:
        raise SetupError(f"{file} cannot be read: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError):
        raise SetupError(f"{file} must hold a JSON list of objects, each with a type and a path.") from None
    for _, path in entries:
        if not _FOLDER_NAME.fullmatch(path):
            raise SetupError(f"{file} has the path {short_repr(path)}, which must be the name of a folder beside it.")
    return [
        Module(name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name, path)
        for name, path in entries
    ]


def module_configs(folder: Path) -> list[str]:
    """The config files of the modules that are in subfolders, as paths relative to `folder`."""
    return [f"{each.path}/config.json" for each in read_modules(folder) if each.kind in ("Pooling", "Dense")]


def module_weights(folder: Path) -> list[str]:
    return [f"{each.path}/model.safetensors" for each in read_modules(folder) if each.kind == "Dense"]
