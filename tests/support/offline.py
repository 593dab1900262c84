"""Runs `steadylm batch` on tiny models, and watches the processes of a private server."""

import contextlib
import json
import subprocess
import sys

import psutil
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

from tests.support.models import sentencepiece_tokenizer
from tests.support.waiting import wait_until

SMALL_CACHE = "--kv_cache_max_tokens=16384"


def write_requests(path, requests):
    """`requests` has the URL and the body of each line."""
    with path.open("w") as file:
        for index, (url, body) in enumerate(requests):
            print(json.dumps({"custom_id": f"line-{index}", "method": "POST", "url": url, "body": body}), file=file)
    return path


def read_outputs(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def batch_command(model, input_path, output_path, *flags):
    arguments = ["batch", model, "-i", input_path, "-o", output_path, SMALL_CACHE, *flags]
    return [sys.executable, "-m", "steadylm", *map(str, arguments)]


def run_batch(*arguments, **options):
    return subprocess.run(batch_command(*arguments), capture_output=True, text=True, timeout=280, **options)


def descendants(pid, text=""):
    """The processes under `pid` that have `text` in their command lines."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if text in " ".join(process.cmdline()):
                found.append(process)
    return found


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    wait_until(lambda: all(map(is_gone, processes)), timeout_s=60)


def write_tiny_bert(folder, is_reranker):
    """Without sentence-transformers' files, so an embedding model needs the setting `pooling_type`."""
    tokenizer = sentencepiece_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.2
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=64, num_labels=1, **sizes)
    torch.manual_seed(0)
    (BertForSequenceClassification if is_reranker else BertModel)(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
