import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from steadylm.checkpoint.hub import find_folder, open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL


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
