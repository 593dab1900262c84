"""The five stages of gpu-check, as lists of tasks. A part is the tasks that share a name.

Most of a check's time goes to Triton's compiler, which uses one core. So tasks run side by side, each in a process of
its own, as far as the card's memory goes. They start in the order given here, which puts the most valuable first.

The estimates are for an H100 with 16 cores and an empty Triton cache. None of them has been measured.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from perf.gpu.shapes import FAMILIES

STAGE_LIMIT_S = 510
WHOLE_CARD_GB = 72
"""What tasks may claim together on an 80 GB card. A task that claims it all runs alone."""

FAST_PATHS = (
    "cuda_graph_max_num_tokens",
    "enable_fp8_matmul",
    "enable_split_kv_spans",
    "enable_split_k",
    "enable_mla_decompression",
    "enable_parallel_verification",
    "enable_draft_graphs",
    "enable_attention_plan_reuse",
)
SHARDED_KERNELS = ("matmuls", "experts", "attention", "mla", "norms", "scans")
_QUANTIZED_FAMILIES = (
    ("deepseek_v3", "fp8-block"),
    ("gpt_oss", "mxfp4"),
    ("qwen3_moe", "fp8"),
    ("mixtral", "nvfp4"),
    ("llama", "fp8"),
    ("qwen3_moe", "int4-act-order"),
    ("mistral", "int4"),
    ("qwen2", "int8"),
)
_LARGE_FAMILIES_GB = {"deepseek_v3": 10, "gpt_oss": 14}


class Task(NamedTuple):
    part: str
    function: str
    """As `module:function`. It takes the job, and then `arguments` by keyword."""
    estimate_s: int
    limit_s: int
    gpu_gb: int
    """The most memory that it takes on the card, its CUDA context included."""
    arguments: Mapping[str, Any] = {}
    in_toy_run: bool = True
    handles_faults: bool = False
    """Whether it may pass although a CUDA fault has spoilt its process."""

    @property
    def label(self) -> str:
        words = [str(value) for name, value in self.arguments.items() if name != "deterministic"]
        if "deterministic" in self.arguments:
            words.append("deterministic" if self.arguments["deterministic"] else "default mode")
        return f"{self.part} ({', '.join(words)})" if words else self.part

    def given(self, **arguments: Any) -> "Task":
        return self._replace(arguments={**self.arguments, **arguments})

    def in_both_modes(self) -> list["Task"]:
        return [self.given(deterministic=False), self.given(deterministic=True)]


def _stage_1() -> Iterator[Task]:
    """Is the path sound at all?"""
    yield Task("machine", "perf.gpu.checks.machine:describe_machine", 15, 60, WHOLE_CARD_GB)
    yield Task("kernels", "perf.gpu.checks.kernel_tests:run_kernel_tests", 160, 250, WHOLE_CARD_GB).given(tests="most")
    for weight_format in ("fp8", "nvfp4", "fp8-block", "int4", "int8"):
        yield Task("quantized", "perf.gpu.checks.quantized:repeat_under_load", 60, 130, 4).given(
            weight_format=weight_format
        )
    yield Task("quantization", "perf.gpu.checks.quantized:check_quantization", 20, 90, 3)
    yield from (
        Task("logits", "perf.gpu.checks.families:check_logits", 60, 130, 14).given(dtype="bfloat16").in_both_modes()
    )
    yield Task("kernels", "perf.gpu.checks.kernel_tests:run_kernel_tests", 40, 110, 32, in_toy_run=False).given(
        tests="huge tensors"
    )
    yield from (
        Task("logits", "perf.gpu.checks.families:check_logits", 60, 110, 14).given(dtype="float32").in_both_modes()
    )
    yield Task("quick_speed", "perf.gpu.checks.speed:measure_quickly", 70, 180, WHOLE_CARD_GB)


def _stage_2() -> Iterator[Task]:
    """Is every family and every feature right, in both modes?"""
    invariance = Task("invariance", "perf.gpu.checks.invariance:check_invariance", 70, 180, 7)
    yield from invariance.given(kv_cache_dtype="auto").in_both_modes()
    yield from Task("restart", "perf.gpu.checks.restart:check_restart", 80, 200, 6).in_both_modes()
    yield from Task("sanitizer", "perf.gpu.checks.sanitizer:run_sanitizer", 130, 220, 4).in_both_modes()
    for kernels in SHARDED_KERNELS:
        yield Task("shards", "perf.gpu.checks.shards:check_shards", 60, 200, 4).given(kernels=kernels)
    family = Task("families", "perf.gpu.checks.families:check_family", 70, 200, 7)
    for name in FAMILIES:
        yield family._replace(gpu_gb=_LARGE_FAMILIES_GB.get(name, 7)).given(family=name)
    for name, weight_format in _QUANTIZED_FAMILIES:
        yield family._replace(gpu_gb=_LARGE_FAMILIES_GB.get(name, 7)).given(family=name, weight_format=weight_format)
    for drafter in ("MTP", "DraftTarget", "NGram"):
        yield from (
            Task("drafts", "perf.gpu.checks.speculation:check_drafts", 30, 150, 6)
            .given(drafter=drafter)
            .in_both_modes()
        )
    yield from Task("adapters", "perf.gpu.checks.lora:check_adapters", 40, 150, 6).in_both_modes()
    yield from invariance._replace(estimate_s=30).given(kv_cache_dtype="fp8").in_both_modes()
    yield from Task("graphs", "perf.gpu.checks.invariance:check_graphs", 15, 120, 7).in_both_modes()
    yield from Task("overlap", "perf.gpu.checks.invariance:check_overlap", 15, 120, 7).in_both_modes()
    for setting in FAST_PATHS:
        yield from (
            Task("fast_paths", "perf.gpu.checks.fast_paths:compare_fast_path", 35, 240, 12)
            .given(setting=setting)
            .in_both_modes()
        )


def _stage_3() -> Iterator[Task]:
    """Which tiles are fastest?"""
    yield Task("sweep", "perf.gpu.sweep.tuner:sweep_tiles", 470, 490, WHOLE_CARD_GB, handles_faults=True)


def _stage_4() -> Iterator[Task]:
    """How fast is it? The first two tasks also compile the kernels of the next two, side by side."""
    yield from Task("tile_table", "perf.gpu.checks.fast_paths:compare_tile_table", 80, 130, 20).in_both_modes()
    yield from Task("speed", "perf.gpu.checks.speed:measure_speed", 120, 190, WHOLE_CARD_GB).in_both_modes()
    yield Task("profile", "perf.gpu.checks.speed:profile_kernels", 20, 90, WHOLE_CARD_GB)
    yield Task("transformers", "perf.gpu.checks.speed:measure_transformers", 30, 90, WHOLE_CARD_GB)
    quantized = Task("quantized_speed", "perf.gpu.checks.speed:measure_quantized", 50, 90, WHOLE_CARD_GB)
    yield from (quantized.given(weight_format=weight_format) for weight_format in ("int4", "int8"))


def _stage_5() -> Iterator[Task]:
    """Do several GPUs give the bits of one?"""
    ranks = Task("ranks", "perf.gpu.checks.ranks:check_ranks", 240, 450, 20)
    yield ranks.given(family="qwen3_moe")
    yield ranks._replace(in_toy_run=False).given(family="deepseek_v3")
    yield ranks._replace(in_toy_run=False).given(family="granitemoehybrid")


STAGES = dict(enumerate((list(stage()) for stage in (_stage_1, _stage_2, _stage_3, _stage_4, _stage_5)), 1))
PARTS = list(dict.fromkeys(task.part for tasks in STAGES.values() for task in tasks))


def tasks_of(parts: Sequence[str]) -> list[Task]:
    return [task for part in dict.fromkeys(parts) for tasks in STAGES.values() for task in tasks if task.part == part]


def fits_beside(task: Task, running: Sequence[Task], most_tasks: int) -> bool:
    return len(running) < most_tasks and task.gpu_gb + sum(each.gpu_gb for each in running) <= WHOLE_CARD_GB


def estimated_duration_s(tasks: Sequence[Task], most_tasks: int) -> int:
    """Plays the schedule through with each task's estimate."""
    now_s, running = 0, list[tuple[int, Task]]()
    for task in tasks:
        while not fits_beside(task, [each for _, each in running], most_tasks):
            running.sort(key=lambda pair: pair[0])
            now_s, _ = running.pop(0)
        running.append((now_s + task.estimate_s, task))
    return max(end_s for end_s, _ in running)
