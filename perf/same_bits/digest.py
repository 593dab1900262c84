"""One cell of the table: a few requests go through the real engine, and every bit that comes back is hashed.

A model that generates gets a greedy request with its prompt's logprobs, and a seeded one with every filter and penalty.
They share their steps, and the longer prompt is prefilled in two chunks. A model that reads images gets one too.
"""

import dataclasses
import hashlib
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perf.same_bits.rows import PRECISIONS, Row
from steadylm.checkpoint.pooling import is_bare_model
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.engine import Engine
from steadylm.protocol.images import ImageInput, TokenSpan
from steadylm.protocol.outputs import FinishReason
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.request import SamplingParams, SequenceRequest

_GREEDY = SamplingParams(
    max_tokens=5, seed=0, return_log_probs=True, return_token_scores=True, num_top_tokens=3, detect_loops=False
)
_SEEDED = dataclasses.replace(
    _GREEDY,
    seed=21,
    temperature=1.3,
    top_k=100,
    top_p=0.95,
    min_p=0.001,
    repetition_penalty=1.2,
    presence_penalty=0.3,
    frequency_penalty=0.2,
)
_IMAGE_SIZE = 37, 23
_ORDINARY_TOKENS = range(5, 261)
"""No model of the table has a special token among these."""


def settings_for(row: Row, folder: Path, **column_settings: Any) -> Settings:
    sizes = {"max_seq_len": 256, "max_batch_size": 4, "kv_cache_max_tokens": 512, "kv_cache_tokens_per_block": 16}
    sizes["max_num_tokens"] = 256 if row.is_pooling or row.reads_images else 32
    if row.is_long:
        sizes |= {"max_seq_len": 1024, "kv_cache_max_tokens": 1024, "max_num_tokens": 512}
    fields: dict[str, Any] = {"model": str(folder), "device": "cpu"} | sizes | PRECISIONS[row.precision]
    if is_bare_model(row.config):
        fields["task"] = "embed"
    return Settings(**fields | column_settings)


def digest_of(row: Row, builder: EngineBuilder, engine: Engine) -> str:
    for request in _requests(row, builder):
        engine.scheduler.add(request)
    results: defaultdict[tuple[int, int], list[float]] = defaultdict(list)  # by sequence, and by position in the prompt
    while engine.has_work:
        step = engine.step()
        for sequence_id, start, scores in step.prompt_logprobs:
            for position, score in enumerate(scores, start):
                results[sequence_id, position] += _numbers(score)
        for output in step.outputs:
            if output.finish_reason is FinishReason.ERROR:
                raise ValueError(f"A request failed: {output.error or 'its logits are not finite'}")
            pooled = tuple(memoryview(output.pooled).cast("f"))
            results[output.sequence_id, -1] += pooled or _numbers((output.token, output.logprob, output.top_logprobs))
    numbers = [float(number) for _, part in sorted(results.items()) for number in part]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("A result is not finite, so it would hide any difference.")
    return hashlib.sha256(" ".join(map(float.hex, numbers)).encode()).hexdigest()[:16]


def _numbers(nested: Any) -> list[float]:
    return [number for part in nested for number in _numbers(part)] if isinstance(nested, tuple) else [nested]


def _prompt(length: int) -> tuple[int, ...]:
    return tuple(_ORDINARY_TOKENS[byte] for byte in hashlib.shake_128(bytes([length])).digest(length))


def _requests(row: Row, builder: EngineBuilder) -> Iterator[SequenceRequest]:
    if row.is_pooling:
        yield SequenceRequest(0, 0, 0, _prompt(37), SamplingParams(), pooling=PoolingParams(normalize=True))
        yield SequenceRequest(1, 1, 0, _prompt(7), SamplingParams(), pooling=PoolingParams(sigmoid=True))
        return
    prompt = _prompt(200) + _prompt(201) + _prompt(202) if row.is_long else _prompt(37)
    yield SequenceRequest(0, 0, 0, prompt, dataclasses.replace(_GREEDY, return_prompt_scores=True))
    yield SequenceRequest(1, 1, 0, _prompt(7), _SEEDED)
    if row.reads_images:
        yield _image_request(2, builder)


def _image_request(request_id: int, builder: EngineBuilder) -> SequenceRequest:
    """The image is noise. The engine decodes it, resizes it and encodes it."""
    from PIL import Image

    assert builder.vision, "the vision tower was not loaded"
    processor, file = builder.vision.processor, io.BytesIO()
    pixels = hashlib.shake_128(b"image").digest(3 * math.prod(_IMAGE_SIZE))
    Image.frombytes("RGB", _IMAGE_SIZE, pixels).save(file, "PNG")
    layout, prompt, spans = processor.layout(*_IMAGE_SIZE), _prompt(3), []
    for _ in range(layout.num_tiles):
        spans.append(TokenSpan(len(prompt), len(prompt) + math.prod(layout.grid)))
        prompt += (processor.image_token_id,) * math.prod(layout.grid) + _prompt(1)
    image = ImageInput(file.getvalue(), hashlib.sha256(pixels).digest(), tuple(spans), layout.grid)
    return SequenceRequest(request_id, request_id, 0, prompt, _GREEDY, images=(image,))
