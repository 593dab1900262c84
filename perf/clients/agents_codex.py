"""Codex CLI against a real server whose model recites a call."""

import importlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tests.support.server import running_server

_COMMAND, _OUTPUT, _ANSWER = "echo $((1234 * 5678))", "7006652", "The command ran."
_PAUSE = "<tool_pause>"
"""Ends the generation after the call. A prompt that ends with this token makes the model recite the rest."""
_CALL = json.dumps({"name": "exec_command", "arguments": {"cmd": _COMMAND}})
_SCRIPT = ["<tool_call>", _CALL, "</tool_call>", _PAUSE, _ANSWER]
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}\n{% endfor %}"
    "{% if '" + _OUTPUT + "' in messages[-1].content %}" + _PAUSE + "{% endif %}"
)
"""The model answers only once the command's output has reached its prompt."""
_CONTEXT_TOKENS = 65536
_TIMEOUT_S = 600
_CONFIG = """
model = "local"
model_provider = "steadylm"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false }}

[model_providers.steadylm]
name = "steadylm"
base_url = "{url}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""


def _write_model(folder: Path) -> None:
    models = importlib.import_module("tests.support.models")  # by name, as it has no annotations for mypy
    models.write_scripted_model(folder, _SCRIPT)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    token_ids = {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    }
    _update_json(folder / "config.json", max_position_embeddings=_CONTEXT_TOKENS)
    _update_json(folder / "generation_config.json", eos_token_id=[token_ids["</s>"], token_ids[_PAUSE]])


def _update_json(path: Path, **fields: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def check(codex: Path) -> bool:
    """Print the outcome, and return whether Codex ran the command once and then gave the model's answer."""
    with tempfile.TemporaryDirectory(prefix="steadylm-") as folder:
        model, home, workspace = (Path(folder, name) for name in ("model", "home", "workspace"))
        _write_model(model)
        home.mkdir()
        workspace.mkdir()
        with running_server(model) as server:
            (home / "config.toml").write_text(_CONFIG.format(url=server.openai_url))
            run = subprocess.run(
                [codex, "exec", "--json", "--skip-git-repo-check", "What is 1234 times 5678?"],
                cwd=workspace,
                env=os.environ | {"CODEX_HOME": str(home)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_S,
            )
    items = [event["item"] for event in map(json.loads, run.stdout.splitlines()) if event["type"] == "item.completed"]
    outputs = [item["aggregated_output"].strip() for item in items if item["type"] == "command_execution"]
    answers = [item["text"] for item in items if item["type"] == "agent_message"]
    is_right = (run.returncode, outputs, answers) == (0, [_OUTPUT], [_ANSWER])
    print(f"{'ok' if is_right else 'WRONG':5} Codex CLI: the command printed {outputs}, and the answer was {answers}")
    if not is_right:
        print(run.stdout, run.stderr)
    return is_right
