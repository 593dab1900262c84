"""`python -m perf.accuracy.model_types`: transformers' causal and multimodal types, through the transformers fallback.

Each gets a tiny random checkpoint, and must either equal transformers or be refused with the cause.
"""

import logging
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.config_defaults import NATIVE_MODEL_DEFAULTS
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.models.transformers_backend.model import TransformersModel
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError
from tests.support.model_types import VOCAB_SIZE, WINDOW, write_model_type


def _answers(engine: Engine, prompts: list[list[int]]) -> list[list[tuple[int, float]]]:
    outputs: list[list[Any]] = [[] for _ in prompts]
    for number, prompt in enumerate(prompts):
        sampling = SamplingParams(seed=0, max_tokens=6, return_log_probs=True)
        engine.scheduler.add(SequenceRequest(number, number, 0, tuple(prompt), sampling))
    while engine.has_work:
        for output in engine.step().outputs:
            outputs[output.sequence_id].append((output.token, output.logprob))
    return outputs


def _verdict(folder: Path, model_type: str) -> tuple[str, str]:
    theirs, trouble = None, ""
    try:
        AutoConfig.for_model(model_type).save_pretrained(folder)
        theirs = write_model_type(folder, model_type)
        theirs(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    except Exception as error:
        theirs, trouble = None, " ".join(str(error).split())[:100]
    try:
        checkpoint = Checkpoint.open(folder) if theirs or (folder / "config.json").exists() else None
        if not (checkpoint and theirs):
            return "not tried", trouble
        loaded = EngineBuilder.load(checkpoint, Settings(device="cpu", threads=1))
    except SetupError as error:
        return "refused", str(error).rpartition("cannot serve: ")[2]

    rng = random.Random(0)
    prompts = [rng.choices(range(3, VOCAB_SIZE), k=length) for length in (3 * WINDOW, 1, 14)]
    alone = [_answers(loaded.build(Capacity(1, 64, 128, 16, 8)), [prompt])[0] for prompt in prompts]
    together = _answers(loaded.build(Capacity(3, 13, 128, 32, 8)), prompts)
    for prompt, answer in zip(prompts * 2, alone + together, strict=True):
        tokens, log_probs = map(list, zip(*answer, strict=True))
        expected = theirs(input_ids=torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        best = expected.log_softmax(1).max(1)
        if tokens != best.indices.tolist() or not torch.allclose(torch.tensor(log_probs), best.values, 0, 1e-4):
            return "WRONG", "it differs from transformers"
    assert isinstance(loaded.model, TransformersModel)
    if "may differ" in (notice := loaded.model.notice(batch_invariant_kernels=True)):
        return "equal, with no promise of the same bits", notice.rpartition("as it ")[2]
    return ("equal, with the same bits in a batch", "") if alone == together else ("WRONG", "its bits differ")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("model_types", nargs=-1)
def main(model_types: tuple[str, ...]) -> None:
    """Try MODEL_TYPES, or all. One is "not tried" if transformers cannot make or run it in these sizes."""
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    counts = Counter[str]()
    for name in model_types or sorted(
        {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
        - NATIVE_MODEL_DEFAULTS.keys()
        - {"gpt-sw3"}
    ):
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = _verdict(Path(folder), name)
        counts[verdict] += 1
        click.echo(f"{name}: {verdict}{': ' * bool(detail)}{detail}")
    click.echo(f"\ntransformers {transformers.__version__}: " + "; ".join(f"{n} {each}" for each, n in counts.items()))
    raise SystemExit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
