"""lm-evaluation-harness's `local-completions` against its `hf` back end. `perf/clients/lm-eval` runs this."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from perf.clients.lm_eval_tasks import CHOOSING, GENERATING, NUM_QUESTIONS, write_tasks
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from tests.support.server import running_server

_TOLERANCE, _TIMEOUT_S = 1e-3, 900
_BATCH_SIZES = (1, 8)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}  # `datasets` reports even a local file's loading


class Answers(NamedTuple):
    log_likelihoods: list[float]
    is_greedy: list[bool]
    texts: list[str]


def _responses(folder: Path, task: str) -> list[Any]:
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    if len(samples) != NUM_QUESTIONS:
        sys.exit(f"{task} has {len(samples)} samples, not {NUM_QUESTIONS}")
    return [response for sample in samples for (response,) in sample["resps"]]


def _evaluate(harness: str, back_end: str, arguments: str, batch_size: int = 1) -> Answers:
    with tempfile.TemporaryDirectory(prefix="steadylm-") as name:
        folder = Path(name)
        write_tasks(folder)
        command = [harness, "--model", back_end, "--model_args", arguments, "--batch_size", str(batch_size)]
        command += ["--device", "cpu", "--include_path", name, "--tasks", f"{CHOOSING},{GENERATING}"]
        command += ["--log_samples", "--output_path", name]
        run = subprocess.run(command, cwd=name, env=os.environ | _OFFLINE, capture_output=True, timeout=_TIMEOUT_S)
        if run.returncode:
            sys.exit(run.stderr.decode())
        scores, texts = _responses(folder, CHOOSING), _responses(folder, GENERATING)
    return Answers([float(score) for score, _ in scores], [str(greedy) == "True" for _, greedy in scores], texts)


def _agree(title: str, ours: Answers, theirs: Answers) -> bool:
    differences = [abs(a - b) for a, b in zip(ours.log_likelihoods, theirs.log_likelihoods, strict=True)]
    flags = sum(a != b for a, b in zip(ours.is_greedy, theirs.is_greedy, strict=True))
    texts = [(a, b) for a, b in zip(ours.texts, theirs.texts, strict=True) if a != b]
    right = all(difference <= _TOLERANCE for difference in differences) and not flags and not texts
    print(
        f"{'ok' if right else 'WRONG':5} {title}: {len(differences)} log-likelihoods differ by at most"
        f" {max(differences):.1e}; {flags} is_greedy flags differ ({sum(theirs.is_greedy)} are true);"
        f" {len(texts)} of {len(ours.texts)} generated texts differ"
    )
    for our, their in texts:
        print(f"      ours {our!r}, hf's {their!r}")
    return right


def main(harness: str, model: str = DEFAULT_MODEL) -> int:
    checkpoint = open_checkpoint(model, weights=True).folder
    reference = _evaluate(harness, "hf", f"pretrained={checkpoint},dtype=float32")
    with running_server(model, "--kv_cache_max_tokens=8192") as server:
        arguments = f"model={checkpoint},base_url={server.openai_url}/completions,max_retries=1"
        verdicts = [
            _agree(f"batch size {size}", _evaluate(harness, "local-completions", arguments, size), reference)
            for size in _BATCH_SIZES
        ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
