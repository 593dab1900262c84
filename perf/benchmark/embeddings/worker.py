"""Embeds texts with a peer, in the peer's own process. Usage: worker.py PEER MODEL THREADS

It answers each line of JSON on standard input with one on standard output. Its clock runs here, so a peer pays for no
messages. It imports nothing from this project, because ONNX Runtime has an environment of its own.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]
"""From texts and a batch size to an array of normalized embeddings."""


def load_sentence_transformers(model_name: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(model_name, device="cpu")
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


def load_onnxruntime(model_name: str, threads: int) -> Embed:
    """Batches texts of similar lengths, and takes the mean of their tokens, as sentence-transformers does."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model_file = hf_hub_download(model_name, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(model_file, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(model_name, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed_batch(texts: list[str]) -> Any:
        encodings = tokenizer.encode_batch(texts)
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        sums = (mask.astype(np.float32)[:, None] @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str], batch_size: int) -> Any:
        order = np.argsort([-len(text) for text in texts])
        batches = (order[start : start + batch_size] for start in range(0, len(order), batch_size))
        return np.concatenate([embed_batch([texts[index] for index in batch]) for batch in batches])[np.argsort(order)]

    return embed


def main(peer: str, model_name: str, threads: str) -> None:
    load = {"sentence-transformers": load_sentence_transformers, "onnxruntime": load_onnxruntime}[peer]
    embed = load(model_name, int(threads))
    print(json.dumps(metadata.version(peer)), flush=True)
    for line in sys.stdin:
        texts, batch_size = json.loads(line)
        began_at_s = time.perf_counter()
        embeddings = embed(texts, batch_size)
        print(json.dumps([time.perf_counter() - began_at_s, embeddings.tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
