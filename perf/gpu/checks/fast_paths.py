"""Compares each fast path with its setting turned off: the answers, and the time of a workload that needs the path.

The models have eight layers, so that several comparisons fit on the card together. The host's share of a step is
therefore larger than in a real model, and a kernel's gain appears smaller.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from perf.gpu.checks import compare
from perf.gpu.checks.engines import Answers, load, new_engine, random_requests, run, shape_of, uncached, with_sampling
from perf.gpu.checks.launches import recording_launches
from perf.gpu.checks.speculation import NEARLY_UNIFORM, ONE_TOKEN, with_small_vocabulary
from perf.gpu.checks.speed import is_tuned, tuned_table
from perf.gpu.job import Job, Skipped
from perf.gpu.shapes import Config, with_layers, without_experts
from steadylm.engine.engine import Engine
from steadylm.protocol.request import SequenceRequest

_LAYERS = 8
_TIMED_RUNS = 3
_SCORED_TOKENS = 70_000
"""The most prompt tokens that the reference scores. Further requests are only timed."""


@dataclass(frozen=True)
class Workload:
    description: str
    prompt_lengths: tuple[int, ...]
    output_tokens: int
    concurrency: int
    step_tokens: int = 512
    cached_tokens: int = 0
    """The length of a context before every prompt, which is in the prefix cache before the clock starts."""
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FastPath:
    on: Any
    off: Any
    workload: Workload
    deterministic_mode: Literal["same bits", "other bits", "unused"]
    """What the path does in that mode. With other bits, answers still do not depend on the batch."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """More arguments for `load_random`, on both sides."""
    family: str = "llama"
    limit: compare.Error | None = None
    """On the difference between logprobs, if it is not that of rounding to bfloat16."""


_ONE_STREAM = Workload("one stream of 256 tokens", (128,), 256, concurrency=1)
_LONG_PROMPTS = Workload("two prompts of 4,096 tokens", (4096, 4096), 16, concurrency=2, step_tokens=4096)
_SHORT_TURNS = Workload("64 short prompts, four at a time", tuple(range(8, 72)), 4, concurrency=4)
_CACHED_TURNS = Workload("turns of 2 to 32 tokens after 32,768", (16, 2, 32, 8) * 4, 4, 1, 2048, cached_tokens=32768)
_REPETITIVE = Workload("8 streams that accept every draft", (64,) * 8, 256, concurrency=8, sampling=ONE_TOKEN)
_PREDICTABLE = Workload("4 streams that accept most drafts", (64,) * 4, 128, concurrency=4, sampling=NEARLY_UNIFORM)
_MIXED = Workload("32 streams and a long prompt", (8192, *(128,) * 31), 64, concurrency=32, step_tokens=8192)

_NGRAM = {"speculative_decoding_type": "NGram"}
_DRAFT_MODEL = {"speculative_decoding_type": "DraftTarget"}
FAST_PATHS = {
    "cuda_graph_max_num_tokens": FastPath(None, 0, _SHORT_TURNS, "same bits"),
    "enable_draft_graphs": FastPath(True, False, _PREDICTABLE, "same bits", _DRAFT_MODEL),
    "enable_parallel_verification": FastPath(True, False, _REPETITIVE, "same bits", _NGRAM),
    "enable_fp8_matmul": FastPath(True, False, _LONG_PROMPTS, "unused", {"weight_format": "fp8"}, limit=compare.FP8),
    "enable_split_k": FastPath(True, False, _ONE_STREAM, "other bits"),
    "enable_split_kv_spans": FastPath(True, False, _CACHED_TURNS, "same bits"),
    "enable_mla_decompression": FastPath(True, False, _LONG_PROMPTS, "unused", family="deepseek_v3"),
    "enable_attention_plan_reuse": FastPath(True, False, _ONE_STREAM, "same bits"),
}


def compare_fast_path(job: Job, setting: str, deterministic: bool) -> None:
    path = FAST_PATHS[setting]
    config, options = shape_of(job, path.family, job.steps(_LAYERS, 2)), dict(path.options)
    if path.family == "deepseek_v3":
        config = without_experts(config, config["num_hidden_layers"])
    if options.get("speculative_decoding_type") == "DraftTarget":
        config = with_small_vocabulary(config)
        options["draft_config"] = with_layers(config, 1)
    if setting == "enable_split_k" and not deterministic:  # cuBLAS would take unquantized weights
        options["weight_format"] = "nvfp4"
    if job.toy and "graph" in setting:
        options |= {"use_cuda_graph": True, "max_num_tokens": 4}
    _compare(job, setting, dataclasses.replace(path, options=options), config, deterministic)


def compare_tile_table(job: Job, deterministic: bool) -> None:
    """Takes the job's model, for which the table was tuned."""
    if not job.toy and not job.dry_run and not is_tuned(job):
        raise Skipped("No tile table has entries for this card. Run stage 3, or name its table with --tile-table.")
    job.say(f"- The table is `{tuned_table(job)}`")
    path = FastPath(tuned_table(job), "none", _MIXED, "other bits", limit=compare.rounding_limit(job, job.config))
    _compare(job, "tile_table", path, with_layers(job.config, job.steps(_LAYERS, 1)), deterministic)


def _compare(job: Job, setting: str, path: FastPath, config: Config, deterministic: bool) -> None:
    workload = _sized(job, path.workload, config)
    requests = _requests(workload, config["vocab_size"])
    on, off = (
        _Side(job, config, workload, {**path.options, setting: value}, deterministic) for value in (path.on, path.off)
    )
    answers, reference = on.first_run(requests), off.first_run(requests)

    is_unused = deterministic and path.deterministic_mode == "unused"
    if is_unused or (deterministic and path.deterministic_mode == "same bits"):
        compare.expect_same_bits(job, "On against off", answers, reference)
    else:
        count = max(_SCORED_TOKENS // len(requests[0].prompt_ids), 1)
        limit = path.limit or compare.rounding_limit(job)
        compare.expect_close(job, "On against off", requests[:count], answers[:count], off.engine, limit)

    if not job.toy:
        differs = on.launches != off.launches
        if is_unused:
            is_right = not differs
        else:  # an H100 takes every path, but another card may lack one, and a table may agree with the rules
            is_right = differs or setting == "tile_table" or torch.cuda.get_device_capability() != (9, 0)
        job.expect(is_right, f"The setting changes {'the' if differs else 'NONE of the'} launches", needs_values=False)
    if is_unused:
        return
    job.wait_until_alone()
    times_s = [(on.timed_run(requests), off.timed_run(requests)) for _ in range(job.steps(_TIMED_RUNS, 1))]
    on_s, off_s = map(min, zip(*times_s, strict=True))
    job.say(
        f"- For {workload.description}: {1000 * on_s:,.1f} ms on and {1000 * off_s:,.1f} ms off,"
        f" a speed-up of {off_s / on_s:.2f}{' (SLOWER when on)' if on_s > 1.02 * off_s else ''}"
    )


class _Side:
    """An engine with the setting on, or one with it off."""

    def __init__(
        self, job: Job, config: Config, workload: Workload, options: dict[str, Any], deterministic: bool
    ) -> None:
        longest = workload.cached_tokens + max(workload.prompt_lengths) + workload.output_tokens
        settings: dict[str, Any] = {
            "max_batch_size": workload.concurrency,
            "cuda_graph_batch_sizes": (1, workload.concurrency),
            "max_num_tokens": workload.step_tokens,
            "max_seq_len": longest + 1,  # scoring the whole text samples one more token
        }
        loaded = load(job, config, deterministic=deterministic, **settings | options)
        self._cached_tokens = workload.cached_tokens
        self.launches: Counter[str] = Counter()
        with recording_launches() as launches:
            self.engine: Engine = new_engine(job, loaded, pool_tokens=longest + job.size(16384, 16))
        self.launches += launches

    def first_run(self, requests: list[SequenceRequest]) -> Answers:
        """Returns the answers, and compiles whatever the workload needs."""
        self._cache_context(requests)
        with recording_launches() as launches:
            answers, _ = run(self.engine, *requests)
        self.launches += launches
        return answers

    def timed_run(self, requests: list[SequenceRequest]) -> float:
        requests = [with_sampling(request, return_log_probs=False) for request in uncached(requests)]
        self._cache_context(requests)
        began_at_s = time.perf_counter()
        run(self.engine, *requests)
        return time.perf_counter() - began_at_s

    def _cache_context(self, requests: list[SequenceRequest]) -> None:
        if self._cached_tokens:
            context = requests[0].prompt_ids[: self._cached_tokens]
            run(self.engine, dataclasses.replace(with_sampling(requests[0], max_tokens=1), prompt_ids=context))


def _sized(job: Job, workload: Workload, config: Config) -> Workload:
    output_tokens = job.steps(workload.output_tokens, 5 if workload.sampling else 2)
    if job.toy:
        return Workload("a few tokens", (3,), output_tokens, 1, 8, min(workload.cached_tokens, 4), workload.sampling)
    room = config["max_position_embeddings"] - workload.cached_tokens - output_tokens - 1
    lengths = tuple(min(length, room) for length in workload.prompt_lengths)
    requests = job.steps(len(lengths), workload.concurrency + 1)
    return dataclasses.replace(workload, prompt_lengths=lengths[:requests], output_tokens=output_tokens)


def _requests(workload: Workload, vocab_size: int) -> list[SequenceRequest]:
    lengths = (workload.cached_tokens, *workload.prompt_lengths)
    context, *requests = random_requests(vocab_size, lengths, workload.output_tokens, [dict(workload.sampling)])
    return [dataclasses.replace(request, prompt_ids=context.prompt_ids + request.prompt_ids) for request in requests]
