"""`python -m perf.engine.weight_loading [MODEL ...]`: the peak of resident memory while weights load, mapped pages
included.
"""

import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.hub import open_checkpoint, short_name
from steadylm.config.settings import Settings

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2")


def measure(checkpoint: Checkpoint) -> tuple[int, int, float]:
    """The bytes of the tensors that are read, the peak over what the process held before, and the dry run's time."""
    from steadylm.checkpoint.checkpoint import read_headers
    from steadylm.engine.builder import EngineBuilder
    from steadylm.engine.devices import choose_kernels

    settings = Settings(device="cpu")
    kernels = choose_kernels(checkpoint, settings)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, started_s = _status_bytes("VmRSS"), time.process_time()
    tensors = read_headers(checkpoint.weight_files())
    survey = EngineBuilder.dry_run(checkpoint, settings, tensors)
    dry_run_s = time.process_time() - started_s
    survey.load(kernels, "", lambda line: None)
    read = sum(tensors[name].size_bytes for name in tensors.keys() - survey.skipped.keys())
    return read, _status_bytes("VmHWM") - before, dry_run_s


def _status_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    print("| Model | Weights, MB | Peak, MB | Ratio | Dry run, CPU s |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or MODELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            read, peak, dry_run_s = worker.submit(measure, open_checkpoint(name, weights=True)).result()
        print(f"| {short_name(name)} | {read / 1e6:,.0f} | {peak / 1e6:,.0f} | {peak / read:.2f} | {dry_run_s:.2f} |")


if __name__ == "__main__":
    main()
