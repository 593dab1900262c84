import io
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from steadylm.checkpoint.hub import find_folder, open_checkpoint
from steadylm.checkpoint.pins import PINS_VARIABLE
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.system.errors import SetupError


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_cached_model_opens_without_progress_bars(real_model, monkeypatch, on_terminal):
    class Stderr(io.StringIO):
        def isatty(self):
            return on_terminal

    monkeypatch.setattr(sys, "stderr", Stderr())
    assert open_checkpoint(DEFAULT_MODEL, weights=True).folder == real_model
    assert not sys.stderr.getvalue().strip()


def test_a_model_comes_from_a_mirror_whose_api_names_a_commit_that_it_lacks(tmp_path):
    served, lacking = "a" * 40, "b" * 40
    pages = {
        "/api/models/some/model/revision/main": {"id": "some/model", "sha": lacking},
        f"/api/models/some/model/tree/{served}": [{"type": "file", "path": "config.json", "size": 2, "oid": "c" * 40}],
        "/some/model/resolve/main/config.json": {},
        f"/some/model/resolve/{served}/config.json": {},
    }

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(self.path.partition("?")[0])
            body = json.dumps(page).encode()
            self.send_response(404 if page is None else 200)
            for name, value in {"Content-Length": len(body), "ETag": "c" * 40, "X-Repo-Commit": served}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    program = f"from {find_folder.__module__} import find_folder; print(find_folder('some/model').name)"
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        for offline in ("0", "1"):  # the second finds what the first has cached
            environment = os.environ | variables | {"HF_HUB_OFFLINE": offline}
            assert (
                subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == served
            )
        mirror.shutdown()


def test_a_revision_is_a_branch_or_a_commit_and_is_refused_with_a_folder(real_model):
    assert open_checkpoint(DEFAULT_MODEL, weights=True, revision=real_model.name).folder == real_model
    assert open_checkpoint(str(real_model), weights=False, revision="main").folder == real_model
    with pytest.raises(SetupError, match=r"^revision 'v2' is for a hub name"):
        open_checkpoint(str(real_model), weights=False, revision="v2")


PIN_TWICE = """
import sys
from pathlib import Path
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.config.settings import Settings

def commits(pins):
    draft = {"speculative_decoding_type": "DraftTarget", "speculative_model": "some/model"}
    settings = pins.pin(Settings(model="some/model", tokenizer="some/model", revision="v2", **draft), Reader.ENGINE)
    print(*(Path(folder).name[0] for folder in (settings.model, settings.tokenizer, settings.speculative_model)))

commits(pins := Pins.of_server())
for branch in Path(sys.argv[1]).iterdir():
    branch.write_text("c" * 40)
commits(pins)
commits(Pins.of_server())
"""


def test_a_branch_that_moves_keeps_the_commit_that_was_pinned(tiny_model, tmp_path):
    cached = tmp_path / "models--some--model"
    for letter in "abc":
        shutil.copytree(tiny_model, cached / "snapshots" / (letter * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    (cached / "refs/v2").write_text("b" * 40)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    environment.pop(PINS_VARIABLE, None)  # a test that runs a command in this process leaves it set
    output = subprocess.check_output([sys.executable, "-c", PIN_TWICE, cached / "refs"], env=environment, text=True)
    assert output.splitlines() == ["b b a", "b b a", "c c c"]
