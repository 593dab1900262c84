"""What adapters cost a step, in processor time on one thread: `python -m perf.engine.lora [MODEL]`."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.hub import open_checkpoint
from steadylm.config.settings import DEFAULT_MODEL, Settings, format_lora_setting
from steadylm.engine.builder import load_engine
from steadylm.engine.engine import Engine
from steadylm.protocol.request import SamplingParams, SequenceRequest

_BATCH, _PROMPT_TOKENS, _DECODE_STEPS = 8, 64, 16
_NAMES = [f"a{index}" for index in range(_BATCH)]
_ids = itertools.count()


def _write_adapter(base: Path, folder: str, rank: int) -> None:
    config = LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)


def _step_times_s(engine: Engine, adapters: Sequence[str]) -> tuple[float, float]:
    """Of the prefill, and of the median decode step."""
    for adapter in adapters:
        number, sampling = next(_ids), SamplingParams(max_tokens=1 + _DECODE_STEPS, seed=0)
        prompt = tuple(range(100, 100 + _PROMPT_TOKENS))
        engine.scheduler.add(
            SequenceRequest(number, number, 0, prompt, sampling, cache_salt=str(number), lora_name=adapter)
        )
    times_s = []
    while engine.has_work:
        began_at_s = time.process_time()
        engine.step()
        times_s.append(time.process_time() - began_at_s)
    return times_s[0], statistics.median(times_s[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    checkpoint = open_checkpoint(arguments.model, weights=True)
    with tempfile.TemporaryDirectory() as folder:
        _write_adapter(checkpoint.folder, folder, arguments.rank)
        (_, plain), (loaded, adapting) = (
            load_engine(checkpoint, Settings(lora=lora, kv_cache_max_tokens=2048, threads=1), print)
            for lora in (None, format_lora_setting(dict.fromkeys(_NAMES, folder)))
        )
        cases = {
            "None served": (plain, [""] * _BATCH),
            "Served, none chosen": (adapting, [""] * _BATCH),
            "One adapter": (adapting, _NAMES[:1] * _BATCH),
            "Each its own": (adapting, _NAMES),
        }
        times_s = defaultdict(list)
        for _, (label, (engine, adapters)) in itertools.product(range(1 + arguments.rounds), cases.items()):
            times_s[label].append((_step_times_s(engine, adapters[:1])[1], *_step_times_s(engine, adapters)[::-1]))
        print(f"| Adapters | Decode, 1 | Decode, {_BATCH} | Prefill, {_BATCH * _PROMPT_TOKENS} tokens |")
        for label, (_, *rounds) in times_s.items():  # the first round records the steps and fills the slots
            cells = (
                f"{1e3 * statistics.median(c):.1f} ms ({1e3 * min(c):.1f} to {1e3 * max(c):.1f})"
                for c in zip(*rounds, strict=True)
            )
            print(f"| {label} | {' | '.join(cells)} |")

        assert loaded.lora_manager
        began_at_s = time.process_time()
        for name in reversed(_NAMES):
            loaded.lora_manager.load(0, name)
        print(f"Loading a slot: {1e3 * (time.process_time() - began_at_s) / len(_NAMES):.0f} ms")


if __name__ == "__main__":
    main()
