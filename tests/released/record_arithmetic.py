"""Stores the bits of the current `ARITHMETIC_VERSION`, once. docs/arithmetic.md says when to run it.

python -m tests.released.record_arithmetic
"""

import hashlib
import json
import sys
from pathlib import Path

from steadylm.config.arithmetic import ARITHMETIC_VERSION
from steadylm.models.rope import rope_table
from tests.released.stored_requests import record_answers
from tests.support.server import running_server

FOLDER = Path(__file__).parent / f"arithmetic-{ARITHMETIC_VERSION}"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
ROPES = {
    "default": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
    "llama3": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, **_LLAMA3},
    "proportional": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    "yarn": _YARN | {"rope_theta": 1e4, "factor": 40, "mscale": 0.707, "mscale_all_dim": 1.0},
    "yarn, not truncated": _YARN | {"rope_theta": 1.5e5, "factor": 32.0, "truncate": False},
}


def rope_digests():
    tables = ((name, rope_table(rope, 128, 2**15)) for name, rope in ROPES.items())
    return {name: hashlib.sha256(table.numpy()).hexdigest()[:16] for name, table in tables}


def record():
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists. A version is recorded once: if bits are meant to move, raise ARITHMETIC_VERSION.")
    repository = Path(__file__).parents[2] / "model_repository"
    with running_server("--model-repository", repository, "--kv_cache_max_tokens=16384") as server:
        FOLDER.mkdir()
        record_answers(server, FOLDER / "answers.json")
    (FOLDER / "rope.json").write_text(json.dumps(rope_digests(), indent=2) + "\n")


if __name__ == "__main__":
    record()
