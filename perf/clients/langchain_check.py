"""Runs the LangChain program of docs/rag.md as it is written there. `perf/clients/langchain` runs this."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import running_server

_ROOT = Path(__file__).parents[2]
_TIMEOUT_S = 300


def main(python: str) -> int:
    page = (_ROOT / "docs" / "rag.md").read_text()
    (program,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    with tempfile.TemporaryDirectory(prefix="steadylm-") as repository:
        for arguments in re.findall(r"^steadylm init models (.*)$", page, re.MULTILINE):
            subprocess.run([sys.executable, "-m", "steadylm", "init", repository, *shlex.split(arguments)], check=True)
        with running_server("--model-repository", repository) as server:
            command = [python, "-c", program.replace("localhost:9000", server.gateway)]
            answer = subprocess.check_output(command, text=True, cwd=_ROOT, timeout=_TIMEOUT_S).strip()
    is_right = "Biscuit" in answer
    print(f"{'ok' if is_right else 'WRONG':5} {answer!r}")
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
