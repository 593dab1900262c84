"""Tunes the tile table for this GPU. docs/gpu-tiles.md describes the table and the method.

1. Plan. Each model's steps run on meta tensors. That finds the keys, and queues their variants for the compilers.
2. Tune. Each model's steps run on the GPU. For each key, every candidate is scanned, checked and timed.

Matmuls and attention go first, model by model, and the small kernels last. The table is written after every key.
"""

import contextlib
import dataclasses
import gc
import itertools
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from perf.gpu.job import Job
from perf.gpu.shapes import real_config
from perf.gpu.sweep.baselines import library_kernels
from perf.gpu.sweep.compiler_pool import CompilerPool, Variant, listing_variants
from perf.gpu.sweep.recording import ModelCase, RecordedCall, Recording, StepShape, Tiles
from perf.gpu.sweep.timing import GraphTimer, HostTimer, Samples, Timer, relative_time, wins
from perf.gpu.sweep.validation import Reference, Trial
from steadylm.kernels.cuda import tile_table
from steadylm.kernels.cuda.tile_table import EVERY_COUNT, TileKey, fields_of
from steadylm.kernels.platform import GpuInfo
from steadylm.system.host import allowed_cores

_MARGIN_S = 20
"""Left of the job's time, for the last key and the summary."""
_HEAVY_METHODS = ("linear", "logits", "grouped_linear", "attend")
"""How the names begin of the methods that take most of a step's time."""
_FIRST_BUCKETS = (EVERY_COUNT, 1, 256, 8192)
"""A tile for every count is settled before the tiles that are used with it. The others are the benchmarks' sizes."""
_HOPELESS = 2.0
"""A candidate whose first sample takes this many times the fallback's time, and `_UPLOAD_US` more, gets no others."""
_UPLOAD_US = 50


@dataclass(frozen=True)
class Scope:
    """What to tune."""

    cases: Sequence[ModelCase]
    """The most valuable first."""
    steps: Sequence[StepShape]
    max_candidates: int | None = None
    """For each key."""

    @classmethod
    def of(cls, job: Job) -> "Scope":
        if job.toy:
            return cls(
                ModelCase("toy", job.config).in_both_modes(), [StepShape(1, 1, 2), StepShape(1, 2, 0)], max_candidates=1
            )
        if job.dry_run:  # the tests run every model against the stub
            return cls(
                ModelCase("the job's model", job.config).in_both_modes()[1:], [StepShape(4, 1, 511)], max_candidates=1
            )
        models = [
            ModelCase("the job's model", job.config),
            ModelCase("the job's model in FP8", job.config, "fp8"),
            ModelCase("the job's model in int4", job.config, "int4-act-order"),
            ModelCase("Qwen3-30B-A3B", real_config("qwen3-30b-a3b")),
            ModelCase("DeepSeek-V3 at tp_size 8", real_config("deepseek-v3"), "fp8-block", {"tp_size": 8}),
            ModelCase("Gemma 3 27B", real_config("gemma-3-27b")),
            ModelCase("the job's model in NVFP4, with an FP8 KV cache", job.config, "nvfp4", {"kv_cache_dtype": "fp8"}),
            ModelCase("the job's model with --quantization int4", job.config, settings={"quantization": "int4"}),
            ModelCase("the job's model in int8", job.config, "int8"),
        ]
        return cls([case for model in models for case in model.in_both_modes()], serving_steps())


def serving_steps() -> list[StepShape]:
    """Every token bucket up to the default limits, at a short context and at a long one."""
    batch_sizes, chunk_sizes = [2**power for power in range(9)], [2**power for power in range(1, 13)]
    decodes = [StepShape(size, 1, length - 1) for size in batch_sizes for length in (512, min(2**18 // size, 8192))]
    prefills = [StepShape(1, size, cached) for size in chunk_sizes for cached in (0, 4096)]
    return [*decodes, *prefills, StepShape(1, 8192, 0)]


@dataclass
class Progress:
    """What a new process needs in order to go on after a CUDA fault."""

    deadline_s: float
    """By `time.monotonic`, which all of a machine's processes share."""
    outcomes: dict[TileKey, str] = field(default_factory=dict)
    faulted: set[tuple[TileKey, tuple[int, ...]]] = field(default_factory=set)
    """The candidates that have caused a CUDA fault."""
    failures: list[str] = field(default_factory=list)
    """Faults in what is served without a table. They fail the sweep."""


@dataclass(frozen=True)
class _Task:
    """Keys to tune on one model."""

    case: ModelCase
    plan: Recording
    """The model on meta tensors."""
    variants: list[Variant]
    """Those that its steps launch with the fallback tiles."""
    keys: list[TileKey]


class _SpoiltContext(Exception):
    """A CUDA fault, after which this process cannot use the GPU again."""


def sweep_tiles(job: Job, scope: Scope | None = None) -> None:
    _sweep(job, scope or Scope.of(job), Progress(time.monotonic() + job.limit_s - _MARGIN_S))


def _sweep(job: Job, scope: Scope, progress: Progress) -> None:
    try:
        with torch.no_grad(), contextlib.closing(Sweep(job, scope, progress)) as sweep:
            sweep.run()
    except _SpoiltContext as fault:
        job.say(f"\n{fault} The sweep goes on in a new process.")
        process = multiprocessing.get_context("spawn").Process(target=_sweep, args=(job, scope, progress))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError("The sweep failed in its new process; the report has the cause.") from None


class Sweep:
    def __init__(self, job: Job, scope: Scope, progress: Progress) -> None:
        self._job, self._scope, self._progress = job, scope, progress
        self._device = torch.device("cpu" if job.toy else "cuda")
        self._card = GpuInfo.of(self._device)
        self._cards = tile_table.read_tile_file(job.tile_table if job.tile_table.exists() else tile_table.BUILTIN)
        self._entries = self._cards.setdefault(self._card.name, {})
        self._tiles: dict[TileKey, Any] = {}
        """Those of the entries that some model asks for, as the kernels' own tiles."""
        self._timer: Timer = HostTimer() if job.toy else GraphTimer(self._device)
        self._compilers = CompilerPool(max(allowed_cores() - 1, 1), self._card.shared_bytes)
        self._compared: set[RecordedCall] = set()

    def close(self) -> None:
        self._compilers.close()

    def run(self) -> None:
        unplanned = list(self._scope.cases)
        tasks = self._plan(unplanned)
        tile_table.write_tile_file(self._job.tile_table, self._cards)
        with contextlib.suppress(TimeoutError):
            for task in tasks:
                self._tune_model(task)
        self._summarise(tasks, unplanned)
        if not self._progress.outcomes:
            self._fail("Time ran out before the first key was tuned.")
        if self._progress.failures:
            raise AssertionError("\n".join(self._progress.failures))

    def _plan(self, unplanned: list[ModelCase]) -> list[_Task]:
        """Takes cases from the list for as long as there is time. Returns the tasks in the order of their value."""
        planned: list[_Task] = []
        queued: set[TileKey] = set()
        while unplanned and time.monotonic() < self._progress.deadline_s:
            case = unplanned.pop(0)
            try:
                with listing_variants() as variants:
                    plan = Recording(case, self._scope.steps, self._plan_device, self._card)
            except Exception as error:
                self._fail(f"{case.name} cannot be planned: {_summary(error)}")
                continue
            self._adopt_entries(plan)
            keys = [key for key, choice in plan.choices().items() if choice.alternatives()]
            planned.append(task := _Task(case, plan, variants, sorted(keys, key=_urgency)))
            self._compilers.submit(variants)
            self._compile_ahead(task, [key for key in task.keys if _is_heavy(plan, key)], queued)
        for task in planned:
            self._compile_ahead(task, task.keys, queued)

        # A key that both modes ask for is tuned in deterministic mode, which demands more of a candidate.
        owners: dict[TileKey, _Task] = {}
        for task in sorted(planned, key=lambda task: not task.case.deterministic):
            for key in task.keys:
                owners.setdefault(key, task)
        tasks = []
        for heavy, task in itertools.product((True, False), planned):
            if keys := [key for key in task.keys if owners[key] is task and _is_heavy(task.plan, key) == heavy]:
                tasks.append(dataclasses.replace(task, keys=keys))
        return tasks

    @property
    def _plan_device(self) -> torch.device:
        """The interpreter compiles nothing, and cannot run on meta tensors."""
        return self._device if self._job.toy else torch.device("meta")

    def _adopt_entries(self, plan: Recording) -> None:
        """An earlier sweep's entry stays until its key is tuned again, unless the kernel no longer has that tile."""
        for key, choice in plan.choices().items():
            if key in self._entries:
                known = (tile for tile in choice.candidates() if fields_of(tile) == self._entries[key])
                self._set_tile(key, next(known, None))

    def _compile_ahead(self, task: _Task, keys: Sequence[TileKey], queued: set[TileKey]) -> None:
        """A shape's buckets mostly share their variants, so only some are listed. The rest compile when asked for."""
        for key in keys:
            if key.token_bucket in _FIRST_BUCKETS and key not in queued and key not in self._progress.outcomes:
                queued.add(key)
                for tile in self._candidates(task.plan, key):
                    with contextlib.suppress(Exception):  # tuning the key meets the error again, and reports it
                        self._compilers.submit(self._variants(task.plan, key, {**self._tiles, key: tile}))

    def _candidates(self, recording: Recording, key: TileKey) -> list[Any]:
        return recording.calls_for(key)[0].choices[key].alternatives()[: self._scope.max_candidates]

    def _variants(self, plan: Recording, key: TileKey, tiles: Tiles) -> list[Variant]:
        with listing_variants() as variants:
            for call in () if self._job.toy else plan.calls_for(key):
                plan.replay(call.method, call.arguments, tiles)
        return variants

    def _tune_model(self, task: _Task) -> None:
        if not (keys := [key for key in task.keys if key not in self._progress.outcomes]):
            return
        self._check_time()
        self._compilers.flaw(task.variants, self._progress.deadline_s)  # or the steps would compile them one by one
        self._compared.clear()
        gc.collect()  # a recording and its kernels refer to each other, and hold the last model's memory
        self._job.say(f"\n### {task.case.name}\n")
        with self._failing(task.case.name, keys):
            recording = Recording(task.case, self._scope.steps, self._device, self._card)
            reference = Reference(recording)
            self._job.say("| Key | Step | Default µs | Tuned µs | Libraries µs | Tile | Rejected |")
            self._job.say("|---|---|--:|--:|---|---|---|")
            for key in keys:
                self._check_time()
                with self._failing(str(key), [key]):
                    self._tune_key(task, recording, reference, key)

    def _tune_key(self, task: _Task, recording: Recording, reference: Reference, key: TileKey) -> None:
        others = {each: tile for each, tile in self._tiles.items() if each != key}
        trials = [Trial(recording, call, others, reference) for call in recording.calls_for(key)]
        if fault := next(filter(None, (trial.fallback_fault() for trial in trials)), ""):
            raise AssertionError(f"the default tile {fault}")
        rejected: Counter[str] = Counter()
        fallback = self._measure(recording, trials, others)
        scores = {}
        for tile in self._usable(task.plan, key, others, rejected):
            self._check_time()
            tiles = {**others, key: tile}
            same_bits = task.case.deterministic and key.token_bucket != EVERY_COUNT
            try:
                fault = next(filter(None, (trial.fault(tiles, same_bits) for trial in trials)), "")
                if not fault:
                    scores[tile] = relative_time(self._measure(recording, trials, tiles, fallback), fallback)
            except Exception as error:
                fault = f"fails with {_summary(error)}"
                if not self._context_works():
                    self._progress.faulted.add((key, tuple(tile)))
                    raise _SpoiltContext(f"The tile {_shown(tile)} of {key} {fault}.") from None
            if fault:
                rejected[f"**{_shown(tile)} {fault}**"] += 1

        # The best of many noisy samples looks better than it is, so the decision rests on new ones.
        best, tuned = min(scores, key=scores.__getitem__, default=None), None
        if best is not None and scores[best] < 1:
            tuned, fallback = self._measure_in_turn(recording, trials, {**others, key: best}, others)
        if tuned is None or not wins(tuned, fallback):
            best = tuned = None
        self._set_tile(key, best)
        tile_table.write_tile_file(self._job.tile_table, self._cards)
        self._progress.outcomes[key] = "kept their default tile" if best is None else "got a faster tile"
        self._report(key, trials, fallback, tuned, rejected)

    def _usable(self, plan: Recording, key: TileKey, others: Tiles, rejected: Counter[str]) -> Iterator[Any]:
        """The candidates whose machine code is sound. The reasons against the others are counted in `rejected`."""
        shared, variants = set(self._variants(plan, key, others)), {}
        self._compilers.submit(shared, urgent=True)
        for tile in self._candidates(plan, key):
            try:
                variants[tile] = set(self._variants(plan, key, {**others, key: tile})) - shared
            except Exception as error:
                rejected[f"**{_shown(tile)} fails with {_summary(error)}**"] += 1
        self._compilers.submit(itertools.chain(*variants.values()), urgent=True)
        if flaw := self._compilers.flaw(shared, self._progress.deadline_s):
            self._fail(f"{key}: the default tile {flaw}")
        for tile, own in variants.items():
            if (key, tuple(tile)) in self._progress.faulted:
                rejected[f"**{_shown(tile)} causes a CUDA fault**"] += 1
            elif flaw := self._compilers.flaw(own, self._progress.deadline_s):
                rejected[flaw] += 1
            else:
                yield tile

    def _measure(
        self, recording: Recording, trials: Sequence[Trial], tiles: Tiles, fallback: Samples | None = None
    ) -> list[list[float]]:
        samples = []
        for index, trial in enumerate(trials):
            work = partial(recording.replay, trial.call.method, trial.own_arguments(), tiles)
            enough_us = _HOPELESS * max(fallback[index]) + _UPLOAD_US if fallback else torch.inf
            samples.append(self._timer.samples_us(work, recording.kernels.share_attention_plans, enough_us))
        return samples

    def _measure_in_turn(
        self, recording: Recording, trials: Sequence[Trial], first: Tiles, second: Tiles
    ) -> tuple[list[list[float]], list[list[float]]]:
        """In turn, so that a drift of the GPU's clock affects both."""
        results: tuple[list[list[float]], list[list[float]]] = [[] for _ in trials], [[] for _ in trials]
        for _ in range(self._timer.rounds):
            for tiles, result in zip((first, second), results, strict=True):
                for samples, more in zip(result, self._measure(recording, trials, tiles), strict=True):
                    samples += more
        return results

    def _set_tile(self, key: TileKey, tile: Any | None) -> None:
        if tile is None:
            self._entries.pop(key, None)
            self._tiles.pop(key, None)
        else:
            self._entries[key], self._tiles[key] = fields_of(tile), tile

    def _report(
        self, key: TileKey, trials: Sequence[Trial], fallback: Samples, tuned: Samples | None, rejected: Counter[str]
    ) -> None:
        """A row for each call. The first also has the key and the verdict."""
        reasons = "; ".join(f"{count} x {reason}" if count > 1 else reason for reason, count in rejected.items())
        name, verdict = str(key), f"{_shown(self._tiles[key]) if tuned else 'default'} | {reasons}"
        for index, trial in enumerate(trials):
            times = [f"{statistics.median(each[index]):.1f}" if each else "" for each in (fallback, tuned)]
            cells = name, str(trial.call.step), *times, self._library_times(trial.call), verdict
            self._job.say(f"| {' | '.join(cells)} |")
            name, verdict = "", " | "

    def _library_times(self, call: RecordedCall) -> str:
        """Once for each call, which several keys may share."""
        if call in self._compared:
            return ""
        self._compared.add(call)
        times = []
        for name, prepare in library_kernels(call).items():
            try:
                times.append(f"{name} {statistics.median(self._timer.samples_us(prepare())):.1f}")
            except Exception as error:
                times.append(f"{name} cannot run ({type(error).__name__})")
                if not self._context_works():
                    raise _SpoiltContext(f"{name} failed with {_summary(error)}.") from None
        return ", ".join(times)

    def _summarise(self, tasks: Sequence[_Task], unplanned: Sequence[ModelCase]) -> None:
        outcomes, say = self._progress.outcomes, self._job.say
        counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes.values()).items()) or "none"
        say(f"\nOf {sum(len(task.keys) for task in tasks)} keys, {counts}; {self._compilers.progress()}.")
        for task in tasks:
            if missed := Counter(key.kernel for key in task.keys if key not in outcomes):
                say(f"- Not reached in {task.case.name}: " + ", ".join(f"{n} of {name}" for name, n in missed.items()))
        for case in unplanned:
            say(f"- Not reached: all of {case.name}")
        for failure in self._progress.failures:
            say(f"- FAILED: {failure}")
        say(f"{self._job.tile_table} has {len(self._entries)} entries for {self._card.name}.")

    @contextlib.contextmanager
    def _failing(self, subject: str, keys: Sequence[TileKey]) -> Iterator[None]:
        """An error within costs these keys, and the sweep goes on with the others."""
        try:
            yield
        except (TimeoutError, _SpoiltContext):
            raise
        except Exception as error:
            self._fail(f"{subject}: {_summary(error)}")
            for key in keys:
                self._progress.outcomes.setdefault(key, "failed")
            if not self._context_works():
                raise _SpoiltContext(f"{subject} failed with {_summary(error)}.") from None

    def _fail(self, failure: str) -> None:
        if failure not in self._progress.failures:  # a new process plans again
            self._progress.failures.append(failure)

    def _context_works(self) -> bool:
        """After an illegal memory access, every later CUDA call of the process fails."""
        try:
            torch.ones(1, device=self._device).cpu()
        except RuntimeError:
            return False
        return True

    def _check_time(self) -> None:
        if time.monotonic() > self._progress.deadline_s:
            raise TimeoutError


def _is_heavy(plan: Recording, key: TileKey) -> bool:
    return plan.calls_for(key)[0].method.startswith(_HEAVY_METHODS)


def _urgency(key: TileKey) -> tuple[int, int]:
    bucket = key.token_bucket
    return _FIRST_BUCKETS.index(bucket) if bucket in _FIRST_BUCKETS else len(_FIRST_BUCKETS), bucket


def _shown(tile: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in fields_of(tile).items())


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
