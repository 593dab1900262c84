"""Measures perplexity on passages of Python's own language reference."""

import math
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.protocol.request import SamplingParams, SequenceRequest

VARIANTS = {
    "default": Settings(device="cpu"),
    "--dtype bfloat16": Settings(device="cpu", dtype="bfloat16"),
    "--quantization int8": Settings(device="cpu", quantization="int8"),
    "--quantization int4": Settings(device="cpu", quantization="int4"),
}


def passages(checkpoint: Checkpoint, count: int, length: int) -> list[list[int]]:
    """Returns the first `length` tokens of `count` topics from the language reference that comes with Python."""
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    encoded = (tokenizer.encode(topics[name]).ids for name in sorted(topics))
    return [ids[:length] for ids in encoded if len(ids) >= length][:count]


def perplexity(checkpoint: Checkpoint, settings: Settings, texts: list[list[int]]) -> float:
    engine = EngineBuilder.load(checkpoint, settings).start()
    sampling, log_probs = SamplingParams(seed=0, max_tokens=1, return_prompt_scores=True), list[float]()
    for number, ids in enumerate(texts):
        engine.scheduler.add(SequenceRequest(number, 0, 0, tuple(ids), sampling, ()))
    while engine.has_work:
        log_probs += (entry.logprob for chunk in engine.step().prompt_logprobs for entry in chunk.logprobs)
    assert len(log_probs) == sum(len(ids) - 1 for ids in texts)
    return math.exp(-sum(log_probs) / len(log_probs))
