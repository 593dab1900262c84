"""What two replicas must have in common for one to continue the other's answer."""

from importlib import metadata
from pathlib import Path

import steadylm.text
from steadylm.checkpoint.file_digests import file_digest
from steadylm.config.settings import Effect, Settings
from steadylm.protocol.fingerprint import digest_json
from steadylm.protocol.response import ServerInfo

_PROMPT_LIBRARIES = ("jinja2", "tokenizers", "transformers")


def failover_key(server_info: ServerInfo, settings: Settings) -> str:
    """Equal fingerprints give equal tokens, on any CPU, threads and ranks. The rest keeps the answer whole.

    The second replica must know the request's adapter, take a request of its size, and end it at the same length.
    It must also read the same messages, and answer under the same name.
    """
    limits = settings.changed_values(Effect.LIMIT) | {"max_seq_len": str(server_info.max_seq_len)}
    model = server_info.system_fingerprint, dict(server_info.adapter_digests), server_info.model_name
    return digest_json([model, limits, server_info.session_version, _prompt_code()])


def _prompt_code() -> list[str]:
    """The second replica renders and tokenizes the prompt again. The fingerprint does not cover the code for that."""
    sources = sorted(Path(steadylm.text.__file__).parent.rglob("*.py"))
    return [*map(file_digest, sources), *map(metadata.version, _PROMPT_LIBRARIES)]
