import json
import random
import re
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from perf.benchmark import __main__ as main
from perf.benchmark import footprint, report
from perf.benchmark.contenders.environment import Environment
from perf.benchmark.contenders.llama_cpp import slot_flags
from perf.benchmark.growth import multiplications
from perf.benchmark.results import Results, Run
from perf.benchmark.rounds import turns
from perf.load.closed_loop import Counts, Load, Output, Request, RunFailed, Trace, drive
from perf.load.completions_client import run_load
from perf.load.workloads import WORKLOADS, Workload, workloads_for
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.system.errors import SetupError

TOY = Workload("W2", requests=5, concurrency=2, prompt_tokens=24, output_tokens=6)
SHARING = Workload("W4", requests=3, concurrency=1, prompt_tokens=72, output_tokens=2, shared_tokens=64)
INTERRUPTED = Workload("W5", requests=2, concurrency=2, prompt_tokens=8, output_tokens=12, late_prompts=(60, 60))


def load_of(workload):
    return workload.load(random.Random(), vocab_size=256)


class OneAtATime:
    """Each step gives one token to the request that has had fewest."""

    def __init__(self, tamper=lambda counts: counts):
        self.requests, self.generated, self.history, self._tamper = {}, {}, [], tamper

    def add(self, number, request):
        self.requests[number], self.generated[number] = request, 0
        self.history.append(dict(self.generated))

    def step(self):
        number = min(self.generated, key=self.generated.get)
        self.generated[number] += 1
        if self.generated[number] < self.requests[number].output_tokens:
            return [Output(number)]
        return [Output(number, self._tamper(Counts(len(self.requests[number].prompt), 0, self.generated.pop(number))))]


def test_the_loop_keeps_its_concurrency():
    drive(stepper := OneAtATime(), load_of(TOY))
    assert [len(running) for running in stepper.history] == [1, 2, 2, 2, 2]


def test_latecomers_arrive_together_once_every_stream_has_begun():
    drive(stepper := OneAtATime(), load_of(INTERRUPTED))
    assert stepper.history[-1] == {0: 1, 1: 1, 2: 0, 3: 0}


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"prompt_tokens": 25}, "prompt of 24 tokens and it counted 25"),
        ({"output_tokens": 5}, "asked for 6 tokens and got 5"),
        ({"cached_tokens": 8}, "8 tokens came from a cache"),
    ],
)
def test_a_wrong_count_fails_the_run(wrong, complaint):
    with pytest.raises(RunFailed, match=complaint):
        drive(OneAtATime(lambda counts: counts._replace(**wrong)), load_of(TOY))


def test_the_gateway_streams_and_counts_a_shared_prefix(tiny_server):
    traces = run_load(tiny_server.gateway, load_of(SHARING))
    assert [trace.counts for trace in traces] == [(72, 0, 2), (72, 64, 2), (72, 64, 2)]
    assert all(len(trace.outputs_at_s) > 1 for trace in traces)


def test_a_prefix_hit_fails_the_run(tiny_server):
    run_load(tiny_server.gateway, load := load_of(TOY))
    with pytest.raises(RunFailed, match="came from a cache"):
        run_load(tiny_server.gateway, load)


def test_a_refusal_fails_the_run(tiny_server):
    with pytest.raises(RunFailed, match=r"no usage.*error"):
        run_load(tiny_server.gateway, Load([Request((1,) * 2000, 4)], concurrency=1))


@pytest.mark.long
def test_the_benchmark_writes_a_table_the_raw_figures_and_a_plot(tiny_model, tmp_path, monkeypatch):
    for workload in (TOY, SHARING, INTERRUPTED):
        monkeypatch.setitem(WORKLOADS, workload.name, workload)
    arguments = f"--model {tiny_model} -o {tmp_path} -c engine -c steadylm -w W2 -w W4 -w W5 --runs 1 --no-memory"
    output = CliRunner().invoke(main.main, f"{arguments} --no-kernels", catch_exceptions=False).stdout
    assert len(re.findall(r"^\| \*steadylm / engine\*( \| [\d,.]+)+ \|$", output, re.MULTILINE)) == 3
    assert (tmp_path / "report.md").read_text() == output
    _, sharing, interrupted, *_ = json.loads((tmp_path / "speed.json").read_text())["runs"]
    assert [trace["counts"]["cached_tokens"] for trace in sharing["traces"]] == [0, 64, 64]
    assert [len(trace["outputs_at_s"]) for trace in interrupted["traces"]] == [12, 12, 16, 16]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_ratios_pair_neighbouring_runs():
    times_s = {"ours": [1, 3, 0.375], "theirs": [3, 6, 1.5]}  # for 30 tokens
    runs = [
        Run(number, name, TOY, [Trace(0, [0.25, took_s])])
        for name in times_s
        for number, took_s in enumerate(times_s[name])
    ]
    assert report.speed_table(Results(runs), TOY, [("ours", "theirs"), ("ours", "absent")]).splitlines()[2:] == [
        "| ours | 30.0 (10.0 to 80.0) | 250.0 (250.0 to 250.0) |",
        "| theirs | 10.0 (5.0 to 20.0) | 250.0 (250.0 to 250.0) |",
        "| *ours / theirs* | 3.00 (2.00 to 4.00) | 1.00 (1.00 to 1.00) |",
    ]


def test_only_the_first_request_of_a_shared_prefix_is_cold():
    run = Run(1, "ours", SHARING, [Trace(0, [3, 4]), Trace(4, [4.125, 5]), Trace(5, [5.375, 6])])
    assert list(run.figures().values()) == [12, 3000, 250]


def test_the_longest_gap_is_that_of_the_streams_alone():
    streams, latecomers = [Trace(0, [5, 5.5, 6]), Trace(0, [5, 7, 8])], [Trace(5, [8, 20]), Trace(5, [10, 20])]
    assert list(Run(1, "ours", INTERRUPTED, streams + latecomers).figures().values()) == [2000, 4000]


def test_only_the_prefill_workload_counts_its_prompts():
    assert [WORKLOADS[name].counted_tokens for name in ("W1", "W2", "W3")] == [4 * 128, 32 * 128, 8 * 1040]


@pytest.mark.parametrize(("file_bytes", "tokens"), [(269 * 10**6, 8 * 1040), (3423 * 10**6, 2 * 516)])
def test_a_large_model_gets_smaller_workloads(tmp_path, file_bytes, tokens):
    with (weights := tmp_path / "weights").open("wb") as file:
        file.truncate(file_bytes)
    assert workloads_for(SimpleNamespace(weight_files=lambda: [weights]))["W3"].counted_tokens == tokens


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("W2", "--parallel 16 --ctx-size 8192 --no-cache-prompt"),  # a request that fills its slot is cut short
        ("W4", "--parallel 1 --ctx-size 1280 --cache-prompt"),
        ("W5", "--parallel 10 --ctx-size 23040 --no-cache-prompt"),
    ],
)
def test_llama_cpp_gets_a_slot_with_room_for_each_concurrent_request(name, flags):
    assert slot_flags(WORKLOADS[name]) == flags.split()


@pytest.mark.parametrize(("has_folder", "complaint"), [(False, "give --llama-cpp"), (True, "build/bin/llama-server")])
def test_llama_cpp_without_a_build_is_refused(tiny_model, tmp_path, has_folder, complaint):
    arguments = f"--model {tiny_model} -c llama.cpp-q4_0" + (f" --llama-cpp {tmp_path}" if has_folder else "")
    result = CliRunner().invoke(footprint.main, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert complaint in result.stderr


@pytest.mark.long
def test_the_footprint_counts_the_servers_processes(tiny_model):
    output = CliRunner().invoke(footprint.main, f"--model {tiny_model} -c steadylm --cached", catch_exceptions=False)
    (megabytes,) = re.findall(r"^\| steadylm \| [\d.]+ \| ([\d,]+) \|$", output.stdout, re.MULTILINE)
    assert int(megabytes.replace(",", "")) > 300  # torch and Triton alone take more


def test_every_other_round_is_backwards():
    assert "".join(name for _, name in turns("abc", 3)) == "abccbaabc"


def test_the_arithmetic_of_one_token_is_the_matrices_and_a_little_attention(tiny_model):
    from safetensors.torch import load_file

    weights = load_file(tiny_model / "model.safetensors")
    matrices = sum(weight.numel() for name, weight in weights.items() if weight.ndim == 2 and "embed" not in name)
    attention = 2 * 2 * 6 * 22  # layers, a key and a value, heads, and their size
    assert multiplications(Checkpoint.open(tiny_model), Workload("", 1, 1, 1, 1)) == matrices + attention


def test_a_conversion_is_repeated_only_after_a_failure_or_new_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    peer, weights = Environment("peer", ()), tmp_path / "weights"
    weights.write_text("old")

    def convert(program):
        return peer.convert([weights], "fp16", lambda target: [sys.executable, "-c", program])

    with pytest.raises(SetupError, match="out of disk"):
        convert("exit('out of disk')")
    folder = convert("open('model', 'w')")
    assert convert("exit(1)") == folder
    assert (folder / "model").exists()
    weights.write_text("newer")
    assert convert("pass") != folder
