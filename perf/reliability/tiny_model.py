"""The model of the reliability benchmarks: a two-layer Llama with random weights."""

import subprocess
import sys


def write_tiny_model(folder: str, max_seq_len: int) -> str:
    """Another process writes it, which keeps torch out of the load generator."""
    call = f"models.write_tiny_model(sys.argv[1], max_position_embeddings={max_seq_len})"
    subprocess.run([sys.executable, "-c", f"import sys, tests.support.models as models; {call}", folder], check=True)
    return folder
