"""`python -m perf call_path`: the source files whose code runs, in any process, during one streamed chat."""

import json
import os
import sys
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path
from types import FrameType
from typing import Any

import steadylm

_PACKAGE = f"{Path(steadylm.__file__).parent}/"
_SAVE_PERIOD_S = 0.2
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "stream": True}


def plant(folder: str) -> None:
    """Run in each server process. Records the time of the last call into each source file, as JSON in `folder`."""
    called_at_s: dict[str, float] = {}

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        if (path := frame.f_code.co_filename).startswith(_PACKAGE):
            called_at_s[path.removeprefix(_PACKAGE)] = time.monotonic()

    def save() -> None:
        while True:
            time.sleep(_SAVE_PERIOD_S)
            unfinished = Path(folder, f"{os.getpid()}.new")
            unfinished.write_text(json.dumps(called_at_s.copy()))
            unfinished.rename(unfinished.with_suffix(".json"))

    threading.Thread(target=save, daemon=True).start()
    threading.settrace(on_call)
    sys.settrace(on_call)


def _called_since(folder: str, began_at_s: float) -> set[str]:
    time.sleep(5 * _SAVE_PERIOD_S)
    records = (json.loads(path.read_text()) for path in Path(folder).glob("*.json"))
    return {file for record in records for file, at_s in record.items() if at_s >= began_at_s}


def main() -> None:
    from steadylm.serving.repository import write_repository
    from tests.support.server import running_server

    with tempfile.TemporaryDirectory() as folder:
        hook = f"import sys\nsys.path.append({os.getcwd()!r})\n"
        hook += f"from perf.serving.call_path import plant\nplant({folder!r})\n"
        Path(folder, "sitecustomize.py").write_text(hook)
        write_repository(repository := Path(folder, "repository"), {})
        for source in repository.glob("*/1/model.py"):  # Triton's Python processes run no sitecustomize of ours
            source.write_text(hook + source.read_text())
        with running_server("--model-repository", repository, environment={"PYTHONPATH": folder}) as server:
            for _ in range(2):  # the first chat warms the server up
                began_at_s = time.monotonic()
                with urllib.request.urlopen(f"{server.openai_url}/chat/completions", json.dumps(_CHAT).encode()) as sse:
                    sse.read()
            files = _called_since(folder, began_at_s)
    by_package = defaultdict(list)
    for file in sorted(files):
        package, _, name = file.partition("/")
        by_package[package].append(name.removesuffix(".py"))
    for package, names in by_package.items():
        print(f"{len(names):3} {package}: {', '.join(names)}")
    print(f"{len(files):3} files in all")


if __name__ == "__main__":
    main()
