"""`python -m perf.accuracy.real_models [MODEL ...]`: real weights through the real server, against transformers."""

import sys

from steadylm.checkpoint.hub import open_checkpoint
from tests.support.server import running_server
from tests.support.transformers_comparison import compare_with_transformers

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2")


def main() -> None:
    failed = False
    print("| Model | Equal texts | Largest difference in a log-probability |\n|---|--:|--:|")
    for name in sys.argv[1:] or MODELS:
        with running_server(name, "--device=cpu", "--kv_cache_max_tokens=2048") as server:
            result = compare_with_transformers(server, open_checkpoint(name, weights=True).folder, max_tokens=48)
        equal = sum(ours == theirs for ours, theirs in zip(result.ours, result.theirs, strict=True))
        print(f"| {name} | {equal} of {len(result.ours)} | {result.largest_difference:.1e} |", flush=True)
        failed |= not result.holds
    sys.exit(failed)


if __name__ == "__main__":
    main()
