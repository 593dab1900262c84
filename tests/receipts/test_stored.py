"""Responses that an earlier release saved, with their receipts. Every later release must verify them.

`python -m tests.receipts.test_stored` writes the file. Never write it again: a new version of the format or of the
arithmetic gets a new file.
"""

from pathlib import Path

from tests.support.receipts import CHAT, COMPLETIONS, run_verify, saved_response
from tests.support.server import running_server

STORED = Path(__file__).parent / "version-1.jsonl"
REQUESTS = (
    (CHAT, {"messages": [{"role": "user", "content": "Name a color."}], "max_tokens": 32, "top_p": 0.9, "n": 2}),
    (COMPLETIONS, {"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0, "stop": "."}),
)


def test_the_stored_receipts_verify(server, tmp_path):
    status, output = run_verify(server, tmp_path, STORED.read_bytes())
    assert (status, output.splitlines()[-1]) == (0, "Of 2: 2 verified."), output


if __name__ == "__main__":
    with running_server("--kv_cache_max_tokens=4096") as real_server:
        STORED.write_text("".join(f"{saved_response(real_server, *request)}\n" for request in REQUESTS))
