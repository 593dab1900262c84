"""`python -m perf json_schemas FOLDER`: how many schemas are accepted, and whether each invalid output is reported."""

import argparse
import os
import random
import sys
from pathlib import Path

from tokenizers import Tokenizer

from perf.accuracy.json_schemas.measure import UNREPORTED, measure
from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.text.structured_output import TokenizerInfo

_END_TOKEN = "<|im_end|>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched at any depth for .json files, each of which is a schema")
    parser.add_argument("--count", type=int, default=1000, help="how many schemas to draw")
    parser.add_argument("--walks", type=int, default=2, help="how many outputs to make for each schema")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (files := sorted(args.folder.rglob("*.json"))):
        parser.error(f"{args.folder} has no .json files")
    drawn = random.Random(args.seed).sample(files, min(args.count, len(files)))

    text = (open_checkpoint(DEFAULT_MODEL, weights=False).folder / "tokenizer.json").read_text()
    tokenizer = Tokenizer.from_str(text)
    tokenizer_info = TokenizerInfo(text, tokenizer.get_vocab_size(), (tokenizer.get_vocab()[_END_TOKEN],))
    # The sandbox's process imports its job from this package.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.getenv("PYTHONPATH")]))
    counts = measure(drawn, tokenizer_info, args.walks, args.seed)

    print(f"\nAccepted: {1 - counts['schemas refused'] / len(drawn):.1%} of {len(drawn)} schemas")
    print(f"Enforced in full: {counts['schemas enforced in full'] / len(drawn):.1%}")
    for outcome, count in sorted(counts.items()):
        print(f"{count:6} {outcome}")
    sys.exit(counts[UNREPORTED] > 0)


if __name__ == "__main__":
    main()
