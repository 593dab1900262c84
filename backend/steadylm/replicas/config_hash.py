"""A replica's fingerprint: a hash of all that its answers depend on. A request resumes only on an equal fingerprint."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from steadylm.checkpoint.lora import open_lora_adapters
from steadylm.checkpoint.pins import Pins, Reader, file_digest
from steadylm.config.settings import SETTINGS, Settings
from steadylm.gateway.triton_client import ANONYMOUS
from steadylm.gateway.upstream import Upstream
from steadylm.kernels.cuda.tile_table import read_tile_file, table_path
from steadylm.protocol.response import ServerInfo
from steadylm.protocol.session import SequenceDelta

_PATH_SETTINGS = ("model", "tokenizer", "chat_template", "lora", "tile_table")
_TEXT_FILES = (".json", ".jinja", ".model", ".txt")
_LIBRARIES = ("torch", "numba", "transformers", "tokenizers", "llguidance", "pillow")
_READERS = 8
_PROBE_TEXT = "Replicas that give these words the same scores, to the last bit, multiply and add alike. " * 2


def config_hash(settings: Settings) -> str:
    """Hashes the settings that affect answers, the code, and the contents of the files that the settings name."""
    values = dataclasses.asdict(settings).items()
    hashed = {name: value for name, value in values if name not in _PATH_SETTINGS and SETTINGS[name].affects_answers}
    if settings.generation_config != "auto":  # the other values all mean that nothing is taken from the file
        del hashed["generation_config"]
    template = settings.chat_template or ""
    is_file = os.path.isfile(template := os.path.expanduser(template))
    files = [
        *_files(settings.model, (*_TEXT_FILES, ".safetensors")),
        *(_files(settings.tokenizer, _TEXT_FILES) if settings.tokenizer else ()),
        *([Path(template)] if is_file else ()),
    ]
    adapters = open_lora_adapters(settings)
    files += [adapter.file for adapter in adapters]
    hashed["lora"] = [(adapter.name, adapter.config) for adapter in adapters]
    hashed["tile_table"] = _tile_entries(settings.tile_table)
    pins = Pins.of_server()
    with pins.reading(settings, Reader.ENGINE), ThreadPoolExecutor(_READERS) as readers:
        contents = list(readers.map(pins.digest, files))
    contents += map(file_digest, sorted(Path(__file__).parents[1].rglob("*.py")))
    return _digest(hashed, "" if is_file else template, contents, list(map(metadata.version, _LIBRARIES)))


async def compute_fingerprint(config: str, triton: Upstream) -> str:
    """Combines `config_hash` with what only a running server shows: its context length and its kernels' exact bits."""
    description = ServerInfo.from_json((await triton.ask("llm", {"describe": True}))["description"][0])
    probe = {"text_input": _PROBE_TEXT, "truncate_prompt_tokens": description.max_seq_len // 2, "max_tokens": 4}
    probe["temperature"] = 0  # the checkpoint's default may be to sample
    wanted = dict.fromkeys(("ignore_eos", "return_prompt_scores", "return_token_scores"), True)
    responses: list[SequenceDelta] = []
    await triton.generate([probe | wanted], ANONYMOUS._replace(client_id="fingerprint"), responses.append)
    return _digest(config, description.max_seq_len, [(each.prompt_scores, each.token_scores) for each in responses])


def _tile_entries(setting: str) -> object:
    """The tile table's entries, regardless of order and path. They count because a tile can set a reduction order."""
    gpus = read_tile_file(path) if (path := table_path(setting)) else {}
    return sorted((gpu, key, sorted(tile.items())) for gpu in gpus for key, tile in gpus[gpu].items())


def _files(folder: str, suffixes: Iterable[str]) -> list[Path]:
    """sentence-transformers keeps its modules in numbered folders, such as `1_Pooling`."""
    paths = [*Path(folder).iterdir(), *Path(folder).glob("[0-9]*_*/*")]
    return sorted(path for path in paths if path.suffix in suffixes and path.is_file())


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
