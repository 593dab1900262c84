import contextlib

import pytest
from click.testing import CliRunner

from perf.benchmark import rounds
from perf.benchmark.contenders.interface import Contender, Running
from perf.benchmark.contenders.llama_cpp import LlamaCpp
from perf.benchmark.contenders.roster import CONTENDER_NAMES
from perf.benchmark.results import Run
from perf.benchmark.targets import __main__ as targets
from perf.benchmark.targets.record import Record, merge
from perf.benchmark.targets.rows import MODELS, ROWS
from perf.benchmark.targets.tables import ratio_table
from perf.load.closed_loop import Counts, Trace
from perf.load.workloads import WORKLOADS
from steadylm.checkpoint.checkpoint import Checkpoint

TIMES_S = {"steadylm-int4": 2, "openvino-int4": 2.4, "llama.cpp-q4_0": 4}


def invoke(arguments):
    return CliRunner().invoke(targets.main, arguments, catch_exceptions=False)


def record_of(*rounds_s, machine="here"):
    """Each round gives the seconds that W1 took, by contender."""
    runs = [
        Run(number, name, WORKLOADS["W1"], [Trace(0, [took_s], Counts(1, None, 1))])
        for number, times_s in enumerate(rounds_s, 1)
        for name, took_s in times_s.items()
    ]
    return Record(machine, False, {"135M": runs})


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(rounds, "_IDLE_S", 0)


@pytest.fixture
def started(tiny_model, monkeypatch):
    """Replaces each contender with one that reports a fixed time. Returns the names of those that start, in order."""
    names = []

    def stand_in(name):
        def run(load):
            return [Trace(0, [TIMES_S[name] / 2, TIMES_S[name]]) for _ in load.requests]

        def start(checkpoint):
            names.append(name)
            return contextlib.nullcontext(Running("a stand-in", run))

        return Contender(name, start)

    monkeypatch.setattr(targets, "roster", lambda llama: {name: stand_in(name) for name in CONTENDER_NAMES})
    monkeypatch.setattr(targets, "multiplies_in_float32", lambda: True)
    monkeypatch.setitem(MODELS, "1.7B", str(tiny_model))
    return names


def test_rows_are_measured_in_alternating_rounds_and_judged(started, tmp_path):
    output = invoke(f"-r 2 -r 5 -r 6 -w W1 -w W3 --runs 2 -o {tmp_path}/runs.json").stdout
    assert started == ["openvino-int4", "steadylm-int4", "llama.cpp-q4_0", *reversed(started[:3])]
    assert "| 135M, bfloat16 | OpenVINO fp16, its defaults | target 1.5: this CPU cannot show it |" in output
    assert (
        "| 1.7B, int4 | OpenVINO int4 | 1.20 (1.20 to 1.20), target 1.1: met (3 rounds are needed, and 2 ran)"
        " | target 1.25: not measured"
        " | 1.20 (1.20 to 1.20), target 1.25: **missed** (3 rounds are needed, and 2 ran) | 0.83 (0.83 to 0.83) |"
    ) in output
    assert (
        "| 1.7B | steadylm-int4 | 2 | 256.0 (256.0 to 256.0) | not measured"
        " | 4,160.0 (4,160.0 to 4,160.0) | 1.00 (1.00 to 1.00) |"
    ) in output
    assert invoke(f"-r 2 -r 5 -r 6 {tmp_path}/runs.json").stdout == output
    assert len(started) == 6


def test_the_warm_up_is_a_whole_batch_of_whole_prompts(tiny_model):
    """With less, OpenVINO grows its KV cache in the timed run, whereas steadylm has prefaulted its own."""
    prompt_lengths = []

    def run(load):
        prompt_lengths.append([len(request.prompt) for request in load.requests])
        return [Trace(0, [1, 2]) for _ in load.requests]

    contender = Contender("peer", lambda checkpoint: contextlib.nullcontext(Running("a stand-in", run)))
    rounds.take_turn(contender, Checkpoint.open(tiny_model), [WORKLOADS["W3"]], 1, "tiny")
    assert prompt_lengths == [[1024] * 4, [1024] * 8]


@pytest.mark.parametrize(("has_bfloat16", "more"), [(False, []), (True, ["openvino-fp16", "steadylm-bf16"])])
def test_the_bfloat16_row_runs_only_where_it_differs_from_the_float32_row(has_bfloat16, more):
    entries = targets.line_up([ROWS[1], ROWS[2]], (), has_bfloat16, LlamaCpp(None))
    assert [contender.name for _, contender in entries] == ["openvino-fp16-f32", "steadylm", *more]


def test_merged_runs_are_compared_only_within_their_own_round():
    interrupted = record_of({"steadylm": 1, "openvino-fp16-f32": 2}, {"steadylm": 100})
    later = record_of({"openvino-fp16-f32": 3, "steadylm": 3}, {"steadylm": 5, "openvino-fp16-f32": 7})
    assert "| 1.40 (1.00 to 2.00), target 1.5: **missed** |" in ratio_table(merge([interrupted, later]), [ROWS[1]])


def test_a_record_is_read_back_as_it_was_written(tmp_path):
    (record := record_of({"steadylm": 1})).write(tmp_path / "runs.json")
    assert Record.read(tmp_path / "runs.json") == record


def test_other_machines_and_other_files_are_not_merged(tmp_path):
    for machine in ("here", "there"):
        record_of({"steadylm": 1}, machine=machine).write(tmp_path / machine)
    (tmp_path / "other").write_text('{"runs": []}')
    assert "these runs are of here and there" in invoke(f"{tmp_path}/here {tmp_path}/there").stderr
    assert "other cannot be merged" in invoke(f"{tmp_path}/here {tmp_path}/other").stderr
