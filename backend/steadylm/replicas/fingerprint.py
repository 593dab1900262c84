"""What a replica's answers depend on. A request goes on only where all of that is the same."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import steadylm
from steadylm.core.adapters import open_adapters
from steadylm.core.settings import Settings
from steadylm.gateway.triton import ANONYMOUS, Outputs, Triton
from steadylm.kernels.cuda.tile_file import read_cards, table_file
from steadylm.serving.description import Description

IMMATERIAL = (
    *("log_", "show_text", "print_iter_log", "enable_iter_", "iter_stats_", "return_perf_metrics", "perf_metrics_"),
    *("otlp_", "trace_dir", "max_batch_size", "max_num_tokens", "max_queued_", "max_engine_restarts", "threads"),
    *("kv_cache_max_tokens", "kv_cache_free_", "kv_cache_enable_", "kv_cache_host_", "capacity_scheduler_policy"),
    *("speculative_", "stream_interval", "request_timeout_s", "stall_timeout_s", "drain_timeout_s"),
    *("max_loras", "dp_size", "gpus_per_node"),
)
"""How the names begin of settings that change no answer. Any other counts, so that a new one does too."""
_NAMING_FILES = ("model", "tokenizer", "chat_template", "lora", "tile_table")
_TEXT_FILES = (".json", ".jinja", ".model", ".txt")
_LIBRARIES = ("torch", "numba", "transformers", "tokenizers", "llguidance")
_READERS = 8
_TRIAL = "Replicas that give these words the same scores, to the last bit, multiply and add alike. " * 2


def makings(settings: Settings) -> str:
    """Of the settings, the code, and every byte of the files that the settings name, wherever those lie."""
    values = dataclasses.asdict(settings).items()
    material = {name: value for name, value in values if name not in _NAMING_FILES and not name.startswith(IMMATERIAL)}
    template = settings.chat_template or ""
    is_file = os.path.isfile(template := os.path.expanduser(template))
    files = [
        *_files(settings.model, (*_TEXT_FILES, ".safetensors")),
        *(_files(settings.tokenizer, _TEXT_FILES) if settings.tokenizer else ()),
        *([Path(template)] if is_file else ()),
        *sorted(Path(steadylm.__file__).parent.rglob("*.py")),
    ]
    adapters = open_adapters(settings)
    files += [adapter.file for adapter in adapters]
    material["lora"] = [(adapter.name, adapter.config) for adapter in adapters]
    material["tile_table"] = _tiles(settings.tile_table)
    with ThreadPoolExecutor(_READERS) as readers:
        contents = list(readers.map(_file_digest, files))
    return _digest(material, "" if is_file else template, contents, list(map(metadata.version, _LIBRARIES)))


async def fingerprint(made_of: str, triton: Triton) -> str:
    """The makings, and what only a running server shows: its context, and the bits that its kernels give."""
    description = Description.from_json((await triton.ask("llm", {"describe": True}))["description"][0])
    trial = {"text_input": _TRIAL, "truncate_prompt_tokens": description.max_seq_len // 2, "max_tokens": 4}
    wanted = dict.fromkeys(("ignore_eos", "return_prompt_scores", "return_token_scores"), True)
    responses: list[Outputs] = []
    await triton.generate([trial | wanted], ANONYMOUS._replace(client_id="fingerprint"), responses.append)
    return _digest(
        made_of, description.max_seq_len, [(each["prompt_scores"], each["token_scores"]) for each in responses]
    )


def _tiles(setting: str) -> object:
    """The table's entries, in any order and from any path. They count because a tile may set a reduction order."""
    cards = read_cards(path) if (path := table_file(setting)) else {}
    return sorted((card, key, sorted(tile.items())) for card in cards for key, tile in cards[card].items())


def _files(folder: str, suffixes: Iterable[str]) -> list[Path]:
    return sorted(path for path in Path(folder).iterdir() if path.suffix in suffixes and path.is_file())


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
