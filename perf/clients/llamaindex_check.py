"""LlamaIndex's Triton connector against the server's own answers. `perf/clients/llamaindex` runs this."""

import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

from steadylm.config.settings import DEFAULT_MODEL
from steadylm.serving.repository import write_repository
from tests.support.server import Server, running_server

_QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
_CONNECTOR_DEFAULTS: dict[str, Any] = {"tokens": 100, "top_k": 1, "temperature": 1.0, "seed": 0}
_TIMEOUT_S = 300  # the connector waits for ever if the final flag comes without data


class Case(NamedTuple):
    name: str
    prompt: str
    options: dict[str, Any]
    """The connector's."""
    refusal: str = ""


_CASES = (
    Case("defaults", _QUESTION, {}),
    Case("ended by the model", _QUESTION.replace("What is the capital of France?", "Hello!"), {"tokens": 300}),
    Case("sampled", _QUESTION, {"tokens": 40, "top_k": 40, "temperature": 0.8, "repetition_penalty": 1.1}),
    Case("cut off at its limit", "Once upon a time", {"tokens": 16}),
    Case("refused", _QUESTION, {"beam_width": 100}, refusal="max_beam_width"),
)


def _own_answer(server: Server, case: Case, spare_tokens: int = 0) -> str:
    body = {**_CONNECTOR_DEFAULTS, **case.options, "text_input": case.prompt}
    body["max_tokens"] = body.pop("tokens") - spare_tokens
    url = f"http://{server.http}/v2/models/ensemble/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=_TIMEOUT_S) as response:
        return str(json.load(response)["text_output"])


def _is_right(server: Server, case: Case, answer: dict[str, Any]) -> bool:
    if case.refusal or "error" in answer:
        return bool(case.refusal) and case.refusal in answer.get("error", "")
    # The connector reads `tokens` - 1 responses at most, and so loses the last token when each has its own.
    expected = {_own_answer(server, case, spare_tokens) for spare_tokens in (0, 1)}
    return len(answer["deltas"]) > 1 and {answer["text"], "".join(answer["deltas"])} <= expected


def main(python: str, model: str = DEFAULT_MODEL) -> int:
    runs = [(name, case) for name in ("ensemble", "tensorrt_llm_bls") for case in _CASES]
    calls = json.dumps([{"model": name, "prompt": case.prompt, "options": case.options} for name, case in runs])
    with tempfile.TemporaryDirectory(prefix="steadylm-") as repository:
        write_repository(Path(repository), {}, trtllm_names=True)
        with running_server(model, "--model-repository", repository, "--kv_cache_max_tokens=4096") as server:
            command = [python, str(Path(__file__).with_name("llamaindex_connector.py")), server.grpc]
            answers = json.loads(subprocess.check_output(command, input=calls, text=True, timeout=_TIMEOUT_S))
            verdicts = [_is_right(server, case, answer) for (_, case), answer in zip(runs, answers, strict=True)]
    for (name, case), answer, right in zip(runs, answers, verdicts, strict=True):
        print(f"{'ok' if right else 'WRONG':5} {name}, {case.name}: {answer.get('text', answer.get('error'))!r}")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
